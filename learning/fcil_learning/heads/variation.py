"""How much a view's squared distance from its prototype varies, as far as group means show it."""

from statistics import NormalDist

import numpy as np

from fcil_learning.heads.statistics import Statistics
from fcil_proto.arrays import Floats

USUAL_VARIATION = 0.3
"""The variation that is assumed for want of groups.

The sets of benchmarks/real.py have 0.2 to 0.4.
"""
_HALF_BELIEVED_GROUPS = 5
_LEAST_VIEWS = 3
"""The fewest views of a class that count.

Two are equally far from their mean, which says nothing.
"""
_USUAL_SHARE = 0.8
"""The share of groups that count. The rest may be of another site, or of a dishonest device."""
_ITS_DEVIATIONS = NormalDist().inv_cdf((1 + _USUAL_SHARE) / 2)


def robust_deviation(offsets: list[float]) -> float:
    """Estimate a standard deviation from values' `offsets` from their middle, bar the farthest."""
    sizes = sorted(map(abs, offsets))
    return sizes[int(_USUAL_SHARE * (len(sizes) - 1) + 0.5)] / _ITS_DEVIATIONS


def variation_of(known: Statistics, columns: Floats | None) -> float:
    """Return how much a view's squared distance from its prototype varies within a class.

    The result is the standard deviation of that distance, as a share of its mean.

    Features have unit length if `columns` is None. Otherwise each is multiplied by its column.
    """
    sample = known.sample
    deviations: list[float] = []
    rows, starts, counts = np.unique(sample.rows, return_index=True, return_counts=True)
    for row, start, count in zip(rows, starts, counts, strict=True):
        means, sizes = sample.means[start : start + count], sample.sizes[start : start + count]
        prototype = known.means[row]
        if columns is None:  # A group's mean then gives the exact mean distance of its views.
            distances = 1 - 2 * means @ prototype + prototype @ prototype
        else:  # It stands in for one view, once it is moved away by the root of its size.
            distances = sizes * np.square((means - prototype) * columns).sum(axis=1)
            sizes = np.ones_like(sizes)
        usual = float(distances @ sizes / sizes.sum())
        if count > 1 and sizes.sum() >= _LEAST_VIEWS and usual > 0:
            own = (distances / usual - 1) * np.sqrt(sizes * count / (count - 1))
            deviations += own.tolist()
    belief = len(deviations) / (len(deviations) + _HALF_BELIEVED_GROUPS)
    return belief * robust_deviation(deviations or [0]) + (1 - belief) * USUAL_VARIATION
