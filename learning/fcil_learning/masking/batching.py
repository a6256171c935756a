"""Choosing which masked pieces to sum together."""

import heapq
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fcil_proto import limits

BATCH_VIEWS, BATCH_DEVICES = 10, 3
"""The fewest views and devices in a batch, unless the helper's operator says otherwise."""
PIECE_VIEWS = 4
"""The usual views in a piece.

Three such pieces make a batch, and small batches tell the most about the covariance.
"""
GROWTH = 4
"""With no noise, a batch takes spare pieces up to this many times the least views that it needs.

Taking one piece back withdraws its batch whole, so this bounds what that costs the others.
"""


class WaitingPiece(NamedTuple):
    owner: Hashable
    views: int
    floor: int


@dataclass
class _GrowingBatch:
    least_views: int
    positions: list[int] = field(default_factory=list)
    owners: set[Hashable] = field(default_factory=set)
    views: int = 0
    floor: int = 0

    def has_room_for(self, piece: WaitingPiece) -> bool:
        is_short = len(self.positions) < limits.BATCH_PIECES
        return is_short and self.views + piece.views <= limits.GROUP_VIEWS

    def add(self, position: int, piece: WaitingPiece) -> None:
        self.positions.append(position)
        self.owners.add(piece.owner)
        self.views += piece.views
        self.floor = max(self.floor, piece.floor)

    def drop_largest(self, pieces: Sequence[WaitingPiece]) -> None:
        kept = sorted(self.positions, key=lambda position: pieces[position].views)[:-1]
        self.positions, self.owners, self.views, self.floor = [], set(), 0, 0
        for position in kept:
            self.add(position, pieces[position])

    def is_enough(self, devices: int) -> bool:
        return self.views >= max(self.least_views, self.floor) and len(self.owners) >= devices


def plan_batches(
    pieces: Sequence[WaitingPiece], views: int, devices: int, *, large: bool = False
) -> list[list[int]]:
    """Choose disjoint batches among pieces of one kind, and return each one's positions.

    The pieces that are in no batch have to wait.

    Each has at least `views`, each member's floor, and `devices` owners. They are as small as
    that allows or, with `large`, as large, since noise is added once for each.
    """
    owners = _Owners(pieces, views)
    batches: list[_GrowingBatch] = []
    left_over: list[int] = []
    while owners:
        batch = _GrowingBatch(views)
        for position in owners.in_turn():
            has_room = batch.has_room_for(pieces[position])
            if not has_room and batch.is_enough(devices):
                left_over.append(position)
                break
            batch.add(position, pieces[position])
            if not has_room:  # A piece that leaves no room for others must not hold them up.
                batch.drop_largest(pieces)
            if batch.is_enough(devices) and not large:
                break
        if batch.is_enough(devices):
            batches.append(batch)
        else:
            left_over += batch.positions
    _share_out(left_over, pieces, batches, limits.GROUP_VIEWS if large else GROWTH)
    return [sorted(batch.positions) for batch in batches]


class _Owners:
    """Each owner's pieces. Those with the highest floor go first, and then those with the most."""

    def __init__(self, pieces: Sequence[WaitingPiece], views: int) -> None:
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
        """Yield the position of a piece of each owner, then of another, until none is left."""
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


def _within_reach(pieces: Sequence[WaitingPiece]) -> list[int]:
    """Return the positions of the pieces whose floor can be reached, lowest floor first.

    A floor cannot be reached if it is more than the remaining pieces add up to.
    """
    order = sorted(range(len(pieces)), key=lambda position: pieces[position].floor)
    total = sum(piece.views for piece in pieces)
    while order and pieces[order[-1]].floor > total:
        total -= pieces[order.pop()].views
    return order


def _share_out(
    left_over: list[int], pieces: Sequence[WaitingPiece], batches: list[_GrowingBatch], growth: int
) -> None:
    """Add left-over pieces to the batches.

    A piece goes to a batch that its owner is in already, if any, so that the owner can spoil no
    more batches.
    """
    hosts: defaultdict[Hashable, deque[_GrowingBatch]] = defaultdict(deque)
    for batch in batches:
        for owner in batch.owners:
            hosts[owner].append(batch)
    any_host = deque(batches)
    for position in left_over:
        piece = pieces[position]
        for own in hosts[piece.owner], any_host:
            if batch_with_room := _next_with_room(own, piece, growth):
                batch_with_room.add(position, piece)
                break


def _next_with_room(
    hosts: deque[_GrowingBatch], piece: WaitingPiece, growth: int
) -> _GrowingBatch | None:
    """Return the next batch in turn that has room for `piece`, or None.

    A batch that is too full for a piece is offered no more.
    """
    while hosts:
        batch, views = hosts[0], hosts[0].views + piece.views
        if views < piece.floor or piece.views > growth * max(batch.least_views, piece.floor):
            return None
        most = growth * max(batch.least_views, batch.floor, piece.floor)
        if views <= most and batch.has_room_for(piece):
            hosts.rotate(-1)
            return batch
        hosts.popleft()
    return None
