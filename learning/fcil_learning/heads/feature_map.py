"""FCS's feature calibration (Li et al., 2024, equation 4) as one linear layer, in closed form.

It is fitted on the means of the same groups under two extractors, never on single images.
"""

from dataclasses import dataclass

import numpy as np

from fcil_proto.arrays import Floats, Ints

_BETWEEN_WEIGHT = 0.3
"""A few classes' prototypes would otherwise outweigh all the groups within them."""
_RELATED_ABOVE = 0.3
_LEAST_GROUPS = 20
_CLASS_GROUPS = 512
_LEAST_EXPLAINED = 0.55
"""Below this, translated classes did worse on CIFAR-100 than they had with the old extractor."""


@dataclass(frozen=True)
class FeatureMap:
    """target = source @ matrix + offset."""

    matrix: Floats
    offset: Floats
    needed: int
    """How many groups a sound map takes."""
    explained: float
    """The share of the differences between classes that it predicts for a class it never saw."""
    uncertainty: float
    """From 0 to 1: how far a translated prototype is from being as good as a measured one."""

    def is_sound(self, groups: int) -> bool:
        return groups >= self.needed and self.explained >= _LEAST_EXPLAINED


def uncertainty(groups: int, features: int) -> float:
    return features / (features + groups)


def fit(source: Floats, target: Floats, sizes: Floats, classes: Ints) -> FeatureMap:
    """source [G, S] and target [G, T] are group means, with sizes [G] and classes [G] from 0.

    Ridge regression, towards the identity if the features correspond one to one and towards
    zero if not. Its strength is chosen by leaving out one class at a time.
    """
    groups, features = source.shape
    kept = np.concatenate(
        [np.flatnonzero(classes == n)[:_CLASS_GROUPS] for n in np.unique(classes)]
    )
    source, target, sizes, classes = source[kept], target[kept], sizes[kept], classes[kept]
    (x, x_centre, x_scale), (y, y_centre, y_scale) = (
        _standardise(means, sizes, classes) for means in (source, target)
    )
    likeness = float((x * y).mean()) if x.shape == y.shape else 0.0
    is_related = likeness > _RELATED_ABOVE
    prior = np.sqrt(likeness) if is_related else 0.0
    rest = y - np.float32(prior) * x if is_related else y
    # With no intercept, a class that is left out would be known exactly, as minus the others' sum.
    padded = np.column_stack([x, np.sqrt(sizes * features, dtype=np.float32)])
    energies, axes = np.linalg.eigh(padded.T @ padded)
    energies = energies.clip(0)
    projected = axes.T @ (padded.T @ rest)
    rotated = padded @ axes
    members = [np.flatnonzero(classes == label) for label in range(classes.max() + 1)]

    def error(ridge: float) -> float:
        """Of each class's prototype, translated by a map that was fitted without that class."""
        gains, total = (1 / (energies + ridge)).astype(np.float32), 0.0
        for rows in members:
            own = rotated[rows]
            mix = np.linalg.solve(np.eye(len(rows)) - (own * gains) @ own.T, np.ones(len(rows)))
            mix = (mix / len(rows)).astype(np.float32)
            total += float(np.sum((mix @ rest[rows] - (mix @ own * gains) @ projected) ** 2))
        return total

    least, ridge = min((error(ridge), ridge) for ridge in features * np.geomspace(0.03, 30, 7))
    whole = sum(float(np.sum(y[rows].mean(axis=0) ** 2)) for rows in members)
    matrix = axes[:-1] @ (projected / (energies + ridge)[:, None].astype(np.float32))
    if is_related:
        matrix[np.diag_indices(features)] += prior
    else:  # Regression shrinks; translated classes would huddle together.
        mapped = x @ matrix
        matrix *= min(float(y.std() / max(mapped.std(), 1e-12)), 4) ** 0.5
    matrix *= y_scale / x_scale[:, None]
    return FeatureMap(
        matrix,
        y_centre - x_centre @ matrix,
        _LEAST_GROUPS + (features // 8 if is_related else features // 2),
        1 - least * (1 - 1 / len(members)) ** 2 / whole if whole > 1e-6 else 1.0,
        uncertainty(groups, features),
    )


def _standardise(means: Floats, sizes: Floats, classes: Ints) -> tuple[Floats, Floats, Floats]:
    """Deviations scaled as single images' are, with their centre and their scale."""
    members = (classes == np.arange(classes.max() + 1)[:, None]) * sizes
    prototypes = members / members.sum(axis=1, keepdims=True) @ means
    centre = prototypes.mean(axis=0)
    between = np.float32(np.sqrt(_BETWEEN_WEIGHT)) * (prototypes - centre)
    deviations = (means - (prototypes - between)[classes]) * np.sqrt(sizes)[:, None]
    scale = np.sqrt((deviations**2).mean(axis=0))
    scale = scale + 0.01 * scale.mean() + 1e-12
    return deviations / scale, centre, scale
