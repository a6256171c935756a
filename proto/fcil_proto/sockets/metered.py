"""A socket that counts its bytes."""

import math
import socket
import time
from collections.abc import Iterable
from typing import Any

from fcil_proto.meter import Bytes, Meter


class MeteredSocket(socket.socket):
    """A socket that counts bytes. asyncio's selector loop moves them all through its methods."""

    # A process may have thousands, and a socket's dictionary is larger than the socket.
    __slots__ = ("_explained", "bytes", "last_received", "last_sent", "meter", "on_device")

    def __init__(self, plain: socket.socket, meter: Meter, *, on_device: bool) -> None:
        super().__init__(plain.family, plain.type, plain.proto, plain.detach())
        self.setblocking(False)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.meter = meter
        self.on_device = on_device
        self.bytes = Bytes()
        self._explained = Bytes()
        self.last_sent = self.last_received = time.monotonic()

    def count_message(self, up: bool, kind: str, count: int) -> None:
        """Count a whole message, and count as overhead whatever else has gone in its direction."""
        self.meter.count_message(up, kind, count)
        self._explained.add(up, count)
        self._explain_rest(up, math.inf)

    def count_overhead(self, most: float = math.inf) -> None:
        """Count unexplained bytes as overhead, unless there are enough to be part of a message."""
        for up in True, False:
            self._explain_rest(up, most)

    def _explain_rest(self, up: bool, most: float) -> None:
        rest = self.bytes.up - self._explained.up if up else self.bytes.down - self._explained.down
        if 0 < rest <= most:
            self._explained.add(up, rest)
            self.meter.overhead.add(up, rest)

    def close(self) -> None:
        self.count_overhead()
        super().close()

    def _sent(self, count: int) -> int:
        self.last_sent = time.monotonic()
        self.bytes.add(self.on_device, count)
        self.meter.count_bytes(self.on_device, count)
        return count

    def _received(self, count: int) -> int:
        self.last_received = time.monotonic()
        self.bytes.add(not self.on_device, count)
        self.meter.count_bytes(not self.on_device, count)
        return count

    def send(self, data: Any, flags: int = 0, /) -> int:
        return self._sent(super().send(data, flags))

    def sendmsg(self, buffers: Iterable[Any], *arguments: Any) -> int:
        return self._sent(super().sendmsg(buffers, *arguments))

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        data = super().recv(size, flags)
        self._received(len(data))
        return data

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        return self._received(super().recv_into(buffer, nbytes, flags))
