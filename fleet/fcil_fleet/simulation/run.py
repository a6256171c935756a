"""Running a scenario on real devices and a real aggregator, over loopback websockets."""

import contextlib
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from fcil_edge.device import FLOOR, Device
from fcil_fleet.simulation import scoring
from fcil_fleet.simulation.conditions import Lessons, chosen
from fcil_fleet.simulation.device_group import DeviceUsage, TaskFeatures
from fcil_fleet.simulation.engines import Local
from fcil_fleet.simulation.experiment import Experiment
from fcil_fleet.simulation.omissions import why_not_learned
from fcil_fleet.simulation.references import Labelled, reference_results
from fcil_fleet.simulation.results import (
    Download,
    Reference,
    SimulatedTask,
    SimulationResult,
    modelled_seconds,
)
from fcil_fleet.simulation.scenario_features import VECTORS, Report, ScenarioFeatures
from fcil_fleet.testing.in_process import InProcessAggregator, InProcessHelper, is_masked
from fcil_learning.evaluation.metrics import TaskScore, calibration_error
from fcil_learning.evaluation.scenario import dirichlet_split, site_split
from fcil_learning.masking import whitening
from fcil_learning.methods import method_named
from fcil_proto.arrays import Ints
from fcil_proto.errors import InputError
from fcil_proto.meter import Bytes

_SECONDS = 24 * 3600
_MOST_PUBLIC = 2000


