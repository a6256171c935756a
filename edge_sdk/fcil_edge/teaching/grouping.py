"""Turning held views into groups: disjoint, and none below the privacy floor.

In a masked fleet they are pieces, which may be smaller: the helper holds batches to the floor.
"""

import hashlib
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, islice

import numpy as np

from fcil_edge.storage import groups, images, pieces, views
from fcil_edge.storage.groups import NewGroup
from fcil_edge.storage.queries import pages
from fcil_edge.storage.records import ContributedClass, to_rows
from fcil_edge.storage.views import HeldClass
from fcil_edge.teaching.piece_maker import PieceMaker
from fcil_proto import limits
from fcil_proto.arrays import Floats
from fcil_proto.head import transform
from fcil_proto.messages import SHORT_ID_BYTES, Plan, Transform

_PART_VIEWS = 512
"""A class with twice as many held views is grouped in several parts, which bounds memory."""
_CONTRIBUTION_BYTES = 128 * 1024
"""A contribution is closed past this size, so a cut link loses little."""
_CONTRIBUTION_VIEWS = 4096
"""Or past this many views, which bounds its claims."""
_PAGE_SUMS = 64
"""Features that are in memory at once."""

ViewSums = list[tuple[int, int]]
"""The id and the frames of each of a view's sums."""


@dataclass(frozen=True)
class Grouped:
    """Groups for one contribution, and the origins of their images."""

    space: str
    paired_space: str | None
    classes: tuple[ContributedClass, ...]
    group_ids: list[bytes]
    origins: set[int]


def view_means(
    db: sqlite3.Connection, space: str, kind: Transform, sums: Sequence[ViewSums]
) -> Iterator[Floats]:
    """The mean of each view's transformed frames, as pages [views, D]."""
    for page in pages(sums, max(1, _PAGE_SUMS // max(map(len, sums)))):
        yield _page_means(db, space, kind, page)


def _page_means(
    db: sqlite3.Connection, space: str, kind: Transform, page: list[ViewSums]
) -> Floats:
    ids, frames = zip(*(pair for own in page for pair in own), strict=True)
    blobs = views.vectors_in(db, space, ids)
    rows = transform(to_rows(blobs[sum_id] for sum_id in ids), kind)
    if len(ids) == len(page):
        return rows
    starts = np.cumsum([0, *map(len, page[:-1])])
    weights = np.array(frames, np.float32)[:, None]
    means: Floats = np.add.reduceat(rows * weights, starts) / np.add.reduceat(weights, starts)
    return means


class Grouping:
    """Makes the groups of the next contribution, in the caller's transaction.

    With `frugal`, it makes a single group, of the oldest views, for a disk that is nearly full.
    """

    def __init__(
        self, db: sqlite3.Connection, plan: Plan, floor: int, salt: bytes, *, frugal: bool
    ) -> None:
        self._db, self._plan, self._floor, self._salt = db, plan, floor, salt
        self._frugal = frugal
        self._pieces: PieceMaker | None = None
        self._least = 1 if plan.masking else floor
        self._group_ids: list[bytes] = []
        self._origins: set[int] = set()

    def make(self, last_sum: int) -> Grouped | None:
        """From the views that were held when `last_sum` was the last, if any class has enough."""
        ready = [
            held
            for held in views.held_classes(self._db, last_sum)
            if held.views >= self._least and held.space in self._plan.spaces
        ]
        if not ready:
            return None
        spaces = ready[0].space, ready[0].paired_space
        bits: int = self._plan.bits
        if self._plan.masking:
            self._pieces = PieceMaker(
                self._db, self._plan.transform, self._plan.masking, self._floor
            )
            bits = 8 * self._pieces.terms.word_bytes
        group_bytes = views.values_in_sum(self._db, *spaces) * bits // 8 + 32
        names = images.class_names(self._db)
        classes: list[ContributedClass] = []
        taken = 0
        for held in (held for held in ready if (held.space, held.paired_space) == spaces):
            size = self._part_size(held.views)
            fitting = limits.REQUEST_BYTES // 2 // group_bytes
            wanted = -(-size // self._pieces.views) if self._pieces else size // self._floor
            count = min(wanted, self._plan.groups, fitting)
            total, taken = len(self._group_ids) + count, taken + size
            is_full = (
                total > limits.GROUPS
                or total * group_bytes > _CONTRIBUTION_BYTES
                or taken > _CONTRIBUTION_VIEWS
            )
            if classes and (is_full or self._frugal):
                break
            classes.append(ContributedClass(names[held.key], self._group(held, size, count)))
        return Grouped(*spaces, tuple(classes), self._group_ids, self._origins)

    def _part_size(self, held: int) -> int:
        parts = max(1, held // max(1 if self._frugal else _PART_VIEWS, self._least))
        return min(-(-held // parts), limits.CLAIMS)

    def _group(self, held: HeldClass, size: int, count: int) -> tuple[int, ...]:
        """Make `count` even groups of the class's `size` oldest views. Returns their numbers."""
        db = self._db
        all_sums: defaultdict[int, ViewSums] = defaultdict(list)
        for sum_id, view, frames in views.held_sums(db, held):
            all_sums[view].append((sum_id, frames))
        sums = dict(islice(all_sums.items(), size))
        view_of = {sum_id: view for view, own in sums.items() for sum_id, _ in own}
        hashes: defaultdict[int, list[bytes]] = defaultdict(list)
        for sum_id, image, origin in images.in_sums(db, view_of):
            hashes[view_of[sum_id]].append(image)
            self._origins.add(origin)
        # In the order of their hashes, so neighbouring frames of a video are in different groups.
        order = sorted(sums, key=lambda view: min(hashes[view]))
        parts = [[order[n] for n in part] for part in np.array_split(range(len(order)), count)]
        spaces = list(filter(None, (held.space, held.paired_space)))
        part_sums = [[sums[view] for view in part] for part in parts]
        means = {space: self._means(space, part_sums) for space in spaces}
        guesses = views.guesses(db, order)
        made = []
        for index, members in enumerate(parts):
            content = sorted(image for view in members for image in hashes[view])
            scored = Counter(filter(None, (guesses[view] for view in members)))
            made.append(
                NewGroup(
                    # From the content, so that copies of this folder count these images once.
                    hashlib.sha256(self._salt + b"".join(content)).digest()[:SHORT_ID_BYTES],
                    members,
                    {sum_id: 1 / len(hashes[view]) for view in members for sum_id, _ in sums[view]},
                    len(content),
                    dict(scored) if scored.total() >= self._floor and not self._pieces else {},
                    {space: own[index] for space, own in means.items()},
                )
            )
        self._group_ids += [group.id for group in made]
        numbers = groups.add(db, held.key, held.space, held.paired_space, made)
        if self._pieces:
            every_view = list(chain.from_iterable(part_sums))
            rows = [view_means(db, space, self._plan.transform, every_view) for space in spaces]
            summed = self._pieces.make(rows, list(map(len, parts)))
            for number, piece in zip(numbers, summed, strict=True):
                pieces.add(db, number, piece)
        return numbers

    def _means(self, space: str, parts: list[list[ViewSums]]) -> list[Floats]:
        """For each part, the mean of its views."""
        every_view = list(chain.from_iterable(parts))
        rows = chain.from_iterable(view_means(self._db, space, self._plan.transform, every_view))
        return [reduce(np.add, islice(rows, len(part))) / np.float32(len(part)) for part in parts]
