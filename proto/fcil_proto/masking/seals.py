"""Masks, and sealing their seeds to the helper. The primitives are those of `cryptography`."""

import hashlib
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fcil_proto.masking.pieces import Layout, Words
from fcil_proto.messages import Seal

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)
_CONTEXT = b"fcil piece 1"
_SEED_BYTES = 32


class Opened(NamedTuple):
    """The content of a seal: a mask's `seed`, and the `secret` of the device's helper code."""

    seed: bytes
    secret: bytes


def mask_of(seed: bytes, layout: Layout) -> Words:
    """Return a piece's mask: the key stream of AES-256 in counter mode.

    A seed is the key of one piece only.
    """
    stream = Cipher(algorithms.AES256(seed), modes.CTR(bytes(16))).encryptor()
    return layout.read(stream.update(bytes(layout.length)))


def seal(label: bytes, content: Opened, helper_key: bytes) -> Seal:
    """Seal `content` to the helper by HPKE's base mode (RFC 9180), with the label in its `info`."""
    key = X25519PublicKey.from_public_bytes(helper_key)
    return Seal(label, _SUITE.encrypt(content.seed + content.secret, key, _info(label)))


def open_seal(sealed: Seal, key: X25519PrivateKey) -> Opened | None:
    """Open a seal.

    Return None if it was sealed to another key, or if a bit of it or of its label has changed.
    """
    try:
        content = _SUITE.decrypt(sealed.box, key, _info(sealed.label))
    except InvalidTag:
        return None
    return Opened(content[:_SEED_BYTES], content[_SEED_BYTES:])


def _info(label: bytes) -> bytes:
    return _CONTEXT + hashlib.sha256(label).digest()
