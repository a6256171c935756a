"""The aggregator's stand-in for the fleet's loss: cross-entropy on pseudo features of its own.

A group mean, moved away from its prototype by the square root of the group's size, scatters like
one image of that class. Each is used twice, the second time mirrored in the prototype.
"""

import math

import numpy as np

from fcil_aggregator.methods.base import Statistics
from fcil_aggregator.methods.discriminant import Covariance, Linear, divide
from fcil_proto.arrays import Floats
from fcil_proto.head import softmax

PULL = 1.6
"""The strength of the pull towards the discriminant, where each class's loss weighs 1."""
_LEAST_IN_CLASS = 8
_STEPS = 5
_PRECONDITIONER_SHRINKAGE = 0.7


class Surrogate:
    """Rows and gradients are [C, D + 1], as in `Linear`."""

    def __init__(self, known: Statistics, spread: Covariance, start: Linear) -> None:
        self.start = start
        classes, features = known.means.shape
        sample = known.sample
        inflation = 1 / np.maximum(1 / sample.sizes - 1 / known.samples[sample.rows], 1e-6)
        residuals = (sample.means - known.means[sample.rows]) * np.sqrt(inflation)[:, None]
        if not len(residuals):
            residuals = np.zeros((1, features))
        # A class with few groups borrows from the others, or training would crowd it out.
        lacking = np.maximum(_LEAST_IN_CLASS - np.bincount(sample.rows, minlength=classes), 0)
        borrowed = np.arange(lacking.sum()) * 7919 % len(residuals)
        labels = np.concatenate([sample.rows, np.repeat(np.arange(classes), lacking)])
        order = np.argsort(labels, kind="stable")
        sources = np.concatenate([np.arange(len(sample.rows)), borrowed])[order]
        self._residuals = residuals.astype(np.float32, copy=False)[sources]
        self._labels = labels[order]
        self._firsts = np.searchsorted(self._labels, np.arange(classes))
        self._shares = (0.5 / np.bincount(labels)[self._labels]).astype(np.float32)
        offsets = known.means - start.centre
        self._prototypes = np.column_stack([offsets, np.ones(classes, np.float32)])
        total = spread.shrunk(max(spread.shrinkage, _PRECONDITIONER_SHRINKAGE))
        total += offsets.T @ offsets / np.float32(classes)
        self._inverse = divide(np.eye(features, dtype=np.float32), total)
        self.start_logits = self.logits(start.rows)
        self.reach = float(np.sqrt(np.vdot(start.weights @ total, start.weights)))
        """The length of the discriminant, in the units of `length`."""

    def precondition(self, gradient: Floats) -> Floats:
        return np.column_stack([gradient[:, :-1] @ self._inverse, gradient[:, -1]])

    def length(self, gradient: Floats) -> float:
        """How far `gradient` would move the head if only the pull held it back."""
        return math.sqrt(max(float(np.vdot(gradient, self.precondition(gradient))), 0)) / PULL

    def logits(self, rows: Floats) -> Floats:
        """[2, G, C]"""
        centres = (self._prototypes @ rows.T)[self._labels]
        offsets = self._residuals @ rows[:, :-1].T
        return np.stack([centres + offsets, centres - offsets])

    def accuracy(self, logits: Floats) -> float:
        right = logits.argmax(axis=-1) == self._labels
        return float((right * self._shares).sum()) / len(self._firsts)

    def gradient(self, probabilities: Floats, weights: Floats | None = None) -> Floats:
        """Of the loss, with each class weighted by `weights` [C]."""
        errors = probabilities.copy()
        errors[:, np.arange(len(self._labels)), self._labels] -= 1
        shares = self._shares if weights is None else self._shares * weights[self._labels]
        errors *= shares[:, None]
        gradient: Floats = np.add.reduceat(errors[0] + errors[1], self._firsts).T @ self._prototypes
        gradient[:, :-1] += (errors[0] - errors[1]).T @ self._residuals
        return gradient

    def minimise(self, correction: Floats) -> tuple[Floats, float]:
        """The rows that minimise the loss, the pull, and <correction, rows>; and their accuracy.

        Preconditioned conjugate gradients, with a Newton step along each direction.
        """
        rows = self.start.rows.copy()
        logits = self.start_logits.copy()
        # `moved` and `heading` are `rows - start` and `direction` before preconditioning.
        moved, heading, direction, last_step = (np.zeros_like(rows) for _ in range(4))
        last_size = np.inf
        for _ in range(_STEPS):
            probabilities = softmax(logits)
            gradient = self.gradient(probabilities) + PULL * moved + correction
            step = self.precondition(gradient)
            size = float(np.vdot(gradient, step))
            if size < 1e-12:
                break
            keep = max(0.0, (size - float(np.vdot(gradient, last_step))) / last_size)
            direction, heading = keep * direction - step, keep * heading - gradient
            last_step, last_size = step, size
            change = self.logits(direction)
            weighted = probabilities * change
            variance = np.vecdot(weighted, change) - weighted.sum(axis=-1) ** 2
            curvature = (variance * self._shares).sum() + PULL * np.vdot(direction, heading)
            stride = np.float32(-np.vdot(gradient, direction) / curvature)
            rows += stride * direction
            moved += stride * heading
            logits += stride * change
        return rows, self.accuracy(logits)
