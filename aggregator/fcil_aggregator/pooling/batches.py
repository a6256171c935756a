"""A batch that has been unmasked is one group in the ledger, which follows its pieces."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from fcil_aggregator.pooling import pieces
from fcil_aggregator.pooling.pieces import IN_LEDGER, WAITING, Piece, State
from fcil_aggregator.store import audit, classes, edits, groups, ledger, schema
from fcil_aggregator.store.classes import Room
from fcil_aggregator.store.edits import Edit
from fcil_aggregator.store.groups import BATCHES, NO_CLASS, SET_ASIDE, Group
from fcil_proto.arrays import Array, Floats
from fcil_proto.masking.pieces import Layout
from fcil_proto.masking.requests import Declined
from fcil_proto.stored.records import StoredArray

_GROUP = sa.select(schema.ledger).where(
    schema.ledger.c.family == BATCHES, schema.ledger.c.id == sa.bindparam("batch")
)
_STILL_WAITING = sa.update(schema.pieces).where(pieces.OF_SEQS, schema.pieces.c.state.in_(WAITING))


class Unmasked(NamedTuple):
    """`means` has one for each space of the layout, or none if they are impossible."""

    name: bytes
    members: Sequence[Piece]
    layout: Layout
    means: Sequence[Floats]


def device_of(batch: bytes) -> str:
    """What stands for a batch wherever a group's device is named."""
    return f"{BATCHES}-{batch[:5].hex()}"


def record(db: sa.Connection, unmasked: Iterable[Unmasked], task: int, room: Room) -> None:
    """Enter batches in the ledger. Their pieces may have changed since the helper was asked."""
    new = []
    for batch in unmasked:
        state = State.POOLED if batch.means else State.IMPOSSIBLE
        values = {"batch": batch.name, "batch_pieces": len(batch.members), "task": task}
        emptied = {"masked": b"", "label": b"", "box": b""}
        seqs = {"seqs": [piece.seq for piece in batch.members]}
        db.execute(_STILL_WAITING, seqs | values | emptied | {"state": state})
        if batch.means:
            members = pieces.in_batch(db, batch.name)
            group = _following(db, _group(batch, task), members, room)
            # What was forgotten or removed meanwhile is kept in no mean.
            if sum(piece.state in IN_LEDGER for piece in members) == len(batch.members):
                new.append(group)
        else:
            _note_impossible(db, batch)
    ledger.add_groups(db, [group for group in new if group.counts])
    if uncounted := [group for group in new if not group.counts]:
        rows = [dict(zip(Group._fields[1:], group[1:], strict=True)) for group in uncounted]
        db.execute(sa.insert(schema.ledger), rows)
    pieces.tell_devices(db)


def _group(batch: Unmasked, task: int) -> Group:
    packed = [groups.pack_means(StoredArray.of(Array.of(mean)))[0] for mean in batch.means]
    is_paired = len(packed) > 1
    return Group(
        seq=0,
        family=BATCHES,
        id=batch.name,
        device=device_of(batch.name),
        task=task,
        class_id=NO_CLASS,
        state=groups.State.KEPT,
        accepted=False,
        looks_like=NO_CLASS,
        revision=0,
        rank=groups.rank_of(packed[0]),
        views=sum(piece.views for piece in batch.members),
        images=min(sum(piece.images for piece in batch.members), 2**31 - 1),
        guesses=None,
        space=batch.layout.space,
        paired_space=batch.layout.paired_space or "",
        paired_dim=len(batch.means[1]) if is_paired else 0,
        mean=packed[0],
        paired=packed[1] if is_paired else b"",
    )


def _note_impossible(db: sa.Connection, batch: Unmasked) -> None:
    detail = f"{device_of(batch.name)}, of {sum(piece.views for piece in batch.members)} views"
    audit.record(db, audit.Actor.AGGREGATOR, "set aside as impossible", detail)


def record_refusal(db: sa.Connection, members: Sequence[Piece], verdict: Declined) -> None:
    """The batch's other pieces go on waiting."""
    values: dict[str, object]
    for position in verdict.invalid:
        piece = members[position]
        is_unchanged = schema.pieces.c.revision == piece.revision
        values = {"seqs": [piece.seq], "state": State.REFUSED}
        db.execute(_STILL_WAITING.where(is_unchanged), values)
    for taken in verdict.taken:
        values = {"batch": taken.batch, "batch_pieces": taken.pieces}
        db.execute(_STILL_WAITING, {"seqs": [members[taken.position].seq]} | values)
    if verdict.invalid:
        pieces.tell_devices(db)


def groups_named(db: sa.Connection, names: Iterable[bytes]) -> list[Group]:
    return [group for name in sorted(names) for group in groups.fetch(db, _GROUP, batch=name)]


def follow_pieces(db: sa.Connection, names: Iterable[bytes], room: Room | None = None) -> None:
    """After a change to some of these batches' pieces. Without `room`, no class is founded."""
    changed = [
        Edit(group, _following(db, group, pieces.in_batch(db, group.id), room))
        for group in groups_named(db, names)
        if group.state != groups.State.REMOVED
    ]
    edits.apply(db, [edit for edit in changed if edit.new != edit.old])


def _following(db: sa.Connection, group: Group, members: list[Piece], room: Room | None) -> Group:
    """A batch is of a class while all of its pieces are, and is dropped while any of them is."""
    members = [piece for piece in members if piece.state in IN_LEDGER]
    names = [piece.name for piece in members if piece.name]
    is_whole = bool(members) and len(names) == members[0].batch_pieces
    known = classes.look_up(db, names) if is_whole else {}
    is_one_name = is_whole and len({piece.key for piece in members}) == 1
    if is_one_name and room:
        classes.add_missing(db, names[:1], known, members[0].family, room)
    class_ids = {known[p.key].class_id if p.key in known else NO_CLASS for p in members if p.key}
    class_id = class_ids.pop() if len(class_ids) == 1 else NO_CLASS
    if class_id != group.class_id:  # What was decided about its old label no longer holds.
        group = group._replace(class_id=class_id, accepted=False)
        if group.state in SET_ASIDE:
            group = edits.with_state(group, groups.State.KEPT)
    state = State.POOLED
    if any(piece.dropped for piece in members):
        group, state = edits.with_state(group, groups.State.DROPPED), State.WITHDRAWN
    elif group.state == groups.State.DROPPED:
        group = edits.with_state(group, groups.State.KEPT)
    if class_id == NO_CLASS:
        state = State.FULL if is_one_name else State.WITHDRAWN
    if stale := [piece.seq for piece in members if piece.state != state]:
        pieces.update(db, stale, state=state)
        pieces.tell_devices(db)
    return group


def find_room(db: sa.Connection, room: Room) -> None:
    """Try again to found the classes of batches for which there was no room."""
    query = sa.select(schema.pieces.c.batch).where(schema.pieces.c.state == State.FULL)
    if names := set(db.scalars(query)):
        follow_pieces(db, names, room)
