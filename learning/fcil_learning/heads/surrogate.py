"""The aggregator's stand-in for the fleet's loss: cross-entropy on pseudo features of its own.

A group mean, moved away from its prototype by the square root of the group's size, scatters like
one image of that class. Each is used twice, the second time mirrored in the prototype.

Training on them, with a pull towards the discriminant, recovers some of what a shared covariance
misses.
"""

import math
from typing import NamedTuple

import numpy as np

from fcil_learning.heads.discriminant import Covariance, Linear
from fcil_learning.heads.statistics import Statistics
from fcil_proto.arrays import Floats, Ints
from fcil_proto.head import softmax

PULL = 1.6
"""The strength of the pull towards the discriminant, where each class's loss weighs 1."""
_LEAST_IN_CLASS = 8
_BORROWING_STRIDE = 7919
"""The stride between borrowed groups: a prime, so that they come from all over the sample."""
_STEPS = 5
"""The number of conjugate-gradient steps in training a head."""
_PAGE = 1024
_PAGE_LOGITS = 2**17
"""Logits are worked on so many at a time, which bounds memory and suits a processor's cache."""
_PRECONDITIONER_SHRINKAGE = 0.7


class _Logits(NamedTuple):
    """The logits of the prototypes [C, C], and what each group's residual adds or takes [G, C]."""

    centres: Floats
    offsets: Floats


