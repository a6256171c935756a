"""How much a view's squared distance from its prototype varies, as far as group means show it."""

from statistics import NormalDist, median

import numpy as np

from fcil_learning.heads.statistics import Statistics
from fcil_proto.arrays import Floats

USUAL_VARIATION = 0.3
"""For want of groups. The sets of benchmarks/real.py have 0.2 to 0.4."""
_USUAL_GROUPS = 3
"""That counts for this many groups."""
_LEAST_VIEWS = 3
"""Two are equally far from their mean, which says nothing."""
MEDIAN_DEVIATIONS = NormalDist().inv_cdf(0.75)
"""A normal value's median distance from its mean, in standard deviations."""


def variation_of(known: Statistics, columns: Floats | None) -> float:
    """The standard deviation of that distance within a class, as a share of its mean.

    Features have unit length if `columns` is None. Otherwise each is multiplied by its column.
    """
    sample = known.sample
    deviations = [MEDIAN_DEVIATIONS * USUAL_VARIATION] * _USUAL_GROUPS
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
            own = np.abs(distances / usual - 1) * np.sqrt(sizes * count / (count - 1))
            deviations += own.tolist()
    # By the median, so that a few groups of another site, or of a dishonest device, do not count.
    return median(deviations) / MEDIAN_DEVIATIONS
