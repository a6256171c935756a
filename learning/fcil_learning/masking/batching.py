"""Choosing which masked pieces to sum together."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fcil_proto import limits

BATCH_VIEWS, BATCH_DEVICES = 10, 3
"""The least that a batch has, unless the helper's operator says otherwise."""
PIECE_VIEWS = 4
"""Three such pieces make a batch. Small batches tell the most about the covariance."""


class Waiting(NamedTuple):
    owner: Hashable
    views: int
    floor: int


@dataclass
class _Batch:
    least_views: int
    positions: list[int] = field(default_factory=list)
    owners: set[Hashable] = field(default_factory=set)
    views: int = 0

    def has_room_for(self, piece: Waiting) -> bool:
        is_short = len(self.positions) < limits.BATCH_PIECES
        return is_short and self.views + piece.views <= limits.GROUP_VIEWS

    def add(self, position: int, piece: Waiting) -> None:
        self.positions.append(position)
        self.owners.add(piece.owner)
        self.views += piece.views
        self.least_views = max(self.least_views, piece.floor)

    def is_enough(self, devices: int) -> bool:
        return self.views >= self.least_views and len(self.owners) >= devices


def plan_batches(
    pieces: Sequence[Waiting], views: int, devices: int, *, large: bool = False
) -> list[list[int]]:
    """Disjoint batches of pieces of one kind, as their positions. The rest have to wait.

    Each has at least `views`, each member's floor, and `devices` owners. They are as small as
    that allows or, with `large`, as large, since noise is added once for each.
    """
    owners = _Owners(pieces, views)
    batches: list[_Batch] = []
    left_over: list[int] = []
    while owners:
        batch = _Batch(views)
        for position in owners.in_turn():
            if not batch.has_room_for(pieces[position]):
                left_over.append(position)
                break
            batch.add(position, pieces[position])
            if batch.is_enough(devices) and not large:
                break
        if batch.is_enough(devices):
            batches.append(batch)
        else:
            left_over += batch.positions
    _share_out(left_over, pieces, batches)
    return [sorted(batch.positions) for batch in batches]


class _Owners:
    """Each owner's pieces. Those with the highest floor go first, and then those with the most."""

    def __init__(self, pieces: Sequence[Waiting], views: int) -> None:
        self._pieces, self._views = pieces, views
        by_owner: defaultdict[Hashable, list[int]] = defaultdict(list)
        for position in _within_reach(pieces):
            by_owner[pieces[position].owner].append(position)
        self._heap: list[tuple[int, int, int, list[int]]] = []
        self._served = list(by_owner.values())
        self._begin_turn()

    def __bool__(self) -> bool:
        return bool(self._heap) or any(self._served)

    def in_turn(self) -> Iterator[int]:
        """A piece of each owner, and then another of each, for as long as any is left."""
        while self:
            self._begin_turn()
            while self._heap:
                own = heapq.heappop(self._heap)[-1]
                self._served.append(own)
                yield own.pop()

    def _begin_turn(self) -> None:
        for own in filter(None, self._served):
            floor = max(self._pieces[own[-1]].floor, self._views)
            heapq.heappush(self._heap, (-floor, -len(own), own[-1], own))
        self._served = []


def _within_reach(pieces: Sequence[Waiting]) -> list[int]:
    """All but those whose floor is more than the others add up to, lowest floor first."""
    order = sorted(range(len(pieces)), key=lambda position: pieces[position].floor)
    total = sum(piece.views for piece in pieces)
    while order and pieces[order[-1]].floor > total:
        total -= pieces[order.pop()].views
    return order


def _share_out(left_over: list[int], pieces: Sequence[Waiting], batches: list[_Batch]) -> None:
    """Into batches that their owners are in already, if any, so that those can spoil no more."""
    hosts: defaultdict[Hashable, list[_Batch]] = defaultdict(list)
    for batch in batches:
        for owner in batch.owners:
            hosts[owner].append(batch)
    for turn, position in enumerate(left_over if batches else ()):
        piece = pieces[position]
        own = hosts.get(piece.owner, batches)
        batch = own[turn % len(own)]
        if batch.views + piece.views >= piece.floor and batch.has_room_for(piece):
            batch.add(position, piece)
