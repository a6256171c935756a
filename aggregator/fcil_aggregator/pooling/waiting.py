"""Finding waiting pieces. A task reads the new ones, and only as many others as can join them."""

import hashlib
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from fcil_aggregator.pooling import marks, pieces
from fcil_aggregator.pooling.pieces import UNINSPECTED, WAITING, PieceRow, PieceState
from fcil_aggregator.store import schema
from fcil_learning.masking.batching import GROWTH
from fcil_proto.masking.pieces import read_label
from fcil_proto.masking.requests import REQUEST_PIECES, Declined

_pieces = schema.pieces.c
_IS_FRESH = (
    _pieces.state.in_([PieceState.NEW, PieceState.HELPER]),
    _pieces.name.is_not(None),
    ~_pieces.dropped,
)
_IS_STILL_WAITING = sa.or_(*(_pieces.state == state for state in WAITING))
_IF_UNCHANGED = sa.update(schema.pieces).where(
    _pieces.seq == sa.bindparam("row"),
    _pieces.revision == sa.bindparam("read"),
    _IS_STILL_WAITING,
    ~_pieces.dropped,
)
_KIND_BYTES = 8


def has_fresh(db: sa.Connection, before: int) -> bool:
    """Return whether the tasks before `before` have pieces that have yet to be offered a batch."""
    query = sa.select(_pieces.seq).where(*_IS_FRESH, _pieces.task < before)
    return db.scalar(query.limit(1)) is not None


def uninspected(db: sa.Connection, before: int) -> list[PieceRow]:
    """Return fresh pieces that the helper has yet to inspect, as many as one request may hold."""
    query = pieces.SELECT.where(*_IS_FRESH, _pieces.task < before, _pieces.kind.is_(None))
    return list(map(PieceRow._make, db.execute(query.limit(REQUEST_PIECES))))


def record_inspection(db: sa.Connection, asked: Sequence[PieceRow], verdict: Declined) -> None:
    rows = []
    for piece in asked:
        label = read_label(piece.label)
        kind = hashlib.sha256(msgspec.msgpack.encode(label.kind)).digest()[:_KIND_BYTES]
        rows.append(_row(piece, kind=kind, floor=label.floor, batch=None))
    db.execute(_IF_UNCHANGED, rows)
    record_refusal(db, asked, verdict)


def record_refusal(db: sa.Connection, asked: Sequence[PieceRow], verdict: Declined) -> None:
    """Record which pieces the helper refused or found in another batch. The rest go on waiting."""
    if refused := [_row(asked[n], state=PieceState.REFUSED, kind=None) for n in verdict.invalid]:
        db.execute(_IF_UNCHANGED, refused)
        marks.tell_devices(db)
    if not verdict.taken:
        return
    # The answer for that batch was lost, and its other pieces may be among those of its class.
    keys = {asked[taken.position].key for taken in verdict.taken}
    others = _pieces.kind.is_not(None), _pieces.key.in_(keys), _pieces.batch.is_(None)
    db.execute(sa.update(schema.pieces).where(*others), UNINSPECTED)
    rows = [
        _row(
            asked[t.position],
            kind=t.batch,
            batch=t.batch,
            batch_pieces=t.pieces,
            state=PieceState.NEW,
        )
        for t in verdict.taken
    ]
    db.execute(_IF_UNCHANGED, rows)


def _row(piece: PieceRow, **values: object) -> dict[str, object]:
    return {"row": piece.seq, "read": piece.revision, **values}


def kinds(db: sa.Connection, *, only_fresh: bool) -> list[tuple[bytes, bool]]:
    """Return the kinds of inspected pieces, and whether each is a batch whose answer was lost."""
    query = sa.select(_pieces.key, _pieces.kind, _pieces.batch).distinct()
    rows = db.execute(query.where(*(_IS_FRESH if only_fresh else [_pieces.kind.is_not(None)])))
    found = sorted((key, kind, batch is not None) for key, kind, batch in rows if kind)
    return list({kind: is_lost for _, kind, is_lost in found}.items())


def of_lost_batch(db: sa.Connection, name: bytes) -> list[PieceRow]:
    return pieces.matching(db, _pieces.kind == name)


def candidates(db: sa.Connection, kind: bytes, views: int | None, devices: int) -> list[PieceRow]:
    """Return the pieces of a kind that batches could take, in an order other than of arrival.

    A batch needs `views` from `devices`. With None, it takes any number of views.
    """
    of_kind = _pieces.kind == kind
    query = sa.select(_pieces.device, sa.func.count(), sa.func.max(_pieces.floor)).where(of_kind)
    owners = db.execute(query.group_by(_pieces.device)).all()
    # Each batch needs a piece from outside the few devices that have the most.
    most_batches = sum(sorted((count for _, count, _ in owners), reverse=True)[devices - 1 :])
    if not most_batches:
        return []
    floor = max(floor for *_, floor in owners)
    most = None if views is None else most_batches * GROWTH * max(views, floor)
    crowded = {device for device, count, _ in owners if most and count > most}
    found: list[PieceRow] = []
    for some in pieces.chunks([device for device, *_ in owners if device not in crowded]):
        found += pieces.matching(db, of_kind, _pieces.device.in_(some))
    for device in crowded:
        first = pieces.SELECT.where(of_kind, _pieces.device == device).limit(most)
        found += map(PieceRow._make, db.execute(first.order_by(_pieces.floor, _pieces.seq)))
    names = pieces.device_names(db, {device for device, *_ in owners})
    return sorted(found, key=lambda piece: (names.get(piece.device, ""), piece.device, piece.seq))


def settle(db: sa.Connection, before: int, *, has_asked: bool) -> None:
    """Record why the fresh pieces of the tasks before `before` are in no batch."""
    fresh = sa.update(schema.pieces).where(*_IS_FRESH, _pieces.task < before)
    if has_asked:
        # This keeps the planner from scanning all inspected pieces, where their state is better.
        change = fresh.where(sa.func.length(_pieces.kind) > 0).values(state=PieceState.UNFILLED)
    else:
        change = fresh.where(_pieces.state != PieceState.HELPER).values(state=PieceState.HELPER)
    if db.execute(change).rowcount:
        marks.tell_devices(db)
