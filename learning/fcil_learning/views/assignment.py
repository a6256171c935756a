"""Views: near-identical frames of a class count as one, in floors, weights and spreads.

A view is known by its signature: the similarity hashes of its first and latest frames.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import combinations
from statistics import median
from typing import NamedTuple

import numpy as np

from fcil_learning.views.similarity import (
    HASH_BYTES,
    HASH_WORDS,
    Hashes,
    differing_bits,
    similarity_hashes,
)
from fcil_proto.arrays import Floats
from fcil_proto.head import transform

_RECENT_FRAMES = 3
SIGNATURE_BYTES = (1 + _RECENT_FRAMES) * HASH_BYTES
SHORT_SIGNATURE_BYTES = 32
"""What is kept of an unlearned view: it tells a repeat, and little of the feature."""
COMPARED_VIEWS = 2048
"""A frame is compared with this many of its class's views, the latest, so its cost is bounded."""
KEPT_FRAMES = 32
"""Enough to show how the light varies on a fixed camera's scene."""

# Distances are in differing bits. Two frames are typically 28 apart from a fixed camera, 52 with a
# tremor and 70 hand-held; two drawings or digits of a class are 105 to 135 apart, and two photos
# 205. These were set on the cases of `views` in benchmarks/teaching.py, and on handwriting.
_FIXED_CAMERA = 40
"""A frame this near to a view's recent one joins it, however far the light has drifted by then."""
_ONE_SCENE = 92
"""Until a class has shown how its images vary, frames this near are taken for one scene."""
_SHORT_REPEAT = 60
"""As a short signature estimates it: three deviations above a fixed camera, and below drawings."""
_DISTINCT_NEIGHBOUR = 70
"""Among distinct images, the nearest to each is usually further off than this."""
_REACH = 130
"""A moving camera begins a new view once it is this far from the first frame of every view."""
_SPREAD_SHARE = 0.54
"""A frame joins a view if it is within this share of the class's spread."""
_NEWEST_SPREAD_SHARE = 0.67
"""The newest view gets more room: bursts come in order, and one view is seldom near by chance."""
_SHAKE_ALLOWANCE = 1.4
"""A frame also joins a view if it is within this many times the distance between its frames."""
_CHANCE_DEVIATIONS = 3
"""With D features, a distance is off by about 1 / sqrt(D) of itself. The spread is taken to be
this many times that lower, so that images do not merge by chance under a narrow extractor."""
_LEAST_FOR_SPREAD = 5
_SPREAD_SAMPLE = 32
_CANDIDATES = 4
_FEW_VIEWS = 64
_HASHED_FRAMES = 32
"""At a time, since hashing takes several times their memory."""


class View(NamedTuple):
    """`signature` has the similarity hashes of its first and latest frames, for this module."""

    number: int
    signature: bytes


class Assignment(NamedTuple):
    """Where some frames went."""

    numbers: list[int]
    """Each frame's view."""
    is_new: list[bool]
    """Whether each frame began its view. The others are `similar`."""
    changed: list[View]
    """The views to store: new ones, and known ones whose signature has changed."""


