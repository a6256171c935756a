"""A TCP relay on loopback that counts bytes, and can be slowed, frozen or cut."""

import asyncio
import contextlib
import math
import time
from typing import Literal, TypeAlias

from fcil_fleet.testing.links import LinkProfile
from fcil_fleet.testing.loop_thread import LoopThread
from fcil_proto.meter import Bytes

LinkState: TypeAlias = Literal["up", "cut", "frozen", "deaf"]
_SLICE_SECONDS = 0.05
_SLICES_IN_FLIGHT = 256


class FaultyProxy:
    """A TCP relay on loopback to `target`, whose link can be made to fail with `set`.

    The state `cut` drops connections and refuses new ones. `frozen` swallows bytes and tells no
    one. `deaf` swallows only those on their way to the device, so the device sends things twice.
    """

    def __init__(
        self, loop: LoopThread, target: tuple[str, int], profile: LinkProfile | None = None
    ) -> None:
        self.target, self.profile = target, profile
        self.bytes = Bytes()
        self.state: LinkState = "up"
        self._loop = loop
        self._frozen_before = -math.inf
        self._relays: set[asyncio.Task[None]] = set()
        self._server = loop.run(asyncio.start_server(self._accept, "127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def set(self, state: LinkState) -> None:
        """Put the link into `state`: "up", "cut", "frozen" or "deaf".

        A stream that lost bytes cannot go on, so it is dropped when the link comes up.
        """
        drops = state == "cut" or (self.state != "up" and state == "up")
        self.state = state
        if drops:
            self._loop.run(self._drop())

    def freeze_open_connections(self) -> None:
        """Have the open connections fall silent for good, as in a failover. New ones work."""
        self._frozen_before = time.monotonic()

    def close(self) -> None:
        self._loop.run(self._drop(and_listener=True))

    async def _drop(self, *, and_listener: bool = False) -> None:
        if and_listener:
            self.state = "cut"
            self._server.close()
            await asyncio.sleep(0)
        for relay in self._relays:
            relay.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self.state == "cut":
            writer.transport.abort()
            return
        relay = asyncio.create_task(self._relay(reader, writer))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)
        relay.add_done_callback(lambda _: writer.transport.abort())

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, ExceptionGroup):
            far_reader, far_writer = await asyncio.open_connection(*self.target)
            try:
                async with asyncio.TaskGroup() as tasks:
                    for source, sink, up in (reader, far_writer, True), (far_reader, writer, False):
                        queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_SLICES_IN_FLIGHT)
                        tasks.create_task(self._read(source, queue, up))
                        tasks.create_task(self._write(sink, queue, up))
            finally:
                far_writer.transport.abort()

    async def _read(
        self, source: asyncio.StreamReader, queue: asyncio.Queue[tuple[float, bytes]], up: bool
    ) -> None:
        """Stamp each slice with the time at which the link would deliver it."""
        free, data, opened = 0.0, b"start", time.monotonic()
        while data:
            link = self.profile
            rate = 125 * (link.up if up else link.down) if link else 0
            try:
                data = await source.read(max(1, int(rate * _SLICE_SECONDS)) if link else 2**16)
            except OSError:
                data = b""
            if link:
                free = max(free, time.monotonic()) + len(data) / rate
                if (phase := free % link.period) > link.period - link.outage:
                    free += link.period - phase
            is_frozen = self.state == "frozen" or opened < self._frozen_before
            if not is_frozen and (up or self.state != "deaf"):
                await queue.put((free + link.latency / 2 if link else 0, data))

    async def _write(
        self, sink: asyncio.StreamWriter, queue: asyncio.Queue[tuple[float, bytes]], up: bool
    ) -> None:
        while True:
            due, data = await queue.get()
            if (wait := due - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            if not data:
                raise EOFError
            self.bytes.add(up, len(data))
            sink.write(data)
            await sink.drain()