class Surrogate:
    """The loss on the aggregator's pseudo features.

    Rows and gradients are [C, D + 1], as in `Linear`.
    """

    def __init__(self, known: Statistics, shared: Covariance, start: Linear) -> None:
        self.start = start
        classes, sample = len(known.ids), known.sample
        # A class with few groups borrows from the others, or training would crowd it out.
        lacking = np.maximum(_LEAST_IN_CLASS - np.bincount(sample.rows, minlength=classes), 0)
        labels = np.concatenate([sample.rows, np.repeat(np.arange(classes), lacking)])
        order = np.argsort(labels, kind="stable")
        borrowed = np.arange(lacking.sum()) * _BORROWING_STRIDE % max(len(sample.rows), 1)
        sources = np.concatenate([np.arange(len(sample.rows)), borrowed])[order]
        self._residuals = view_residuals(known, sources)
        self._labels = labels[order]
        rows = max(1, _PAGE_LOGITS // classes)
        self._pages = [slice(start, start + rows) for start in range(0, len(labels), rows)]
        self._shares = (0.5 / np.bincount(labels)[self._labels]).astype(np.float32)
        offsets = known.means - start.centre
        self._prototypes = np.column_stack([offsets, np.ones(classes, np.float32)])
        within, ridge = shared.shrunk(_PRECONDITIONER_SHRINKAGE)
        total = within.plus(offsets, 1 / classes)
        self._divide = total.divider(ridge)
        logits = self._logits(start.rows)
        self.start_accuracy = self._accuracy(logits)
        self._start_gradient = self._gradient(logits, self._shares)
        self._start_logits: _Logits | None = logits
        """The logits at `start`, until the first `minimise` uses them up.

        A copy for later calls would take too much memory.
        """
        weights = start.weights
        self.reach = math.sqrt(total.quadratic(weights) + float(np.vdot(weights * ridge, weights)))
        """The length of the discriminant, in the units of `length`."""

    def precondition(self, gradient: Floats) -> Floats:
        return np.column_stack([self._divide(gradient[:, :-1]), gradient[:, -1]])

    def length(self, gradient: Floats) -> float:
        """Return how far `gradient` would move the head if only the pull held it back."""
        return math.sqrt(max(float(np.vdot(gradient, self.precondition(gradient))), 0)) / PULL

    def _logits(self, rows: Floats) -> _Logits:
        return _Logits(self._prototypes @ rows.T, self._residuals @ rows[:, :-1].T)

    def _page(self, logits: _Logits, page: slice) -> Floats:
        """Return the logits [2, rows, C] of a page of pseudo features and their mirror images."""
        centres, offsets = logits.centres[self._labels[page]], logits.offsets[page]
        both = np.empty((2, *offsets.shape), np.float32)
        np.add(centres, offsets, out=both[0])
        np.subtract(centres, offsets, out=both[1])
        return both

    def _accuracy(self, logits: _Logits) -> float:
        right = np.hstack([self._page(logits, page).argmax(axis=-1) for page in self._pages])
        return float(((right == self._labels) * self._shares).sum()) / len(logits.centres)

    def gradient(self, rows: Floats, weights: Floats) -> Floats:
        """Return the loss's gradient at `rows`, with each class weighted by `weights` [C]."""
        return self._gradient(self._logits(rows), self._shares * weights[self._labels])

    def _gradient(self, logits: _Logits, shares: Floats) -> Floats:
        by_class, by_group = np.zeros_like(logits.centres), np.empty_like(logits.offsets)
        for page in self._pages:
            errors, labels = softmax(self._page(logits, page)), self._labels[page]
            errors[:, np.arange(len(labels)), labels] -= 1
            errors *= shares[page, None]
            present, firsts = np.unique(labels, return_index=True)
            by_class[present] += np.add.reduceat(errors[0] + errors[1], firsts)
            by_group[page] = errors[0] - errors[1]
        gradient: Floats = by_class.T @ self._prototypes
        gradient[:, :-1] += by_group.T @ self._residuals
        return gradient

    def _curvature(self, logits: _Logits, change: _Logits) -> float:
        """Return the loss's second derivative along `change`."""
        total = 0.0
        for page in self._pages:
            along = self._page(change, page)
            weighted = softmax(self._page(logits, page)) * along
            variance = np.vecdot(weighted, along) - weighted.sum(axis=-1) ** 2
            total += float((variance * self._shares[page]).sum())
        return total

    def minimise(self, correction: Floats) -> tuple[Floats, float]:
        """Return the rows that minimise loss + pull + <correction, rows>, and their accuracy.

        It uses preconditioned conjugate gradients, with a Newton step along each direction.
        """
        rows = self.start.rows.copy()
        logits, self._start_logits = self._start_logits or self._logits(rows), None
        # `moved` and `heading` are `rows - start` and `direction` before preconditioning.
        moved, heading, direction, last_step = (np.zeros_like(rows) for _ in range(4))
        last_size = np.inf
        for steps in range(_STEPS):
            of_loss = self._gradient(logits, self._shares) if steps else self._start_gradient
            gradient = of_loss + PULL * moved + correction
            step = self.precondition(gradient)
            size = float(np.vdot(gradient, step))
            if size < 1e-12:
                break
            keep = max(0.0, (size - float(np.vdot(gradient, last_step))) / last_size)
            direction, heading = keep * direction - step, keep * heading - gradient
            last_step, last_size = step, size
            change = self._logits(direction)
            curvature = self._curvature(logits, change) + PULL * np.vdot(direction, heading)
            stride = np.float32(-np.vdot(gradient, direction) / curvature)
            rows += stride * direction
            moved += stride * heading
            for values, along in zip(logits, change, strict=True):
                values += np.multiply(along, stride, out=along)
            del change, along
        return rows, self._accuracy(logits)


def view_residuals(known: Statistics, sources: Ints) -> Floats:
    """Return the sample's groups at `sources` as offsets from their prototypes.

    The offsets are scaled to be such as single views might have.
    """
    sample = known.sample
    if not len(sample.rows):
        return np.zeros((len(sources), known.means.shape[1]), np.float32)
    rows, residuals = sample.rows[sources], sample.means[sources]
    for start in range(0, len(rows), _PAGE):  # In place, since the sample is the largest array.
        residuals[start : start + _PAGE] -= known.means[rows[start : start + _PAGE]]
    residuals /= np.sqrt(np.maximum(1 / sample.sizes[sources] - 1 / known.views[rows], 1e-6))[
        :, None
    ]
    return residuals
