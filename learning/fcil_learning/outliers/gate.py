"""Comparing a new head with the last one, on what the ledger held before this task.

The numbers here were set on validation images by benchmarks/quality.py.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from fcil_learning.outliers import likeness
from fcil_learning.outliers.defence import numbered
from fcil_learning.outliers.disputes import ClassGroups
from fcil_learning.outliers.likeness import Batch, Mean, Noise
from fcil_proto.arrays import Floats
from fcil_proto.head import Head, softmax

SAMPLE_GROUPS = 64
_CLEAR_FALL = 0.02
"""In the probability that a class's views get for it, where they look like another class."""
_SEVERE_FALL, _SEVERE_CLASS_FALL = 0.15, 0.3
"""In the fleet's accuracy and in one class's, where new views are merely unlike the earlier."""


class Earlier(NamedTuple):
    """A class as it was before this task: its mean, and offsets [N, D] such as views have."""

    mean: Mean
    residuals: Floats


class Change(NamedTuple):
    """A known class that got more in this task."""

    earlier: Earlier
    noise: Noise | None
    batches: list[Batch]


class Culprit(NamedTuple):
    class_id: int
    batch: Batch
    looks_like: int | None


def change_of(groups: ClassGroups, since: int) -> Change | None:
    """None unless `groups` has some from before task `since`, and some from it or later."""
    old = np.flatnonzero(groups.tasks < since)
    if len(old) in (0, len(groups.tasks)):
        return None
    mean, some = likeness.mean_of(groups.means[old], groups.views[old]), old[:SAMPLE_GROUPS]
    residuals = (groups.means[some] - mean.vector) * np.sqrt(groups.views[some, None])
    keys = list(zip(groups.devices, groups.tasks.tolist(), strict=True))
    noise = likeness.noise_within(groups.means, groups.views, numbered(keys))
    batches = [batch for batch in groups.batches() if batch.tasks[0] >= since]
    return Change(Earlier(mean, residuals), noise, batches)


def culprits(
    last: Head,
    new: Head,
    changes: Mapping[int, Change],
    earlier: Callable[[int], Earlier | None],
    usual: Noise,
) -> list[Culprit]:
    """The batches of this task that clearly make `new` worse than `last`.

    Only classes that both heads have compete, so new classes count for nothing. `earlier` gives
    any class that is not in `changes`, by id, and `usual` stands in for an unknown noise.
    """
    found = {
        class_id: changes[class_id].earlier if class_id in changes else earlier(class_id)
        for class_id in last.rows
        if class_id in new.rows
    }
    known = {class_id: item for class_id, item in found.items() if item}
    if len(known) < 2:
        return []
    suspects = [
        suspect
        for class_id, change in changes.items()
        if class_id in known
        for suspect in _suspects(class_id, change, known, change.noise or usual)
    ]
    if not suspects:
        return []
    (old_right, old_sure), (right, sure) = (_scores(head, known) for head in (last, new))
    row = {class_id: index for index, class_id in enumerate(known)}
    is_severe = np.mean(old_right - right) >= _SEVERE_FALL

    def is_culprit(suspect: Culprit) -> bool:
        own = row[suspect.class_id]
        if suspect.looks_like is None:
            return bool(is_severe and (old_right - right)[own] >= _SEVERE_CLASS_FALL)
        return bool((old_sure - sure)[[own, row[suspect.looks_like]]].max() >= _CLEAR_FALL)

    return list(filter(is_culprit, suspects))


def _suspects(
    class_id: int, change: Change, known: Mapping[int, Earlier], noise: Noise
) -> list[Culprit]:
    """The batches that are further from their class than chance, with what they look like."""
    own = change.earlier.mean
    far = [
        batch
        for batch in change.batches
        if likeness.distance(batch.mean, own, noise.spread)
        > likeness.leeway(batch.mean, own, noise)
    ]
    if not far:
        return []
    others = [other for other in known if other != class_id]
    means = [known[other].mean for other in others]
    nearest = likeness.distances([batch.mean for batch in far], means, noise.spread).argmin(axis=1)
    return [
        Culprit(
            class_id,
            batch,
            others[index]
            if likeness.is_mislabelled(batch.mean, own, means[index], noise)
            else None,
        )
        for batch, index in zip(far, nearest, strict=True)
    ]


def _scores(head: Head, known: Mapping[int, Earlier]) -> tuple[Floats, Floats]:
    """For each class's pseudo features: the share named rightly, and their mean probability."""
    rows = [head.rows[class_id] for class_id in known]
    weights, bias = head.weights[rows], head.bias[rows]
    right, sure = np.empty(len(rows)), np.empty(len(rows))
    for index, item in enumerate(known.values()):
        offsets = np.vstack([item.residuals @ weights.T, np.zeros((1, len(rows)), np.float32)])
        logits = weights @ item.mean.vector + bias + np.vstack([offsets, -offsets])
        right[index] = np.mean(logits.argmax(axis=1) == index)
        sure[index] = softmax(logits)[:, index].mean()
    return right, sure
