"""The figures by which a learner is judged. All are in percent."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from fcil_proto.arrays import Floats

_BINS = 15


class TaskScore(NamedTuple):
    """Top-1 accuracy after a task, in percent: over all classes so far, and over each task's."""

    classes: int
    accuracy: float
    by_task: list[float]


def task_score(classes: int, right: Sequence[float], images: Sequence[int]) -> TaskScore:
    """Return the score, given each task's number of test images and how many were named rightly."""
    by_task = [100 * hits / max(count, 1) for hits, count in zip(right, images, strict=True)]
    return TaskScore(classes, 100 * sum(right) / max(sum(images), 1), by_task)


def summary(scores: list[TaskScore]) -> dict[str, Any]:
    """Return the average accuracy, forgetting and final accuracy, as a simulation names them.

    The first two are FCLPF eq. 7 and 8, and the last is FCS's.
    """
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
    """Return the expected calibration error in percent, over equal bins of the score."""
    bins = np.minimum((scores * _BINS).astype(int), _BINS - 1)
    return 100 * float(np.abs(np.bincount(bins, scores - right)).sum()) / len(scores)


def auroc(low: Floats, high: Floats) -> float:
    """Return the chance, in percent, that a value of `high` is above a value of `low`."""
    ordered = np.sort(low)
    below = np.searchsorted(ordered, high, "left") + np.searchsorted(ordered, high, "right")
    return 50 * float(below.mean()) / len(low)
