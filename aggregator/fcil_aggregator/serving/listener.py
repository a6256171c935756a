"""The listening socket: it meters each connection, and bounds those not yet authenticated."""

import contextlib
import socket
import time
from typing import Any

from fcil_aggregator.tasks import log
from fcil_proto.meter import Meter
from fcil_proto.sockets.binding import bind
from fcil_proto.sockets.metered import MeteredSocket

_PATIENCE_SECONDS = 10.0


class AdmittingSocket(socket.socket):
    """A listening socket that bounds the number of strangers.

    A stranger is a connection that has not yet shown a credential.

    `max_links` is how many connections the operating system lets this process watch, if known.
    """

    def __init__(
        self, address: str, meter: Meter, max_strangers: int, max_links: int | None = None
    ) -> None:
        plain = bind(address, "--listen")
        super().__init__(plain.family, plain.type, plain.proto, plain.detach())
        self.meter = meter
        self._max_links, self._was_full = max_links, False
        self._max_strangers = max_strangers
        self.connections: dict[int, Accepted] = {}
        """Every open connection, by file descriptor."""
        self._strangers: dict[str, dict[Accepted, float]] = {}

    def accept(self) -> tuple[socket.socket, Any]:
        plain, address = super().accept()
        if self._is_full() or not self._make_room(address[0]):
            plain.close()
            raise ConnectionAbortedError
        accepted = Accepted(plain, self.meter, self, address[0])
        self.connections[accepted.fileno()] = accepted
        self._strangers.setdefault(address[0], {})[accepted] = time.monotonic()
        return accepted, address

    def _is_full(self) -> bool:
        is_full = self._max_links is not None and len(self.connections) >= self._max_links
        if is_full and not self._was_full:
            log.warning(
                "This process can hold %d links on this system, and turns others away. "
                "docs/guides/deploy.md tells how to serve more.",
                self._max_links,
            )
        self._was_full = is_full
        return is_full

    def _make_room(self, host: str) -> bool:
        """Make room for a new stranger, and return whether there is any.

        When full, the host with the most strangers gives way, so it cannot shut others out.
        """
        if sum(map(len, self._strangers.values())) < self._max_strangers:
            return True
        crowd = max(self._strangers.values(), key=len)
        oldest, since = next(iter(crowd.items()))
        is_fair = len(self._strangers.get(host, ())) + 1 >= len(crowd)
        if is_fair and time.monotonic() - since < _PATIENCE_SECONDS:
            return False
        self.release(oldest)
        oldest.cut()
        return True

    def release(self, accepted: "Accepted") -> None:
        """Stop counting the connection as a stranger."""
        crowd = self._strangers.get(accepted.host, {})
        if crowd.pop(accepted, None) is not None and not crowd:
            del self._strangers[accepted.host]


class Accepted(MeteredSocket):
    __slots__ = ("_listener", "host")

    def __init__(
        self, plain: socket.socket, meter: Meter, listener: AdmittingSocket, host: str
    ) -> None:
        super().__init__(plain, meter, on_device=False)
        self._listener = listener
        self.host = host

    def mark_admitted(self) -> None:
        self._listener.release(self)

    def cut(self) -> None:
        """End the connection, whatever stage it is in. Its transport then closes it."""
        with contextlib.suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._listener.connections.pop(self.fileno(), None)
        self._listener.release(self)
        super().close()
