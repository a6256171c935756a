"""Telling an image of no known class, by its squared distance from the winning prototype.

A class's limit is its spread, raised by how much that distance varies among the fleet's groups.
A class of one recording has no spread to go by, so its limit is a share of the way to the next.
A site whose images lie further off has one limit of its own, from those images.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median

import numpy as np

from fcil_learning.heads.variation import USUAL_VARIATION, robust_deviation
from fcil_learning.predicting.taught import ViewsTotal
from fcil_proto.arrays import Floats, Ints
from fcil_proto.errors import InputError

UNKNOWN_ABOVE = 1.75
"""The novelty above which an image is unknown, in standard deviations.

About 5% of known images are further: `unknown` in benchmarks/real.py.
"""
_FEW_VIEWS = 3
_SHARE_OF_THE_WAY = 0.5
"""A limit's share of the squared distance to the nearest other class.

Set by `people` in benchmarks/real.py.
"""
_LEAST_SITE_VIEWS = 10
_HALF_BELIEVED_VIEWS = 200
"""With this many views in all, the head's measure of each feature's deviation counts half."""


@dataclass(frozen=True)
class Spread:
    """How views lie about their prototypes."""

    usual: float = 0.0
    """A view's usual squared distance from its prototype, or 0 if that is not known."""
    variation: float = 0.0
    """The standard deviation of that squared distance, as a share of `usual`, or 0 if unknown."""
    scale: float = math.inf
    """The extractor's scale: the usual squared distance between two unrelated images."""
    site_views: Mapping[int, ViewsTotal] = field(default_factory=dict)
    """What this device was taught, by the class's row."""
    site_frames: Mapping[int, Floats] = field(default_factory=dict)
    """Some of the frames [N, D] that this device was taught, if they are still kept."""
    calibration: float | None = None
    """One limit for all classes, as a multiple of a typical one: see `calibration_for`."""


class NoveltyLimits:
    """The limits on novelty for prototypes [C, D] of `views` [C] each.

    `columns` [D] are about 1 / each feature's deviation. `is_unit` says whether features have unit
    length.
    """

    def __init__(
        self, prototypes: Floats, views: Floats, columns: Floats, spread: Spread, *, is_unit: bool
    ) -> None:
        self._prototypes, self._views, self._spread = prototypes, views, spread
        self._is_unit = is_unit
        weights = columns ** (2 * float(views.sum() / (views.sum() + _HALF_BELIEVED_VIEWS)))
        self.weights: Floats = weights * np.mean(columns**-2) / np.mean(weights * columns**-2)
        """The weights [D] of each feature's squared difference.

        They leave the usual distance as it is.
        """
        # Chance alone varies a sum of so few squares by the second amount.
        self._variation = max(spread.variation or USUAL_VARIATION, math.sqrt(2 / len(columns)))
        self._margin = 1 + UNKNOWN_ABOVE * self._variation

    @cached_property
    def limits(self) -> Floats:
        """The squared distance [C] past which an image is unknown."""
        spread, views = self._spread, self._views
        if spread.calibration is not None:
            return np.full(len(views), spread.calibration * self._typical_limit, np.float32)
        limits = np.maximum(self._class_limits, self._site_limit())
        for row, frames in spread.site_frames.items():
            if views[row] < _FEW_VIEWS and len(frames) >= 2 * views[row]:  # It is a recording.
                farthest = float(self.distances(frames, row).max())
                limits[row] = max(farthest * self._margin, self._reach(row))
        return np.where(limits > 0, limits, np.inf).astype(np.float32)

    @cached_property
    def _class_limits(self) -> Floats:
        views = self._views
        # A mean of unit vectors falls short of unit length by their spread.
        shortfalls = (1 - np.vecdot(self._prototypes, self._prototypes)) * self._is_unit
        # A prototype of few views is nearer to those than to a new one.
        spreads = np.maximum(shortfalls * views / np.maximum(views - 1, 1), self._spread.usual)
        limits: Floats = spreads * (1 + 1 / views) * self._margin
        for row in np.flatnonzero(views < _FEW_VIEWS).tolist():
            limits[row] = max(limits[row], self._reach(row))
        return limits

    @cached_property
    def _typical_limit(self) -> float:
        typical: float = median(self._class_limits.tolist())
        return typical if 0 < typical < math.inf else 1.0

    def _reach(self, row: int) -> float:
        """Return a share of the way to the nearest other class, or to an unrelated image."""
        others = np.delete(self.distances(self._prototypes, row), row)
        return _SHARE_OF_THE_WAY * float(others.min(initial=self._spread.scale))

    def _site_limit(self) -> float:
        """Return a limit from how far a typical class's views lie from its prototype here.

        It is 0 with few views.
        """
        usual, held_out, all_views = self._spread.usual, [], 0.0
        for row, taught in self._spread.site_views.items():
            if taught.views >= 1 and (views := self._views[row]) >= _FEW_VIEWS:
                within = usual * (1 - 1 / taught.views)
                if self._is_unit:
                    within = 1 - float(taught.mean @ taught.mean)
                # These views have drawn the prototype towards them, and a new one has not.
                held_out.append((within + self.distances(taught.mean, row)) * views / (views - 1))
                all_views += taught.views
        if all_views < _LEAST_SITE_VIEWS:
            return 0.0
        typical = float(median(held_out))
        between_classes = robust_deviation([float(own) - typical for own in held_out])
        return typical + UNKNOWN_ABOVE * math.hypot(self._variation * usual, between_classes)

    def distances(self, features: Floats, rows: Ints | int) -> Floats:
        """Return the squared distances [N] of transformed features [N, D] from prototypes.

        `rows` [N] says which prototype each is measured from.
        """
        distances: Floats = np.vecdot(np.square(features - self._prototypes[rows]), self.weights)
        return distances

    def novelties(self, features: Floats, rows: Ints) -> Floats:
        """Return what `distances` does, but in standard deviations from a typical class member."""
        excess = self.distances(features, rows) / self.limits[rows] - 1
        novelties: Floats = UNKNOWN_ABOVE + excess * self._margin / self._variation
        return novelties

    def calibration_for(self, distances: Floats, rate: float) -> float:
        """Return the calibration that leaves about `rate` of images at `distances` [N] unknown.

        Raises InputError if they are too few to show that.
        """
        if (len(distances) + 1) * rate < 1 - 1e-9:
            raise InputError(
                f"A rate of {rate:g} needs at least {math.ceil(round(1 / rate - 1, 6))} images, "
                f"not {len(distances)}. Give more, or a higher rate."
            )
        place = int(round((len(distances) + 1) * (1 - rate), 6))
        # A little more, so that rounding does not make the image at the limit unknown.
        return (float(np.sort(distances)[place - 1]) * (1 + 1e-6) + 1e-12) / self._typical_limit
