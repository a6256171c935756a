"""Join codes: one string with the aggregator's address, how to trust it, and a way in."""

import base64
import hashlib
import ipaddress
import re
import zlib
from typing import ClassVar, Self
from urllib.parse import urlsplit

import msgspec

from fcil_proto.errors import InputError

DEFAULT_PORT = 8765
FLEET_HOSTNAME = "aggregator.fcil"
"""The name in certificates from the fleet's own authority, whatever the address."""


class Code(msgspec.Struct, array_like=True, frozen=True):
    """Fields that people pass on as one line of text, with a checksum."""

    prefix: ClassVar[str]
    noun: ClassVar[str]
    command: ClassVar[str]
    """The command that prints such a code."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"

    def text(self) -> str:
        """Return the code as the line of text that people paste."""
        body = msgspec.msgpack.encode(self)
        checked = body + zlib.crc32(body).to_bytes(4, "big")
        return self.prefix + base64.urlsafe_b64encode(checked).decode().rstrip("=")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a pasted code, which may have picked up quotes, line breaks or a `NAME=`."""
        text = "".join(text.split())
        words = re.findall(r"[A-Za-z0-9_-]+", text[max(text.find(cls.prefix), 0) :])
        text = max(words, key=len, default="")
        try:
            checked = base64.urlsafe_b64decode(text.removeprefix(cls.prefix) + "==")
            body = checked[:-4]
            if zlib.crc32(body).to_bytes(4, "big") != checked[-4:]:
                raise ValueError("checksum")
            return msgspec.msgpack.decode(body, type=cls)
        except (ValueError, msgspec.DecodeError):
            is_another_kind = text.startswith("fcil") and "-" in text[:7]
            is_another_kind &= not text.startswith(cls.prefix)
            problem = "another kind of code" if is_another_kind else "cut short or mistyped"
            raise InputError(
                f"The {cls.noun} is {problem}. Paste the whole line that `{cls.command}` prints, "
                f"from {cls.prefix!r} on."
            ) from None


class JoinCode(Code, frozen=True):
    """A code that lets a device into a fleet.

    `authority` is the SHA-256 of the PEM to trust, or empty for the system's authorities.
    `hostname` is the name that the certificate must carry, or empty for the host in `url`.
    `method`, `is_masked` and `epsilon` say how much the fleet asks of a device, which holds it to
    them. `fleet` is its id, by which a member tells another fleet's code.
    """

    prefix = "fcil1-"
    noun = "join code"
    command = "aggregator invite"

    url: str
    secret: bytes
    authority: bytes = b""
    hostname: str = ""
    method: str = ""
    is_masked: bool = False
    epsilon: float | None = None
    fleet: bytes = b""

    def __repr__(self) -> str:
        return f"JoinCode({self.url!r})"


def fingerprint(pem: bytes) -> bytes:
    """Return the hash by which a join code names an authority's certificate."""
    return hashlib.sha256(pem).digest()


def is_loopback(host: str) -> bool:
    """Return whether traffic to `host` stays on this machine."""
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def host_and_port(address: str) -> tuple[str, int]:
    """Split HOST:PORT or a websocket URL. A bare host has the default port."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        default = {"": DEFAULT_PORT, "ws": 80, "wss": 443}[parts.scheme]
        if not parts.hostname:
            raise ValueError("no host")
        return parts.hostname, default if parts.port is None else parts.port
    except (ValueError, KeyError):
        raise InputError(
            f"{address!r} is not an address. Write HOST:PORT, [IPV6]:PORT or a wss:// URL."
        ) from None


def address_of(host: str, port: int) -> str:
    """Return HOST:PORT, with brackets around an IPv6 host."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def to_url(address: str, scheme: str = "wss") -> str:
    """Return the URL for an address. Raises InputError for clear text to anywhere but loopback."""
    host, port = host_and_port(address)
    url = address if "://" in address else f"{scheme}://{address_of(host, port)}"
    if urlsplit(url).scheme == "ws" and not is_loopback(host):
        raise InputError(f"{url} would send clear text off this machine. Use a wss:// address.")
    return url
