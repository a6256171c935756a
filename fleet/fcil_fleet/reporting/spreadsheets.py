"""A simulation's results as CSV files."""

import csv
import io
import math
from collections.abc import Iterable

from fcil_fleet.reporting.summary import (
    conditions_text,
    learned_class_scores,
    reference_rows,
    site_figures,
)
from fcil_fleet.simulation.results import (
    SimulatedTask,
    SimulationResult,
    SiteResult,
    by_method,
    reported,
)


def csv_files(runs: list[SimulationResult]) -> dict[str, bytes]:
    """Return the content of each CSV file, by its name."""
    files = {
        "summary.csv": _summary(runs),
        "tasks.csv": _tasks(runs),
        "forgetting.csv": _forgetting(runs),
        "classes.csv": _classes(runs),
        "confusion.csv": _confusion(runs),
    }
    if sites := site_figures(runs):
        rows = ([name, *figures.values()] for name, figures in sites.items())
        files["sites.csv"] = _csv(["site", *SiteResult.__struct_fields__], rows)
    return files


def _summary(runs: list[SimulationResult]) -> bytes:
    summary = reported(runs)
    keys = list(summary[runs[0].title])
    rows = [
        [method, len(own), conditions_text(own)] + [summary[method][key] for key in keys]
        for method, own in by_method(runs).items()
    ]
    for title, seeds, figures in reference_rows(runs):
        means = [figures[key]["mean"] if key in figures else "" for key in keys]
        rows.append([title, seeds, "", *means])
    return _csv(["method", "seeds", "conditions", *keys], rows)


def _tasks(runs: list[SimulationResult]) -> bytes:
    fields = [field for field in SimulatedTask.__struct_fields__ if field != "by_task"]
    rows = (
        [run.title, run.seed, number, *(getattr(task, field) for field in fields)]
        for run in runs
        for number, task in enumerate(run.tasks)
    )
    return _csv(["method", "seed", "task", *fields], rows)


def _forgetting(runs: list[SimulationResult]) -> bytes:
    rows = (
        [run.title, run.seed, number, earlier, accuracy]
        for run in runs
        for number, task in enumerate(run.tasks)
        for earlier, accuracy in enumerate(task.by_task)
    )
    return _csv(["method", "seed", "after_task", "classes_of_task", "accuracy"], rows)


def _classes(runs: list[SimulationResult]) -> bytes:
    rows = []
    for run in runs:
        for score in learned_class_scores([run]):
            mistake = next(iter(score.taken_for.items()), ("", 0))
            rows.append([run.title, run.seed, score.name, score.images, score.accuracy, *mistake])
    header = ["method", "seed", "class", "images", "accuracy", "taken_for", "taken_for_images"]
    return _csv(header, rows)


def _confusion(runs: list[SimulationResult]) -> bytes:
    rows = (
        [run.title, run.seed, true, predicted, count]
        for run in runs
        for true, row in zip(run.class_names, run.confusion, strict=True)
        for predicted, count in zip(run.class_names, row, strict=True)
        if count
    )
    return _csv(["method", "seed", "true", "predicted", "images"], rows)


def _csv(header: list[str], rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([header, *(map(_cell, row) for row in rows)])
    return text.getvalue().encode("utf-8-sig")  # The mark is how spreadsheets know UTF-8.


def _cell(cell: object) -> object:
    """Return a value as a CSV cell, which is empty for what was not scored.

    Text never starts like a formula, which a spreadsheet would run.
    """
    if isinstance(cell, float) and math.isnan(cell):
        return ""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@")) else cell
