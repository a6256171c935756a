"""A linear discriminant from group means, and the temperature that calibrates it.

The mean of n images scatters about its class's prototype with 1/n of the class's covariance, so
the ledger estimates the shared covariance with no extra upload (as in FedCOF).

The estimate is shrunk towards its diagonal, the more the fewer groups there are.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from fcil_learning.heads.linalg import Divider, Symmetric
from fcil_learning.heads.statistics import Statistics
from fcil_proto.arrays import Floats, Ints
from fcil_proto.head import softmax

_LEAST_SHRINKAGE = 0.005
# The next four were set on validation splits by benchmarks/accuracy.py and situations.py.
_HALF_SHRUNK_AT = 0.6
"""The degrees of freedom per feature at which the estimate and the variances count equally."""
_SHRINKAGE_STEEPNESS = 1.2
_TRANSLATED_SHRINKAGE = 0.6
"""The least shrinkage when every class came through a wholly uncertain map."""
_FLAT_DEGREES = 30
"""The degrees of freedom at which the variances are evened out half as much as with none.

With none, they are evened out by a square root.
"""
_LEAST_SHARE = 1e-4
"""No feature varies less than this share of the mean variance, and no class less than this share
of its prototype's squared length."""
_HELD_OUT = 1500
_LEAST_HELD_OUT = 4


@dataclass(frozen=True)
class Covariance:
    """An estimate [D, D] of the shared covariance, and the variances [D] that it is shrunk to."""

    estimate: Symmetric
    variances: Floats
    shrinkage: float

    def shrunk(self, least: float) -> tuple[Symmetric, Floats]:
        """Shrink by at least `least`.

        Return what is left of the estimate, and the diagonal to add.
        """
        shrinkage = max(self.shrinkage, least)
        return self.estimate.times(1 - shrinkage), self.variances * np.float32(shrinkage)

    def divider(self) -> Divider:
        """Return a function that divides by the covariance that the discriminant uses."""
        estimate, ridge = self.shrunk(_LEAST_SHRINKAGE)
        return estimate.divider(ridge)


@dataclass(frozen=True)
class Linear:
    """A linear head as `rows` [C, D + 1]: logits = (x - centre) @ rows[:, :-1].T + rows[:, -1]."""

    rows: Floats
    centre: Floats

    @property
    def weights(self) -> Floats:
        return self.rows[:, :-1]

    @property
    def bias(self) -> Floats:
        return self.rows[:, -1] - self.weights @ self.centre

    def logits(self, features: Floats) -> Floats:
        return (features - self.centre) @ self.weights.T + self.rows[:, -1]

    def margin(self, prototypes: Floats) -> float:
        """Return how far a typical prototype scores its own class above a typical other."""
        rows = np.arange(0, len(prototypes), -(-len(prototypes) // _HELD_OUT))
        logits = self.logits(prototypes[rows])
        rivals = np.sort(logits, axis=1)[:, (len(prototypes) - 1) // 2]
        return max(float(np.median(logits[np.arange(len(rows)), rows] - rivals)), 1e-6)


def covariance(known: Statistics, *, unit: bool) -> Covariance:
    """Estimate the shared covariance.

    The fewer groups there are for each feature, the more it is shrunk.
    """
    features, degrees = known.means.shape[1], known.degrees_of_freedom
    estimate = known.scatter.times(1 / max(degrees, 1))
    # With one group a class, only the spread of the prototypes tells which features vary most.
    # Unit-length features have no far class to mislead it, so there it counts as one more degree.
    between = known.means.var(axis=0)
    own = estimate.diagonal().clip(0) if degrees >= 1 else between
    shares = [part / max(float(part.mean()), 1e-30) for part in (own, between)]
    share = (degrees * shares[0] + shares[1]) / (degrees + 1) if unit else shares[0]
    evening = _FLAT_DEGREES / 2 / (degrees + _FLAT_DEGREES)
    shape = (share + _LEAST_SHARE) ** (1 - evening)
    total = unit_spread(known) if unit and degrees < 1 else float(own.sum())
    total = max(total, _LEAST_SHARE * float(np.vecdot(known.means, known.means).mean()), 1e-12)
    variances = np.asarray(shape * (total / np.sum(shape)), np.float32)
    shrinkage = 1 / (1 + (degrees / features / _HALF_SHRUNK_AT) ** _SHRINKAGE_STEEPNESS)
    shrinkage = max(shrinkage, _TRANSLATED_SHRINKAGE * float(known.map_uncertainty.mean()) ** 0.5)
    return Covariance(estimate, variances, shrinkage)


def unit_spreads(known: Statistics) -> Floats:
    """Return each class's spread [C] from its prototype's length, for unit-length features.

    The spread is a view's usual squared distance from the prototype.
    """
    sizes = np.maximum(known.views, 2)
    spreads: Floats = (1 - np.vecdot(known.means, known.means)) * sizes / (sizes - 1)
    return spreads


def unit_spread(known: Statistics) -> float:
    """Return the spread of a typical class of unit-length features: the median `unit_spreads`."""
    return max(float(np.median(unit_spreads(known))), _LEAST_SHARE)


def solve(known: Statistics, shared: Covariance) -> Linear:
    """Solve for the linear discriminant.

    Every class is equally likely beforehand, however many images it has.
    """
    centre = np.median(known.means, axis=0)
    offsets = known.means - centre
    weights = shared.divider()(offsets)
    return Linear(np.column_stack([weights, -np.vecdot(weights, offsets) / 2]), centre)


def calibrated(known: Statistics, shared: Covariance, *, unit: bool) -> Linear:
    """Return the discriminant, scaled so that its probabilities can be taken at their word.

    A fifth of the sampled groups is held out of a second solution, and stands in for new images.
    """
    head, sample = solve(known, shared), known.sample
    place = np.arange(len(sample.rows)) - np.searchsorted(sample.rows, sample.rows)
    held = np.flatnonzero(place % 5 == 1)
    held = held[np.argsort(place[held], kind="stable")[:_HELD_OUT]]
    if len(held) < _LEAST_HELD_OUT:
        # Nothing to go by: a prototype gets odds of about 20 to 1 over all other classes.
        scale = 1.5 * math.log(20 * len(known.ids)) / head.margin(known.means)
    else:
        rows, sizes, means = sample.rows[held], sample.sizes[held], sample.means[held]
        rest = _without(known, rows, sizes, means)
        other = solve(rest, covariance(rest, unit=unit))
        scale = temperature(_as_images(other, rest, rows, sizes, means), rows)
        scale *= math.sqrt(other.margin(rest.means) / head.margin(known.means))
    return replace(head, rows=head.rows * np.float32(scale))


def _without(known: Statistics, rows: Ints, sizes: Floats, means: Floats) -> Statistics:
    weighted = (means - known.means[rows]) * sizes[:, None]
    views = np.maximum(known.views - np.bincount(rows, sizes, len(known.ids)), 1e-3)
    shifts = np.zeros_like(known.means)
    np.add.at(shifts, rows, weighted)
    removed = np.vstack([weighted / np.sqrt(sizes[:, None]), shifts / np.sqrt(views[:, None])])
    degrees = known.degrees_of_freedom - len(rows)
    return replace(
        known,
        means=(known.means - shifts / views[:, None]).astype(np.float32),
        views=views,
        scatter=known.scatter.plus(removed, -1).times(float(degrees >= 1)),
        degrees_of_freedom=max(degrees, 0),
    )


def _as_images(head: Linear, known: Statistics, rows: Ints, sizes: Floats, means: Floats) -> Floats:
    """Return logits as single images would have them, from group means that `head` never saw."""
    expected = head.logits(known.means)[rows]
    noise = head.logits(means) - expected
    noise -= np.median(noise, axis=1, keepdims=True)
    # A head flatters its own prototypes. That shortfall is no noise, so it is not scaled up.
    own, views = (np.arange(len(rows)), rows), known.views[rows]
    by_class = [(noise[own] * views)[rows == row].mean() for row in np.unique(rows)]
    shortfall = np.median(by_class) / views
    expected[own] += shortfall
    noise[own] -= shortfall
    logits: Floats = expected + noise * np.sqrt(1 / (1 / sizes + 1 / views))[:, None]
    return logits


def temperature(logits: Floats, labels: Ints) -> float:
    """Return the factor on `logits` [N, C], up to 1, that gives the least cross-entropy.

    Targets are smoothed as Platt did, so a few easy examples do not give certainty. The doubt
    is spread over the harmonic mean of the classes' leads, so that one far class does not make the
    head unsure of all the near ones.
    """
    logits = logits.astype(np.float32)
    own = logits[np.arange(len(labels)), labels]
    behind = own[:, None] - logits
    leads = np.array([behind[labels == label].mean(axis=0) for label in np.unique(labels)])
    leads = leads[leads > 0]
    lead = 1 / float(np.mean(1 / leads)) if len(leads) else 0.0
    target = float(own.mean()) - lead / 4 / (len(labels) + 2)
    low, high = 1e-6, 1.0
    for _ in range(12):  # The slope of the loss rises with the factor.
        middle = math.sqrt(low * high)
        if np.vecdot(softmax(logits * np.float32(middle)), logits).mean() < target:
            low = middle
        else:
            high = middle
    return math.sqrt(low * high)
