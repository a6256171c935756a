"""The service's connections: how many stay open, and the reply to what is not HTTP."""

import contextlib
import logging
import socket
import time
from collections.abc import Iterator
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from fcil_edge.service import limits
from fcil_edge.service.failures import RequestError
from fcil_edge.service.replies import failure_reply
from fcil_edge.service.schemas import Failure

_log = logging.getLogger("fcil_edge")
_WARNING_SECONDS = 3600


class IdleClosingSocket(socket.socket):
    """A listening socket that closes the longest idle connection when too many are idle."""

    def __init__(self, plain: socket.socket) -> None:
        super().__init__(plain.family, plain.type, plain.proto, plain.detach())
        self._idle: dict[int, socket.socket] = {}
        """The idle connections by file descriptor, oldest first.

        Some may have been closed since.
        """
        self._calls = 0
        self._next_warning = 0.0

    def accept(self) -> tuple[socket.socket, Any]:
        accepted, address = super().accept()
        self._note_idle(accepted)
        return accepted, address

    @contextlib.contextmanager
    def in_use(self, request: web.Request) -> Iterator[None]:
        """Keep the connection of a call. Raises RequestError if there are too many."""
        if self._calls >= limits.OPEN_CALLS:
            message = f"{limits.OPEN_CALLS} calls are under way. Send this one again later."
            raise RequestError("busy", message)
        own = request.get_extra_info("socket")
        connection = self._idle.pop(own.fileno(), None) if own else None
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if connection and _is_open(connection):
                self._note_idle(connection)

    def _note_idle(self, connection: socket.socket) -> None:
        self._idle.pop(connection.fileno(), None)
        if len(self._idle) >= limits.IDLE_CONNECTIONS:
            self._idle = {number: own for number, own in self._idle.items() if _is_open(own)}
        if len(self._idle) >= limits.IDLE_CONNECTIONS:
            self._end_oldest()
        self._idle[connection.fileno()] = connection

    def _end_oldest(self) -> None:
        with contextlib.suppress(OSError):  # Its transport then closes it.
            self._idle.pop(next(iter(self._idle))).shutdown(socket.SHUT_RDWR)
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_SECONDS
            _log.warning(
                "%d connections are idle, so the oldest are being closed. Have clients close or "
                "reuse theirs.",
                limits.IDLE_CONNECTIONS,
            )


def _is_open(connection: socket.socket) -> bool:
    return connection.fileno() != -1


class HttpConnection(web.RequestHandler):
    """An HTTP connection whose errors do not quote the request, which may hold the token.

    aiohttp's own reply and log line would.
    """

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if isinstance(exc, LineTooLong):
            failure = Failure(
                "too_large",
                f"The address is longer than {limits.ADDRESS_BYTES >> 10} KiB, or a header than "
                f"{limits.HEADER_BYTES >> 10} KiB. Send labels in the form or in the JSON object.",
            )
        else:
            failure = Failure(
                "bad_input",
                "The request is not valid HTTP. Percent-encode spaces and all that is not ASCII in "
                "its address, and check its headers.",
            )
        reply = failure_reply(failure)
        reply.force_close()
        return reply
