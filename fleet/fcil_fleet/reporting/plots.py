"""The report's plots."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from fcil_fleet.simulation.results import SimulationResult, by_method, task_costs
from fcil_learning.methods import METHOD_NAMES

_COLOURS = list(TABLEAU_COLORS)
_LABELLED_TASKS = 12
_WHITE_TEXT_ABOVE = 55
"""The accuracy from which a cell is too dark for black text."""


def _axes(title: str, x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _by_method(runs: list[SimulationResult]) -> Iterator[tuple[str, str, list[SimulationResult]]]:
    """Yield each method with its colour and its runs.

    A built-in method has the same colour in every report.
    """
    methods = by_method(runs)
    colours = dict(zip(dict.fromkeys([*METHOD_NAMES, *methods]), cycle(_COLOURS)))
    for method, own in methods.items():
        yield method, colours[method], own


def accuracy_by_task(runs: list[SimulationResult]) -> Figure:
    figure, axes = _axes("Accuracy after each task", "Classes so far", "Accuracy (%)")
    for method, colour, own in _by_method(runs):
        classes = [task.classes for task in own[0].tasks]
        values = np.array([[task.accuracy for task in run.tasks] for run in own])
        axes.plot(classes, values.mean(axis=0), "o-", color=colour, label=method, markersize=4)
        axes.fill_between(classes, values.min(axis=0), values.max(axis=0), color=colour, alpha=0.2)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def accuracy_by_bytes(runs: list[SimulationResult]) -> Figure:
    stage, task = ("later", "a later task") if runs[0].tasks[1:] else ("first", "the task")
    figure, axes = _axes(
        "Accuracy against bytes", f"Bytes for one device in {task}", "Average accuracy (%)"
    )
    for method, colour, own in _by_method(runs):
        values = np.array([run.average_accuracy for run in own])
        x, y = float(np.mean([task_costs(run)[stage].bytes for run in own])), float(values.mean())
        reach = [[max(y - values.min(), 0)], [max(values.max() - y, 0)]]
        axes.errorbar(x, y, reach, fmt="o", color=colour, capsize=3, label=f"{method}: {y:.1f}")
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.set_xlim(10 ** np.floor(np.log10(low)), 10 ** np.ceil(np.log10(high)))
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.margins(y=0.15)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def forgetting(runs: list[SimulationResult]) -> Figure:
    """Plot one method's accuracy on each task after each later one, averaged over its seeds."""
    title = f"{runs[0].title}: accuracy by task (%)"
    figure, axes = _axes(title, "Classes of task", "After task")
    tasks = len(runs[0].tasks)
    matrix = np.full((tasks, tasks), np.nan)
    for row in range(tasks):
        matrix[row, : row + 1] = np.mean([run.tasks[row].by_task for run in runs], axis=0)
    figure.colorbar(axes.imshow(matrix, vmin=0, vmax=100, cmap="Blues", aspect="auto"))
    for row, column in np.argwhere(np.isfinite(matrix) & (tasks <= _LABELLED_TASKS)).tolist():
        value = matrix[row, column]
        colour = "white" if value > _WHITE_TEXT_ABOVE else "black"
        axes.text(column, row, f"{value:.0f}", ha="center", va="center", color=colour)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure
