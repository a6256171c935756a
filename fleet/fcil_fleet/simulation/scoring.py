"""Scoring a head on test features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from fcil_learning.evaluation.metrics import TaskScore, auroc, summary, task_score
from fcil_learning.predicting.classifier import Classifier
from fcil_proto.arrays import Floats, Ints
from fcil_proto.head import Head

_NOVELTY_SAMPLE = 2000


@dataclass(frozen=True)
class Guesses:
    """The class given to each image, as an index into the names, or -1; and its probability."""

    classes: Ints
    scores: Floats


def guess(head: Head | None, features: Floats, names: list[str]) -> Guesses:
    if head is None or not len(features):
        return Guesses(np.full(len(features), -1), np.zeros(len(features)))
    best, scores = Classifier.of(head).best(features)
    index = {name: number for number, name in enumerate(names)}
    rows = np.array([index[name] for name in head.names])
    return Guesses(rows[best], scores)


def score_by_task(truth: Ints, guesses: Ints, sizes: Sequence[int]) -> TaskScore:
    """Score guesses on the test images of tasks that have these `sizes`.

    Classes are numbered in the tasks' order. An accuracy over no test image is NaN.
    """
    tasks = np.searchsorted(np.cumsum(sizes), truth, "right")
    hits, images = (np.bincount(tasks, each, len(sizes)) for each in (guesses == truth, None))
    score = task_score(sum(sizes), hits.tolist(), images.tolist())
    by_task = np.where(images, score.by_task, math.nan).tolist()
    return TaskScore(score.classes, score.accuracy if len(truth) else math.nan, by_task)


def accuracy_figures(scores: Sequence[TaskScore]) -> dict[str, float]:
    """Return the figures of `summary`, with the accuracies that are NaN left out of its means."""
    last, earlier = scores[-1], len(scores) - 1
    # With 0 for NaN, a task that has no test images adds nothing to the sum of the falls.
    zeroed = [score._replace(by_task=np.nan_to_num(score.by_task).tolist()) for score in scores]
    tested = np.count_nonzero(~np.isnan(last.by_task[:earlier]))
    share = tested / earlier if tested else 1
    return {
        "average_accuracy": fmean(s.accuracy for s in scores if not math.isnan(s.accuracy)),
        "final_accuracy": last.accuracy,
        "average_forgetting": float(summary(zeroed)["average_forgetting"] / share),
    }


def unknown_auroc(head: Head, known: Floats, unknown: Floats) -> float:
    """Return how well novelty tells images of classes not yet learned, as an AUROC in percent."""
    classifier = Classifier.of(head)
    samples = (rows[:: -(-len(rows) // _NOVELTY_SAMPLE)] for rows in (known, unknown))
    return auroc(*(np.array([p.novelty for p in classifier.predict(rows, 1)]) for rows in samples))
