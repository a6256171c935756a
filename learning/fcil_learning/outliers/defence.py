"""Bounding one device's say in a class's prototype."""

from collections.abc import Hashable, Sequence

import numpy as np

from fcil_proto.arrays import Floats, Ints

_PASSES = 3
_LATITUDE = 4.0
"""A mean may be this many times further off, squared, than its size leads one to expect."""


def trusted_sizes(means: Floats, sizes: Floats, owners: Ints) -> Floats:
    """How many images each group of a class is believed to hold: none, if it is nothing like it.

    means [G, D], sizes [G], owners [G] numbered from 0 -> [G]. The mean of n images lies about
    spread / n from the prototype, squared, so a claim of size is checked against that distance.
    With fewer than three devices there is no majority, and every claim stands.
    """
    if owners.max() < 2:
        return sizes
    votes = 1 / np.bincount(owners)[owners]
    weights, squares = votes, np.vecdot(means, means)
    for _ in range(_PASSES + 1):  # Towards the geometric median, with one vote a device.
        centre = (weights / weights.sum()).astype(np.float32) @ means
        distances = _distances(means, squares, centre)
        weights = votes / np.sqrt(distances)
    typical = np.minimum(sizes, 10 * median(sizes, votes))
    spread = median(distances * typical, votes)
    is_alike = distances <= np.maximum(spread * (1.5 + 1.5 / sizes), 0.5 * centre @ centre)
    kept = np.flatnonzero(is_alike)
    kept = kept[np.argsort(owners[kept], kind="stable")]
    _, firsts, members = np.unique(owners[kept], return_index=True, return_inverse=True)
    claims = np.add.reduceat(sizes[kept], firsts)
    shares = (sizes[kept] / claims[members]).astype(np.float32)
    device_means = np.add.reduceat(means[kept] * shares[:, None], firsts)
    device_squares = np.vecdot(device_means, device_means)
    for _ in range(_PASSES):
        allowed = _LATITUDE * spread / _distances(device_means, device_squares, centre)
        believed = np.minimum(claims, allowed)
        centre = (believed / believed.sum()).astype(np.float32) @ device_means
    trusted = np.zeros_like(sizes)
    trusted[kept] = np.minimum(
        sizes[kept] * (believed / claims)[members],
        _LATITUDE * spread / _distances(means, squares, centre)[kept],
    )
    return trusted


def numbered(devices: Sequence[Hashable]) -> Ints:
    """Owners from 0, in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(device, len(numbers)) for device in devices])


def median(values: Floats, weights: Floats) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def _distances(points: Floats, squares: Floats, centre: Floats) -> Floats:
    square = float(centre @ centre)
    distances: Floats = np.maximum(squares - 2 * points @ centre + square, 1e-6 * square + 1e-20)
    return distances
