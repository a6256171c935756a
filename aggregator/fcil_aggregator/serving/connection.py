"""One accepted websocket: websockets' sans-I/O protocol between a socket and a `Link`.

The library's own asyncio front takes several times the memory for a link that is idle.
"""

import asyncio
import functools
import io
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, cast

from websockets.exceptions import ConnectionClosed
from websockets.frames import DATA_OPCODES, CloseCode, Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import SEND_EOF, Protocol, Side, State
from websockets.server import ServerProtocol

from fcil_aggregator.serving.encryption import RECORD_BYTES, Encryption
from fcil_aggregator.serving.failed_openings import FailedOpenings
from fcil_proto import limits
from fcil_proto.sockets.link import SUBPROTOCOL, WEBSOCKET_OPTIONS

_PROTOCOL_OPTIONS = {key: WEBSOCKET_OPTIONS[key] for key in ("max_size", "logger")}
_MOST_WAITING = WEBSOCKET_OPTIONS["max_queue"]
_CLOSING_SECONDS = WEBSOCKET_OPTIONS["close_timeout"]


@dataclass
class Endpoint:
    """What the connections of one listening socket share."""

    encryption: Encryption | None
    page: Callable[[str], str | None]
    """The text that a plain request for a path gets, or None if the path is a websocket's."""
    on_open: Callable[["ServerConnection"], object]
    opening_seconds: float
    failures: FailedOpenings = field(default_factory=FailedOpenings)
    buffer: memoryview = field(init=False)
    """The buffer that all connections read into.

    A selector loop fills it and hands it back in one step, so one is enough.
    """
    _last_framed: tuple[bytes, bytes] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        # Its size is how much one link may have parsed before the others get their turn.
        self.buffer = memoryview(bytearray(RECORD_BYTES if self.encryption else limits.FRAME_BYTES))

    def framed(self, message: bytes) -> bytes:
        """Return a message as a websocket frame.

        A server's frames have no mask, so links that send one message in turn share a frame.
        """
        if self._last_framed is None or self._last_framed[0] is not message:
            self._last_framed = message, Frame(Opcode.BINARY, message).serialize(mask=False)
        return self._last_framed[1]


