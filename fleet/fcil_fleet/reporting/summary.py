"""The conditions and tables that both the terminal and the page show, as text."""

import math
from collections.abc import Callable
from statistics import fmean, mean
from typing import NamedTuple

import numpy as np

from fcil_fleet.reporting.class_scores import ClassScore, class_scores
from fcil_fleet.reporting.units import duration
from fcil_fleet.simulation.omissions import not_learned_notes
from fcil_fleet.simulation.results import (
    ACCURACY_FIGURES,
    DOWNLOADS,
    SimulationResult,
    SiteResult,
    by_method,
    cost_key,
    over_seeds,
    reported,
    task_costs,
)
from fcil_proto.arrays import Ints
from fcil_proto.commands.display import size

SITES_NOTE = (
    "Each site learns only its own images, and is tested on all classes. A gain is the final "
    "accuracy of the fleet's head, less the site's."
)
_TIMES = {"modelled_seconds": "Time, modelled", "measured_seconds": "Time, measured"}
_REFERENCES = {"central": "all the data in one place", "alone": "each device alone"}
_Show = Callable[[float], str]


class ReportTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


class ReferenceRow(NamedTuple):
    """A reference's row in a table.

    `figures` has the `mean`, the `std` and the `max` of each accuracy figure.
    """

    title: str
    seeds: int
    figures: dict[str, dict[str, float]]


def conditions_text(runs: list[SimulationResult]) -> str:
    """Describe the conditions that the runs share: `link lte-m; throttle; bursts of 10 frames`."""
    named = (
        (key.replace("_", " "), value)
        for key, value in runs[0].conditions.items()
        if all(run.conditions.get(key) == value for run in runs)
    )
    options = [name if value is True else f"{name} {value}" for name, value in named]
    return "; ".join(options + runs[0].teaching)


def notes(runs: list[SimulationResult]) -> list[str]:
    """Return notes on what was not used, learned or scored.

    A note that holds for only some runs names them.
    """
    holds_for: dict[str, list[SimulationResult]] = {}
    for run in runs:
        if note := " ".join(not_learned_notes(run.not_learned) + _missed_images_notes(run)):
            holds_for.setdefault(note, []).append(run)
    return runs[0].notes + [
        note if len(some) == len(runs) else f"{_named(some, runs)}: {note}"
        for note, some in holds_for.items()
    ]


def _missed_images_notes(run: SimulationResult) -> list[str]:
    scores = learned_class_scores([run])
    if not scores or not run.not_learned:
        return []
    accuracy = fmean([score.accuracy for score in scores], [score.images for score in scores])
    if math.isclose(accuracy, run.final_accuracy):
        return []
    return [
        "Such a class has no score, but its test images count as missed. On the other classes, "
        f"the final accuracy is {accuracy:.2f}."
    ]


def _named(some: list[SimulationResult], runs: list[SimulationResult]) -> str:
    every = by_method(runs)
    return "; ".join(
        title
        if len(own) == len(every[title])
        else f"{title}, seed {', '.join(str(run.seed) for run in own)}"
        for title, own in by_method(some).items()
    )


def learned_confusion(runs: list[SimulationResult]) -> Ints:
    """Add up the confusion matrices, taking each class's row from the runs that learned it."""
    is_learned = [[[name not in run.not_learned] for name in run.class_names] for run in runs]
    total: Ints = np.sum([run.confusion for run in runs], axis=0, where=is_learned)
    return total


def learned_class_scores(runs: list[SimulationResult]) -> list[ClassScore]:
    return class_scores(runs[0].class_names, learned_confusion(runs))


def site_figures(runs: list[SimulationResult]) -> dict[str, dict[str, float]]:
    """Return, for each named site alone, the fields of `SiteResult` as means over the seeds."""
    by_seed = {run.seed: run.references["alone"].sites for run in runs if run.references}
    return {
        name: {
            field: mean(getattr(sites[name], field) for sites in by_seed.values())
            for field in SiteResult.__struct_fields__
        }
        for name in by_seed.get(runs[0].seed, ())
    }


