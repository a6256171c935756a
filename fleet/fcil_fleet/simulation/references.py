"""What a fleet is compared with: all the data in one place, and each device alone.

Both are the `prototypes` learner on single images, with no floor, no rounding and no link. A head
is solved once, from all tasks' data, and after each task it chooses among the classes so far.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from fcil_fleet.simulation.results import ACCURACY_FIGURES, Reference, SiteResult
from fcil_fleet.simulation.scoring import accuracy_figures, score_by_task
from fcil_learning.evaluation.metrics import TaskScore
from fcil_learning.heads.scaling import Scaling, standardised
from fcil_learning.heads.statistics import StatisticsPool, groups_to_keep, summarise
from fcil_learning.methods.base import Job
from fcil_learning.methods.prototypes import HeadTraining
from fcil_proto.arrays import Floats, Ints
from fcil_proto.head import transform
from fcil_proto.messages import Transform

_ALONE_VALUES = 3_000_000
"""Devices are sampled until they hold about this many feature values, which bounds the time."""
_LEAST_DEVICES = 2


class Labelled(NamedTuple):
    """Features [N, D], and their classes [N], which are numbered in the order of the tasks."""

    features: Floats
    labels: Ints


def reference_results(
    train: Labelled,
    owned: Sequence[Ints],
    test: Labelled,
    sizes: Sequence[int],
    kind: Transform,
    sites: Sequence[str] = (),
) -> dict[str, Reference]:
    """Score the two references, `central` and `alone`, from raw features.

    `owned` has each device's rows of `train`, and `sizes` each task's number of classes. With no
    transform, the features are plain vectors, which each learner standardises for itself. If the
    devices have names, in `sites`, every one of them is scored.
    """
    seen = transform(test.features, kind)

    def scores(rows: Ints) -> list[TaskScore]:
        return _scores(*_logits(train, rows, seen, kind), test.labels, sizes)

    each = [scores(rows) for rows in (owned if sites else _sample(owned, train.features.size))]
    alone = _mean(each)
    for name, rows, own in zip(sites, owned, each, strict=False):
        alone.sites[name] = SiteResult(len(rows), **accuracy_figures(own))
    return {"central": _mean([scores(np.concatenate(owned))]), "alone": alone}


def _sample(owned: Sequence[Ints], values: int) -> list[Ints]:
    """Return all devices or, if that would take long, the middle ones of equal bands by size."""
    count = max(_LEAST_DEVICES, len(owned) * _ALONE_VALUES // values)
    by_size = np.argsort([len(rows) for rows in owned], kind="stable")
    return [owned[band[len(band) // 2]] for band in np.array_split(by_size, min(count, len(owned)))]


def _logits(train: Labelled, rows: Ints, seen: Floats, kind: Transform) -> tuple[Ints, Floats]:
    """Learn only these `rows`, and return the classes [C] and the logits [N, C] of `seen`."""
    shuffled = np.random.default_rng(0).permutation(np.sort(rows))
    labels = train.labels[shuffled]
    members = {int(label): shuffled[labels == label] for label in np.unique(labels)}
    if not members:
        return labels, seen[:, :0]
    scaling = None
    if kind == "none":
        raw = ((train.features[own], np.ones(len(own))) for own in members.values())
        scaling = Scaling.measure(raw)
    classes, keep = {}, groups_to_keep(len(members))
    for label, own in members.items():
        views = standardised(transform(train.features[own], kind), scaling)
        ones = np.ones(len(own), np.float32)
        classes[label] = summarise(views, ones, [""] * len(own), defend=False, keep=keep)
    known = StatisticsPool(seen.shape[1], defend=False).statistics(
        classes, {c: str(c) for c in classes}
    )
    head = HeadTraining(Job(known, "", kind), prototype_bits=32, exact=True).without_rounds()
    return np.array(known.ids), standardised(seen, scaling) @ head.weights.T + head.bias


def _scores(classes: Ints, logits: Floats, truth: Ints, sizes: Sequence[int]) -> list[TaskScore]:
    scores = []
    for task, end in enumerate(np.cumsum(sizes)):
        is_seen, is_known = truth < end, classes < end
        guesses = np.full(is_seen.sum(), -1)
        if is_known.any():
            guesses = classes[is_known][logits[is_seen][:, is_known].argmax(axis=1)]
        scores.append(score_by_task(truth[is_seen], guesses, sizes[: task + 1]))
    return scores


def _mean(learners: list[list[TaskScore]]) -> Reference:
    figures = [accuracy_figures(scores) for scores in learners]
    means: dict[str, Any] = {key: fmean(each[key] for each in figures) for key in ACCURACY_FIGURES}
    return Reference(
        **means,
        accuracy=[fmean(score.accuracy for score in task) for task in zip(*learners, strict=True)],
        learners=len(learners),
    )
