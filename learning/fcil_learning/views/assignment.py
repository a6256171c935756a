"""Views: near-identical frames of a class count as one, in floors, weights and spreads.

A frame joins the view whose first frame is nearest, if that is within one radius. Otherwise it
begins a view. The radius is a share of the extractor's scale, and never depends on the frames.
A view is known by its signature, which is its first frame's similarity hash.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fcil_learning.views.similarity import (
    HASH_BITS,
    HASH_BYTES,
    HASH_WORDS,
    Hashes,
    differing_bits,
    similarity_hashes,
)
from fcil_proto.arrays import Floats
from fcil_proto.head import transform

_RADIUS = 0.24
"""A view's radius, as a share of the extractor's scale.

In `views` of benchmarks/real.py, less lets stills of one person reach the floor, and more keeps ten
photos of one product from it.
"""
SHORT_SIGNATURE_BYTES = 32
"""The bytes kept of an unlearned view's signature.

They tell a repeat, and little of the feature.
"""
COMPARED_VIEWS = 2048
"""A frame is compared with this many of its class's views, the latest, so its cost is bounded."""
KEPT_FRAMES = 32
"""The frames of a view that are kept apart: enough to show how light varies for a fixed camera."""
_PAGE = 32
"""Frames are hashed and compared this many at a time, which bounds memory."""


class View(NamedTuple):
    number: int
    signature: bytes


def radius_in_bits(scale: float | None) -> float:
    """Return in how many bits two frames of one view may differ. Plain vectors have no scale."""
    return HASH_BITS / math.pi * math.acos(1 - _RADIUS * (scale or 0) / 2)


def signatures_of(features: Floats, *, exact: bool) -> list[bytes]:
    """Return the signature of each raw feature [N, D].

    With `exact`, for plain vectors, only equal rows get like signatures.
    """
    if exact:
        rows = features.astype("<f4") + np.float32(0)  # Adding 0 makes -0 equal to 0.
        return [hashlib.shake_256(row.tobytes()).digest(HASH_BYTES) for row in rows]
    pages = (features[start : start + _PAGE] for start in range(0, len(features), _PAGE))
    return [
        row.tobytes() for page in pages for row in similarity_hashes(transform(page, "sqrt-l2"))
    ]


class ClassViews:
    """The views of one class in one feature space.

    Args:
        stored: The class's latest `COMPARED_VIEWS` views, shared or not, oldest first.
        next_number: The number of the next new view. Later ones count up from it.
        radius: From `radius_in_bits`.
    """

    def __init__(self, stored: Iterable[View], next_number: int, radius: float) -> None:
        views = list(stored)[-COMPARED_VIEWS:]
        self._numbers = [view.number for view in views]
        self._firsts = _hashes(view.signature for view in views)
        self.next_number, self._radius = next_number, radius

    def assign(self, signatures: Sequence[bytes]) -> list[int]:
        """Return each frame's view, starting views as needed.

        Give the frames in the order in which they were taken.
        """
        starts = range(0, len(signatures), _PAGE)
        return [n for at in starts for n in self._assign(_hashes(signatures[at : at + _PAGE]))]

    def view_like(self, signature: bytes) -> int | None:
        """Return the view that a frame would join, or None, without changing anything."""
        (distances,) = differing_bits(_hashes([signature]), self._firsts)
        is_near = distances.min(initial=HASH_BITS) <= self._radius
        return self._numbers[distances.argmin()] if is_near else None

    def _assign(self, frames: Hashes) -> list[int]:
        known = len(self._numbers)
        hashes = np.concatenate([self._firsts, frames])
        distances = differing_bits(frames, hashes)
        firsts, numbers = dict(enumerate(self._numbers)), []
        for place, own in enumerate(distances, known):
            near = [at for at in np.flatnonzero(own <= self._radius).tolist() if at in firsts]
            if not near:
                firsts[place], near = self.next_number, [place]
                self.next_number += 1
                if len(firsts) > COMPARED_VIEWS:
                    del firsts[next(iter(firsts))]
            numbers.append(firsts[min(near, key=own.__getitem__)])
        self._numbers, self._firsts = list(firsts.values()), hashes[list(firsts)]
        return numbers


def repeats(signature: bytes, short_signatures: Sequence[bytes], radius: float) -> bool:
    """Return whether a frame is within the radius of a view that has only a short signature."""
    start = np.frombuffer(signature[:SHORT_SIGNATURE_BYTES], np.uint64)
    others = np.frombuffer(b"".join(short_signatures), np.uint64).reshape(-1, len(start))
    nearest = np.bitwise_count(others ^ start).sum(axis=1).min()
    return bool(nearest * HASH_BYTES <= radius * SHORT_SIGNATURE_BYTES)


def _hashes(signatures: Iterable[bytes]) -> Hashes:
    return np.frombuffer(b"".join(signatures), np.uint64).reshape(-1, HASH_WORDS)
