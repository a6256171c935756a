"""The load generator: one aggregator process on loopback, under many light devices."""

import asyncio
import contextlib
import gc
import http.client
import secrets
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil

from fcil_aggregator.admin import status
from fcil_aggregator.admin.operator import Operator
from fcil_edge.device import FLOOR
from fcil_edge.sync.connect import fetch_authority
from fcil_edge.sync.events import Goal
from fcil_fleet.capacity.light_device import LightDevice, MemoryMember, visit
from fcil_fleet.testing.child_process import AggregatorProcess
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_proto import limits
from fcil_proto.arrays import Array
from fcil_proto.errors import InputError
from fcil_proto.extractor import read_info
from fcil_proto.files import raise_descriptor_limit
from fcil_proto.head import transform
from fcil_proto.joincode import JoinCode
from fcil_proto.messages import SHORT_ID_BYTES, Contribute, Groups
from fcil_proto.meter import Meter
from fcil_proto.sockets.link import shrink_tls_buffers

_SECONDS = 1800
_SECONDS_A_DEVICE = 0.1
"""A run may take `_SECONDS`, or this for each device if that is longer."""
_AT_ONCE = 100
"""How many devices join together or, with `sync_only`, are linked together."""


class Load(msgspec.Struct, frozen=True):
    """The settings of a load test.

    Every task brings `classes` new classes. With `rounds`, an update is a trained head.

    With `sync_only`, a device connects once to contribute and once to fetch the head.
    """

    devices: int
    classes: int = 100
    features: int = 512
    tasks: int = 1
    rounds: int | None = None
    sync_only: bool = False
    tls: bool = True
    restart: bool = False
    database: str | None = None


def run_load(load: Load) -> dict[str, Any]:
    if load.sync_only and load.rounds:
        raise InputError("Rounds need devices that stay linked. Give --rounds or --sync-only.")
    links = min(load.devices, _AT_ONCE) if load.sync_only else load.devices
    if links + 100 > raise_descriptor_limit():
        raise InputError(f"{load.devices} devices need more open files. Raise `ulimit -Hn`.")
    if load.classes * load.tasks > limits.CLASSES or load.features > limits.FEATURES:
        raise InputError(
            f"A fleet has up to {limits.CLASSES} classes of {limits.FEATURES} features."
        )
    shrink_tls_buffers()
    gc.set_threshold(10_000, 1, 10**6)  # A long collection here would pass for a slow health check.
    settings: dict[str, Any] = {"tls": load.tls, "database": load.database, "manual_tasks": True}
    settings["max_classes"] = limits.CLASSES
    if load.rounds:
        settings |= {"method": "fedavg", "rounds": load.rounds, "round_fraction": 1.0}
        settings["round_devices"] = load.devices
    with tempfile.TemporaryDirectory(prefix="fcil-") as name, contextlib.ExitStack() as stack:
        extractor = Path(name) / "tiny.onnx"
        extractor.write_bytes(tiny_extractor(load.features))
        server = stack.enter_context(
            AggregatorProcess(Path(name) / "state", extractor=extractor, **settings)
        )
        operator = stack.enter_context(contextlib.closing(Operator(server.state)))
        watch = stack.enter_context(contextlib.closing(_Watch(server)))
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            return runner.run(_Driver(load, server, operator, watch).run())


class _Watch:
    """A thread that probes the health endpoint, and samples the aggregator's memory."""

    def __init__(self, server: AggregatorProcess) -> None:
        self._server = server
        self.slowest = self.peak = 0.0
        self.paused = threading.Lock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._probe, name="fcil-watch")
        self._thread.start()

    def _probe(self) -> None:
        while not self._stop.wait(0.1):
            with self.paused:
                address, started = self._server.monitor.removeprefix("http://"), time.monotonic()
                try:
                    with contextlib.closing(
                        http.client.HTTPConnection(address, timeout=10)
                    ) as link:
                        link.request("GET", "/healthz")
                        is_well = link.getresponse().status == 200
                except (OSError, http.client.HTTPException):
                    is_well = False
                self.slowest = max(self.slowest, time.monotonic() - started if is_well else 10)
                self.sample()

    def sample(self) -> None:
        with contextlib.suppress(psutil.Error):
            self.peak = max(self.peak, psutil.Process(self._server.process.pid).memory_info().rss)

    def close(self) -> None:
        self._stop.set()
        self._thread.join()


