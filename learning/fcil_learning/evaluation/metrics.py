"""The figures by which a learner is judged. All are in percent."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from fcil_proto.arrays import Floats

_BINS = 15


class Score(NamedTuple):
    """After a task: top-1 in percent over all classes so far, and over each task's classes."""

    classes: int
    accuracy: float
    by_task: list[float]


def task_score(classes: int, right: Sequence[float], images: Sequence[int]) -> Score:
    """From the test images of each task so far, and how many of them were named rightly."""
    by_task = [100 * hits / max(count, 1) for hits, count in zip(right, images, strict=True)]
    return Score(classes, 100 * sum(right) / max(sum(images), 1), by_task)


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


def calibration_error(scores: Floats, right: np.ndarray) -> float:
    """The expected calibration error in percent, over equal bins of the score."""
    bins = np.minimum((scores * _BINS).astype(int), _BINS - 1)
    return 100 * float(np.abs(np.bincount(bins, scores - right)).sum()) / len(scores)


def auroc(low: Floats, high: Floats) -> float:
    """The chance, in percent, that one of `high` is above one of `low`."""
    ordered = np.sort(low)
    below = np.searchsorted(ordered, high, "left") + np.searchsorted(ordered, high, "right")
    return 50 * float(below.mean()) / len(low)
