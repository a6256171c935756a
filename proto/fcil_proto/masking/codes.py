"""The two codes that a helper's operator gives out: one to each device, and one to the fleet."""

import hashlib

from fcil_proto.joincode import Code
from fcil_proto.messages import SHORT_ID_BYTES, Epsilon, Secret, Space


class DeviceCode(Code, frozen=True):
    """The code that admits one device to a helper.

    `key` is the helper's public key, and `secret` is the device's own. The other fields are the
    terms that the helper had approved when it made the code, if any.
    """

    prefix = "fcilh1-"
    noun = "helper code"
    command = "aggregator helper invite"

    key: Secret
    secret: Secret
    fleet: bytes = b""
    epsilon: Epsilon | None = None
    spaces: tuple[Space, ...] = ()


class PairingCode(Code, frozen=True):
    """The code by which an aggregator reaches the helper.

    `authority` is the certificate to trust, as DER.
    """

    prefix = "fcilp1-"
    noun = "pairing code"
    command = "aggregator helper pair"

    url: str
    authority: bytes
    key: Secret
    secret: Secret


def owner_of(secret: bytes) -> bytes:
    """Return the id by which both servers know a device's helper code, given its secret."""
    return hashlib.sha256(secret).digest()[:SHORT_ID_BYTES]
