"""What the devices of a masked fleet do to the store. A call that refuses has changed nothing."""

from collections import defaultdict

import sqlalchemy as sa

from fcil_aggregator.pooling import batches, pieces
from fcil_aggregator.pooling.pieces import IN_LEDGER, WAITING, Piece, State
from fcil_aggregator.store import classes, entries, fleet, schema
from fcil_aggregator.store.entries import Sender
from fcil_aggregator.store.groups import BATCHES, IS_LEFT_OUT, SET_ASIDE
from fcil_aggregator.store.ledger import Quotas
from fcil_proto.errors import RefusedError
from fcil_proto.masking.pieces import read_label
from fcil_proto.messages import Ack, Amend, Change, LeftOut, Pool, Pooled, Review, Standing
from fcil_proto.names import clean_name, name_key

_pieces, _ledger = schema.pieces.c, schema.ledger.c
_ADD = sa.insert(schema.pieces)
_ITS_BATCH = _ledger.family == BATCHES, _ledger.id == _pieces.batch
_OF_FAMILY = _pieces.family == sa.bindparam("family")
_NOT_POOLED = sa.select(_pieces.id, _pieces.state, _pieces.dropped).where(
    _OF_FAMILY, _pieces.state.in_([state for state in State if state is not State.POOLED])
)
_SET_ASIDE = sa.select(_ledger.id, _ledger.state, _ledger.looks_like).where(
    IS_LEFT_OUT, _ledger.state.in_(SET_ASIDE), _ledger.family == BATCHES
)
_POOLED = sa.select(_pieces.id, _ledger.seq, _ledger.views).where(
    _OF_FAMILY, _pieces.id.in_(sa.bindparam("ids", expanding=True)), *_ITS_BATCH
)


def pool(db: sa.Connection, sender: Sender, message: Pool, quotas: Quotas) -> Ack:
    """Store the pieces, until their task closes and there are enough for a batch."""
    entries.require(db, message.receipt)
    if stored := entries.find(db, message.id):
        return Ack(stored.task, stored.receipt)
    task = entries.open_task_within_quota(db, sender.family, quotas.device_bytes)
    if entries.reserve(db, sender.family, message.id, message.claims):
        raise RefusedError("cloned", "A copy of this device has shared some of these images.")
    new = {piece.id: piece for piece in message.pieces}
    for present in pieces.own(db, sender.family, new):
        del new[present.id]
    rows = []
    for piece in new.values():
        label = read_label(piece.seal.label)
        rows.append(
            sender._asdict()
            | _named(label.name)
            | {"id": piece.id, "task": task, "state": State.NEW, "masked": piece.masked}
            | {"views": label.views, "images": piece.images}
            | {"label": piece.seal.label, "box": piece.seal.box}
        )
    if rows:
        db.execute(_ADD, rows)
    data_bytes = sum(len(piece.masked) + len(piece.seal.label) for piece in new.values())
    entries.use(db, sender.family, 1 + len(new) + len(message.claims), data_bytes)
    return _acknowledge(db, sender, message.id, task)


def _named(name: str | None) -> dict[str, object]:
    return {"name": name and clean_name(name), "key": name and name_key(name)}


def _acknowledge(db: sa.Connection, sender: Sender, entry_id: bytes, task: int) -> Ack:
    stored = entries.add(db, entry_id, sender.device, task, 0, ())
    return Ack(stored.task, stored.receipt)


def amend(db: sa.Connection, sender: Sender, message: Amend, quotas: Quotas) -> Ack:
    """Relabel, withdraw or bring back pieces. Each one's batch follows."""
    entries.require(db, message.receipt)
    if stored := entries.find(db, message.id):
        return Ack(stored.task, stored.receipt)
    newest = {change.group: change for change in sorted(message.changes, key=lambda c: c.revision)}
    due = [
        (piece, newest[piece.id])
        for piece in pieces.own(db, sender.family, newest)
        if newest[piece.id].revision > piece.revision and piece.state != State.REMOVED
    ]
    # A device at its quota can still take back what it taught.
    is_withdrawal = bool(due) and all(change.name is None for _, change in due)
    quota = 2**62 if is_withdrawal else quotas.device_bytes
    task = entries.open_task_within_quota(db, sender.family, quota)
    for piece, change in due:
        values = _named(change.name) | {"revision": change.revision} | _sealed_again(piece, change)
        pieces.update(db, [piece.seq], **values)
    unmasked = {piece.batch for piece, _ in due if piece.batch and piece.state in IN_LEDGER}
    batches.follow_pieces(db, unmasked, quotas.classes)
    if due:
        pieces.tell_devices(db)
    entries.use(db, sender.family, 1)
    return _acknowledge(db, sender, message.id, task)


def _sealed_again(piece: Piece, change: Change) -> dict[str, object]:
    """A piece that is in no batch yet can still go into one of its new class."""
    if change.seal is None or piece.state not in (*WAITING, State.REFUSED):
        return {}
    old, new = read_label(piece.label), read_label(change.seal.label)
    if (old.layout, old.views) != (new.layout, new.views):
        return {"state": State.REFUSED}
    return {"label": change.seal.label, "box": change.seal.box, "state": State.NEW}


def standing(db: sa.Connection, family: str, review: Review) -> Standing:
    """Why each of a family's pieces is in no head, and the batches of those that it asks about."""
    own = {"family": family}
    ids: dict[tuple[str, int], list[bytes]] = defaultdict(list)
    for piece_id, state, is_dropped in db.execute(_NOT_POOLED, own):
        if is_dropped and state != State.REMOVED:
            ids["dropped", 0].append(piece_id)
        elif state != State.NEW:
            ids[state, 0].append(piece_id)
    set_aside = {batch: (state, looks_like) for batch, state, looks_like in db.execute(_SET_ASIDE)}
    for batch, members in pieces.by_batch(db, list(set_aside)).items():
        for piece in members:
            if piece.family == family and piece.state == State.POOLED:
                ids[set_aside[batch]].append(piece.id)
    names = {row.id: row.name for row in classes.rows(db).values()} if ids else {}
    left_out = tuple(
        LeftOut(state, tuple(members), names.get(looks_like, ""))
        for (state, looks_like), members in ids.items()
    )
    pooled = db.execute(_POOLED, own | {"ids": list(review.pieces)}) if review.pieces else ()
    found = tuple(Pooled(*row) for row in pooled)
    return Standing(fleet.read(db).edition, classes.aliases(db), left_out, found)
