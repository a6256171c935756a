"""Turning a method's weights into the head that devices get, as like their last one as it can be.

Weights are whole numbers of one step, so the difference of two heads is exact and mostly zeros.
The numbers here were set on validation images by the `steps` section of benchmarks/accuracy.py.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Final, NamedTuple

import numpy as np

from fcil_learning.heads.rounding import PseudoFeatures, leads
from fcil_learning.heads.statistics import Statistics
from fcil_learning.heads.variation import variation_of
from fcil_proto import integers, limits
from fcil_proto.arrays import WHOLE, Array, Bits, Floats
from fcil_proto.head import Head, class_entry, digest
from fcil_proto.messages import ClassEntry, Model, Transform, Weights

_STEP, _SMALL_HEAD_STEP = 0.3, 0.1
"""The rounding step, as a share of the scaled weights' deviation.

It is halved while it costs a class too much.
"""
_TOLERATED_LOSS, _SMALL_HEAD_LOSS = 0.05, 0.005
"""The share of any one class's pseudo features that rounding may lose. On CIFAR-100 the first step
costs the worst of 100 classes about 0.03."""
_LARGEST_CODE = integers.LARGEST // 2
"""The most steps in a weight: half the limit, so that the difference of two heads can be sent."""
_FLOAT32: Final = 32
_SMALL_HEAD = 4096
"""A head of up to this many weights costs too little to be worth coarse steps."""
_INERTIA, _RESTING_INERTIA = 0.15, 0.75
"""A weight keeps its last value until it is half a step and this much more away."""
_MOVED = 0.6
"""A class has moved if its weights are typically this many steps from the last head's.

Rounding alone typically leaves them 0.29 of a step from their values.
"""
_COLUMN_DRIFT = 0.25
"""The last head's scale for each feature is kept until it is off by this share, typically."""
_STEP_DRIFT = 1.3
_NEGLIGIBLE_GROWTH = 1.01
"""A class's entry is kept while its views grow by less than this, and its prototype is as near."""
_NEGLIGIBLE_SHIFT = 1e-4
"""How much further off, squared, a kept prototype may be, as a share of a view's spread."""
_NEGLIGIBLE_MARGIN = 0.01
"""A change of bias that is not worth publishing, as a share of a typical margin.

The margin is how far a prototype scores its own class above the average one.
"""


def is_small(classes: int, features: int) -> bool:
    return classes * features <= _SMALL_HEAD


class _Grid(NamedTuple):
    """Weights [C, D] in steps, before rounding; the step; and the log scale of each feature."""

    values: Floats
    step: float
    columns: Array


