"""One accepted websocket: websockets' sans-I/O protocol between a socket and a `Link`.

The library's own asyncio front takes several times the memory for a link that is idle.
"""

import asyncio
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, cast

from websockets.exceptions import ConnectionClosed
from websockets.frames import DATA_OPCODES, CloseCode, Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import SEND_EOF, State
from websockets.server import ServerProtocol

from fcil_aggregator.serving.encryption import RECORD_BYTES, Encryption
from fcil_proto import limits
from fcil_proto.sockets.link import WEBSOCKET_OPTIONS

_PROTOCOL_OPTIONS = {key: WEBSOCKET_OPTIONS[key] for key in ("subprotocols", "max_size", "logger")}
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
    buffer: memoryview = field(init=False)
    """A selector loop fills it and hands it back in one step, so one is enough."""

    def __post_init__(self) -> None:
        # Its size is how much one link may have parsed before the others get their turn.
        self.buffer = memoryview(bytearray(RECORD_BYTES if self.encryption else limits.FRAME_BYTES))


class ServerConnection(asyncio.BufferedProtocol):
    """One task may wait in `recv`, and one in `send`."""

    transport: asyncio.Transport

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._loop = asyncio.get_running_loop()
        self._tls = endpoint.encryption.begin() if endpoint.encryption else None
        # A browser always sends an origin, and no web page has any business here.
        self._protocol = ServerProtocol(origins=[None], **_PROTOCOL_OPTIONS)
        self._messages: list[bytes | str] = []
        self._unfinished: bytearray | None = None
        self._is_text = self._is_ending = self._is_congested = False
        self._readable: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None
        self._lost: asyncio.Future[None] = self._loop.create_future()
        self._deadline: asyncio.TimerHandle | None = None

    # For `Link`

    @property
    def remote_address(self) -> Any:
        return self.transport.get_extra_info("peername")

    async def recv(self) -> bytes | str:
        """The next message. Raises ConnectionClosed once there is none, and none can come."""
        while not self._messages:
            self._require_open()
            self._readable = self._loop.create_future()
            await self._readable
        if len(self._messages) == 1:
            self.transport.resume_reading()
        return self._messages.pop(0)

    async def send(self, message: bytes) -> None:
        """Returns once the socket has taken nearly all of it. Raises ConnectionClosed."""
        self._require_open()
        self._protocol.send_binary(message)
        self._flush()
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
        """The device gets a moment to read what was sent, and to close its side."""
        if self._is_open():
            self._protocol.send_close(CloseCode.NORMAL_CLOSURE)
            self._flush()
        self._end_sending()
        await self.wait_closed()

    async def wait_closed(self) -> None:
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
        _wake(self._writable)

    def connection_lost(self, exc: Exception | None) -> None:
        self._begin_ending()
        self._abort_after(None)
        self._lost.set_result(None)
        # The parser and its protocol refer to each other, and a collection may be long in coming.
        self._protocol.parser.close()
        self._protocol.parser_exc = self._protocol.handshake_exc = None

    # Between the two

    def _parse(self, data: bytes) -> None:
        protocol = self._protocol
        protocol.receive_data(data)
        for event in protocol.events_received():
            if isinstance(event, Request):
                self._answer(event)
            elif isinstance(event, Frame) and event.opcode in DATA_OPCODES:
                self._assemble(event)
        if self._is_congested and protocol.state is State.OPEN:
            protocol.data_to_send()  # Answers to pings must not pile up unread.
        else:
            self._flush()

    def _answer(self, request: Request) -> None:
        protocol = self._protocol
        if protocol.eof_sent:  # What came behind the request was malformed.
            return
        page = self._endpoint.page(request.path)
        protocol.send_response(
            protocol.accept(request) if page is None else protocol.reject(HTTPStatus.OK, page)
        )
        request.headers.clear()  # The parser keeps the request for as long as the link lasts.
        if protocol.state is State.OPEN:
            self._abort_after(None)
            self._endpoint.on_open(self)

    def _assemble(self, frame: Frame) -> None:
        """The protocol has checked the order of the fragments, and their length in all."""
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
            _wake(self._readable)

    def _flush(self) -> None:
        encryption = self._endpoint.encryption
        for data in self._protocol.data_to_send():
            if not self._is_open():
                return
            if data == SEND_EOF:
                self._end_sending()
            elif encryption is None or self._tls is None:
                self.transport.write(data)
            else:
                try:
                    self.transport.write(encryption.encrypt(self._tls, data))
                except ssl.SSLError:
                    self.transport.abort()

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
        """Nothing more is sent or parsed. Messages that are waiting may still be received."""
        if not self._is_ending:
            self._is_ending = True
            self._abort_after(_CLOSING_SECONDS)
            # To close with bytes unread would reset the link, and the device might lose a refusal.
            self.transport.resume_reading()
            _wake(self._readable)
            _wake(self._writable)

    def _abort_after(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None if seconds is None else self._loop.call_later(seconds, self._abort)

    def _abort(self) -> None:
        self.transport.abort()


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
