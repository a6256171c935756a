"""Giving a class of few views a fair chance beside classes of many.

The prototype of n views is off by noise of covariance Σ / n. A head takes that noise for part of
the class, and expects a score for it that no new image gets, so the class is seldom chosen.
"""

import numpy as np

from fcil_learning.heads.discriminant import Covariance, unit_spreads
from fcil_learning.heads.statistics import Statistics
from fcil_learning.heads.surrogate import view_residuals
from fcil_proto.arrays import Floats, Ints

_THIN_SHARE = 0.5
"""A class is thin if it has less than this share of the views of the largest."""
# These two were set on validation splits, for `thin` in benchmarks/teaching.py.
_TOLERATED_LOSS = 0.03
"""The other classes may lose this share of their images to the thin ones."""
_TOLERATED_LOSS_EACH = 0.12
"""Each thin class may instead cost the others this share of one class's images, if that is more."""
_SAMPLE = 1024
_LEVERAGE_SAMPLE = 128


def excess_noise(views: Floats, most: float) -> Floats:
    """Return the noise [C] of each prototype beyond that of a class which is only just thin.

    A prototype's noise is 1 / views, and `most` is the views of the largest class.
    """
    excess: Floats = np.maximum(1 / views - 1 / (_THIN_SHARE * most), 0)
    return excess


def raised_bias(
    known: Statistics, shared: Covariance, weights: Floats, bias: Floats, *, unit: bool
) -> Floats:
    """Return what to add, for thin classes, to the bias [C] of a head [C, D] made from `known`.

    The raise is cut back until the other classes lose few of their pseudo features.
    """
    excess = excess_noise(known.views, known.views.max())
    if not excess.any():
        return excess
    divide = shared.divider()
    groups = np.flatnonzero(excess[known.sample.rows] == 0)
    groups = groups[:: max(1, -(-len(groups) // _SAMPLE))]
    residuals = view_residuals(known, groups)
    # A new view's squared distance from its class, in the head's metric. The covariance has seen
    # these residuals, which shortens them by a known factor, as in leave-one-out regression.
    distance, stretch = float(weights.shape[1]), 1.0
    if len(groups):
        few = residuals[:: -(-len(groups) // _LEVERAGE_SAMPLE)]
        seen = float(np.vecdot(divide(few), few).mean())
        stretch = 1 / max(1 - seen * (1 - shared.shrinkage) / known.degrees_of_freedom, 0.1)
        distance = seen * stretch
    if unit:  # A class that varies less than most has less noise.
        spreads = unit_spreads(known)
        excess = excess * np.where(known.views < 2, 1, spreads / shared.variances.sum()).clip(0, 2)
    others = excess == 0
    offsets = known.means - known.means[others].mean(axis=0)
    noise_share = distance * excess / np.maximum(np.vecdot(divide(offsets), offsets), 1e-12)
    own = np.vecdot(weights - weights[others].mean(axis=0), offsets)
    raised: Floats = np.minimum(noise_share, 1) * np.maximum(own, 0) / 2
    if not len(groups):
        return raised
    labels = known.sample.rows[groups]
    centres, spreads = (known.means @ weights.T + bias)[labels], stretch * residuals @ weights.T
    logits = np.vstack([centres + spreads, centres - spreads])
    return raised * _affordable_share(logits, np.tile(labels, 2), raised)


def _affordable_share(logits: Floats, labels: Ints, raised: Floats) -> float:
    """Return the most of `raised` [C], up to 1, that loses few pseudo features' `logits` [N, C]."""
    margins = logits[np.arange(len(labels)), labels, None] - logits
    lost_at = (margins[:, raised > 0] / raised[raised > 0]).min(axis=1, initial=1)
    lost_at[logits.argmax(axis=1) != labels] = 1
    thin_for_each_other = np.count_nonzero(raised) / np.count_nonzero(raised == 0)
    tolerated = np.clip(_TOLERATED_LOSS_EACH * thin_for_each_other, _TOLERATED_LOSS, 1)
    return float(np.quantile(lost_at, tolerated))