class ServerConnection(asyncio.BufferedProtocol):
    """One accepted websocket. One task may wait in `recv`, and one in `send`."""

    transport: asyncio.Transport

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._loop = asyncio.get_running_loop()
        self._tls = endpoint.encryption.begin() if endpoint.encryption else None
        # A browser always sends an origin, and no web page has any business here.
        self._protocol: Protocol = ServerProtocol(
            origins=[None], subprotocols=[SUBPROTOCOL], **_PROTOCOL_OPTIONS
        )
        self._messages: list[bytes | str] = []
        self._unfinished: bytearray | None = None
        self._is_text = self._is_ending = self._is_congested = False
        self._on_news: Callable[[], object] | None = None
        self._writable: asyncio.Future[None] | None = None
        self._lost: asyncio.Future[None] | None = None
        self._is_lost = self._has_received = False
        self._pong = b""
        """The answer to the last ping that came while the socket was congested."""
        self._deadline: asyncio.TimerHandle | None = None

    # For `Link`

    @property
    def remote_address(self) -> Any:
        return self.transport.get_extra_info("peername")

    @property
    def is_idle(self) -> bool:
        """Whether `recv` would have to wait."""
        return not self._messages and self._is_open()

    def call_on_news(self, callback: Callable[[], object]) -> None:
        """Call `callback` once, at the next message or the link's end, in place of a `recv`."""
        self._on_news = callback

    async def recv(self) -> bytes | str:
        """Return the next message.

        Raises ConnectionClosed once there is none, and none can come.
        """
        while not self._messages:
            self._require_open()
            news = self._loop.create_future()
            self.call_on_news(functools.partial(_wake, news))
            await news
        if len(self._messages) == 1:
            self.transport.resume_reading()
        return self._messages.pop(0)

    async def send(self, message: bytes) -> None:
        """Send a message, and return once the socket has taken nearly all of it.

        Raises ConnectionClosed if the link has ended.
        """
        self.write(message)
        await self.drain()

    @property
    def has_room(self) -> bool:
        """Whether the connection is open, and the socket has taken nearly all that was written."""
        return not self._is_congested and self._is_open()

    def write(self, message: bytes) -> None:
        """Write a message without waiting. This is the first half of `send`."""
        self._require_open()
        self._write(self._endpoint.framed(message))

    async def drain(self) -> None:
        """Wait until the socket has room. This is the second half of `send`."""
        while self._is_congested:
            self._require_open()
            self._writable = self._loop.create_future()
            await self._writable

    async def pong(self, data: bytes = b"") -> None:
        self._require_open()
        if not self._is_congested:  # Bytes that are waiting to leave say as much.
            self._protocol.send_pong(data)
            self._flush()

    async def close(self) -> None:
        """Close the connection.

        The device gets a moment to read what was sent, and to close its side.
        """
        if self._is_open():
            self._protocol.send_close(CloseCode.NORMAL_CLOSURE)
            self._flush()
        self._end_sending()
        await self.wait_closed()

    async def wait_closed(self) -> None:
        if not self._is_lost:
            self._lost = self._lost or self._loop.create_future()
            await asyncio.shield(self._lost)

    def _is_open(self) -> bool:
        return not self._is_ending and not self.transport.is_closing()

    def _require_open(self) -> None:
        if not self._is_open():
            raise ConnectionClosed(None, None)

    # For asyncio

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._abort_after(self._endpoint.opening_seconds)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._endpoint.buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_ending:
            return
        data, encryption = self._endpoint.buffer[:nbytes], self._endpoint.encryption
        if not self._has_received:
            self._has_received = True
            self._endpoint.failures.check_start(bytes(data))
        if encryption is None or self._tls is None:
            self._parse(cast(bytes, data))  # The protocol only appends it to its own buffer.
            return
        text, reply, has_ended = encryption.decrypt(self._tls, data)
        self.transport.write(reply)
        if text:
            self._parse(text)
        if has_ended:
            self._end_sending()
            self.transport.close()

    def eof_received(self) -> None:
        self._begin_ending()

    def pause_writing(self) -> None:
        self._is_congested = True

    def resume_writing(self) -> None:
        self._is_congested = False
        pong, self._pong = self._pong, b""
        if pong and self._is_open():
            self._write(pong)
        _wake(self._writable)

    def connection_lost(self, exc: Exception | None) -> None:
        self._begin_ending()
        self._abort_after(None)
        self._is_lost = True
        _wake(self._lost)
        _dismantle(self._protocol)

    # Between the two

    def _parse(self, data: bytes) -> None:
        if isinstance(self._protocol, ServerProtocol):
            data = self._parse_request(self._protocol, data)
        if not data:
            return
        protocol = self._protocol
        protocol.receive_data(data)
        for event in protocol.events_received():
            if isinstance(event, Frame) and event.opcode in DATA_OPCODES:
                self._assemble(event)
        if self._is_congested and protocol.state is State.OPEN:
            # Pongs must not pile up unread, and only the last is owed (RFC 6455 section 5.5.3).
            self._pong = [self._pong, *protocol.data_to_send()][-1]
        else:
            self._flush()

    def _parse_request(self, opening: ServerProtocol, data: bytes) -> bytes:
        """Parse the opening request, and return what follows if it opened the websocket."""
        lines = io.BytesIO(data)
        for line in lines:  # One at a time, so that it takes nothing past the request's end.
            if line.endswith(b" HTTP/1.0\r\n") and line.startswith(b"GET "):
                # As a proxy sends by default. Older versions of websockets close with no answer.
                opening.send_response(opening.reject(HTTPStatus.HTTP_VERSION_NOT_SUPPORTED, ""))
            else:
                opening.receive_data(line)
            for request in opening.events_received():
                assert isinstance(request, Request)
                page = self._endpoint.page(request.path)
                opening.send_response(
                    opening.accept(request) if page is None else opening.reject(HTTPStatus.OK, page)
                )
            self._flush()
            if not self._is_open():
                break
            if opening.state is State.OPEN:
                # The first would keep the request, with all its headers, for as long as the link.
                self._protocol = Protocol(Side.SERVER, **_PROTOCOL_OPTIONS)
                _dismantle(opening)
                self._abort_after(None)
                self._endpoint.on_open(self)
                return lines.read()
        return b""

    def _assemble(self, frame: Frame) -> None:
        """Add a frame to the message that is arriving.

        The protocol has checked the order of the fragments, and their length in all.
        """
        data, frame.data = frame.data, b""  # The parser keeps its last frame until the next.
        if frame.opcode is not Opcode.CONT:
            self._is_text = frame.opcode is Opcode.TEXT
            self._unfinished = None if frame.fin else bytearray()
        if self._unfinished is not None:
            self._unfinished += data
            data = self._unfinished
        if frame.fin:
            self._unfinished = None
            self._messages.append(str(data, errors="replace") if self._is_text else bytes(data))
            if len(self._messages) > _MOST_WAITING:
                self.transport.pause_reading()
            self._tell_news()

    def _tell_news(self) -> None:
        callback, self._on_news = self._on_news, None
        if callback:
            callback()

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            if not self._is_open():
                return
            if data == SEND_EOF:
                self._end_sending()
            else:
                self._write(data)

    def _write(self, data: bytes) -> None:
        encryption = self._endpoint.encryption
        try:
            if encryption and self._tls:
                data = encryption.encrypt(self._tls, data)
        except ssl.SSLError:
            self.transport.abort()
        else:
            self.transport.write(data)

    def _end_sending(self) -> None:
        if self._is_open():
            if self._endpoint.encryption and self._tls:
                self.transport.write(self._endpoint.encryption.end(self._tls))
            try:
                self.transport.write_eof()
            except OSError:
                self.transport.abort()
        self._begin_ending()

    def _begin_ending(self) -> None:
        """Stop sending and parsing. Messages that are waiting may still be received."""
        if not self._is_ending:
            self._is_ending = True
            self._abort_after(_CLOSING_SECONDS)
            # To close with bytes unread would reset the link, and the device might lose a refusal.
            self.transport.resume_reading()
            self._tell_news()
            _wake(self._writable)

    def _abort_after(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None if seconds is None else self._loop.call_later(seconds, self._abort)

    def _abort(self) -> None:
        self.transport.abort()


def _dismantle(protocol: Protocol) -> None:
    """Break the protocol's reference cycles, since the collector may be long in coming."""
    protocol.parser.close()
    protocol.parser_exc = protocol.handshake_exc = None


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