class ClassViews:
    """The views of one class in one feature space. It may be kept between calls, or made anew.

    Args:
        stored: The class's latest `COMPARED_VIEWS` views, shared or not, oldest first.
        next_number: The number of the next new view. Later ones count up from it.
        exact: For features that are not of images: only equal rows are one view.
    """

    def __init__(self, stored: Iterable[View], next_number: int, *, exact: bool = False) -> None:
        self._views = list(stored)[-COMPARED_VIEWS:]
        self._firsts = _hashes(b"".join(view.signature[:HASH_BYTES] for view in self._views))
        self._has_repeats = any(len(view.signature) > HASH_BYTES for view in self._views)
        self.next_number = next_number
        self._exact = exact

    def assign(self, features: Floats) -> Assignment:
        """For raw features [N, D] with no subject, in the order in which they were taken.

        Give as many at once as there are, up to a few hundred: they show how the class varies.
        """
        hashes, dim = hashes_of(features, exact=self._exact), features.shape[1]
        numbers, is_new, changed = [], [], {}
        for start in range(0, len(hashes), _SPREAD_SAMPLE):
            # Most photos are near no view, and then the spread is never asked for.
            latest = hashes[: start + _SPREAD_SAMPLE][-_SPREAD_SAMPLE:]
            spread = cache(partial(self._spread, latest, dim))
            frames = hashes[start : start + _SPREAD_SAMPLE]
            for frame, is_far in zip(frames, self._out_of_reach(frames), strict=True):
                place = None if is_far and not self._has_repeats else self._match(frame, spread)
                view = self._begin(frame) if place is None else self._extend(place, frame)
                numbers.append(view.number)
                is_new.append(place is None)
                changed[view.number] = view
        return Assignment(numbers, is_new, list(changed.values()))

    def view_like(self, signature: bytes, dim: int) -> int | None:
        """The view that another view's first frame would join. Nothing changes."""
        first = _hashes(signature[:HASH_BYTES])
        place = self._match(first[0], partial(self._spread, first, dim))
        return None if place is None else self._views[place].number

    def _spread(self, frames: Hashes, dim: int, has_views: bool) -> float | None:
        """How far distinct images of the class are apart, beyond a camera's noise.

        It is measured on the class's views or, while there are too few, on `frames` if those
        are plainly distinct. None if nothing shows it yet.
        """
        sample = self._firsts[-_SPREAD_SAMPLE:] if has_views else frames
        count = len(sample)
        if count < _LEAST_FOR_SPREAD:
            return None
        others = ~np.eye(count, dtype=bool)
        distances = differing_bits(sample, sample)[others].reshape(count, count - 1)
        # Not `np.median`, which loads a megabyte of modules.
        usual, close = median(distances.ravel().tolist()), median(distances.min(axis=1).tolist())
        if not has_views and (usual <= _ONE_SCENE or close <= _DISTINCT_NEIGHBOUR):
            return None
        return (usual - _FIXED_CAMERA) * math.exp(-_CHANCE_DEVIATIONS / math.sqrt(dim))

    def _out_of_reach(self, frames: Hashes) -> list[bool]:
        """Which are known to be far from every view's first frame, and from the frames before.

        A short cut for a class of few views, where numpy's calls cost more than its arithmetic.
        """
        if self._has_repeats or len(self._views) > _FEW_VIEWS:
            return [False] * len(frames)
        is_near = differing_bits(frames, np.concatenate([self._firsts, frames])) <= _REACH
        # Each frame is near itself, so it is far if that is the first one that it is near.
        is_far: list[bool] = (
            is_near.argmax(axis=1) == np.arange(len(self._views), is_near.shape[1])
        ).tolist()
        return is_far

    def _match(self, frame: Hashes, spread: Callable[[bool], float | None]) -> int | None:
        """The place of the view that `frame` belongs to."""
        if not self._views:
            return None
        (to_firsts,) = differing_bits(frame[None], self._firsts)
        nearest, newest = int(to_firsts.argmin()), len(self._views) - 1
        if self._exact:
            return nearest if to_firsts[nearest] == 0 else None
        is_in_reach, has_views = to_firsts[nearest] <= _REACH, newest + 1 >= _LEAST_FOR_SPREAD
        if not is_in_reach and not self._has_repeats:
            return None
        candidates = np.argpartition(to_firsts, min(_CANDIDATES - 1, newest))[:_CANDIDATES]
        bits, matches = int.from_bytes(frame.tobytes()), []
        for place in {*candidates.tolist(), newest}:
            members = _members(self._views[place])
            distance = min((bits ^ member).bit_count() for member in members)
            if distance <= _FIXED_CAMERA or (
                is_in_reach
                and distance <= _radius(members, spread(has_views), is_newest=place == newest)
            ):
                matches.append((distance, place))
        return min(matches)[1] if matches else None

    def _begin(self, frame: Hashes) -> View:
        view = View(self.next_number, frame.tobytes())
        self.next_number += 1
        self._views.append(view)
        del self._views[:-COMPARED_VIEWS]
        self._firsts = np.concatenate([self._firsts[1 - COMPARED_VIEWS :], frame[None]])
        return view

    def _extend(self, place: int, frame: Hashes) -> View:
        number, signature = self._views[place]
        recent = (signature[HASH_BYTES:] + frame.tobytes())[-_RECENT_FRAMES * HASH_BYTES :]
        self._views[place] = View(number, signature[:HASH_BYTES] + recent)
        self._has_repeats = True
        return self._views[place]


def hashes_of(features: Floats, *, exact: bool) -> Hashes:
    """Raw features [N, D] -> [N, HASH_WORDS]. With `exact`, only equal rows get like ones."""
    if exact:
        rows = features.astype("<f4") + np.float32(0)  # Adding 0 makes -0 equal to 0.
        return _hashes(
            b"".join(hashlib.shake_256(row.tobytes()).digest(HASH_BYTES) for row in rows)
        )
    starts = range(0, len(features), _HASHED_FRAMES)
    pages = (transform(features[start : start + _HASHED_FRAMES], "sqrt-l2") for start in starts)
    return _hashes(b"".join(similarity_hashes(page).tobytes() for page in pages))


def repeats(signature: bytes, short_signatures: Sequence[bytes]) -> bool:
    """Whether a view is nearly the same as one of those of which only the start is kept."""
    start = np.frombuffer(signature[:SHORT_SIGNATURE_BYTES], np.uint64)
    others = np.frombuffer(b"".join(short_signatures), np.uint64).reshape(-1, len(start))
    nearest = np.bitwise_count(others ^ start).sum(axis=1).min()
    return bool(nearest * HASH_BYTES <= _SHORT_REPEAT * SHORT_SIGNATURE_BYTES)


def _radius(members: list[int], spread: float | None, *, is_newest: bool) -> float:
    """How near to one of a view's frames another must be to join it."""
    radius = most_shake = float(_ONE_SCENE)
    if spread is not None:
        most_shake = _NEWEST_SPREAD_SHARE * spread
        radius = most_shake if is_newest else _SPREAD_SHARE * spread
    if len(members) > 2:
        shake = median((one ^ other).bit_count() for one, other in combinations(members, 2))
        if shake <= most_shake:
            return max(radius, _SHAKE_ALLOWANCE * shake)
    return radius


def _hashes(joined: bytes) -> Hashes:
    return np.frombuffer(joined, np.uint64).reshape(-1, HASH_WORDS)


def _members(view: View) -> list[int]:
    starts = range(0, len(view.signature), HASH_BYTES)
    return [int.from_bytes(view.signature[start : start + HASH_BYTES]) for start in starts]
