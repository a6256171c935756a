"""How much a view's squared distance from its prototype varies, as far as group means show it."""

import numpy as np

from fcil_learning.heads.statistics import Statistics
from fcil_proto.arrays import Floats

USUAL_VARIATION = 0.3
"""For want of groups. The sets of benchmarks/real.py have 0.2 to 0.4."""
_USUAL_DEGREES = 3
"""That counts for this many groups."""
_LEAST_VIEWS = 3
"""Two are equally far from their mean, which says nothing."""


def variation_of(known: Statistics, columns: Floats | None) -> float:
    """The standard deviation of that distance within a class, as a share of its mean.

    Features have unit length if `columns` is None. Otherwise each is multiplied by its column.
    """
    sample = known.sample
    squares, degrees = _USUAL_DEGREES * USUAL_VARIATION**2, _USUAL_DEGREES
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
        if sizes.sum() >= _LEAST_VIEWS and usual > 0:
            squares += float(np.square(distances / usual - 1) @ sizes)
            degrees += count - 1
    return float(np.sqrt(squares / degrees))