def _public_rows(images: int, rng: np.random.Generator) -> Ints:
    """Choose the training images that are set aside for whitening, and that no device gets."""
    count = min(_MOST_PUBLIC, max(images // 10, 2 * whitening.LEAST_IMAGES))
    if 2 * count > images:
        raise InputError(f"--epsilon sets {count} training images aside, and there are {images}.")
    return rng.choice(images, count, replace=False)


def simulate(
    experiment: Experiment,
    engine: Local | None = None,
    report: Report = lambda stage, done, total: None,
    material: ScenarioFeatures | None = None,
    references: dict[str, Reference] | None = None,
) -> SimulationResult:
    """Run an experiment on a simulated fleet, and return its results.

    `references` are worked out unless given. Runs that differ only in method share them.
    """
    engine = engine or Local()
    material = material or ScenarioFeatures(experiment, engine, report)
    with contextlib.ExitStack() as stack:
        images = len(material.train_labels) * experiment.teaching.burst
        run = Run(experiment, material, stack.enter_context(engine.for_run(images)), stack)
        meanwhile = stack.enter_context(ThreadPoolExecutor(1, "fcil-references"))
        for task in range(len(material.tasks)):
            report(f"{experiment.method}, seed {experiment.seed}", task, len(material.tasks))
            run.run_task(task)
            # Not sooner: it is later tasks that leave a core idle, while their heads are built.
            if task == 0 and references is None:
                worked_out = meanwhile.submit(run.references)
        return replace(
            run.result(), references=worked_out.result() if references is None else references
        )


class Run:
    """One simulated fleet.

    An extra device learns nothing, and fetches the extractor and each head.
    """

    def __init__(
        self,
        experiment: Experiment,
        material: ScenarioFeatures,
        engine: Local,
        stack: contextlib.ExitStack,
    ) -> None:
        self._experiment, self._material, self._engine = experiment, material, engine
        stack.enter_context(threadpool_limits(1))
        self._rng = np.random.default_rng(experiment.seed)
        labels = [material.names[label] for label in material.train_labels]
        if sites := experiment.dataset.sites:
            owned = site_split(material.sites, sites)
        else:
            owned = dirichlet_split(labels, experiment.devices, experiment.alpha, self._rng)
        public = np.zeros(0, int)
        if experiment.epsilon is not None:
            public = _public_rows(len(labels), self._rng.spawn(1)[0])
            owned = [rows[~np.isin(rows, public)] for rows in owned]
        teaching, rng = experiment.teaching, self._rng.spawn(1)[0]
        clean, task_sizes = Lessons(owned, material.train_labels), list(map(len, material.tasks))
        self._owned, self._labels = teaching.lessons(clean, task_sizes, rng)
        self._is_dim = chosen(experiment.devices, teaching.dim_sites, rng)
        self._dim_tests = np.flatnonzero(chosen(len(material.test_labels), teaching.dim_sites, rng))
        is_slow = self._rng.permutation(experiment.devices) < experiment.slow * experiment.devices
        self._slowdowns = np.where(is_slow, experiment.slowdown, 1.0).tolist()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fcil-")))
        features = experiment.dataset.features
        space = VECTORS if features else None
        settings = {"method": experiment.method, "listen": f"{engine.host}:0"} | {
            "extractor": None if features else str(experiment.extractor),
            "features": features,
            "space": space,
        }
        helper_codes = [""] * experiment.devices
        if is_masked(experiment.privacy, experiment.epsilon):
            helper = stack.enter_context(contextlib.closing(InProcessHelper(folder / "helper")))
            file = folder / "public.npy"
            np.save(file, material.train[material.spaces[0]][public])
            settings |= helper.settings(experiment.epsilon, file if len(public) else None)
            helper_codes = helper.store.invite(count=experiment.devices)
        # On a really slow link, deadlines are as in production. Elsewhere none may bite.
        patient = (
            {}
            if experiment.throttle
            else {"heartbeat": 3600, "round_deadline": 3600, "rounds_time": 1e6}
        )
        fixed = {"seed": experiment.seed, "manual_tasks": True, "max_strangers": 10_000}
        self.host = InProcessAggregator(
            folder / "aggregator", patient | experiment.settings | settings | fixed
        )
        stack.callback(self.host.close)
        code = self.host.operator.invite()
        self._observer = stack.enter_context(
            Device(folder / "observer", code, space=space, helper="", background=False)
        )
        if not features:
            self._observer.extractor()
        self._first_download = self._downloaded()
        self._floor = floor = (
            experiment.floor or method_named(experiment.method).simulation_floor or FLOOR
        )
        files = [file.read_bytes() for file in material.files]
        proxied = experiment.throttle or experiment.dropout > 0
        throttle = experiment.link if experiment.throttle else None
        groups = min(engine.workers, experiment.devices)
        self._members = [list(range(n, experiment.devices, groups)) for n in range(groups)]
        self._groups = [
            engine.device_group(own, code, files, floor, proxied, throttle, space, helper_codes)
            for own in self._members
        ]
        stack.callback(self._call, "close")
        self._tasks: list[SimulatedTask] = []
        self._auroc: float | None = None
        self.cpu_seconds: list[float] = []
        """The mean CPU time of a device in each task, extraction apart."""

    def _call(self, method: str, *arguments: Any) -> dict[int, Any]:
        answers = self._engine.call(self._groups, method, [arguments] * len(self._groups))
        return {device: item for answer in answers for device, item in (answer or {}).items()}

    def _downloaded(self) -> Download:
        """Return all that the observer has fetched of extractor files so far."""
        traffic = self._observer.traffic
        moved = sum((traffic.by_kind.get(kind, Bytes()) for kind in ("fetch", "chunk")), Bytes())
        return Download(moved, traffic.messages.get("fetch", 0))

    def run_task(self, task: int) -> None:
        experiment, material, host = self._experiment, self._material, self.host
        first = sum(map(len, material.tasks[:task]))
        end = first + len(material.tasks[task])
        start: dict[int, DeviceUsage] = self._call("usage")
        absent = np.flatnonzero(self._rng.random(experiment.devices) < experiment.dropout)
        self._call("set_absent", set(absent.tolist()))
        if experiment.upgrade_to and task == experiment.upgrade_at:
            host.operator.upgrade(experiment.upgrade_to, refine=experiment.upgrade_refine)
            host.settle(_SECONDS)
        if len(material.files) > 1:
            self._call("sync")
        began, rounds = time.monotonic(), host.aggregator.round_counts.rounds
        images = self._learn(first, end)
        shared = self._call("usage")
        host.operator.close_task()
        host.settle(_SECONDS)
        trained, rounds = self._call("usage"), host.aggregator.round_counts.rounds - rounds
        self._call("sync")
        elapsed, pulled = time.monotonic() - began, self._call("usage")
        moved = [pulled[n].traffic.total - start[n].traffic.total for n in start]
        self.cpu_seconds.append(fmean(pulled[n].cpu_seconds - start[n].cpu_seconds for n in start))
        result = SimulatedTask(
            *self._score(task, end),
            fmean(count.up for count in moved),
            fmean(count.down for count in moved),
            max(count.total for count in moved),
            rounds,
            measured_seconds=elapsed if experiment.throttle else None,
        )
        if experiment.link:
            each = 0 if experiment.throttle else material.seconds_an_image()
            marks, extraction = (start, shared, trained, pulled), [n * each for n in images]
            result.modelled_seconds = modelled_seconds(
                experiment.link, marks, rounds, self._slowdowns, extraction
            )
        self._tasks.append(result)

    def _learn(self, first: int, end: int) -> list[int]:
        """Give each device its images of these classes, and return how many each got."""
        material = self._material
        old, new = material.spaces[0], material.spaces[-1]
        spaces = self._call("spaces") if old != new else dict.fromkeys(range(len(self._owned)), old)
        given, burst = {}, self._experiment.teaching.burst
        for device, owned in enumerate(self._owned):
            labels = self._labels[owned]
            if len(rows := owned[(labels >= first) & (labels < end)]):
                frames = partial(material.frames, is_dim=self._is_dim[device], burst=burst)
                given[device] = TaskFeatures(
                    frames(spaces[device], rows),
                    [material.names[label] for label in self._labels[rows].repeat(burst)],
                    frames(old if spaces[device] == new else new, rows) if old != new else None,
                )
        own = [({n: given[n] for n in members if n in given},) for members in self._members]
        self._engine.call(self._groups, "learn", own)
        return [len(given[n].labels) if n in given else 0 for n in range(len(self._owned))]

    def _score(self, task: int, end: int) -> TaskScore:
        material = self._material
        self._observer.sync(_SECONDS)
        head, is_seen = self._observer.head, material.test_labels < end
        head = head if head and head.names else None
        space = head.space if head else material.spaces[0]
        features = material.test_features(space, self._dim_tests)
        self._truth = material.test_labels[is_seen]
        self._guesses = scoring.guess(head, features[is_seen], material.names)
        if head and task == len(material.tasks) - 2 and is_seen.any() and not is_seen.all():
            self._auroc = scoring.unknown_auroc(head, features[is_seen], features[~is_seen])
        sizes = self._experiment.scenario.sizes[: task + 1]
        return scoring.score_by_task(self._truth, self._guesses.classes, sizes)

    def references(self) -> dict[str, Reference]:
        """Score the references on the same lessons.

        They learn one frame of each image, under the last extractor.
        """
        experiment, material, space = self._experiment, self._material, self._material.spaces[-1]
        features = material.train[space]
        if self._is_dim.any():
            features = features.copy()
            rows = np.concatenate(list(compress(self._owned, self._is_dim)))
            features[rows] = material.frames(space, rows, is_dim=True)
        return reference_results(
            Labelled(features, self._labels),
            self._owned,
            Labelled(material.test_features(space, self._dim_tests), material.test_labels),
            experiment.scenario.sizes,
            "none" if experiment.dataset.features else "sqrt-l2",
            experiment.dataset.sites,
        )

    def _not_learned(self) -> dict[str, str]:
        head = self._observer.head
        known = set(head.names if head else ())
        missing = [name for name in self._material.names if name not in known]
        devices = list(self._call("progress").values()) if missing else []
        return {
            name: why_not_learned(name, devices, self._floor, self._experiment) for name in missing
        }

    def result(self) -> SimulationResult:
        experiment, names, tasks = self._experiment, self._material.names, self._tasks
        figures = scoring.accuracy_figures(
            [TaskScore(t.classes, t.accuracy, t.by_task) for t in tasks]
        )
        first, both = self._first_download, self._downloaded()
        upgrade = Download(both.moved - first.moved, both.trips - first.trips)
        confusion = np.zeros((len(names), len(names) + 1), int)
        np.add.at(confusion, (self._truth, self._guesses.classes), 1)
        return SimulationResult(
            method=experiment.method,
            seed=experiment.seed,
            dataset=experiment.dataset.name,
            scenario=str(experiment.scenario),
            devices=experiment.devices,
            extractor=self._material.source(),
            average_accuracy=figures["average_accuracy"],
            final_accuracy=figures["final_accuracy"],
            average_forgetting=figures["average_forgetting"],
            bytes_per_later_task=fmean(task.bytes for task in tasks[1:]) if tasks[1:] else None,
            extractor_download_bytes=first.moved.total,
            extractor_download_seconds=first.seconds(experiment.link),
            upgrade_download_bytes=upgrade.moved.total,
            upgrade_download_seconds=upgrade.seconds(experiment.link),
            calibration_error=calibration_error(
                self._guesses.scores, self._guesses.classes == self._truth
            ),
            unknown_auroc=self._auroc,
            tasks=tasks,
            class_names=names,
            confusion=confusion[:, :-1].tolist(),
            teaching=experiment.teaching.described(),
            conditions=experiment.conditions(),
            not_learned=self._not_learned(),
            notes=self._material.notes,
        )
