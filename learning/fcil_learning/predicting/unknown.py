"""How unlike its class a feature is, so that an image of no known class can be told.

There are two signs. The distance from the class's prototype, over what is usual, hardly depends on
the fleet's size and tells unrelated images well. A short margin over the other classes helps with
similar images, and says more the more classes there are.
"""

import numpy as np

from fcil_proto.arrays import Floats, Ints

UNKNOWN_ABOVE = 1.5

# These were set on validation splits, for `unknowns` in benchmarks/teaching.py, so that
# about 5% of known images are unknown with 1 to 100 classes of 5 to 270 views.
_DISTANCE_LIMIT = 0.25
"""Of the logarithm of the squared distance over the usual one."""
_MARGIN_LIMIT = 0.3
"""Of the share by which a margin is short of its prototype's, when added to the distance's sign."""
_LONE_MARGIN_LIMIT = 0.55
"""The same, for a head that has no spread."""
_MARGIN_WEIGHT, _HALF_WEIGHT_CLASSES = 0.5, 12
"""What the margin counts for among very many classes, and among how many it counts half that."""
_FEW_VIEWS_ALLOWANCE = 1.2
"""The spread of few views is itself unsure: the limit rises by this / (all views + 10)."""
_DEVIATION = 0.18
"""Of the two signs together, among known images."""
_HALF_TRUSTED_VIEWS = 60
"""With this many views in all, the head's measure of each feature's deviation counts half."""
_LOOSE_CLASS = 0.25
"""A class is judged by its own spread as far as that exceeds the head's by more than this share."""


class Novelty:
    """Above `UNKNOWN_ABOVE`, an image is probably of no class of the head.

    Args:
        prototypes: [C, D], of `views` [C] views each.
        margins: [C]: how far each prototype scores its own class above the mean of all.
        spread: A view's usual squared distance from its prototype, or 0 if that is not known.
        columns: [D]: about 1 / each feature's deviation.
        unit: Whether features have unit length.
        standardised: Whether they are plain vectors, which may have very few columns.
    """

    def __init__(
        self,
        prototypes: Floats,
        views: Floats,
        margins: Floats,
        spread: float,
        columns: Floats,
        *,
        unit: bool,
        standardised: bool = False,
    ) -> None:
        classes, total = len(views), float(views.sum())
        self._prototypes, self._margins = prototypes, np.maximum(margins, 1e-6)
        self._margin_weight = _MARGIN_WEIGHT * (classes - 1) / (classes + _HALF_WEIGHT_CLASSES)
        self._limit = _DISTANCE_LIMIT + _FEW_VIEWS_ALLOWANCE / (total + 10)
        if standardised:  # By chance alone, the logarithm of a squared distance varies this much.
            self._limit += (2 / len(columns)) ** 0.5
        variances = columns ** (-2 * total / (total + _HALF_TRUSTED_VIEWS))
        self._scales = variances.mean() / variances
        # A mean of unit vectors falls short of unit length by their spread.
        own = 1 - np.vecdot(prototypes, prototypes) - _LOOSE_CLASS * spread if unit else 0
        self._usual = np.maximum(spread, own) * (1 + 1 / views) if spread else None

    def of(self, features: Floats, logits: Floats, rows: Ints) -> Floats:
        """Transformed features [N, D] with logits [N, C], as members of `rows` [N] -> [N]."""
        margins = logits[np.arange(len(rows)), rows] - logits.mean(axis=1)
        shortfalls: Floats = 1 - margins / self._margins[rows]
        if self._usual is None:
            return shortfalls * (UNKNOWN_ABOVE / _LONE_MARGIN_LIMIT if self._margin_weight else 0)
        distances = np.vecdot(np.square(features - self._prototypes[rows]), self._scales)
        excess = np.log(np.maximum(distances / self._usual[rows], 1e-9)) - self._limit
        excess += self._margin_weight * (shortfalls - _MARGIN_LIMIT)
        novelties: Floats = UNKNOWN_ABOVE + excess / _DEVIATION
        return novelties
