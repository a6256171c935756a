"""A batch that has been unmasked is one group in the ledger, which follows its pieces."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from fcil_aggregator.pooling import marks, pieces
from fcil_aggregator.pooling.pieces import WAITING, PieceRow, PieceState
from fcil_aggregator.store import audit, classes, edits, groups, schema
from fcil_aggregator.store.classes import Room
from fcil_aggregator.store.edits import Edit
from fcil_aggregator.store.groups import BATCHES, NO_CLASS, LedgerGroup
from fcil_proto.arrays import Array, Floats
from fcil_proto.masking.pieces import Layout
from fcil_proto.stored.records import StoredArray

_GROUPS = sa.select(schema.ledger).where(
    schema.ledger.c.family == BATCHES,
    schema.ledger.c.state != groups.LedgerState.REMOVED,
    schema.ledger.c.id.in_(sa.bindparam("batches", expanding=True)),
)
_UNMASK = (
    sa.update(schema.pieces)
    .where(schema.pieces.c.seq == sa.bindparam("row"))
    .where(sa.or_(*(schema.pieces.c.state == state for state in WAITING)))
    .values(pieces.EMPTIED)
)


class Unmasked(NamedTuple):
    """An unmasked batch. `means` has one for each space of the layout, or none if impossible."""

    name: bytes
    members: Sequence[PieceRow]
    layout: Layout
    means: Sequence[Floats]


def device_of(batch: bytes) -> str:
    """Return the name that stands for a batch wherever a group's device is named."""
    return f"{BATCHES}-{batch[:5].hex()}"


def record(db: sa.Connection, unmasked: Sequence[Unmasked], task: int, room: Room) -> None:
    """Enter batches in the ledger. Their pieces may have changed since the helper was asked."""
    rows = [
        {"row": piece.seq, "batch": batch.name, "batch_pieces": len(batch.members), "task": task}
        | {"state": PieceState.POOLED if batch.means else PieceState.IMPOSSIBLE}
        for batch in unmasked
        for piece in batch.members
    ]
    db.execute(_UNMASK, rows)
    for batch in unmasked:
        if not batch.means:
            _note_impossible(db, batch)
    enter(db, [_group(batch, task) for batch in unmasked if batch.means], room)
    note_changed(db, (batch.name for batch in unmasked))


def enter(db: sa.Connection, made: list[LedgerGroup], room: Room) -> None:
    """Add batches' groups to the ledger. What was forgotten or removed meanwhile is in no mean."""
    edits.add(db, [group for group, is_whole in _following(db, made, room) if is_whole])
    marks.tell_devices(db)


def _group(batch: Unmasked, task: int) -> LedgerGroup:
    packed = [groups.pack_means(StoredArray.of(Array.of(mean)))[0] for mean in batch.means]
    spaces = filter(None, (batch.layout.space, batch.layout.paired_space))
    views = sum(piece.views for piece in batch.members)
    images = sum(piece.images for piece in batch.members)
    return group_of(batch.name, task, views, images, dict(zip(spaces, packed, strict=False)))


def group_of(
    name: bytes, task: int, views: int, images: int, means: dict[str, bytes]
) -> LedgerGroup:
    """Return a batch as a group, with no class yet. Its own space is the first of `means`."""
    space = next(iter(means))
    return LedgerGroup(
        family=BATCHES,
        id=name,
        device=device_of(name),
        task=task,
        rank=groups.rank_of(means[space]),
        views=views,
        images=min(images, 2**31 - 1),
        space=space,
        means=means,
    )


def _note_impossible(db: sa.Connection, batch: Unmasked) -> None:
    detail = f"{device_of(batch.name)}, of {sum(piece.views for piece in batch.members)} views"
    audit.record(db, audit.Actor.AGGREGATOR, "set aside as impossible", detail)


def note_changed(db: sa.Connection, names: Iterable[bytes]) -> None:
    """Have the helper get a new copy of each of these batches."""
    if rows := [{"batch": name} for name in names]:
        db.execute(sa.insert(schema.changed_batches), rows)


def groups_named(db: sa.Connection, names: Iterable[bytes]) -> list[LedgerGroup]:
    chunks = pieces.chunks(sorted(names))
    return [group for chunk in chunks for group in groups.fetch(db, _GROUPS, batches=chunk)]


def follow_pieces(db: sa.Connection, names: Collection[bytes], room: Room | None = None) -> None:
    """Update these batches' groups after a change to their pieces.

    Without `room`, no class is founded.
    """
    note_changed(db, names)
    _follow(db, names, room)


def _follow(db: sa.Connection, names: Iterable[bytes], room: Room | None) -> None:
    old = groups_named(db, names)
    both = zip(old, _following(db, old, room), strict=True)
    edits.apply(db, [Edit(group, new) for group, (new, _) in both if new != group])


def _following(
    db: sa.Connection, some: list[LedgerGroup], room: Room | None
) -> list[tuple[LedgerGroup, bool]]:
    """Return each group as its pieces now make it, and whether it still has them all.

    A batch is of a class while all of its pieces are, and is dropped while any of them is.
    """
    by_batch = pieces.by_batch(db, [group.id for group in some])
    known = classes.look_up(db, {p.name for own in by_batch.values() for p in own if p.name})
    found, has_changed = [], False
    for group in some:
        members = by_batch[group.id]
        is_whole = bool(members) and len(members) == members[0].batch_pieces
        keys = {piece.key or "" for piece in members} if is_whole else {""}
        has_one_name = len(keys) == 1 and "" not in keys
        if has_one_name and room:
            classes.add_missing(db, [members[0].name or ""], known, members[0].family, room)
        class_ids = {known[key].class_id if key in known else NO_CLASS for key in keys}
        class_id = class_ids.pop() if len(class_ids) == 1 else NO_CLASS
        is_dropped = any(piece.dropped for piece in members)
        state = PieceState.WITHDRAWN if is_dropped else PieceState.POOLED
        if class_id == NO_CLASS:
            state = PieceState.FULL if has_one_name else PieceState.WITHDRAWN
        if stale := [piece.seq for piece in members if piece.state != state]:
            pieces.update(db, stale, state=state)
            has_changed = True
        found.append((_changed(group, class_id, is_dropped), is_whole))
    if has_changed:
        marks.tell_devices(db)
    return found


def _changed(group: LedgerGroup, class_id: int, is_dropped: bool) -> LedgerGroup:
    group = edits.with_class(group, class_id)
    if is_dropped:
        return edits.with_state(group, groups.LedgerState.DROPPED)
    was_dropped = group.state == groups.LedgerState.DROPPED
    return edits.with_state(group, groups.LedgerState.KEPT) if was_dropped else group


def find_room(db: sa.Connection, room: Room) -> None:
    """Try again to found the classes of batches for which there was no room."""
    query = sa.select(schema.pieces.c.batch).where(schema.pieces.c.state == PieceState.FULL)
    if names := set(db.scalars(query)):
        _follow(db, names, room)
