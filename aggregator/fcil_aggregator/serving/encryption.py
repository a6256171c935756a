"""TLS for thousands of links, with no buffer kept for any of them.

A `MemoryBIO` never shrinks, and asyncio's TLS gives each link two of them and a buffer to read
into. Here all the links of one event loop share one pair. Each call empties both before it
returns, and OpenSSL keeps a part of a record in a buffer that it frees once the record is whole.
"""

import contextlib
import ssl
from collections.abc import Callable
from typing import NamedTuple

RECORD_BYTES = 16 * 1024
"""The most plain text in a TLS record (RFC 8446 section 5.1)."""


class Decrypted(NamedTuple):
    """The result of decrypting a link's bytes.

    `reply` is for the socket: a step of the handshake, or an alert.
    """

    text: bytes
    reply: bytes
    has_ended: bool


class Encryption:
    """The server's side of TLS, for the links of one thread. It does no I/O.

    `on_error` is given OpenSSL's name for why a link's bytes were refused.
    """

    def __init__(self, context: ssl.SSLContext, on_error: Callable[[str], object]) -> None:
        self._context, self._on_error = context, on_error
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()

    def begin(self) -> ssl.SSLObject:
        """Return a new link's state, which is for this object's methods alone."""
        return self._context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def decrypt(self, link: ssl.SSLObject, data: bytes | memoryview) -> Decrypted:
        """Take bytes from the socket. OpenSSL does the handshake as part of reading."""
        records, has_ended = [], True
        try:
            self._incoming.write(data)
            while record := link.read(RECORD_BYTES):
                records.append(record)
        except ssl.SSLWantReadError:
            has_ended = False
        except ssl.SSLError as error:
            self._on_error(error.reason)
        finally:
            self._incoming.read()  # What follows the end of one link must not reach the next.
            reply = self._outgoing.read()
        return Decrypted(b"".join(records), reply, has_ended)

    def encrypt(self, link: ssl.SSLObject, text: bytes) -> bytes:
        """Return `text` encrypted for the socket. Raises SSLError if the link has failed."""
        try:
            rest = memoryview(text)
            while rest:
                rest = rest[link.write(rest) :]
        finally:
            data = self._outgoing.read()
        return data

    def end(self, link: ssl.SSLObject) -> bytes:
        """Return the alert that says that nothing more will be sent."""
        with contextlib.suppress(ssl.SSLError):  # It asks for the other side's alert.
            link.unwrap()
        return self._outgoing.read()
