"""Weights for sums of views, such that no combination of the sums is much of any one view.

Each row of a gradient is a weighted sum of views, `weights.T @ features`, and the weights add up to
zero in each group. The head decides the weights, and nothing else. Take the weights A
[views, rows], with each view's scaled by its distance from its group mean. View i, whose weights
are a_i, has the *leverage*

    h_i = a_i' (A'A + λI)^-1 a_i

where λ is the squared length of the noise in a row. If views are uncorrelated, that is the largest
share of the squared length that the view's own weights give it in any linear combination of the
rows. In the plain mean of five views, its share is 1/5.

`blend` scales down the views that stand out, and raises λ until no leverage is over the limit. It
checks the weights that it has computed, so the check does not depend on how the head was made.

The noise is added to the weights. It is therefore a random sum of the device's own views, as strong
in each direction as they are. `gradient` seeds it with a hash of the head and all of the features,
so a run is repeatable, and only someone who has those features can predict it.

This is not differential privacy, and views that are alike show together.
docs/benchmarks/privacy.md has the measurements.
"""

import hashlib
import math
from statistics import median

import numpy as np

from fcil_proto.arrays import Floats, Ints

_LEAST_NOISE = 0.25
"""The least noise, as a share of the squared length of an average sum.

More noise needs less clipping, but cost more accuracy on validation splits.
"""
_CLIPPING_PASSES = 8
_CLIPPING_AIM = 0.9
"""Clipping aims at this share of the limit, since lowering one view's leverage raises others'."""
_NOISE_GROWTH = 1.1


class SecretNoise:
    """Gaussian noise from SHAKE-256 of a secret. numpy's generators are not made to keep one."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def normal(self, size: tuple[int, ...]) -> Floats:
        """Return normal values by Box and Muller's transform. Each call gives the same numbers."""
        stream = hashlib.shake_256(self._secret).digest(8 * math.prod(size))
        radii, angles = (np.frombuffer(stream, "<u4").reshape(2, *size) + 0.5) / 2**32
        values: Floats = np.sqrt(-2 * np.log(radii)) * np.cos(2 * np.pi * angles)
        return values


def blend(
    weights: Floats, lengths: Floats, sizes: Ints, limit: float, noise_source: SecretNoise
) -> Floats:
    """Return `weights` [N, K] with noise, centred in each group, and no leverage over `limit`.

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
    """Return each view's leverage [N], from its `parts` [N, K] in K sums.

    `parts` is the A of this module's formula. `noise` is λ: the squared length of each sum's noise.
    """
    gram = parts.T @ parts + noise * np.eye(parts.shape[1])
    shares: Floats = np.vecdot(parts @ np.linalg.inv(gram), parts)
    return shares


def group_means(rows: Floats, sizes: Ints) -> Floats:
    """Return the mean of each group, [N, K] -> [G, K]. The groups are runs of `sizes` [G] rows."""
    means: Floats = np.add.reduceat(rows, np.cumsum(sizes) - sizes) / sizes[:, None]
    return means


def centred(rows: Floats, sizes: Ints) -> Floats:
    """Return `rows` [N, K], less the mean of each row's group."""
    return rows - np.repeat(group_means(rows, sizes), sizes, axis=0)
