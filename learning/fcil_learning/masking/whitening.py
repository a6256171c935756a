"""Whitening by public images, which lets a sum of views bear the noise of differential privacy.

Noise is the same in every direction, so views are first spread evenly over a few directions, and
given unit length. The numbers here were set on a validation split by `benchmarks/privacy.py`.
"""

import hashlib
import io
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from fcil_proto.arrays import Array, Floats
from fcil_proto.codec import encode
from fcil_proto.errors import InputError
from fcil_proto.messages import Transform, Whitening

LEAST_IMAGES, MOST_IMAGES = 50, 5000
_DIRECTIONS, _DIRECTIONS_GROWTH, _MOST_DIRECTIONS = 256, 0.6, 1024
"""The number of directions is `_DIRECTIONS` * ε ** `_DIRECTIONS_GROWTH`, up to the most.

It is limited because each direction brings noise of its own.
"""
_RIDGE = 1.0
"""The ridge, as a share of the mean variance.

It keeps the directions in which images hardly vary from being blown up.
"""
_JUST_UNDER_ONE = 1 - 1e-9


def digest_of(whitening: Whitening) -> bytes:
    return hashlib.sha256(encode(whitening)).digest()


class Whitener:
    """A function that whitens views. Whatever `whitening` holds, none comes out longer than 1."""

    def __init__(self, whitening: Whitening) -> None:
        """Decode `whitening`. Raises ProtocolError if its arrays do not fit one another."""
        directions, features = (*whitening.matrix.shape, 0, 0)[:2]
        self.matrix = whitening.matrix.values(directions, features)
        self.centre = whitening.centre.values(features)
        self.scale = np.maximum(whitening.scale.values(features), np.float32(1e-20))

    def project(self, features: Floats) -> Floats:
        """Project transformed features, [N, D] -> [N, K], without giving them unit length."""
        standardised = ((features - self.centre) / self.scale).clip(-1e6, 1e6)
        projected: Floats = standardised @ self.matrix.T
        return projected

    def __call__(self, features: Floats) -> Floats:
        """Whiten transformed features, [N, D] -> [N, K], to unit length and in float64."""
        rows = self.project(features).astype(np.float64)
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        unit: Floats = rows * (_JUST_UNDER_ONE / np.maximum(lengths, 1e-100))
        return unit


@dataclass(frozen=True, eq=False)
class PublicImages:
    """What an aggregator keeps of the public images. A typical one projects to unit length."""

    centre: Floats
    scale: Floats
    codes: np.ndarray
    ranges: Floats
    """The ranges that, with `codes`, are the whitening matrix at 8 bits."""
    variances: Floats
    """The variances [K] of the public images' projections."""
    spread: Floats
    """The variance [D] of each feature."""

    @classmethod
    def measure(cls, features: Floats, transform: Transform, epsilon: float) -> "PublicImages":
        """Measure the whitening from the public images' transformed features [N, D].

        Raises InputError if they are too few.
        """
        features = np.unique(features, axis=0)
        if len(features) < LEAST_IMAGES:
            raise InputError(
                f"Whitening needs at least {LEAST_IMAGES} different public images, and is best "
                f"with 2,000. There are {len(features)}."
            )
        centre, spread = features.mean(axis=0), features.var(axis=0)
        scale = np.ones_like(centre)
        if transform == "none":  # The columns of plain vectors may be in any units.
            scale = np.sqrt(np.where(spread > 0, spread, 1))
        standardised = (features - centre) / scale
        _, singular, directions = np.linalg.svd(standardised, full_matrices=False)
        count = min(round(_DIRECTIONS * epsilon**_DIRECTIONS_GROWTH), _MOST_DIRECTIONS)
        variances = singular**2 / len(features)
        ridge = _RIDGE * variances.sum() / features.shape[1]
        matrix = directions[:count] / np.sqrt(variances[:count, None] + ridge)
        projected = standardised @ matrix.T
        length = np.linalg.norm(projected, axis=1).mean()
        codes, ranges = Array.of(matrix / length, 8).codes()
        return cls(centre, scale, codes, ranges, (projected / length).var(axis=0), spread)

    @classmethod
    def load(cls, data: bytes) -> "PublicImages":
        return cls(**np.load(io.BytesIO(data), allow_pickle=False))

    def stored(self) -> bytes:
        content = io.BytesIO()
        np.savez(content, **{field.name: getattr(self, field.name) for field in fields(self)})
        return content.getvalue()

    @cached_property
    def whitening(self) -> Whitening:
        matrix = Array.from_codes(self.codes, self.ranges, 8)
        return Whitening(Array.of(self.centre), Array.of(self.scale), matrix)

    @cached_property
    def whitener(self) -> Whitener:
        return Whitener(self.whitening)

    def unwhitened(self, mean: Floats) -> Floats:
        """Return the transformed feature [D] that projects to a `mean` [K] of whitened views."""
        matrix = self.whitener.matrix  # Its rows are orthogonal.
        feature: Floats = (mean / np.vecdot(matrix, matrix)) @ matrix * self.scale + self.centre
        return feature.astype(np.float32)
