"""`Device`, the SDK's main class."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.providers import Provider
from fcil_edge.predicting import Predicting
from fcil_edge.storage.extractor_cache import ExtractorCache, ExtractorSource
from fcil_edge.storage.store import DeviceStore
from fcil_edge.sync import greeting, leaving
from fcil_edge.sync.budget import Account, Budget
from fcil_edge.sync.consent import Consent, use_helper
from fcil_edge.sync.events import Goal
from fcil_edge.sync.rounds import NetworkTrainer, RoundAnswerer
from fcil_edge.sync.session import Preferences
from fcil_edge.sync.stored_member import StoredMember
from fcil_edge.sync.stored_outbox import SendingChoices, StoredOutbox
from fcil_edge.sync.worker import Worker
from fcil_edge.teaching import arguments, calibration, progress, vector_space
from fcil_edge.teaching.calls import EXTRACTOR_SECONDS, Images, Labels, TeachingCalls
from fcil_edge.teaching.frames import FrameSource
from fcil_edge.teaching.live_classifier import LiveClassifier
from fcil_edge.teaching.results import Calibrated, Left, Synced
from fcil_edge.teaching.teacher import Teacher
from fcil_learning.predicting.classifier import Classifier
from fcil_proto.errors import InputError, SyncError
from fcil_proto.head import Head
from fcil_proto.messages import NETWORK_TRAINING
from fcil_proto.meter import Meter, Traffic
from fcil_proto.vectors import vector_space_id

JOIN_VARIABLE = "FCIL_JOIN"
HELPER_VARIABLE = "FCIL_HELPER"
FLOOR = 5
_REPAIR_SECONDS = 10
"""How long a prediction waits for a damaged extractor to be fetched again."""
_ASKING_SECONDS = 10
"""How long the first plain vectors wait for the fleet to confirm their space and length."""


class Device(TeachingCalls, Predicting):
    """One member of a fleet, kept in the folder `state`. Any thread may call any method.

    Args:
        state: The folder, which is made if need be. One `Device` owns it at a time.
        join: A code from `aggregator invite`, needed once. The default is `FCIL_JOIN`.
        extractor: A file, an `Extractor` or a list of them, to use instead of downloading the
            fleet's extractor. A file is copied into the folder. A list is for both sides of an
            upgrade.
        space: For a fleet of plain vectors, the name of their embedding. The folder remembers it.
        address: The aggregator's new HOST:PORT.
        name: The name under which the operator sees this device. The folder remembers it.
        threads: The number of threads for inference.
        provider: What runs the extractor: "cpu", "openvino", "openvino-bfloat16" or "cuda".
            OpenVINO needs the extra of that name, and CUDA needs an fp16 or float32 file as
            `extractor`.
        floor: The fewest views in a shared group.
        helper: In a masked fleet, a code from `aggregator helper invite`, needed once. The default
            is `FCIL_HELPER`, and "" is none. A device with one shares nothing unmasked.
        epsilon: Share only in a fleet whose ε is at most this. The folder remembers it.
        allow: A method, "masked" or "floor", or a list of them: what the device agrees to, although
            that reveals more than the terms under which it joined.
        rounds: If False, the device shares group means, but no updates and no scores.
        background: If False, the device connects only during `share`, `sync` and a download.
        pace: The fewest seconds between heads that are fetched in the background.
        budget: A limit on the bytes that the device sends and receives. A device with a budget
            takes no part in rounds.
        on_head: A function that is called with the class names after each new head, on a thread of
            its own, one call at a time. It may call the device. `sync` waits up to a second for it.
        trainer: An object with a `train` method, for whole-network training.

    Raises:
        InputError: An argument cannot be used.
        StateError: The folder is in use, cannot be written, is damaged or is too new.
        ExtractorError: `extractor` cannot be read, or fails its probe.
    """

    def __init__(
        self,
        state: str | os.PathLike[str],
        join: str | None = None,
        *,
        extractor: ExtractorSource | Sequence[ExtractorSource] | None = None,
        space: str | None = None,
        address: str | None = None,
        name: str = "",
        threads: int = 1,
        provider: Provider = "cpu",
        floor: int = FLOOR,
        helper: str | None = None,
        epsilon: float | None = None,
        allow: str | Iterable[str] = (),
        rounds: bool = True,
        background: bool = True,
        pace: float = 60.0,
        budget: Budget | None = None,
        on_head: Callable[[list[str]], object] | None = None,
        trainer: NetworkTrainer | None = None,
    ) -> None:
        self._floor = arguments.whole_number("floor", floor, 1, 10_000)
        join = arguments.optional("join", join, str, "text") or os.environ.get(JOIN_VARIABLE)
        if arguments.optional("helper", helper, str, "text") is None:
            helper = os.environ.get(HELPER_VARIABLE)
        arguments.optional("address", address, str, "text")
        arguments.optional("budget", budget, Budget, "a Budget")
        arguments.optional("on_head", on_head, Callable, "a function")
        arguments.optional("trainer", trainer, NetworkTrainer, "an object with a `train` method")
        sends_scores = arguments.flag("rounds", rounds)
        rounds = sends_scores and budget is None
        consent = Consent.of(allow, epsilon, rounds=rounds)
        background = arguments.flag("background", background)
        features = (NETWORK_TRAINING,) if trainer is not None and budget is None else ()
        name = arguments.device_name(name)
        wanted = Preferences(arguments.seconds("pace", pace), features)
        sources = arguments.extractor_sources(extractor)
        runtime = arguments.runtime(threads, provider)
        vectors = None if space is None else vector_space_id(space)
        self._store = store = DeviceStore(arguments.path("state", state).absolute())
        try:
            if sources and (vectors or store.fleet.is_for_vectors):
                raise InputError("A device for plain vectors has a `space`, and no `extractor`.")
            if vectors:
                vector_space.use_space(store, vectors)
            identity = greeting.with_code(store.identity, join, address)
            store.save_identity(consent.pinned(replace(identity, name=name or identity.name)))
            use_helper(store, helper)
            self._extractors = extractors = ExtractorCache(store, *runtime)
            self._classifier = classifier = LiveClassifier(store)
            self._provision(sources)
            self._teacher = Teacher(store, extractors, classifier, self._notify_taught)
            self._rounds = RoundAnswerer(store, self._floor, on_heads=rounds, trainer=trainer)
            choices = SendingChoices(self._floor, rounds, sends_scores)
            outbox = StoredOutbox(store, classifier, self._teacher.released, choices)
            member = StoredMember(store, extractors, classifier, outbox, self._rounds, consent)
            self._meter = Account(budget, store) if budget else Meter()
            self._member, self._leaving = member, threading.Lock()
            self._new_worker = partial(
                Worker, member, self._rounds, wanted, self._meter, on_head, background=background
            )
            self._worker = self._new_worker()
        except BaseException:
            store.close()
            raise

    def _provision(self, sources: list[ExtractorSource]) -> None:
        store, spaces = self._store, list(map(self._extractors.provision, sources))
        has_fleets_space = store.head or (store.fleet.plan and store.fleet.plan.spaces)
        if spaces and spaces[0] != store.fleet.space and not has_fleets_space:
            with store.changing_predictions():
                store.save_fleet(replace(store.fleet, space=spaces[0]))

    def _notify_taught(self) -> None:
        self._worker.notify_taught()

    def _rows(
        self, features: Any, labels: Labels, timeout: float | None, paired: Any = None
    ) -> FrameSource:
        store = self._store
        if not store.fleet.is_for_vectors:
            return self._teacher.features(self.extractor(timeout), features, labels, paired)
        limit = arguments.time_limit(timeout)
        if store.fleet.vector_length is None and store.identity.next_code:
            wait = _ASKING_SECONDS if limit is None else min(limit, _ASKING_SECONDS)
            with contextlib.suppress(SyncError):  # Then the first rows set the length.
                self._live_worker().wait_for(Goal.EXTRACTOR, wait)
        return self._teacher.vectors(features, labels)

    # Unknown images

    def calibrate(
        self,
        images: Images,
        rate: float = 0.05,
        *,
        region: Sequence[float] | None = None,
        bgr: bool = False,
    ) -> Calibrated:
        """Set the limit past which an image is `unknown` here. Nothing is learned or sent.

        The limit is stored, and holds until the next call or a change of extractor.

        Args:
            images: Images of known classes, as this site sees them, and not learned. They need no
                labels.
            rate: The share of such images that may be unknown. It is from 0.001 to 0.5, and takes
                at least 1 / `rate` - 1 images.
            region: The part of each image to use, as in `predict`.
            bgr: Whether arrays are in OpenCV's BGR order, not RGB.

        Returns:
            How many of the images were unknown before, and how many are now.

        Raises:
            NoClassesError: No class is known yet.
            ImageError: An image cannot be read.
            InputError: An argument cannot be used, or there are too few images.
        """
        sources = arguments.images(images, region, bgr)
        current = self._head_with_classes()
        features = self._extractor_of(current[0]).stream(sources)
        return calibration.calibrate(self._store, self._classifier, current, features, rate)

    def calibrate_features(self, features: Any, rate: float = 0.05) -> Calibrated:
        """Set the limit past which an image is `unknown` here, from features and not images.

        `features` are rows [N, dim] that the fleet's extractor made, or plain vectors, of known
        classes. `rate` is the share of such rows that may be unknown. The result, a `Calibrated`,
        says how many were unknown before, and how many are now. The limit is stored, as by
        `calibrate`.

        Raises:
            NoClassesError: No class is known yet.
            InputError: An argument cannot be used, or there are too few rows.
        """
        current = self._head_with_classes()
        rows = self._checked_rows(features, *current)
        return calibration.calibrate(self._store, self._classifier, current, rows, rate)

    # Syncing

    def share(self, timeout: float | None = 60) -> Synced:
        """Wait until the aggregator has stored all that can be shared, but not for a head.

        `timeout` is in seconds, or None for no limit. The result, a `Synced`, says where this
        device's images are. The errors are as in `sync`: `SyncError`, `ExtractorError` and
        `InputError`.
        """
        self._live_worker().wait_for(Goal.SHARE, arguments.time_limit(timeout))
        return self.counts

    def sync(self, timeout: float | None = 60) -> Synced:
        """Share, then wait for the aggregator to decide on that task, and fetch the head in force.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Returns:
            Where this device's images are, and which of them that head lacks and why.

        Raises:
            SyncError: The time ran out, the aggregator refused, or the budget is spent. Nothing is
                lost.
            ExtractorError: The device has no extractor that its fleet accepts.
            InputError: The device has joined no fleet.
        """
        self._live_worker().wait_for(Goal.SYNC, arguments.time_limit(timeout))
        return self.counts

    def leave(self, withdraw: bool = False, *, timeout: float | None = 60) -> Left:
        """Leave the fleet, keeping all that was taught here, but not the fleet's head.

        Open the folder again with a join code to bring what was taught to another fleet of the same
        space.

        Args:
            withdraw: Whether first to take all that this device shared out of the fleet's heads.
            timeout: The most seconds to wait for the fleet to take withdrawals and corrections, or
                None for no limit.

        Returns:
            What the fleet keeps, and what was withdrawn.

        Raises:
            SyncError: Only with `withdraw`: the fleet did not answer in time, or refused. The
                device is still a member, and its next link offers its groups again.
            InputError: The device has joined no fleet.
        """
        withdraw, limit = arguments.flag("withdraw", withdraw), arguments.time_limit(timeout)
        with self._leaving:
            worker = self._live_worker()
            if not self.has_fleet:
                raise InputError("This device has joined no fleet, so it has none to leave.")
            try:
                return leaving.leave(self._store, self._member, worker, withdraw, limit)
            finally:
                self._classifier.invalidate()
                if self._store.is_open:
                    self._worker = self._new_worker()

    def _live_worker(self) -> Worker:
        self._store.check_open()
        return self._worker

    # State

    def extractor(self, timeout: float | None = EXTRACTOR_SECONDS) -> Extractor:
        """Return the `Extractor` in use. If the device has none that works, it is fetched first.

        Args:
            timeout: The most seconds to wait for the download, or None for no limit.

        Raises:
            SyncError: The extractor could not be fetched within `timeout` seconds.
            ExtractorError: The extractor does not work here, or the device is for plain vectors.
        """
        limit = arguments.time_limit(timeout)
        if self._must_fetch_extractor():
            self._worker.wait_for(Goal.EXTRACTOR, limit)
        return self._extractors.load(self._store.fleet.space or "")

    def _must_fetch_extractor(self) -> bool:
        self._store.check_open()
        if self._store.fleet.is_for_vectors:
            return False
        space = self._store.fleet.space
        return space is None or (self.has_fleet and self._extractors.find(space) is None)

    def _extractor_of(self, space: str) -> Extractor:
        if extractor := self._extractors.find(space):
            return extractor
        self.extractor(_REPAIR_SECONDS)
        return self._extractors.load(space)

    def _own_head(self) -> tuple[str, Classifier]:
        return self._classifier.current()

    @property
    def counts(self) -> Synced:
        """Where this device's images are now, in the form that `sync` returns."""
        return progress.synced(self._store)

    @property
    def name(self) -> str:
        """The name under which the operator sees this device."""
        return self._store.identity.name

    @property
    def has_extractor(self) -> bool:
        """Whether the device can take images now, with nothing to fetch first."""
        return self._extractors.find(self._store.fleet.space) is not None

    @property
    def floor(self) -> int:
        """The fewest views in a group that this device shares."""
        return self._floor

    @property
    def is_masked(self) -> bool:
        """Whether the device has a helper code, and so shares only masked pieces."""
        return self._store.identity.helper is not None

    @property
    def epsilon(self) -> float | None:
        """The ε under which the device shares, or None if it has agreed to share with no noise."""
        return self._store.identity.strictest_epsilon

    @property
    def has_fleet(self) -> bool:
        """Whether the device has been given a join code, now or earlier."""
        return self._store.identity.next_code is not None

    @property
    def head(self) -> Head | None:
        """The fleet's head, as this device has it."""
        return self._store.head

    @property
    def cpu_seconds(self) -> float:
        """The CPU time of the device's own threads, in syncing and in rounds."""
        return self._worker.cpu_seconds + self._rounds.cpu_seconds

    @property
    def online(self) -> bool:
        """Whether the aggregator has admitted a link that is still up."""
        return self._worker.online

    @property
    def traffic(self) -> Traffic:
        """The bytes that have been sent and received on the socket since the device was opened."""
        return self._meter.traffic()

    def close(self, timeout: float | None = 5) -> None:
        """Close the device, waiting at most `timeout` seconds for its background work to stop.

        A `timeout` of None sets no limit. All that was learned is on disk, and is shared when the
        folder is next opened. Leaving a `with` block calls this method.
        """
        limit = arguments.time_limit(timeout)
        self._is_closed = True
        if not self._store.is_forked:
            self._worker.close(limit)
            self._store.close()
