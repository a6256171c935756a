"""What rounding a head costs each class, on pseudo features."""

import numpy as np

from fcil_learning.heads.statistics import Statistics
from fcil_learning.heads.surrogate import view_residuals
from fcil_proto.arrays import Floats, Ints

_RESIDUALS = 256
"""The most residuals that are used.

Each gives every class four pseudo features, and together they measure a loss to about a point.
"""
_RIVALS = 8
"""A class's pseudo features are scored against this many classes: those that score it highest."""


class PseudoFeatures:
    """Each class's prototype, plus and minus offsets such as views have. All share the offsets.

    Each offset is also taken at twice its length, since a few groups lack the tails of many views.
    With no class of two groups there are no offsets, and the prototypes stand alone.
    """

    def __init__(self, known: Statistics) -> None:
        groups = len(known.sample.rows)
        sources = np.linspace(0, groups - 1, min(groups, _RESIDUALS), dtype=int)
        self._residuals = view_residuals(known, sources if groups else np.zeros(1, int))
        self._prototypes = known.means

    def accuracies(self, weights: Floats, bias: Floats) -> Floats:
        """Return the share [C] of each class's pseudo features that a head names rightly.

        The head is `weights` [C, D] and `bias` [C].
        """
        rivals, ahead = leads(self._prototypes, weights, bias)
        noise = self._residuals @ weights.T
        noise = np.vstack([noise, -noise, 2 * noise, -2 * noise])
        is_right = np.ones(noise.shape, bool)
        for rival, lead in zip(rivals.T, ahead.T, strict=True):
            is_right &= lead + noise > noise[:, rival]
        shares: Floats = is_right.mean(axis=0)
        return shares


def leads(prototypes: Floats, weights: Floats, bias: Floats) -> tuple[Ints, Floats]:
    """Return each prototype's rival classes [C, K], nearest first, and its own lead over each."""
    centre = prototypes.mean(axis=0)  # About it, float32 keeps small differences of large logits.
    logits = (prototypes - centre) @ weights.T + (bias + weights @ centre)
    ahead = logits.diagonal()[:, None] - logits
    np.fill_diagonal(ahead, np.inf)
    rivals = np.argsort(ahead, axis=1)[:, :_RIVALS]
    return rivals, np.take_along_axis(ahead, rivals, axis=1)
