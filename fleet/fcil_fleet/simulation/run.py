"""Running a scenario on real devices and a real aggregator, over loopback websockets."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from fcil_edge.datasets.splits import Dataset, Split
from fcil_edge.device import FLOOR, Device
from fcil_edge.inference.extractor import Extractor
from fcil_fleet.simulation import scoring
from fcil_fleet.simulation.cache import cached_features
from fcil_fleet.simulation.conditions import Lessons, Teaching, chosen, filmed
from fcil_fleet.simulation.device_group import TaskFeatures, Usage
from fcil_fleet.simulation.engines import Local
from fcil_fleet.simulation.references import Labelled, reference_results
from fcil_fleet.simulation.results import Reference, Result, TaskResult, modelled_seconds
from fcil_fleet.testing.in_process import InProcessAggregator, InProcessHelper, is_masked
from fcil_fleet.testing.links import LinkProfile
from fcil_learning import whitening
from fcil_learning.methods import DEFAULT_METHOD, method_named
from fcil_learning.metrics import Score, calibration_error, summary
from fcil_learning.scenario import Scenario, dirichlet_split, site_split
from fcil_proto.arrays import Floats, Ints
from fcil_proto.errors import InputError
from fcil_proto.vectors import vector_space_id

Report = Callable[[str, int, int], None]
"""Is told a stage's name, how much of it is done, and how much there is."""
_SECONDS = 24 * 3600
_VECTORS = "simulation"
"""The name of the space, if the data is plain vectors."""
_MOST_PUBLIC = 2000
_RESULT_FIELDS = frozenset(Result.__struct_fields__)


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """`settings` are the aggregator's. With no `floor`, it is 1 for the paper's methods.

    A data set of vectors has no `extractor`. One that names its sites has a device for each.
    """

    dataset: Dataset
    scenario: Scenario
    extractor: Path | None
    method: str = DEFAULT_METHOD
    devices: int = 50
    alpha: float = 1.0
    seed: int = 0
    order_seed: int | None = None
    floor: int | None = None
    privacy: str | None = None
    epsilon: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    upgrade_to: Path | None = None
    upgrade_at: int = 1
    upgrade_refine: bool = True
    link: LinkProfile | None = None
    throttle: bool = False
    dropout: float = 0.0
    slow: float = 0.0
    slowdown: float = 10.0
    teaching: Teaching = field(default_factory=Teaching)

    def __post_init__(self) -> None:
        if self.upgrade_to and not 1 <= self.upgrade_at <= self.scenario.later:
            raise InputError(f"--upgrade-at must be a later task, from 1 to {self.scenario.later}.")
        if not (0 <= self.dropout < 1 and 0 <= self.slow <= 1 and self.slowdown > 0):
            raise InputError("--dropout and --slow are shares from 0 to 1; --slowdown is above 0.")
        if (self.throttle or self.slow) and not self.link:
            raise InputError("--throttle and --slow bear on a task's time, so they need --link.")
        if is_masked(self.privacy, self.epsilon) and method_named(self.method).needs_rounds:
            raise InputError(f"A masked fleet runs no rounds, which {self.method} needs.")
        if self.epsilon is not None and self.upgrade_to:
            raise InputError("A fleet with --epsilon pairs no image, so it has no --upgrade-to.")
        if self.seed < 0:
            raise InputError("A seed is a whole number from 0 up.")
        if (sites := len(self.dataset.sites)) and (self.devices, self.alpha) != (sites, 1):
            raise InputError(
                f"The data has {sites} devices of its own, so leave --devices and --alpha out."
            )
        needs_images = self.teaching.burst > 1 or self.teaching.dim_sites
        if self.dataset.features and (self.extractor or self.upgrade_to or needs_images):
            raise InputError(
                "The data is vectors, and --extractor, --upgrade-to, --burst and --dim-sites are "
                "for images."
            )

    def conditions(self) -> dict[str, Any]:
        """The split, and each option or setting that was given and has no field in `Result`."""
        found: dict[str, Any] = {"train_images": len(self.dataset.train)}
        found |= {"split": "by site"} if self.dataset.sites else {"alpha": self.alpha}
        apart = {*_RESULT_FIELDS, "settings", "teaching"}
        for option in fields(self):
            value = getattr(self, option.name)
            if option.name not in apart and value != option.default:
                found[option.name] = value if isinstance(value, int | float) else _name_of(value)
        # Results are passed around, and these two may hold a secret.
        left_out = {*_RESULT_FIELDS, "database", "helper"}
        return found | {key: value for key, value in self.settings.items() if key not in left_out}


def _name_of(value: object) -> str:
    return value.name if isinstance(value, Path) else str(value)


