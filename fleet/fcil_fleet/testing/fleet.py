"""`Fleet`: a real aggregator and real devices, on loopback, for tests."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from fcil_aggregator.admin.status import FleetStatus
from fcil_edge.device import Device
from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.images import Pixels
from fcil_edge.sync.rounds import NetworkTrainer
from fcil_fleet.testing.in_process import InProcessAggregator, InProcessHelper, is_masked
from fcil_fleet.testing.links import LinkProfile
from fcil_fleet.testing.loop_thread import LoopThread
from fcil_fleet.testing.proxy import FaultyProxy
from fcil_fleet.testing.tiny import tiny_extractor, tiny_images
from fcil_proto.errors import InputError

_EAGER = {"task_quiet": 0.05, "task_spacing": 0.05}
_PUBLIC_IMAGES = 500


class Fleet:
    """A real aggregator and real devices on loopback. Leaving `with` deletes all their state.

    Args:
        devices: How many devices to start with. `fleet[0]` is the first.
        extractor: An extractor file, "tiny" for the built-in one, or None for a fleet that has none
            yet.
        features: The length of the vectors, for a fleet of plain vectors.
        space: The name of those vectors' embedding.
        method: The name of the method by which heads are learned.
        privacy: "floor" or "masked". A masked fleet runs a real helper too, which approves any
            terms.
        epsilon: The ε of a masked fleet. No seed repeats its noise.
        public: With an ε, a folder of public images or a .npy file of their features. The tiny
            extractor needs none.
        seed: The seed of the made-up images and of the aggregator.
        link: A link such as "lte-m", to which every device is really throttled.
        trainers: A trainer for each of the first devices, for whole-network training.
        settings: The aggregator's settings.
        timeout: The seconds that each wait may take.
        **device_options: Options for every `Device`.

    Attributes:
        devices: The real `Device` objects.
        operator: The operator's commands as methods, such as `invite()`.
        state: The aggregator's state folder.
        wires: The relay on each device's link. `wires[n].bytes` counts what it has carried.
        helper: The helper of a masked fleet.
    """

    def __init__(
        self,
        devices: int = 3,
        *,
        extractor: Path | str | Literal["tiny"] | None = "tiny",
        features: int | None = None,
        space: str | None = None,
        method: str | None = None,
        privacy: Literal["floor", "masked"] | None = None,
        epsilon: float | None = None,
        public: Path | str | None = None,
        seed: int = 0,
        link: LinkProfile | str | None = None,
        trainers: Sequence[NetworkTrainer] = (),
        settings: dict[str, Any] | None = None,
        timeout: float = 60,
        **device_options: Any,
    ) -> None:
        self.devices: list[Device] = []
        self.wires: list[FaultyProxy] = []
        self._options: list[dict[str, Any]] = []
        self._link = LinkProfile.parse(link) if isinstance(link, str) else link
        self._rng, self._timeout = np.random.default_rng(seed), timeout
        self._in_task = False
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fcil-")))
            self.state = self.folder / "aggregator"
            vectors = {"features": features, "space": space or (features and "vectors")}
            settings = vectors | (settings or {})
            if extractor == "tiny" and settings["features"]:
                extractor = None
            elif extractor == "tiny":
                extractor = self.folder / "tiny.onnx"
                extractor.write_bytes(tiny_extractor())
            self.extractor_file = Path(extractor) if extractor else None
            given = {"extractor": extractor and str(extractor), "method": method, "seed": seed}
            self.helper: InProcessHelper | None = None
            if is_masked(privacy, epsilon):
                self.helper = InProcessHelper(self.folder / "helper")
                stack.callback(self.helper.close)
                if epsilon and not public and extractor == self.folder / "tiny.onnx":
                    public = self._made_up_public_images()
                given |= self.helper.settings(epsilon, Path(public) if public else None)
            self._host = InProcessAggregator(self.state, _EAGER | given | settings)
            stack.callback(self._host.close)
            self.operator = self._host.operator
            self._loop = stack.enter_context(contextlib.closing(LoopThread("fcil-wires")))
            stack.callback(self._close_devices)
            shared = Extractor(self.extractor_file) if self.extractor_file else None
            self._defaults = {"extractor": shared, "space": settings["space"], "pace": 0}
            self._defaults |= device_options
            for index in range(devices):
                self.add_device(**({"trainer": trainers[index]} if index < len(trainers) else {}))
            self._stack = stack.pop_all()

    def _made_up_public_images(self) -> Path:
        rng, file = self._rng.spawn(1)[0], self.folder / "public.npy"
        images = [tiny_images(f"public {n}", 1, rng)[0] for n in range(_PUBLIC_IMAGES)]
        np.save(file, Extractor(tiny_extractor()).embed(images))
        return file

    def add_device(self, **options: Any) -> Device:
        """Add a device that has joined the fleet and is up to date, and return it.

        `options` go to its `Device`, and override the fleet's `device_options`. `extractor=None`
        makes the device download the extractor file.
        """
        index, wire = len(self.devices), FaultyProxy(self._loop, self._host.target)
        self.wires.append(wire)
        own: dict[str, Any] = {"name": f"device-{index}", "helper": ""}
        if self.helper:
            (own["helper"],) = self.helper.store.invite(own["name"])
        self._options.append(own | self._defaults | options)
        self.devices.append(self._open(index, self.operator.invite(wire.address, uses=1)))
        if self._host.is_serving:
            self.devices[index].sync(self._timeout)
        wire.profile = self._link
        return self.devices[index]

    def _open(self, index: int, join: str | None = None) -> Device:
        return Device(self.device_state(index), join, **self._options[index])

    def device_state(self, device: int) -> Path:
        """Return the state folder of the device whose index is `device`."""
        return self.folder / f"device-{device}"

    def __getitem__(self, device: int) -> Device:
        return self.devices[device]

    def __len__(self) -> int:
        return len(self.devices)

    # Learning

    def images(self, label: str, count: int = 10) -> list[Pixels]:
        """Make up `count` new images of the class `label`, and return them as uint8 arrays.

        The tiny extractor tells them from the images of any other class.
        """
        return tiny_images(label, count, self._rng)

    def image(self, label: str) -> Pixels:
        """Make up one new image of the class `label`, and return it as a uint8 array."""
        return self.images(label, 1)[0]

    def teach(self, device: int, *labels: str, count: int = 10) -> None:
        """Have a device learn `count` made-up images of each class in `labels`, as one `task`.

        `device` is the device's index.
        """
        with self.task():
            for label in labels:
                self[device].learn(self.images(label, count), label)
                if self[device] in self._linked():
                    self[device].share(self._timeout)

    @contextlib.contextmanager
    def task(self) -> Iterator[None]:
        """Make one task of all that a `with` block learns, and give linked devices its head.

        A `task` inside another is part of the outer one. Raises `SyncError` if a linked device
        cannot share or sync within the fleet's `timeout`, and `MethodError` if the method fails to
        build the head.
        """
        if self._in_task:
            yield
            return
        self.operator.open_task()
        self._in_task = True
        try:
            yield
            for device in self._linked():
                device.share(self._timeout)
        finally:
            self._in_task = False
            self.operator.close_task()
        self._host.settle(self._timeout)
        for device in self._linked():
            device.sync(self._timeout)

    def sync(self) -> None:
        """Have linked devices share what they hold, and bring them the head that follows.

        That head also has any edit of the operator's. The errors are as in `task`.
        """
        with self.task():
            pass

    def upgrade(self, extractor: Path | str) -> None:
        """Offer the fleet a new extractor file, as `aggregator upgrade` does.

        `extractor` is the file's path. On return, linked devices have the new extractor.
        """
        self.operator.upgrade(Path(extractor))
        self.sync()

    def _linked(self) -> list[Device]:
        if not self._host.is_serving:
            return []
        revoked = self._host.revoked_names()
        return [
            device
            for device, wire, options in zip(self.devices, self.wires, self._options, strict=True)
            if wire.state == "up" and options["name"] not in revoked and device.has_fleet
        ]

    def status(self) -> FleetStatus:
        """Return what `aggregator status` shows, as a `FleetStatus`."""
        return self._host.status()

    # Faults

    def cut(self, device: int, *, silently: bool = False) -> None:
        """Take down the link of the device whose index is `device`, until `restore`.

        A link that is cut `silently` is half open: neither side is told.
        """
        self.wires[device].set("frozen" if silently else "cut")

    def restore(self, device: int) -> None:
        """Bring back the link of the device whose index is `device`, after `cut`."""
        self.wires[device].set("up")

    def restart_device(self, device: int, join: str | None = None, **options: Any) -> Device:
        """Close a device, open its state again, and return the new `Device`.

        `device` is the device's index, and `options` override those that it had. After the device's
        `leave`, `join` is a code of this fleet or of another.
        """
        self.devices[device].close()
        self._options[device] |= options
        self.devices[device] = self._open(device, join)
        return self.devices[device]

    def stop_aggregator(self) -> None:
        """Stop the aggregator, and keep its state."""
        self._host.stop()

    def restart_aggregator(self) -> None:
        """Stop the aggregator if it is running, and start it again from its state."""
        self._host.stop()
        self._host.start()
        for wire in self.wires:
            wire.target = self._host.target

    def stop_helper(self) -> None:
        """Stop a masked fleet's helper, and keep its state.

        Raises `InputError` if the fleet is not masked.
        """
        self._live_helper().stop()

    def restart_helper(self) -> None:
        """Stop a masked fleet's helper if it is running, and start it again from its state.

        Raises `InputError` if the fleet is not masked.
        """
        self._live_helper().stop()
        self._live_helper().start()

    def _live_helper(self) -> InProcessHelper:
        if self.helper is None:
            raise InputError('Only a Fleet with privacy="masked" has a helper.')
        return self.helper

    def _close_devices(self) -> None:
        for device in self.devices:
            device.close()
        for wire in self.wires:
            wire.close()

    def close(self) -> None:
        """Stop everything, and delete all state."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
