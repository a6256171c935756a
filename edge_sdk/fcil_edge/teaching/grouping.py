"""Choosing the held views that make the groups of the next contribution."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from fcil_edge.storage import additions, classes, counts, held, images, vectors
from fcil_edge.storage.counts import Counted
from fcil_edge.storage.groups import Group
from fcil_edge.storage.held import Choice
from fcil_edge.storage.records import Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.storage.vectors import Owner
from fcil_edge.teaching import outgoing
from fcil_edge.teaching.outgoing import ViewParts
from fcil_edge.teaching.piece_maker import PieceMaker
from fcil_proto import limits
from fcil_proto.messages import Plan

_VIEWS_AT_ONCE = 512
"""A class with twice as many held views is grouped this many at a time, which bounds memory."""
_CONTRIBUTION_BYTES = 128 * 1024
"""A contribution is closed past this size, so a cut link loses little."""
_CONTRIBUTION_VIEWS = 4096
"""A contribution is also closed past this many views, which bounds its claims."""
_GROUP_OVERHEAD = 32

Spaces = tuple[str, ...]
"""A group's space and, during an upgrade, the one that it is paired in."""


@dataclass
class Grouped:
    """Groups for one contribution, and the origins of their images."""

    spaces: Spaces
    groups: list[Group] = field(default_factory=list)
    origins: set[int] = field(default_factory=set)


class _GroupableViews(NamedTuple):
    """Held views of one class that may be grouped with each other."""

    key: str
    is_open: bool
    views: list[ViewParts]


