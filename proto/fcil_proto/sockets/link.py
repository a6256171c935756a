"""Typed messages over a websocket that either side has opened: parts, counting and liveness."""

import asyncio
import asyncio.sslproto
import contextlib
import logging
import time
from typing import Any, Protocol

from websockets.exceptions import ConnectionClosed

from fcil_proto import limits
from fcil_proto.codec import decode, encode, kind_of
from fcil_proto.errors import ProtocolError
from fcil_proto.messages import Message, Part
from fcil_proto.meter import wire_size
from fcil_proto.sockets.metered import MeteredSocket

# Its debug lines would show the bytes of each frame, secrets included, so it is outside the tree.
_SILENT = logging.Logger("websockets", logging.CRITICAL)
_SILENT.disabled = True

SUBPROTOCOL: Any = "fcil.2"
WEBSOCKET_OPTIONS: dict[str, Any] = {
    "subprotocols": [SUBPROTOCOL],
    "compression": None,
    # A ping waits behind a long transfer on a slow link, so `Link.beat` watches bytes instead.
    "ping_interval": None,
    "max_size": limits.FRAME_BYTES,
    "max_queue": 2,
    "close_timeout": 1,
    "logger": _SILENT,
}
MISSED_BEATS = 3
PROGRESS_BYTES = 64
"""A device in the middle of a download pads its heartbeat to this size, to ask for more time."""


def shrink_tls_buffers() -> None:
    """Shrink asyncio's TLS read buffer, which is 256 KiB for each link.

    This is for a process of our own that has thousands of links.
    """
    asyncio.sslproto.SSLProtocol.max_size = limits.FRAGMENT_BYTES


class Connection(Protocol):
    """An open websocket, such as one of `websockets.asyncio`."""

    transport: asyncio.Transport

    @property
    def remote_address(self) -> Any: ...

    async def recv(self) -> bytes | str: ...

    async def send(self, message: bytes, /) -> None: ...

    async def pong(self, data: bytes, /) -> None: ...

    async def close(self) -> None: ...

    async def wait_closed(self) -> None: ...


class Link:
    """One end of a connection. Many tasks may send; one may receive.

    `has_own_tls` is for a connection that encrypts above its transport.
    """

    def __init__(
        self,
        connection: Connection,
        socket: MeteredSocket,
        limit: int,
        *,
        has_own_tls: bool = False,
    ) -> None:
        self.connection = connection
        self.socket = socket
        self.limit = limit
        """The longest message that `receive` accepts."""
        self._tls = has_own_tls or connection.transport.get_extra_info("ssl_object") is not None
        self._sending = asyncio.Lock()
        self._beating: asyncio.Task[None] | None = None
        self._settled = 0
        """The bytes that had come down at the last whole message or beat."""
        self._was_partway = False
        self.last_message_bytes = 0
        """The length of the last message received."""

    async def send(self, message: Message) -> None:
        data = encode(message)
        async with self._sending:
            for start in range(0, len(data), limits.PART_BYTES):
                frame, end = data, start + limits.PART_BYTES
                if len(data) > limits.PART_BYTES:
                    frame = encode(Part(data[start:end], last=end >= len(data)))
                await self.connection.send(frame)
                self._count(message, self.socket.on_device, [len(frame)])

    async def receive(self) -> Message:
        parts: list[bytes] = []
        sizes: list[int] = []
        while True:
            frame = await self.connection.recv()
            if isinstance(frame, str):
                raise ProtocolError("Messages are binary msgpack, not text.")
            sizes.append(len(frame))
            if len(parts) * limits.PART_BYTES + len(frame) > self.limit:
                raise ProtocolError(f"A message is longer than the limit of {self.limit} bytes.")
            message = decode(frame)
            if isinstance(message, Part):
                parts.append(message.data)
                if not message.last:
                    continue
                message = decode(b"".join(parts))
            elif parts:
                raise ProtocolError("A message arrived among the parts of another.")
            self._count(message, not self.socket.on_device, sizes)
            self.last_message_bytes = sum(sizes)
            self._settled, self._was_partway = self.socket.bytes.down, False
            return message

    def beat(self, interval: float) -> None:
        """Drop the link if the other side has gone silent, and send a heartbeat if one is due.

        Call this often. Any byte is a sign of life, so a slow transfer never looks like a dead
        link.
        """
        self.socket.count_overhead(most=4 * PROGRESS_BYTES)
        clock, down = time.monotonic(), self.socket.bytes.down
        has_grown = self.socket.on_device and down - self._settled > 4 * PROGRESS_BYTES
        # A message that merely arrived just before this beat is no long transfer.
        receiving = has_grown and self._was_partway
        self._settled, self._was_partway = down, has_grown or self._was_partway
        if clock - self.socket.last_received > MISSED_BEATS * interval:
            self.abort()
        elif (receiving or clock - self.socket.last_sent > interval) and (
            self._beating is None or self._beating.done()
        ):
            self._beating = asyncio.create_task(self._pong(PROGRESS_BYTES * receiving))

    async def _pong(self, size: int) -> None:
        # An unsolicited pong is a one-way heartbeat (RFC 6455 section 5.5.3).
        with contextlib.suppress(ConnectionClosed):
            await self.connection.pong(bytes(size))

    def abort(self) -> None:
        self.connection.transport.abort()

    def _count(self, message: Message, up: bool, sizes: list[int]) -> None:
        count = 0
        for size in sizes:
            count += wire_size(size, up=up, tls=self._tls)
        self.socket.count_message(up, kind_of(message), count)
