"""Some of a simulation's devices, in this process or in a Ray actor."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from threadpoolctl import threadpool_limits

from fcil_edge.device import Device
from fcil_edge.inference.extractor import Extractor
from fcil_edge.teaching.results import LearnError, Progress
from fcil_fleet.testing.links import LinkProfile
from fcil_fleet.testing.loop_thread import LoopThread
from fcil_fleet.testing.proxy import FaultyProxy
from fcil_proto.arrays import Floats
from fcil_proto.files import raise_descriptor_limit
from fcil_proto.joincode import JoinCode, host_and_port
from fcil_proto.meter import Traffic

_SECONDS = 3600


@dataclass(frozen=True)
class TaskFeatures:
    """One device's images of a task, as features."""

    features: Floats
    labels: list[str]
    paired: Floats | None


@dataclass(frozen=True)
class DeviceUsage:
    traffic: Traffic
    cpu_seconds: float


class DeviceGroup:
    """Some of a simulation's devices, which share a process.

    With `proxied`, each device's link can be cut; with `throttle`, it is really slowed too.
    """

    def __init__(
        self,
        numbers: list[int],
        code: str,
        extractors: list[bytes],
        floor: int,
        proxied: bool,
        throttle: LinkProfile | None,
        space: str | None,
        helper_codes: Sequence[str],
    ) -> None:
        self._devices: dict[int, Device] = {}
        self._proxies: dict[int, FaultyProxy] = {}
        self._learning = dict.fromkeys(numbers, 0.0)
        self._absent: Collection[int] = ()
        raise_descriptor_limit()
        with contextlib.ExitStack() as stack:
            # One thread each makes the sums, and so the results, the same on any machine's cores.
            stack.enter_context(threadpool_limits(1))
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fcil-")))
            loop = stack.enter_context(contextlib.closing(LoopThread("fcil-proxys")))
            self._pool = stack.enter_context(ThreadPoolExecutor(len(numbers) if throttle else 2))
            loaded = [Extractor(content) for content in extractors]
            for number in numbers:
                address = None
                if proxied:
                    proxy = FaultyProxy(loop, host_and_port(JoinCode.parse(code).url))
                    self._proxies[number] = stack.enter_context(contextlib.closing(proxy))
                    address = proxy.address
                self._devices[number] = stack.enter_context(
                    Device(
                        folder / str(number),
                        code,
                        extractor=loaded,
                        space=space,
                        address=address,
                        name=f"device-{number:06d}",
                        floor=floor,
                        helper=helper_codes[number],
                        pace=float("inf"),
                    )
                )
            self.sync()
            for proxy in self._proxies.values():
                proxy.set("cut" if throttle else "up")
                proxy.profile = throttle
                proxy.set("up")
            if throttle:
                self.sync()
            self._stack = stack.pop_all()

    def set_absent(self, absent: Collection[int]) -> None:
        self._absent = absent
        for number, proxy in self._proxies.items():
            proxy.set("cut" if number in absent else "up")

    def learn(self, given: dict[int, TaskFeatures]) -> None:
        """Have each device learn its features, and share them if it is linked."""

        def learn(number: int, device: Device) -> None:
            if own := given.get(number):
                started = time.thread_time()
                # Data sets hold the odd image twice, as two classes. The first one counts.
                with contextlib.suppress(LearnError):
                    device.learn_features(own.features, own.labels, paired=own.paired)
                self._learning[number] += time.thread_time() - started
            if number not in self._absent:
                device.share(_SECONDS)

        self._each(learn)

    def sync(self) -> None:
        self._each(lambda number, device: number in self._absent or device.sync(_SECONDS))

    def spaces(self) -> dict[int, str]:
        return {number: device.extractor().info.space for number, device in self._devices.items()}

    def usage(self) -> dict[int, DeviceUsage]:
        return {
            number: DeviceUsage(device.traffic, device.cpu_seconds + self._learning[number])
            for number, device in self._devices.items()
        }

    def progress(self) -> dict[int, dict[str, Progress]]:
        return {number: device.progress() for number, device in self._devices.items()}

    def _each(self, work: Callable[[int, Device], object]) -> None:
        list(self._pool.map(work, self._devices, self._devices.values()))

    def close(self) -> None:
        self._stack.close()