class Grouping:
    """Grouping of what was held when `last_part` was the last, a contribution at a time."""

    def __init__(self, store: DeviceStore, plan: Plan, floor: int, last_part: int) -> None:
        self.plan = plan
        self._store, self._floor, self._last_part = store, floor, last_part
        self._finished: set[tuple[Spaces, str]] = set()

    def make(self, *, frugal: bool) -> Grouped | None:
        """Make the next contribution's groups.

        With `frugal`, make only one, for a nearly full disk.
        """
        with self._store.transaction() as db:
            for spaces in _kinds_of_group(self.plan):
                if (made := self._fill(db, spaces, frugal)).groups:
                    return made
        return None

    def _fill(self, db: sqlite3.Connection, spaces: Spaces, frugal: bool) -> Grouped:
        plan, made, maker = self.plan, Grouped(spaces), None
        for ready in self._ready(db, spaces, frugal):
            if plan.masking and maker is None:
                maker = PieceMaker(db, self._store.fleet.transform, plan.masking, spaces)
            found = vectors.read(db, Owner.PART, [first := ready.views[0][0].id])[first]
            bits = 8 * maker.word_bytes if maker else plan.bits
            group_bytes = sum(len(found[space]) for space in spaces) * bits // 8 + _GROUP_OVERHEAD
            most = min(plan.groups, limits.REQUEST_BYTES // 2 // group_bytes)
            chosen = ready.views[:most] if ready.is_open else ready.views
            count = self._group_count(ready.is_open, len(chosen))
            if plan.masking and count > most:  # Larger pieces would make larger batches.
                chosen = chosen[: len(chosen) * most // count]
            count = min(count, most)
            total = len(made.groups) + count
            is_full = (
                total > limits.GROUPS
                or total * group_bytes > _CONTRIBUTION_BYTES
                or sum(group.views for group in made.groups) + len(chosen) > _CONTRIBUTION_VIEWS
                or sum(group.wanted == ready.key for group in made.groups) + count > plan.groups
            )
            if made.groups and (is_full or frugal):
                break
            self._group(db, made, ready._replace(views=chosen), count, maker)
        return made

    def _group_count(self, is_open: bool, size: int) -> int:
        if _has_noise(self.plan):
            return 1  # If hashes chose between pieces, one image could move others across batches.
        if self.plan.masking:
            return min(-(-size // self.plan.masking.piece_views), max(1, size // self._floor))
        return size if is_open else size // self._floor

    def _group(
        self,
        db: sqlite3.Connection,
        made: Grouped,
        ready: _GroupableViews,
        count: int,
        maker: PieceMaker | None,
    ) -> None:
        """Make `count` even groups."""
        first_hashes: dict[int, bytes] = {}
        for part, _, image, origin in images.in_parts(
            db, (p.id for own in ready.views for p in own)
        ):
            first_hashes[part] = min(image, first_hashes.get(part, image))
            made.origins.add(origin)
        # In the order of their hashes, so neighbouring frames of a video are in different groups.
        order = sorted(ready.views, key=lambda own: min(first_hashes[part.id] for part in own))
        for places in np.array_split(range(len(order)), count):
            members = [order[place] for place in places]
            group = outgoing.make_group(self._store, members, made.spaces[0], self._floor, maker)
            made.groups.append(group)
        held.bar_repeats(db, [own[0] for own in order], is_open=ready.is_open)

    def _ready(
        self, db: sqlite3.Connection, spaces: Spaces, frugal: bool
    ) -> Iterator[_GroupableViews]:
        """Yield the sets of views that can be grouped.

        Each must be grouped before the next is asked for.
        """
        waiting = list(counts.by_class(db, Counted.USE, Use.HELD).items())
        if frugal:
            # A page of the file is freed only when most of its rows are gone, and classes that were
            # taught together share pages. Taking the largest each time makes them take turns.
            waiting.sort(key=lambda item: item[1].scenes, reverse=True)
        for key, count in waiting:
            if (spaces, key) in self._finished:
                continue
            is_open = self._store.is_open_class(classes.sharing_of(db, key))
            least = 1 if is_open or self.plan.masking else self._floor
            size = max(1 if is_open else self._floor, 1 if frugal else _VIEWS_AT_ONCE)
            if count.scenes >= least:
                choice = Choice(key, spaces, self._last_part, is_open)
                for own in self._sets_of_views(db, choice, least, size):
                    if views := _of_new_subjects(db, own) if _has_noise(self.plan) else own:
                        yield _GroupableViews(key, is_open, views)
            self._finished.add((spaces, key))

    def _sets_of_views(
        self, db: sqlite3.Connection, choice: Choice, least: int, size: int
    ) -> Iterator[list[ViewParts]]:
        """Yield the sets of a class's views that may be grouped together.

        An addition that reaches the floor by itself is grouped alone. The rest go together.
        """
        oldest, alone_from = additions.oldest(db), 1 if choice.is_open else self._floor
        together = [range(oldest)]
        for number in held.additions_from(db, choice.key, oldest):
            only = range(number, number + 1)
            if held.reaches(db, choice.key, number, alone_from):
                yield from _in_turns(db, choice, [only], least, size)
            else:
                together.append(only)
        yield from _in_turns(db, choice, together, least, size)


def _in_turns(
    db: sqlite3.Connection, choice: Choice, sources: list[range], least: int, size: int
) -> Iterator[list[ViewParts]]:
    """Yield the held views of some ranges of additions, `size` at a time, and at least `least`."""
    while len(found := held.first_views(db, choice, sources, 2 * size)) >= least:
        yield held.parts_of(db, choice, sources, found[:size] if len(found) == 2 * size else found)


def _has_noise(plan: Plan) -> bool:
    return plan.masking is not None and plan.masking.epsilon is not None


def _of_new_subjects(db: sqlite3.Connection, views: list[ViewParts]) -> list[ViewParts]:
    """Return the views whose subjects have not been shared.

    With an ε, a subject enters one sum under whatever labels. Its other views stay here.
    """
    subjects = images.subjects_in(db, (part.id for own in views for part in own))
    spent = {part for part, subject in subjects if images.is_subject_shared(db, subject)}
    is_new = [spent.isdisjoint(part.id for part in own) for own in views]
    barred = [own[0] for own, new in zip(views, is_new, strict=True) if not new]
    held.bar_repeats(db, barred, is_open=False)
    return list(compress(views, is_new))


def _kinds_of_group(plan: Plan) -> list[Spaces]:
    """Return the spaces, single or paired, that a group may have.

    Pairs come first. Views that are held in an earlier space group only with each other.
    """
    kinds: list[Spaces] = [(space,) for space in plan.spaces]
    if kinds and plan.upgrade and plan.upgrade.space != plan.spaces[0] and not _has_noise(plan):
        kinds.insert(0, (plan.spaces[0], plan.upgrade.space))
    return kinds
