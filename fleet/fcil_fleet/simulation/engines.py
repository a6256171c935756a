"""Where a simulation's work runs: in this process, in child processes, or on a Ray cluster."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.images import ImageSource
from fcil_edge.storage.database import throwaway_state
from fcil_fleet.simulation.device_group import DeviceGroup
from fcil_fleet.simulation.worker_process import WorkerProcess
from fcil_proto.arrays import Floats

_IMAGES_FOR_A_PROCESS = 5000
"""The images that justify a process.

Devices take several times as long to learn this many as a process takes to start.
"""
_MOST_PROCESSES = 8
"""The most child processes.

Past this the one aggregator sets the pace, and more would only take memory.
"""


class Local:
    """The engine that runs devices in this process, and the base of the other engines."""

    host = "127.0.0.1"
    """The address at which the devices can reach this process."""
    workers = 1

    def for_run(self, images: int) -> AbstractContextManager["Local"]:
        """Return the engine for one run's devices, which are to learn this many images in all."""
        workers = min(_usable_cores(), images // _IMAGES_FOR_A_PROCESS, _MOST_PROCESSES)
        # A frozen app's executable is no Python interpreter.
        if workers < 2 or not sys.executable or getattr(sys, "frozen", False):
            return contextlib.nullcontext(self)
        return contextlib.closing(Processes(workers))

    def embed(self, file: Path, batches: list[list[ImageSource]]) -> Iterable[Floats]:
        return map(Extractor(file, _usable_cores()).embed, batches) if batches else []

    def device_group(self, *arguments: Any) -> Any:
        return _throwaway_group(*arguments)

    def call(
        self, groups: Sequence[Any], method: str, arguments: Sequence[tuple[Any, ...]]
    ) -> list[Any]:
        return [getattr(group, method)(*own) for group, own in zip(groups, arguments, strict=True)]


class Processes(Local):
    """An engine for one run, in child processes.

    Each group of devices has a process, since threads would share one GIL.
    """

    def __init__(self, workers: int) -> None:
        self.workers = workers
        with contextlib.ExitStack() as stack:
            self._unused = [
                stack.enter_context(contextlib.closing(WorkerProcess(_throwaway_group)))
                for _ in range(workers)
            ]
            self._stack = stack.pop_all()

    def device_group(self, *arguments: Any) -> Any:
        process = self._unused.pop()
        process.make(*arguments)
        return process

    def call(
        self, groups: Sequence[Any], method: str, arguments: Sequence[tuple[Any, ...]]
    ) -> list[Any]:
        if method == "close":  # It must not wait behind a call that was interrupted.
            return [group.close() for group in groups]
        for group, own in zip(groups, arguments, strict=True):
            group.begin(method, *own)
        return [group.result() for group in groups]

    def close(self) -> None:
        self._stack.close()


class Ray(Local):
    """An engine on a Ray cluster. Images travel as bytes, so it needs fcil but not the data."""

    def __init__(self, ray: Any, *, is_local: bool) -> None:
        self._ray = ray
        self.host = "127.0.0.1" if is_local else ray.util.get_node_ip_address()
        self.workers = max(1, int(ray.cluster_resources().get("CPU", 1)))

    def for_run(self, images: int) -> AbstractContextManager[Local]:
        return contextlib.nullcontext(self)

    def embed(self, file: Path, batches: list[list[ImageSource]]) -> Iterable[Floats]:
        model, task = self._ray.put(file.read_bytes()), self._ray.remote(_embed)
        for start in range(0, len(batches), 2 * self.workers):
            wave = [
                [image.read_bytes() if isinstance(image, Path) else image for image in batch]
                for batch in batches[start : start + 2 * self.workers]
            ]
            yield from self._ray.get([task.remote(model, batch) for batch in wave])

    def device_group(self, *arguments: Any) -> Any:
        actor = self._ray.remote(DeviceGroup).options(num_cpus=0, scheduling_strategy="SPREAD")
        return actor.remote(*arguments)

    def call(
        self, groups: Sequence[Any], method: str, arguments: Sequence[tuple[Any, ...]]
    ) -> list[Any]:
        calls = zip(groups, arguments, strict=True)
        return list(self._ray.get([getattr(group, method).remote(*own) for group, own in calls]))


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _throwaway_group(*arguments: Any) -> DeviceGroup:
    with throwaway_state():
        return DeviceGroup(*arguments)


def _embed(model: bytes, images: list[ImageSource]) -> Floats:
    return Extractor(model).embed(images)


@contextlib.contextmanager
def engine(ray_address: str | None) -> Iterator[Local]:
    """Give the engine to run on, for the length of the block.

    `ray_address` is a cluster's, "local" to start one on loopback, or None for no Ray.
    """
    if ray_address is None:
        yield Local()
        return
    is_local = ray_address == "local"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if is_local:  # Read at import. Without it, Ray serves on every interface.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    ray.init(ray_address, logging_level=logging.ERROR, include_dashboard=False)
    try:
        yield Ray(ray, is_local=is_local)
    finally:
        ray.shutdown()
