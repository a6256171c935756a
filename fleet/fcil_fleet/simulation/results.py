"""What a simulation measures. These are the fields of `results.json`."""

from statistics import fmean, pstdev
from typing import Any, NamedTuple

import msgspec

from fcil_fleet.simulation.device_group import DeviceUsage
from fcil_fleet.testing.links import LinkProfile, Phase, task_seconds
from fcil_proto.meter import Bytes

ACCURACY_FIGURES = ("average_accuracy", "final_accuracy", "average_forgetting")
DOWNLOADS = {"extractor": "the extractor", "upgrade": "the new extractor"}
"""What a report calls each file, by how its fields of `SimulationResult` start."""
_WORST_CASES = ("bytes_busiest_device", "modelled_seconds", "measured_seconds")


class SimulatedTask(msgspec.Struct, omit_defaults=True):
    """The results of one task.

    Accuracies are in percent. Bytes are those on the socket, averaged over all devices.

    An accuracy over no test image is NaN, which JSON has as null.
    """

    classes: int
    accuracy: float
    by_task: list[float]
    bytes_up_per_device: float
    bytes_down_per_device: float
    bytes_busiest_device: int
    rounds: int
    modelled_seconds: float | None = None
    measured_seconds: float | None = None

    @property
    def bytes(self) -> float:
        return self.bytes_up_per_device + self.bytes_down_per_device


class SiteResult(msgspec.Struct):
    """A named device that learns only its own images, and is tested on all classes."""

    train_images: int
    average_accuracy: float
    final_accuracy: float
    average_forgetting: float


class Reference(msgspec.Struct, omit_defaults=True):
    """What a fleet is compared with, in percent. `accuracy` is that after each task.

    The figures are means over `learners`: one, or the devices that were scored.
    """

    average_accuracy: float
    final_accuracy: float
    average_forgetting: float
    accuracy: list[float]
    learners: int
    sites: dict[str, SiteResult] = {}


class SimulationResult(msgspec.Struct):
    """The results of one simulated run.

    The accuracies, `calibration_error` and `unknown_auroc` are percentages. `conditions` holds the
    experiment's other options, as `Experiment.conditions` gives them.
    """

    method: str
    seed: int
    dataset: str
    scenario: str
    devices: int
    extractor: str
    average_accuracy: float
    final_accuracy: float
    average_forgetting: float
    bytes_per_later_task: float | None
    extractor_download_bytes: int
    calibration_error: float
    unknown_auroc: float | None
    tasks: list[SimulatedTask]
    class_names: list[str]
    confusion: list[list[int]]
    teaching: list[str] = []
    """How the teaching was not clean, as in "bursts of 10 frames"."""
    conditions: dict[str, Any] = {}
    references: dict[str, Reference] = {}
    """The references: `central` has all the data in one place, and `alone` is each device alone."""
    extractor_download_seconds: float | None = None
    upgrade_download_bytes: int = 0
    upgrade_download_seconds: float | None = None
    """The time to fetch the new extractor.

    Both downloads' times are modelled, on the experiment's link.
    """
    not_learned: dict[str, str] = {}
    """Why the last head lacks a class, by its name."""
    notes: list[str] = []
    """Sentences on what the data has that was not used, or not scored."""
    variant: str = ""
    """What tells this run from the method's other runs in one report, such as `masked`."""

    @property
    def title(self) -> str:
        """The method and its variant. Runs with one title differ only in their seeds."""
        return f"{self.method} ({self.variant})" if self.variant else self.method


class Download(NamedTuple):
    """The bytes and the round trips of fetching an extractor."""

    moved: Bytes
    trips: int

    def seconds(self, link: LinkProfile | None) -> float | None:
        if link is None or not self.trips:
            return None
        return link.seconds(self.moved.up, self.moved.down, self.trips)


class TaskCost(NamedTuple):
    """What to allow for one of some tasks: the mean of `bytes`, and the most of the others."""

    bytes: float
    bytes_busiest_device: int
    modelled_seconds: float | None
    measured_seconds: float | None


