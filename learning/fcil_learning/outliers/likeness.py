"""Whether the means of two sets of views show the same thing, allowing for chance.

The numbers here were set on validation images by benchmarks/quality.py.
"""

import math
from typing import NamedTuple

import numpy as np

from fcil_proto.arrays import Floats, Ints

_USUAL_CHANCE = 0.2
_CHANCE_ROWS = 32
_LEAST_CHANCE_ROWS = 6
_SIGNIFICANT = 3.0
"""In standard deviations."""
_FEW_VIEWS = 5.0
"""The mean of so few strays further than a normal law says, and needs one deviation more."""
_WRONG_SIDE = 0.7
"""How far along the way from its own class to another a mean must lie."""
_NEAR = 0.35
"""Of the squared distance between the two classes, what may be left between it and the other."""


class Noise(NamedTuple):
    """`spread` is a view's expected squared distance from its mean: the covariance's trace.

    `chance` is the covariance's Frobenius norm as a share of that. It bounds the variance along
    any one direction, and gives the scatter of a squared distance.
    """

    spread: float
    chance: float = _USUAL_CHANCE


class Mean(NamedTuple):
    """The mean [D] of so many views."""

    vector: Floats
    views: float

    def blurred(self, share: float) -> "Mean":
        """As sure as it is once this share of a view's spread is added to its error."""
        return Mean(self.vector, 1 / (1 / self.views + share))


class Batch(NamedTuple):
    """What one device taught of a class, in some tasks."""

    device: str
    tasks: tuple[int, ...]
    mean: Mean


def mean_of(means: Floats, views: Floats) -> Mean:
    total = float(views.sum())
    return Mean((views / total).astype(np.float32) @ means, total)


def means_by_owner(means: Floats, views: Floats, owners: Ints) -> tuple[Floats, Floats]:
    """means [G, D], views [G], owners [G] from 0 -> each owner's mean [K, D] and views [K]."""
    order = np.argsort(owners, kind="stable")
    totals = np.bincount(owners, views).astype(np.float32)
    firsts = np.searchsorted(owners[order], np.arange(len(totals)))
    return np.add.reduceat(means[order] * (views / totals[owners])[order, None], firsts), totals


def noise_within(means: Floats, views: Floats, owners: Ints) -> Noise | None:
    """From groups' distances to their own owner's mean. None if no owner has two groups."""
    centres, totals = means_by_owner(means, views, owners)
    rows = np.flatnonzero(totals[owners] > views)
    if not len(rows):
        return None
    scales = 1 / np.sqrt(1 / views[rows] - 1 / totals[owners[rows]] + 1e-12)
    residuals = (means[rows] - centres[owners[rows]]) * scales[:, None]
    spread = max(float(np.median(np.vecdot(residuals, residuals))), 1e-30)
    some, own = residuals[:_CHANCE_ROWS] / math.sqrt(spread), owners[rows[:_CHANCE_ROWS]]
    # Two residuals about one mean of few groups are correlated, whatever the covariance.
    sizes = np.bincount(owners)[own]
    is_free = (own[:, None] != own) | (sizes >= _LEAST_CHANCE_ROWS)
    products = (some @ some.T)[np.triu(is_free, 1)]
    if len(products) < _LEAST_CHANCE_ROWS**2 // 2:
        return Noise(spread)
    return Noise(spread, min(float(products.std()), 1.0))


def pooled(noises: list[Noise]) -> Noise:
    return Noise(*np.median(noises, axis=0).tolist())


def distances(first: list[Mean], second: list[Mean], spread: float) -> Floats:
    """[N, M] squared distances between the true means: what chance adds is taken off."""
    (a, a_views), (b, b_views) = _stacked(first), _stacked(second)
    centre = b.mean(axis=0)  # Near the origin, float32 keeps small differences.
    a, b = a - centre, b - centre
    a_part, b_part = np.vecdot(a, a) - spread / a_views, np.vecdot(b, b) - spread / b_views
    found: Floats = a_part[:, None] + b_part - 2 * a @ b.T
    return found


def _stacked(means: list[Mean]) -> tuple[Floats, Floats]:
    vectors = np.array([mean.vector for mean in means], np.float32)
    return vectors, np.array([mean.views for mean in means], np.float32)


def distance(first: Mean, second: Mean, spread: float) -> float:
    offset = first.vector - second.vector
    return float(offset @ offset) - spread * (1 / first.views + 1 / second.views)


def leeway(first: Mean, second: Mean, noise: Noise) -> float:
    """The `distance` that two means of one thing hardly ever exceed."""
    share = 1 / first.views + 1 / second.views
    return _SIGNIFICANT * math.sqrt(2) * noise.chance * noise.spread * share


def is_on_wrong_side(mean: Mean, own: Mean, rival: Mean, noise: Noise) -> bool:
    """Whether `mean` lies most of the way from its own class to the rival, and not by chance."""
    axis = rival.vector - own.vector
    apart = distance(own, rival, noise.spread)
    if apart <= leeway(own, rival, noise):
        return False
    along = float((mean.vector - own.vector) @ axis) - noise.spread / own.views
    variance = noise.chance * noise.spread * float(axis @ axis) * (1 / mean.views + 1 / own.views)
    deviations = _SIGNIFICANT + min(1.0, _FEW_VIEWS / mean.views)
    return along > max(_WRONG_SIDE * apart, deviations * math.sqrt(variance))


def is_mislabelled(mean: Mean, own: Mean, rival: Mean, noise: Noise) -> bool:
    """On the rival's side, and near it. An unusual site or a new thing is far from both."""
    near = _NEAR * distance(own, rival, noise.spread) + leeway(mean, rival, noise) / _SIGNIFICANT
    return distance(mean, rival, noise.spread) < near and is_on_wrong_side(mean, own, rival, noise)
