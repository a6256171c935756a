"""The one exit: every vector that leaves the device is made here.

Each is made from the record and the owner's choices alone. The fleet chooses the space and the
time. Nothing that it sends can add a frame to a sum, take a view out of one, or split a scene.
"""

import hashlib
import hmac
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from fcil_edge.storage import classes, groups, images, parts, vectors, verdicts, views
from fcil_edge.storage.groups import Group
from fcil_edge.storage.parts import ViewPart
from fcil_edge.storage.queries import pages
from fcil_edge.storage.records import GroupState, StoredLayout, StoredPiece, Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.storage.vectors import Owner
from fcil_edge.teaching import pools
from fcil_edge.teaching.piece_maker import PieceMaker
from fcil_proto.arrays import Floats
from fcil_proto.head import transform
from fcil_proto.messages import SHORT_ID_BYTES, Transform

_PAGE_PARTS = 64
"""The most features that are in memory at once."""

ViewParts = list[ViewPart]
"""What counts as one view in a group: a scene's parts or, in an open class, a view's."""


class FeaturesGoneError(Exception):
    """A group's features went while they were read.

    The task closed, or the app took images back or made them private.
    """


class RoundGroup(NamedTuple):
    """A shared group whose features are still kept, and its class's row in a round's head."""

    row: int
    number: int
    views: list[ViewParts]


def may_send(store: DeviceStore, group: Group, key: str) -> bool:
    """Return whether the sharing of the class `key` lets this group's vectors leave, even again."""
    if group.is_away:
        return False
    with store.transaction() as db:
        sharing = classes.sharing_of(db, key)
    return sharing == "open" if group.is_open else sharing != "private"


def make_group(
    store: DeviceStore, members: list[ViewParts], space: str, floor: int, maker: PieceMaker | None
) -> Group:
    """Make a group of held views, after which they are in no other. With `maker`, it is a piece."""
    held = list(chain.from_iterable(members))
    key = held[0].key or ""
    with store.transaction() as db:
        is_open = store.is_open_class(classes.sharing_of(db, key))
        # A piece may be smaller, since the helper holds its batch to the floor.
        least = 1 if is_open or maker else floor
        if len({own[0].scene for own in members}) < least or {p.use for p in held} != {Use.HELD}:
            raise AssertionError(
                "A group must be of held frames, and of at least a floor of scenes."
            )
        content = sorted(image for _, _, image, _ in images.in_parts(db, (p.id for p in held)))
        # From the content, so that copies of this folder count these images once.
        group_id = hashlib.sha256(store.identity.salt + b"".join(content)).digest()[:SHORT_ID_BYTES]
        guesses = Counter(views.guesses(db, [min(p.view or 0 for p in own) for own in members]))
        group = Group(
            number=0,
            id=group_id,
            views=len(members),
            images=len(content),
            is_open=is_open,
            space=space,
            packed_guesses=groups.pack_guesses(
                guesses if guesses.total() >= least and not maker else {}
            ),
            packed_piece=_new_piece(store, group_id, members, floor, maker) if maker else None,
            has_features=True,
            wanted=key,
            told=key,
            state=GroupState.OFFERED,
        )
        number = groups.add(db, group)
        weighed = [
            part._replace(use=Use.GROUPED, group=number, weight=1 / sum(p.frames for p in own))
            for own in members
            for part in own
        ]
        parts.put_in_groups(db, pools.pooled(db, weighed, store.fleet.transform))
        views.set_spent(db, {part.view or 0 for part in held})
    return group._replace(number=number)


def means_of(store: DeviceStore, group: Group) -> dict[str, Floats]:
    """Return the group's mean in each space that it may be sent in, which for a piece is none."""
    if group.packed_piece or not group.wanted or not may_send(store, group, group.wanted):
        return {}
    with store.transaction() as db:
        members = parts.of_group(db, group.number)
        if any(part.use != Use.GROUPED for part in members):
            return {}
        return pools.mean_of(db, members, store.fleet.transform)


def piece_of(store: DeviceStore, group: Group) -> StoredPiece | None:
    """Return the group's piece, or None unless the group is a piece whose sum may be sent."""
    piece = group.piece
    is_allowed = piece and piece.total and group.wanted and may_send(store, group, group.wanted)
    return piece if is_allowed else None


def _new_piece(
    store: DeviceStore, group_id: bytes, members: list[ViewParts], floor: int, maker: PieceMaker
) -> bytes:
    with store.transaction() as db:
        layout, total = _summed(db, members, store.fleet.transform, maker)
        name = store.current_name(classes.name_of(db, members[0][0].key or ""))
    seed = _seed(store, group_id, layout, total)
    piece = StoredPiece(layout, floor, seed, total, name, store.identity.membership)
    return msgspec.msgpack.encode(piece)


def with_total_again(store: DeviceStore, group: Group, maker: PieceMaker) -> Group:
    """Return a piece that has come back with its sum again, if its images give the same one."""
    piece = group.piece
    with store.transaction() as db:
        members = _by_scene(parts.of_group(db, group.number))
        try:
            layout, total = _summed(db, members, store.fleet.transform, maker)
        except FeaturesGoneError:
            return group
    if piece is None or _seed(store, group.id, layout, total) != piece.seed:
        return group
    return group._replace(packed_piece=msgspec.msgpack.encode(replace(piece, total=total)))


def _summed(
    db: sqlite3.Connection, members: list[ViewParts], kind: Transform, maker: PieceMaker
) -> tuple[StoredLayout, bytes]:
    return maker.sum([view_means(db, space, kind, members) for space in maker.spaces])


def _seed(store: DeviceStore, group_id: bytes, layout: StoredLayout, total: bytes) -> bytes:
    """Derive a mask's seed from all of the content, so that one mask never hides two sums."""
    content = msgspec.msgpack.encode(("mask", group_id, layout, total))
    return hmac.digest(store.identity.salt, content, "sha256")


# Rounds


def round_groups(store: DeviceStore, space: str) -> list[tuple[Group, list[ViewParts]]]:
    """Return the groups that the fleet's head reads, and that keep all features in `space`."""
    found = []
    with store.transaction() as db:
        for group in groups.with_features(db):
            if not group.is_settled or group.packed_piece or verdicts.reason_of(db, group.number):
                continue
            members = parts.of_group(db, group.number)
            is_whole = vectors.all_have(db, Owner.PART, [part.id for part in members], space)
            if is_whole and may_send(store, group, group.wanted or ""):
                found.append((group, _by_scene(members)))
    return found


def _by_scene(members: Sequence[ViewPart]) -> list[ViewParts]:
    by_scene: defaultdict[int | None, ViewParts] = defaultdict(list)
    for part in members:
        by_scene[part.scene].append(part)
    return list(by_scene.values())


def view_means(
    db: sqlite3.Connection, space: str, kind: Transform, members: Sequence[ViewParts]
) -> Iterator[Floats]:
    """Yield the mean of each view's transformed frames, as pages [views, D]."""
    for page in pages(members, max(1, _PAGE_PARTS // max(map(len, members)))):
        some = list(chain.from_iterable(page))
        found = vectors.read(db, Owner.PART, [part.id for part in some])
        if not all(space in found[part.id] for part in some):
            raise FeaturesGoneError
        rows = transform(np.array([found[part.id][space] for part in some]), kind)
        if len(some) > len(page):
            starts = np.cumsum([0, *map(len, page[:-1])])
            weights = np.array([part.frames for part in some], np.float32)[:, None]
            rows = np.add.reduceat(rows * weights, starts) / np.add.reduceat(weights, starts)
        yield rows
