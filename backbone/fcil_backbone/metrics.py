"""Scoring a whole network, and summing up its scores over the tasks. Imports no torch."""

from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from fcil_backbone.datasets import Split

if TYPE_CHECKING:
    from fcil_backbone.hardware import Hardware
    from fcil_backbone.network import Network


class Score(NamedTuple):
    """After a task: top-1 in percent over all classes so far, and over each task's classes."""

    classes: int
    accuracy: float
    by_task: list[float]


def score(
    network: "Network", test: Split, tasks: list[list[str]], size: int, hardware: "Hardware"
) -> Score:
    """Test `network` on the classes of `tasks`, which name its outputs in order."""
    classes = [name for task in tasks for name in task]
    network.place(hardware.processor)
    right, counts = [], []
    for task in tasks:
        pixels, labels = hardware.load(test.only(task), classes, size)
        right.append(int((network.predict(pixels) == labels).sum()))
        counts.append(len(labels))
    by_task = [100 * hits / count for hits, count in zip(right, counts, strict=True)]
    return Score(len(classes), 100 * sum(right) / sum(counts), by_task)


def summary(scores: list[Score]) -> dict[str, Any]:
    """FCLPF eq. 7 and 8 and FCS's final accuracy, under the names of a simulation's results."""
    falls = [
        max(later.by_task[task] for later in scores[task:]) - scores[-1].by_task[task]
        for task in range(len(scores) - 1)
    ]
    return {
        "average_accuracy": fmean(result.accuracy for result in scores),
        "final_accuracy": scores[-1].accuracy,
        "average_forgetting": fmean(falls) if falls else 0.0,
        "tasks": [result._asdict() for result in scores],
    }
