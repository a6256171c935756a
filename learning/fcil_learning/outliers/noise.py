"""How far apart two means of views are, once what chance adds is allowed for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fcil_proto.arrays import Floats, Ints

SIGNIFICANT = 3.0
"""What lies beyond this many standard deviations is not chance."""
LATITUDE = 4.0
"""A mean may be this many times further off, squared, than the model expects: twice as far."""
_CONTRASTS = 32
"""This many differences of groups are enough to measure `Noise.chance`."""
_USUAL_CHANCE = 0.2
"""The `Noise.chance` of a class with too few groups to measure it. Photos have 0.1 to 0.2."""


class Mean(NamedTuple):
    """The mean [D] of some views, and how many they are."""

    vector: Floats
    views: float

    def at_site(self, share: float) -> "Mean":
        """Return this mean with fewer views, to allow for a site's offset in its error.

        `share` is that offset, as a share of a view's spread.
        """
        return Mean(self.vector, 1 / (1 / self.views + share))


class Noise(NamedTuple):
    """How single views scatter about their mean.

    `spread` is a view's expected squared distance from its mean: the covariance's trace. `chance`
    is the covariance's Frobenius norm as a share of that. It bounds the variance along any one
    direction, and gives the scatter of a squared distance.
    """

    spread: float
    chance: float

    def distance(self, first: Mean, second: Mean) -> float:
        """Estimate the squared distance between the true means. Chance can make it negative."""
        offset = first.vector - second.vector
        return float(offset @ offset) - self.spread * (1 / first.views + 1 / second.views)

    def distances(self, first: Sequence[Mean], second: Sequence[Mean]) -> Floats:
        """Return the `distance` [N, M] of each of `first` from each of `second`."""
        (a, a_views), (b, b_views) = stacked(first), stacked(second)
        origin = b.mean(axis=0)  # Near the origin, float32 keeps small differences.
        a, b = a - origin, b - origin
        a_part = np.vecdot(a, a) - self.spread / a_views
        found: Floats = a_part[:, None] + np.vecdot(b, b) - self.spread / b_views - 2 * a @ b.T
        return found

    def leeway(self, first_views: float, second_views: float) -> float:
        """Return the `distance` that two means of one thing hardly ever exceed."""
        share = 1 / first_views + 1 / second_views
        return SIGNIFICANT * math.sqrt(2) * self.chance * self.spread * share

    def tells_apart(self, first: Mean, second: Mean) -> bool:
        return self.distance(first, second) > self.leeway(first.views, second.views)


def measure(means: Floats, views: Floats, owners: Ints, batches: Ints) -> Noise | None:
    """Measure the noise from differences between one class's groups [G, D].

    The result is None if there is only one group.

    Groups of one batch differ by noise alone, so only those are compared if there are enough.
    """
    order = np.lexsort((batches, owners))
    first, second = order[:-1], order[1:]
    if not len(first):
        return None
    is_within = batches[first] == batches[second]
    if 2 * is_within.sum() >= len(first):
        first, second = first[is_within], second[is_within]
    contrasts = means[first] - means[second]
    squares = np.maximum(np.vecdot(contrasts, contrasts), 1e-30)
    spread = median(squares / (1 / views[first] + 1 / views[second]), votes(owners[first]))
    # Neighbouring differences share a group, so every second one is taken.
    some = slice(None, None, max(2, len(first) // _CONTRASTS))
    directions = contrasts[some] / np.sqrt(squares[some, None])
    cosines = (directions @ directions.T)[np.triu_indices(len(directions), 1)]
    chance = math.sqrt((float(cosines @ cosines) + _USUAL_CHANCE**2) / (len(cosines) + 1))
    return Noise(spread, max(chance, 1 / math.sqrt(means.shape[1])))


def borne_out(spread: float, squared_distances: Floats) -> Floats:
    """Return the most views that means can hold, given how far they lie from where they should.

    The mean of n views lies about spread / n from there, squared. `LATITUDE` times that is allowed.
    """
    views: Floats = LATITUDE * max(spread, 1e-30) / np.maximum(squared_distances, 1e-30)
    return views


def mean_of(means: Sequence[Mean]) -> Mean:
    vectors, views = stacked(means)
    return Mean((views / views.sum()) @ vectors, float(views.sum()))


def stacked(means: Sequence[Mean]) -> tuple[Floats, Floats]:
    """Return the vectors [N, D] and the views [N] of `means`."""
    vectors = np.array([mean.vector for mean in means], np.float32)
    return vectors, np.array([mean.views for mean in means], np.float32)


def votes(owners: Ints) -> Floats:
    """Return weights for rows that give each of their owners one vote."""
    shares: Floats = 1 / np.bincount(owners)[owners]
    return shares


def median(values: Floats, weights: Floats) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
