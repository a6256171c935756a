"""The report's page, which has no script and needs no other file."""

import base64
import io
from collections.abc import Callable
from typing import NamedTuple

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from fcil_fleet.reporting import plots, summary
from fcil_fleet.reporting.class_scores import ClassScore, class_scores
from fcil_fleet.simulation.results import ACCURACY_FIGURES, SimulationResult, by_method, spread

_MATRIX_CLASSES = 20
"""A confusion matrix of more classes than this cannot be read."""


class Plot(NamedTuple):
    """A plot, as an SVG file for each colour scheme."""

    title: str
    light: bytes
    dark: bytes


class ClassResults(NamedTuple):
    """One method's results by class after the last task.

    `matrix` has a row of percentages for each name.
    """

    scores: list[ClassScore]
    matrix: dict[str, list[float]]


def render_page(runs: list[SimulationResult], csv_files: dict[str, bytes]) -> str:
    methods = by_method(runs)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"base64": lambda data: base64.b64encode(data).decode()}
    return environment.get_template("report.html").render(
        first=runs[0],
        has_seeds=len(runs) > len(methods),
        conditions=summary.conditions_text(runs),
        accuracy=_accuracy_table(runs),
        cost=summary.cost_table(runs),
        cost_notes=summary.cost_notes(runs),
        notes=summary.notes(runs),
        sites=summary.site_table(runs),
        sites_note=summary.SITES_NOTE,
        plots=_plots(runs),
        classes={method: _class_results(own) for method, own in methods.items()},
        tasks=[(run, summary.task_table(run)) for run in runs],
        csv_files=csv_files,
    )


def _plots(runs: list[SimulationResult]) -> list[Plot]:
    if all(len(run.not_learned) == len(run.class_names) for run in runs):
        return []
    figures = [_plot(plots.accuracy_by_bytes, runs)]
    if runs[0].tasks[1:]:
        figures.insert(0, _plot(plots.accuracy_by_task, runs))
        figures += [_plot(plots.forgetting, own) for own in by_method(runs).values()]
    return figures


def _accuracy_table(runs: list[SimulationResult]) -> summary.ReportTable:
    def cell(values: dict[str, float]) -> str:
        mean, std = values["mean"], values["std"]
        return f"{mean:.2f} ± {std:.2f}" if std else f"{mean:.2f}"

    references = [(row.title, row.figures) for row in summary.reference_rows(runs)]
    rows = [
        [method, *(cell(figures[key]) for key in ACCURACY_FIGURES)]
        for method, figures in [*spread(runs).items(), *references]
    ]
    return summary.ReportTable(["Method", "Average (%)", "Final (%)", "Forgetting (points)"], rows)


def _class_results(runs: list[SimulationResult]) -> ClassResults:
    names = runs[0].class_names
    confusion = summary.learned_confusion(runs)
    scores = class_scores(names, confusion)
    shown = names if len(names) <= _MATRIX_CLASSES else _most_confused(scores)
    places = [names.index(name) for name in shown]
    images = np.maximum(confusion[places].sum(axis=1, keepdims=True), 1)
    shares = 100 * confusion[np.ix_(places, places)] / images
    return ClassResults(scores, dict(zip(shown, shares.tolist(), strict=True)))


def _most_confused(scores: list[ClassScore]) -> list[str]:
    """Return the weakest classes, each followed by the one that it is most often taken for."""
    pairs = ([score.name, *list(score.taken_for)[:1]] for score in scores)
    return list(dict.fromkeys(name for pair in pairs for name in pair))[:_MATRIX_CLASSES]


def _plot(draw: Callable[[list[SimulationResult]], Figure], runs: list[SimulationResult]) -> Plot:
    files = []
    for style in "default", "dark_background":
        with matplotlib.style.context([style, {"svg.fonttype": "none", "svg.hashsalt": "fcil"}]):
            figure, content = draw(runs), io.BytesIO()
            figure.savefig(content, format="svg", transparent=True, metadata={"Date": None})
        files.append(content.getvalue())
    return Plot(figure.axes[0].get_title(), *files)