def _public_rows(images: int, rng: np.random.Generator) -> Ints:
    """The training images that are set aside for whitening, and that no device gets."""
    count = min(_MOST_PUBLIC, max(images // 10, 2 * whitening.LEAST_IMAGES))
    if 2 * count > images:
        raise InputError(f"--epsilon sets {count} training images aside, and there are {images}.")
    return rng.choice(images, count, replace=False)


class ScenarioFeatures:
    """The features of a scenario's images, by feature space. Several runs may share it."""

    def __init__(self, experiment: Experiment, engine: Local, report: Report) -> None:
        self.tasks = experiment.scenario.tasks(experiment.dataset.classes, experiment.order_seed)
        self.names = [name for task in self.tasks for name in task]
        train, test = (
            s.only(self.names) for s in (experiment.dataset.train, experiment.dataset.test)
        )
        self.train_labels, self.test_labels = self._numbers(train), self._numbers(test)
        self.files = [file for file in (experiment.extractor, experiment.upgrade_to) if file]
        self.extractors = [Extractor(file) for file in self.files]
        self.train: dict[str, Floats] = {}
        self.test: dict[str, Floats] = {}
        self.sites = train.sites or []
        self.spaces = [extractor.info.space for extractor in self.extractors]
        self._images = [*train.images, *test.images]
        if experiment.dataset.features:
            self.spaces = [space := vector_space_id(_VECTORS)]
            self.train[space], self.test[space] = np.split(np.array(self._images), [len(train)])
        for file, extractor in zip(self.files, self.extractors, strict=True):
            progress = partial(report, "Features")
            features = cached_features(
                extractor, self._images, progress, partial(engine.embed, file)
            )
            self.train[extractor.info.space], self.test[extractor.info.space] = np.split(
                features, [len(train)]
            )

    def _numbers(self, split: Split) -> Ints:
        index = {name: number for number, name in enumerate(self.names)}
        return np.array([index[label] for label in split.labels], int)

    def frames(self, space: str, rows: Ints, *, is_dim: bool, burst: int = 1) -> Floats:
        """Features [N * burst, D] of these training images, or of test images after the last."""
        if burst == 1 and not is_dim:
            return self.train[space][rows]
        extractor = next(each for each in self.extractors if each.info.space == space)
        return filmed(extractor, [self._images[row] for row in rows], burst, is_dim=is_dim)

    def test_features(self, space: str, dim_rows: Ints) -> Floats:
        """Of all test images, with those at `dim_rows` as a dim site sees them."""
        features = self.test[space]
        if len(dim_rows):
            features = features.copy()
            features[dim_rows] = self.frames(space, len(self.train_labels) + dim_rows, is_dim=True)
        return features

    def source(self) -> str:
        """What the features come from, as a report names it."""
        if not self.extractors:
            return f"plain vectors of {self.train[self.spaces[0]].shape[1]} values"
        info = self.extractors[0].info
        return f"{info.name}, {info.precision}"

    def seconds_an_image(self) -> float:
        if not self.extractors:
            return 0.0
        started, sample = time.thread_time(), self._images[:32]
        self.extractors[0].embed(sample)
        return (time.thread_time() - started) / len(sample)


def simulate(
    experiment: Experiment,
    engine: Local | None = None,
    report: Report = lambda stage, done, total: None,
    material: ScenarioFeatures | None = None,
    references: dict[str, Reference] | None = None,
) -> Result:
    """`references` are worked out unless given. Runs that differ only in method share them."""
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
    """One fleet. An extra device, which learns nothing, fetches the extractor and each head."""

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
        space = _VECTORS if features else None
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
        self._download = 0
        if not features:
            self._observer.extractor()
            by_kind = self._observer.traffic.by_kind
            self._download = (by_kind["fetch"] + by_kind["chunk"]).total
        floor = experiment.floor or method_named(experiment.method).simulation_floor or FLOOR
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
        self._tasks: list[TaskResult] = []
        self._auroc: float | None = None
        self.cpu_seconds: list[float] = []
        """For each task, the mean CPU time of a device, extraction apart."""

    def _call(self, method: str, *arguments: Any) -> dict[int, Any]:
        answers = self._engine.call(self._groups, method, [arguments] * len(self._groups))
        return {device: item for answer in answers for device, item in (answer or {}).items()}

    def run_task(self, task: int) -> None:
        experiment, material, host = self._experiment, self._material, self.host
        first = sum(map(len, material.tasks[:task]))
        end = first + len(material.tasks[task])
        start: dict[int, Usage] = self._call("usage")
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
        result = TaskResult(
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

    def _score(self, task: int, end: int) -> Score:
        material = self._material
        self._observer.sync(_SECONDS)
        head, is_seen = self._observer.head, material.test_labels < end
        space = head.space if head else material.spaces[0]
        features = material.test_features(space, self._dim_tests)
        self._truth = material.test_labels[is_seen]
        self._guesses = scoring.guess(head, features[is_seen], material.names)
        if head and task == len(material.tasks) - 2 and is_seen.any() and not is_seen.all():
            self._auroc = scoring.unknown_auroc(head, features[is_seen], features[~is_seen])
        sizes = self._experiment.scenario.sizes[: task + 1]
        return scoring.score_by_task(self._truth, self._guesses.classes, sizes)

    def references(self) -> dict[str, Reference]:
        """From the same lessons, as one frame of each image, under the last extractor."""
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
        )

    def result(self) -> Result:
        experiment, names, tasks = self._experiment, self._material.names, self._tasks
        figures = summary([Score(task.classes, task.accuracy, task.by_task) for task in tasks])
        confusion = np.zeros((len(names), len(names) + 1), int)
        np.add.at(confusion, (self._truth, self._guesses.classes), 1)
        return Result(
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
            extractor_download_bytes=self._download,
            calibration_error=calibration_error(
                self._guesses.scores, self._guesses.classes == self._truth
            ),
            unknown_auroc=self._auroc,
            tasks=tasks,
            class_names=names,
            confusion=confusion[:, :-1].tolist(),
            teaching=experiment.teaching.described(),
            conditions=experiment.conditions(),
        )