class _Driver:
    def __init__(
        self, load: Load, server: AggregatorProcess, operator: Operator, watch: _Watch
    ) -> None:
        self._load, self._server, self._operator, self._watch = load, server, operator, watch
        self._space = read_info(tiny_extractor(load.features)).space
        self._rng = np.random.default_rng(0)
        self._meter = Meter()
        self._members: list[MemoryMember] = []
        self._linked: dict[MemoryMember, LightDevice] = {}

    async def run(self) -> dict[str, Any]:
        seconds = max(_SECONDS, _SECONDS_A_DEVICE * self._load.devices)
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
            self._group = group
            figures = await self._measure()
            for device in self._linked.values():
                device.client.stop()
        return figures

    async def _measure(self) -> dict[str, Any]:
        load = self._load
        invitation = self._operator.invite()
        code = JoinCode.parse(invitation)
        authority = await fetch_authority(code, self._meter) if code.authority else b""
        self._members = [
            MemoryMember(invitation, authority, willing=bool(load.rounds))
            for _ in range(load.devices)
        ]
        times: dict[str, float] = {}
        if not load.sync_only:
            times["join"], _ = await self._timed(self._each(self._join, _AT_ONCE))
        spent = np.sum([await self._task(task) for task in range(load.tasks)], axis=0)
        (sharing, sharing_cpu), (making, making_cpu), (pulling, pulling_cpu) = spent.tolist()
        cpu = making_cpu / load.rounds if load.rounds else sharing_cpu + making_cpu + pulling_cpu
        figures: dict[str, Any] = {"devices": load.devices}
        times |= {"contribute": sharing, "head": making, "pull": pulling}
        if load.restart:
            times["restart"], _ = await self._timed(asyncio.to_thread(self._restart))
        if load.restart and not load.sync_only:
            times["reconnect"], _ = await self._timed(self._each(self._until_online, _AT_ONCE))
        with self._operator.database.snapshot() as db:
            stored = sum(about["samples"] for about in status.read(db).classes.values())
        self._watch.sample()
        acknowledged = sum(member.outbox.acknowledged_views for member in self._members)
        figures |= {
            "lost_updates": (acknowledged - stored) // FLOOR,
            "aggregator_peak_rss_mib": round(self._watch.peak / 2**20, 1),
            "aggregator_cpu_ms_per_update": round(1e3 * cpu / load.devices / load.tasks, 3),
            "health_slowest_ms": round(1e3 * self._watch.slowest, 1),
            "store_mib": round(
                sum(f.stat().st_size for f in self._server.state.iterdir()) / 2**20, 1
            ),
        }
        return figures | {f"{name}_seconds": round(value, 2) for name, value in times.items()}

    async def _join(self, member: MemoryMember) -> None:
        device = self._linked[member] = LightDevice(member, self._meter)
        self._group.create_task(device.client.run())
        await device.reach(Goal.EXTRACTOR)  # It needs none, so that is reached with the welcome.

    async def _reach(self, member: MemoryMember, goal: Goal) -> None:
        if self._load.sync_only:
            await visit(member, self._meter, goal)
        else:
            await self._linked[member].reach(goal)

    async def _until_online(self, member: MemoryMember) -> None:
        """Wait until a device is online, only watching: a request would cut its back-off short."""
        while not self._linked[member].client.online:
            await asyncio.sleep(0.05)

    async def _task(self, task: int) -> list[tuple[float, float]]:
        """Run a task.

        Return the wall and aggregator CPU seconds for contributing, making the head and pulling.
        """
        load = self._load
        centres = self._rng.normal(size=(load.classes, load.features))
        numbers = {member: number for number, member in enumerate(self._members)}
        at_once = _AT_ONCE if load.sync_only else load.devices

        async def contribute(member: MemoryMember) -> None:
            for own in range(numbers[member] % load.classes, load.classes, load.devices):
                mean = transform(
                    centres[own] + self._rng.normal(size=(1, load.features)) / 2, "sqrt-l2"
                )
                group_id = secrets.token_bytes(SHORT_ID_BYTES)
                groups = Groups(f"{task}-{own}", (group_id,), (FLOOR,), Array.of(0.9 * mean, 8))
                entry = Contribute(secrets.token_bytes(16), self._space, (groups,))
                member.outbox.unsent.append(entry)
            await self._reach(member, Goal.SHARE)

        def make_head() -> None:
            self._operator.close_task()
            self._operator.await_head(_SECONDS)

        return [
            await self._timed(self._each(contribute, at_once)),
            await self._timed(asyncio.to_thread(make_head)),
            await self._timed(self._each(lambda member: self._reach(member, Goal.SYNC), at_once)),
        ]

    def _restart(self) -> None:
        with self._watch.paused:
            self._server.kill()
            self._server.start()

    async def _each(self, work: Callable[[MemoryMember], Awaitable[object]], at_once: int) -> None:
        queue = iter(self._members)

        async def take_turns() -> None:
            for member in queue:
                await work(member)

        await asyncio.gather(*(take_turns() for _ in range(at_once)))

    async def _timed(self, work: Awaitable[object]) -> tuple[float, float]:
        def cpu() -> float:
            return float(sum(psutil.Process(self._server.process.pid).cpu_times()[:2]))

        started, used = time.monotonic(), cpu()
        await work
        return time.monotonic() - started, cpu() - used
