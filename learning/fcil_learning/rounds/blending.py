"""Weights for sums of views, such that no combination of the sums is much of any one view.

An update's rows are sums `weights.T @ features`. A view's *leverage* is the largest share of a
combination's squared length that it can have, if views are uncorrelated. docs/updates.md has the
argument.
"""

import hashlib
import math
from statistics import median

import numpy as np

from fcil_proto.arrays import Floats, Ints

_LEAST_NOISE = 0.25
"""Of the squared length of an average sum. More noise needs less clipping, but cost more accuracy
on validation splits."""
_CLIPPING_PASSES = 8
_CLIPPING_AIM = 0.9
"""Clipping aims at this share of the limit, since lowering one view's leverage raises others'."""
_NOISE_GROWTH = 1.1


class SecretNoise:
    """Gaussian noise from SHAKE-256 of a secret. numpy's generators are not made to keep one."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def normal(self, size: tuple[int, ...]) -> Floats:
        """By Box and Muller's transform. Each call gives the same numbers."""
        stream = hashlib.shake_256(self._secret).digest(8 * math.prod(size))
        radii, angles = (np.frombuffer(stream, "<u4").reshape(2, *size) + 0.5) / 2**32
        values: Floats = np.sqrt(-2 * np.log(radii)) * np.cos(2 * np.pi * angles)
        return values


def blend(
    weights: Floats, lengths: Floats, sizes: Ints, limit: float, noise_source: SecretNoise
) -> Floats:
    """`weights` [N, K] with noise added, centred in each group, and with no leverage over `limit`.

    `lengths` [N] are the views' distances from their group means, and `sizes` [G] the views of
    each group. The limit holds for any weights, if the noise is secret.
    """
    # In float32, a head with tiny errors could have the noise rounded away.
    wanted = centred(weights.astype(np.float64), sizes)
    total = float(np.square(wanted * lengths[:, None]).sum())
    if not total > 0:
        return np.zeros_like(weights)
    clipped, noise = wanted, _LEAST_NOISE * total / weights.shape[1]
    for _ in range(_CLIPPING_PASSES):
        excess = leverages(clipped * lengths[:, None], noise) / (_CLIPPING_AIM * limit)
        clipped = centred(clipped / np.sqrt(np.maximum(excess, 1))[:, None], sizes)
    while leverages(clipped * lengths[:, None], noise).max() > limit:
        noise *= _NOISE_GROWTH
    # A view that is far from its group's mean must not be most of the noise either.
    deviations = 1 / np.maximum(lengths, median(lengths[lengths > 0].tolist()), dtype=np.float64)
    deviations *= np.sqrt(noise) / np.linalg.norm(deviations * lengths)
    noisy = clipped + centred(deviations[:, None] * noise_source.normal(size=weights.shape), sizes)
    # Clipping shrank the weights along what was wanted, and this undoes that on average.
    blended: Floats = noisy * (np.vdot(wanted, wanted) / np.vdot(wanted, clipped))
    return blended


def leverages(parts: Floats, noise: float) -> Floats:
    """[N] from each view's part [N, K] in K sums, each with noise of this squared length."""
    gram = parts.T @ parts + noise * np.eye(parts.shape[1])
    shares: Floats = np.vecdot(parts @ np.linalg.inv(gram), parts)
    return shares


def group_means(rows: Floats, sizes: Ints) -> Floats:
    """[N, K] -> [G, K], where the groups are runs of `sizes` [G] rows."""
    means: Floats = np.add.reduceat(rows, np.cumsum(sizes) - sizes) / sizes[:, None]
    return means


def centred(rows: Floats, sizes: Ints) -> Floats:
    """[N, K], less the mean of each row's group."""
    return rows - np.repeat(group_means(rows, sizes), sizes, axis=0)