def task_costs(run: SimulationResult) -> dict[str, TaskCost]:
    """Return the cost of the `first` task and, if there are more, of a `later` one."""
    return {
        stage: TaskCost(
            fmean(task.bytes for task in tasks),
            max(task.bytes_busiest_device for task in tasks),
            max(filter(None, (task.modelled_seconds for task in tasks)), default=None),
            max(filter(None, (task.measured_seconds for task in tasks)), default=None),
        )
        for stage, tasks in (("first", run.tasks[:1]), ("later", run.tasks[1:]))
        if tasks
    }


def by_method(runs: list[SimulationResult]) -> dict[str, list[SimulationResult]]:
    """Group the runs by their title."""
    titles = dict.fromkeys(run.title for run in runs)
    return {title: [run for run in runs if run.title == title] for title in titles}


def spread(runs: list[SimulationResult]) -> dict[str, dict[str, dict[str, float]]]:
    """Return, for each title, the `mean`, the `std` and the `max` of each figure over its seeds."""
    summary = {}
    for title, own in by_method(runs).items():
        figures = [_figures(run) for run in own]
        summary[title] = {key: over_seeds([each[key] for each in figures]) for key in figures[0]}
    return summary


def over_seeds(values: list[float]) -> dict[str, float]:
    return {"mean": fmean(values), "std": pstdev(values), "max": float(max(values))}


def reported(runs: list[SimulationResult]) -> dict[str, dict[str, float]]:
    """Return one value for each figure of `spread`.

    The value is the worst over the seeds for a figure that is budgeted by, and otherwise the mean.
    """
    return {
        title: {
            key: values["max" if key.startswith(_WORST_CASES) else "mean"]
            for key, values in figures.items()
        }
        for title, figures in spread(runs).items()
    }


def cost_key(field: str, stage: str) -> str:
    """Return the name in `spread` of a field of `TaskCost`, such as `bytes_per_later_task`."""
    return f"{field}_per_{stage}_task"


def _figures(run: SimulationResult) -> dict[str, float]:
    figures = {key: getattr(run, key) for key in ACCURACY_FIGURES}
    for stage, cost in task_costs(run).items():
        figures |= {cost_key(field, stage): value for field, value in cost._asdict().items()}
    for key in (f"{file}_download_{unit}" for file in DOWNLOADS for unit in ("bytes", "seconds")):
        figures[key] = getattr(run, key) or None
    return {key: value for key, value in figures.items() if value is not None}


def modelled_seconds(
    link: LinkProfile,
    marks: tuple[
        dict[int, DeviceUsage],
        dict[int, DeviceUsage],
        dict[int, DeviceUsage],
        dict[int, DeviceUsage],
    ],
    rounds: int,
    slowdowns: list[float],
    extraction: list[float],
) -> float:
    """Model a task's time over `link`, from the usage at its start and after its three steps."""
    sharing, a_round, pulling = [], [], []
    for device, slowdown in enumerate(slowdowns):
        start, shared, trained, pulled = (mark[device] for mark in marks)
        sharing.append(_phase(start, shared, slowdown, extraction[device]))
        whole = _phase(shared, trained, slowdown)
        if whole.trips:
            share = 1 / whole.trips
            a_round.append(Phase(whole.up * share, whole.down * share, 1, whole.computing * share))
        pulling.append(_phase(trained, pulled, slowdown))
    return task_seconds(link, sharing, a_round, rounds, pulling)


def _phase(before: DeviceUsage, after: DeviceUsage, slowdown: float, extra: float = 0) -> Phase:
    moved: Bytes = after.traffic.total - before.traffic.total
    trips = sum(
        after.traffic.messages.get(kind, 0) - before.traffic.messages.get(kind, 0)
        for kind in ("contribute", "ready", "update", "poll", "pull", "hello")
    )
    computing = (after.cpu_seconds - before.cpu_seconds + extra) * slowdown
    return Phase(moved.up, moved.down, trips, computing)
