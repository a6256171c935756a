"""A short hash of a feature, from which the distance between two features can be estimated.

Each bit is the sign of one coordinate after a fixed pseudo-random rotation, so the share of bits
that differ is the angle between two features over pi (SimHash). Devices store these hashes, so
the rotation must never change: it comes from SHAKE-256, not from numpy's generators.
"""

import functools
import hashlib
import math
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from fcil_proto.arrays import Floats

Hashes: TypeAlias = npt.NDArray[np.uint64]
"""Similarity hashes, as an array [..., HASH_WORDS]."""

HASH_BITS = 1024
HASH_BYTES = HASH_BITS // 8
HASH_WORDS = HASH_BITS // 64
_SIDE = math.isqrt(HASH_BITS)
"""The rotation is of _SIDE x _SIDE values, as two small Hadamard products and not a large one."""


def similarity_hashes(features: Floats) -> Hashes:
    """Hash transformed features, [N, D] -> [N, HASH_WORDS]."""
    count, dim = features.shape
    padded = np.zeros((count, -(-dim // HASH_BITS) * HASH_BITS), np.float32)
    padded[:, :dim] = features * _signs(b"first", dim)
    squares = padded.reshape(count, -1, _SIDE, _SIDE).sum(axis=1)
    hadamard = _hadamard()
    squares = hadamard @ squares @ hadamard * _signs(b"second", HASH_BITS).reshape(_SIDE, _SIDE)
    rotated = (hadamard @ squares @ hadamard).reshape(count, HASH_BITS)
    return np.packbits(rotated > 0, axis=1).view(np.uint64)


def differing_bits(hashes: Hashes, others: Hashes) -> Floats:
    """Count the bits in which each pair differs: [N, HASH_WORDS], [M, HASH_WORDS] -> [N, M]."""
    counts = np.bitwise_count(hashes[:, None] ^ others)
    # numpy sums a short last axis slowly, and multiplies by a vector fast.
    differing: Floats = counts @ np.ones(HASH_WORDS, np.float32)
    return differing


@functools.cache
def _signs(name: bytes, count: int) -> Floats:
    drawn = np.frombuffer(hashlib.shake_256(name).digest(count), np.uint8)
    return np.where(drawn & 1, 1, -1).astype(np.float32)


@functools.cache
def _hadamard() -> Floats:
    places = np.arange(_SIDE)
    return np.where(np.bitwise_count(places[:, None] & places) & 1, -1, 1).astype(np.float32)
