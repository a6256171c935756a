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
_LEAST_EXPLAINED = 0.05


@dataclass(frozen=True)
class Map:
    """target = source @ matrix + offset."""

    matrix: Floats
    offset: Floats
    needed: int
    """How many groups a sound map takes."""
    explained: float
    """The share of the target's variance that it predicts, cross-validated."""
    doubt: float
    """From 0 to 1: how far a carried prototype is from being as good as a measured one."""

    def is_sound(self, groups: int) -> bool:
        return groups >= self.needed and self.explained >= _LEAST_EXPLAINED


def doubt(groups: int, features: int) -> float:
    return features / (features + groups)


def fit(source: Floats, target: Floats, sizes: Floats, classes: Ints) -> Map:
    """source [G, S] and target [G, T] are group means, with sizes [G] and classes [G] from 0.

    Ridge regression, towards the identity if the features correspond one to one and towards
    zero if not. Its strength is chosen by generalised cross-validation.
    """
    (x, x_centre, x_scale), (y, y_centre, y_scale) = (
        _standardise(means, sizes, classes) for means in (source, target)
    )
    groups, features = x.shape
    likeness = float((x * y).mean()) if x.shape == y.shape else 0.0
    is_related = likeness > _RELATED_ABOVE
    prior = np.sqrt(likeness) if is_related else 0.0
    rest = y - np.float32(prior) * x if is_related else y
    energies, axes = np.linalg.eigh(x.T @ x)
    energies = energies.clip(0)
    projected = axes.T @ (x.T @ rest)
    powers = np.vecdot(projected, projected)

    def error(ridge: float) -> float:
        left = (
            np.vdot(rest, rest) - (powers * (energies + 2 * ridge) / (energies + ridge) ** 2).sum()
        )
        return float(left / (1 - (energies / (energies + ridge)).sum() / groups) ** 2)

    ridge = min(features * np.geomspace(0.01, 100, 17), key=error)
    matrix = axes @ (projected / (energies + 2 * ridge)[:, None].astype(np.float32))
    if is_related:
        matrix[np.diag_indices(features)] += prior
    else:  # Regression shrinks; carried classes would huddle together.
        mapped = x @ matrix
        matrix *= min(float(y.std() / max(mapped.std(), 1e-12)), 4) ** 0.5
    matrix *= y_scale / x_scale[:, None]
    return Map(
        matrix,
        y_centre - x_centre @ matrix,
        _LEAST_GROUPS + (features // 8 if is_related else features // 2),
        1 - error(ridge) / max(float(np.vdot(y, y)), 1e-30),
        doubt(groups, features),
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