class Packer:
    """A maker of the heads of one task, which share their classes. `previous` is the last head."""

    def __init__(
        self,
        known: Statistics,
        space: str,
        transform: Transform,
        prototype_bits: Bits,
        spread: float = 0.0,
        previous: Head | None = None,
    ) -> None:
        self._known, self._space = known, space
        self._spread = min(spread or known.spread, limits.MAGNITUDE)
        self._transform: Transform = transform
        self._previous = previous
        self._classes = [self._entry(row, prototype_bits) for row in range(len(known.ids))]

    @cached_property
    def _variation(self) -> float:
        deviations = np.sqrt(self._known.scatter.diagonal().clip(1e-30))
        columns = None if self._transform == "sqrt-l2" else deviations.min() / deviations
        return round(min(variation_of(self._known, columns), limits.MAGNITUDE), 3)

    def _entry(self, row: int, bits: Bits) -> ClassEntry:
        known, previous = self._known, self._previous
        class_id, name, views = known.ids[row], known.names[row], max(1, round(known.views[row]))
        prototype = Array.of(known.means[row], bits)
        if previous and class_id in previous.rows:
            old = previous.classes[previous.rows[class_id]]
            if old.name == name and old.views < views < old.views * _NEGLIGIBLE_GROWTH:
                error = np.sum(np.square(prototype.values() - known.means[row]))
                old_error = np.sum(np.square(old.prototype.values() - known.means[row]))
                if old_error < _NEGLIGIBLE_GROWTH * error + _NEGLIGIBLE_SHIFT * self._spread:
                    return old
        return class_entry(class_id, name, views, prototype)

    def exact(self, weights: Floats, bias: Floats, deviations: Floats | None = None) -> Head:
        """Return a head with these weights [C, D] and this bias [C], in float32."""
        columns = None if deviations is None else _columns(deviations)
        if columns:
            weights = weights / np.exp(columns.values())
        bound = limits.MAGNITUDE
        packed = Weights(Array.of(weights.clip(-bound, bound)), columns)
        return self._head(packed, bias.clip(-bound, bound), 1)

    def quantised(self, weights: Floats, bias: Floats, deviations: Floats) -> Head:
        """Return a head that is rounded if some step costs no class much, and else in float32.

        A feature that varies little has large weights, so each is scaled by its deviation.
        """
        self._refine_prototypes(weights, bias)
        tolerated = _SMALL_HEAD_LOSS if is_small(*weights.shape) else _TOLERATED_LOSS
        least = self._pseudo_features.accuracies(weights, bias) - tolerated
        for grid, codes in self._roundings(weights, _columns(deviations)):
            head = self._rounded(grid, codes, bias)
            if (self._pseudo_features.accuracies(head.weights, head.bias) >= least).all():
                return head
        return self.exact(weights, bias, deviations)

    def _refine_prototypes(self, weights: Floats, bias: Floats) -> None:
        """Keep a prototype in float32 if rounding would take it halfway to losing its class."""
        rounded = np.array([entry.prototype.values() for entry in self._classes])
        before, after = (leads(rows, weights, bias)[1] for rows in (self._known.means, rounded))
        for row in np.flatnonzero(after[:, 0] < before[:, 0] / 2):
            if before[row, 0] > 0:
                self._classes[row] = self._entry(int(row), _FLOAT32)

    @cached_property
    def _pseudo_features(self) -> PseudoFeatures:
        return PseudoFeatures(self._known)

    def _roundings(self, weights: Floats, columns: Array) -> Iterator[tuple[_Grid, Floats]]:
        """Yield grids with the weights' codes on them, the cheapest to send first."""
        grid = self._grid(weights, columns)
        if near := self._near_previous(weights, grid):
            yield near
            yield near[0], np.rint(near[0].values)
        yield grid, np.rint(grid.values)
        # Packing spends a bit on each step of a code, so float32 is no dearer than large codes.
        while 0 < 2 * np.abs(grid.values).mean() <= _FLOAT32:
            grid = _Grid(2 * grid.values, grid.step / 2, columns)
            yield grid, np.rint(grid.values)

    def _rounded(self, grid: _Grid, codes: Floats, bias: Floats) -> Head:
        codes = codes.clip(-_LARGEST_CODE, _LARGEST_CODE)
        # Rounding leaves each class's score for its own prototype as it was.
        error = (grid.values - codes) * np.exp(grid.columns.values())
        bias = bias / grid.step + np.vecdot(error, self._known.means)
        packed = Weights(Array.of_integers(codes.astype(np.int16)), grid.columns)
        bound = limits.MAGNITUDE
        return self._head(packed, (bias - bias.mean()).clip(-bound, bound), min(grid.step, bound))

    def _grid(self, weights: Floats, columns: Array) -> _Grid:
        scaled = weights / np.exp(columns.values())
        share = _SMALL_HEAD_STEP if is_small(*weights.shape) else _STEP
        step = share * _size(scaled) or 1.0
        return _Grid(scaled / np.float32(step), step, columns)

    def _near_previous(self, weights: Floats, fresh: _Grid) -> tuple[_Grid, Floats] | None:
        """Return the weights on the last head's grid and their codes, or None if it is unfit."""
        previous, ids = self._previous, self._known.ids
        packed = previous.packed_weights if previous else None
        if not previous or not packed or packed.matrix.bits != WHOLE or not packed.columns:
            return None
        rows = [row for row, class_id in enumerate(ids) if class_id in previous.rows]
        if len(rows) < len(previous.rows):  # The others' mean would show a class that has gone.
            return None
        if (
            len(rows) < 2
            or np.std(packed.columns.values() - fresh.columns.values()) > _COLUMN_DRIFT
        ):
            return None
        old = packed.matrix.values()[[previous.rows[ids[row]] for row in rows]]
        grid = self._grid(weights, packed.columns)
        # The same vector added to every class's weights changes no probability.
        new_mean, old_mean = grid.values[rows].mean(axis=0), old.mean(axis=0)
        old_size = math.sqrt(max(_size(old - old_mean) ** 2 - 1 / 12, 1e-12))
        ratio = _size(grid.values[rows] - new_mean) / old_size
        # A last head whose step had been halved keeps that step.
        halvings = max(round(-math.log2(ratio)), 0) if ratio else 0
        if not 1 / _STEP_DRIFT < ratio * 2**halvings < _STEP_DRIFT:
            return None
        values = (grid.values - new_mean) / np.float32(ratio) + old_mean
        codes, change = np.rint(values), values[rows] - old
        codes[rows] = old + _steps_to_take(change)
        return _Grid(values, grid.step * ratio, packed.columns), codes

    def _head(self, weights: Weights, bias: Floats, scale: float) -> Head:
        return Head(
            Model(
                self._space,
                self._transform,
                tuple(self._classes),
                digest(weights),
                weights,
                Array.of(bias),
                scale,
                self._spread,
                variation=self._variation,
            )
        )


def _steps_to_take(change: Floats) -> Floats:
    """Round each weight's `change` [C, D] to whole steps, leaning towards no change.

    A class whose weights have hardly moved keeps all but those that are far off.
    """
    has_moved = np.sqrt(np.square(change).mean(axis=1, keepdims=True)) > _MOVED
    inertia = np.where(has_moved, _INERTIA, _RESTING_INERTIA)
    steps: Floats = np.copysign(np.floor(np.maximum(np.abs(change) + 0.5 - inertia, 0)), change)
    return steps


def _columns(deviations: Floats) -> Array:
    return Array.of(-np.log(deviations / deviations.mean()), 8)


def _size(values: Floats) -> float:
    """Return the root of the mean square of `values`."""
    return math.sqrt(float(np.vdot(values, values)) / values.size)


def makes_no_difference(old: Head, new: Head) -> bool:
    """Return whether a device that kept `old` would have the same classes, and predict alike."""
    if old.digests != new.digests or not math.isclose(
        old.model.scale, new.model.scale, rel_tol=0.02
    ):
        return False
    if len(new.classes) < 2:
        return True
    own = np.vecdot(new.weights - new.weights.mean(axis=0), new.prototypes) + new.bias
    shifts = (new.model.bias.values() - old.model.bias.values()) * new.model.scale
    return float(np.ptp(shifts)) <= _NEGLIGIBLE_MARGIN * float(np.median(own) - new.bias.mean())
