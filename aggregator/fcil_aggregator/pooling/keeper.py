"""How a masked fleet keeps the pieces that devices send, and what it tells them of those."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain

import sqlalchemy as sa
from msgspec.structs import replace

from fcil_aggregator.pooling import batches, pieces
from fcil_aggregator.pooling.marks import tell_devices
from fcil_aggregator.pooling.pieces import IN_LEDGER, WAITING, PieceRow, PieceState
from fcil_aggregator.store import intake, ledger, marks, schema
from fcil_aggregator.store.batching import rows_with
from fcil_aggregator.store.classes import Room
from fcil_aggregator.store.entries import Sender
from fcil_aggregator.store.groups import BATCHES
from fcil_aggregator.store.intake import GroupKey, Present, Quotas, Written
from fcil_proto.masking.pieces import read_label
from fcil_proto.messages import Ack, Amend, Change, Pool, Pooled, Review, Standing
from fcil_proto.names import clean_name, name_key

_pieces, _ledger = schema.pieces.c, schema.ledger.c
_ADD = sa.insert(schema.pieces)
_ITS_BATCH = _ledger.family == BATCHES, _ledger.id == _pieces.batch
_OF_FAMILY = _pieces.family == sa.bindparam("family")
_TOLD = (
    sa.select(_pieces.id, _pieces.state, _pieces.dropped, _ledger.seq, _ledger.views)
    .outerjoin_from(schema.pieces, schema.ledger, sa.and_(*_ITS_BATCH))
    .where(_OF_FAMILY)
)
_NOT_POOLED = _pieces.state.in_([state for state in PieceState if state is not PieceState.POOLED])


class PieceKeeper:
    """The `Keeper` of a masked fleet. Pieces wait until there are enough for a batch."""

    def __init__(self, db: sa.Connection) -> None:
        self._db = db
        self._added: list[dict[str, object]] = []

    def find(self, wanted: Sequence[GroupKey]) -> dict[GroupKey, Present]:
        columns = _pieces["seq", "revision", "key", "state"]
        rows = rows_with(self._db, (_pieces.family, _pieces.id), wanted, *columns)
        return {
            (family, piece_id): Present(seq, revision, key or "", state == PieceState.REMOVED)
            for family, piece_id, seq, revision, key, state in rows
        }

    def prepare(self, messages: Sequence[Pool]) -> None:
        """Do nothing, since a piece's class is looked up only when its batch is unmasked."""

    def add(self, sender: Sender, task: int, message: Pool, new: set[bytes], room: Room) -> Written:
        added = {piece.id: piece for piece in message.pieces if piece.id in new}
        for piece in added.values():
            label = read_label(piece.seal.label)
            self._added.append(
                _row(sender, task, piece.id, message.revision, label.name, PieceState.NEW)
                | {"views": label.views, "images": piece.images, "masked": piece.masked}
                | {"label": piece.seal.label, "box": piece.seal.box}
            )
        data_bytes = sum(len(piece.masked) + len(piece.seal.label) for piece in added.values())
        return Written(list(added), data_bytes)

    def keep_out(self, sender: Sender, task: int, changes: Sequence[Change]) -> None:
        self._added += (
            _row(sender, task, change.group, change.revision, None, PieceState.REMOVED)
            | {"views": 0, "images": 0, **pieces.EMPTIED}
            for change in changes
        )

    def save(self, replaced: Sequence[int]) -> None:
        if replaced:
            self._db.execute(sa.delete(schema.pieces).where(_pieces.seq.in_(replaced)))
        if self._added:
            self._db.execute(_ADD, self._added)

    def change(
        self, sender: Sender, message: Amend, due: Mapping[int, Change], room: Room
    ) -> Written:
        """Relabel or withdraw the pieces that are `due`, and have each one's batch follow."""
        db, found = self._db, pieces.matching(self._db, _pieces.seq.in_(due))
        for piece in found:
            change = due[piece.seq]
            values = {"kind": None} | _named(change.name) | _sealed_again(piece, change)
            pieces.update(db, [piece.seq], revision=change.revision, **values)
        unmasked = {piece.batch for piece in found if piece.batch and piece.state in IN_LEDGER}
        batches.follow_pieces(db, unmasked, room)
        if found:
            tell_devices(db)
        return Written()


pool = intake.adding(PieceKeeper)


def amend(db: sa.Connection, sender: Sender, message: Amend, quotas: Quotas) -> Ack:
    return intake.amend(db, PieceKeeper(db), sender, message, quotas)


def _row(
    sender: Sender, task: int, piece_id: bytes, revision: int, name: str | None, state: PieceState
) -> dict[str, object]:
    about = {"id": piece_id, "task": task, "revision": revision, "state": state}
    return sender._asdict() | about | _named(name)


def _named(name: str | None) -> dict[str, object]:
    return {"name": name and clean_name(name), "key": name and name_key(name)}


def _sealed_again(piece: PieceRow, change: Change) -> dict[str, object]:
    """Return the columns to update when a change brings a new seal.

    A piece that is in no batch yet can still go into one of its new class.
    """
    if change.seal is None or piece.state not in (*WAITING, PieceState.REFUSED):
        return {}
    old, new = read_label(piece.label), read_label(change.seal.label)
    if (old.layout, old.views) != (new.layout, new.views):
        return {"state": PieceState.REFUSED}
    return {"label": change.seal.label, "box": change.seal.box, **pieces.UNINSPECTED}


def standing(db: sa.Connection, family: str, review: Review) -> Standing:
    """Return why a family's pieces are in no head, and the batches of those that it asks about.

    A device that gives a mark is told both, of the pieces that have changed since.
    """
    mark, since = marks.newest(db), marks.number_of(db, review.since)
    wanted = [_pieces.mark > since, _pieces.mark == 0] if review.since else [_NOT_POOLED]
    wanted += [_pieces.id.in_(review.pieces)] if review.pieces else []
    found = (db.execute(_TOLD.where(condition), {"family": family}) for condition in wanted)
    ids: ledger.LeftOutIds = defaultdict(list)
    asked, pooled = set(review.pieces), []
    for piece_id, state, is_dropped, batch, views in {r.id: r for r in chain(*found)}.values():
        if is_dropped and state != PieceState.REMOVED:
            ids["dropped", 0].append(piece_id)
        elif state not in (PieceState.NEW, PieceState.POOLED):
            ids[state, 0].append(piece_id)
        elif since and state == PieceState.NEW:
            ids["", 0].append(piece_id)
        if batch and (review.since or piece_id in asked):
            pooled.append(Pooled(piece_id, batch, views))
    of_batches = ledger.verdicts(db, BATCHES, since)
    for batch, members in pieces.by_batch(db, list(of_batches)).items():
        for piece in members:
            if piece.family == family and piece.state == PieceState.POOLED:
                ids[of_batches[batch]].append(piece.id)
    told = ledger.standing_of(db, ids)
    return replace(told, pooled=tuple(pooled), mark=mark, is_partial=bool(since))