def site_table(runs: list[SimulationResult]) -> ReportTable:
    """Return a table of each named site alone, with what each method adds to its final accuracy."""
    finals = {title: figures["final_accuracy"] for title, figures in reported(runs).items()}
    rows = [
        [name, f"{own['train_images']:.0f}"]
        + [f"{own[key]:.2f}" for key in ("average_accuracy", "final_accuracy")]
        + [f"{final - own['final_accuracy']:+.2f}" for final in finals.values()]
        for name, own in site_figures(runs).items()
    ]
    gains = [f"Gain with {title}" for title in finals]
    return ReportTable(["SiteResult", "Images", "Average alone", "Final alone", *gains], rows)


def reference_rows(runs: list[SimulationResult]) -> list[ReferenceRow]:
    """Return the rows for all the data in one place and for each device alone, over the seeds."""
    by_seed = {run.seed: run.references for run in runs}.values()
    rows = []
    for key, first in runs[0].references.items():
        title = _REFERENCES[key]
        if key == "alone" and first.learners < runs[0].devices:
            title += f" (mean of {first.learners})"
        figures = {name: [getattr(own[key], name) for own in by_seed] for name in ACCURACY_FIGURES}
        rows.append(
            ReferenceRow(
                title,
                len(by_seed),
                {name: over_seeds(values) for name, values in figures.items()},
            )
        )
    return rows


def cost_table(runs: list[SimulationResult]) -> ReportTable:
    """Return a table of each method's costs in its first task and in a later one.

    `cost_notes` explains the figures.
    """
    columns: dict[str, tuple[str, _Show]] = {
        "bytes": ("A device", size),
        "bytes_busiest_device": ("Busiest device", size),
    }
    columns |= {field: (title, duration) for field, title in _times(runs[0]).items()}
    rows = [
        [method, stage]
        + [show(figures[cost_key(field, stage)]) for field, (_, show) in columns.items()]
        for method, figures in reported(runs).items()
        for stage in task_costs(runs[0])
    ]
    return ReportTable(["Method", "Task", *(title for title, _ in columns.values())], rows)


def cost_notes(runs: list[SimulationResult]) -> list[str]:
    """Return notes on how to read the cost table, and on the downloads that are in no task."""
    first, found = runs[0], []
    over = ["later tasks"] * bool(first.tasks[1:]) + ["seeds"] * (len({r.seed for r in runs}) > 1)
    if over:
        found.append(
            f"Over {' and '.join(over)}, a device's bytes are the mean, and the busiest device "
            "and the time are the worst."
        )
    for file, title in DOWNLOADS.items():
        if count := getattr(first, f"{file}_download_bytes"):
            seconds = getattr(first, f"{file}_download_seconds")
            time = f", in a modelled {duration(seconds)}" if seconds else ""
            found.append(f"A device also fetches {title}, once: {size(count)}{time}.")
    return found


def task_table(run: SimulationResult) -> ReportTable:
    times = _times(run)
    header = ["Task", "Classes", "Accuracy", "Rounds", "Up a device", "Down a device", "Busiest"]
    rows = [
        [str(number), str(task.classes), _percent(task.accuracy), str(task.rounds)]
        + [size(task.bytes_up_per_device), size(task.bytes_down_per_device)]
        + [size(task.bytes_busiest_device)]
        + [duration(getattr(task, field)) for field in times]
        for number, task in enumerate(run.tasks)
    ]
    return ReportTable([*header, *times.values()], rows)


def _percent(accuracy: float) -> str:
    return "not scored" if math.isnan(accuracy) else f"{accuracy:.1f}"


def _times(run: SimulationResult) -> dict[str, str]:
    """Return the title of each kind of time that the run has, by its field."""
    return {field: title for field, title in _TIMES.items() if getattr(run.tasks[0], field)}
