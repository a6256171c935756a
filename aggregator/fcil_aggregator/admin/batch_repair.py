"""`drop`, `accept`, `forget`, `class remove` and `split` in a masked fleet: batches go whole."""

from collections import defaultdict
from collections.abc import Iterable

import sqlalchemy as sa

from fcil_aggregator.admin.portions import Criteria, Portion
from fcil_aggregator.pooling import batches, marks, pieces
from fcil_aggregator.pooling.pieces import IN_LEDGER, WAITING, PieceRow, PieceState
from fcil_aggregator.store import access, classes, edits, groups, schema
from fcil_aggregator.store.edits import Edit
from fcil_aggregator.store.groups import BATCHES, LedgerGroup
from fcil_proto.errors import InputError
from fcil_proto.names import name_key

_pieces, _ledger = schema.pieces.c, schema.ledger.c


class PieceSelection:
    """The pieces that match a command's criteria. A batch may be given in place of a device."""

    def __init__(self, db: sa.Connection, wanted: Criteria) -> None:
        device, class_name, task, before_task, set_aside = wanted
        self._db, self.device = db, ""
        conditions: list[sa.ColumnElement[bool]] = [
            _pieces.state.in_([*WAITING, *IN_LEDGER]),
            _pieces.name.is_not(None),
        ]
        if device is not None:
            conditions.append(self._of_device_or_batch(device))
        if class_name is not None:
            conditions.append(_of_class(db, class_name))
        if task is not None:
            conditions.append(_pieces.task == task)
        if before_task is not None:
            conditions.append(_pieces.task < before_task)
        if set_aside:
            batches_aside = _ledger.family == BATCHES, groups.IS_LEFT_OUT, groups.IS_SET_ASIDE
            conditions.append(_pieces.batch.in_(sa.select(_ledger.id).where(*batches_aside)))
        self._pieces = pieces.matching(db, *conditions)
        self._groups = _groups_of(db, self._pieces)

    def _of_device_or_batch(self, text: str) -> sa.ColumnElement[bool]:
        named = sa.select(_ledger.id).where(_ledger.family == BATCHES, _ledger.device == text)
        if found := list(self._db.scalars(named)):
            return _pieces.batch.in_(found)
        self.device = access.find_device(self._db, text)
        return _pieces.device == self.device

    def drop(self, *, dry_run: bool) -> list[Portion]:
        chosen = [piece for piece in self._pieces if not piece.dropped]
        going = {name: group for name, group in self._groups.items() if group.counts}
        found = _portions(self._db, chosen, self._groups, going)
        if not dry_run:
            self._mark(chosen, dropped=True)
        return found

    def accept(self, *, dry_run: bool) -> list[Portion]:
        left_out = {n: g for n, g in self._groups.items() if g.state in edits.ACCEPTABLE_STATES}
        chosen = [
            piece
            for piece in self._pieces
            if piece.dropped or (piece.batch in left_out and piece.state == PieceState.POOLED)
        ]
        accepted = {piece.seq for piece in chosen}
        members = pieces.by_batch(self._db, list(left_out))
        returning = {
            name: group
            for name, group in left_out.items()
            if all(p.seq in accepted for p in members[name] if p.dropped)
        }
        back = {name: group for name, group in returning.items() if group.class_id}
        found = _portions(self._db, chosen, self._groups, back)
        if not dry_run:
            kept = (Edit(group, edits.accepted(group)) for group in returning.values())
            edits.apply(self._db, kept)
            self._mark(chosen, dropped=False)
        return found

    def _mark(self, chosen: list[PieceRow], *, dropped: bool) -> None:
        pieces.update(self._db, [piece.seq for piece in chosen], dropped=dropped)
        waiting = [piece.seq for piece in chosen if piece.state in WAITING]
        pieces.update(self._db, waiting, **pieces.UNINSPECTED)
        batches.follow_pieces(self._db, {p.batch for p in chosen if p.batch in self._groups})
        marks.tell_devices(self._db)


def dropped(db: sa.Connection) -> list[Portion]:
    """Return what the operator has dropped, by the device that taught it."""
    states = _pieces.state.in_([*WAITING, PieceState.WITHDRAWN, PieceState.FULL])
    chosen = pieces.matching(db, states, _pieces.dropped, _pieces.name.is_not(None))
    found = _groups_of(db, chosen)
    return _portions(db, chosen, found, found)


def _portions(
    db: sa.Connection,
    chosen: list[PieceRow],
    of_batches: dict[bytes, LedgerGroup],
    changing: dict[bytes, LedgerGroup],
) -> list[Portion]:
    """Return the chosen pieces as portions, by device and class.

    The other views of each batch that is `changing` are counted with its first piece.
    """
    others = _other_views(chosen, changing)
    names = access.device_names(db, {piece.device for piece in chosen})
    grouped: defaultdict[tuple[str, str | None], list[PieceRow]] = defaultdict(list)
    for piece in chosen:
        grouped[piece.device, piece.key].append(piece)
    found = [
        Portion(
            device,
            names[device],
            own[0].name or "",
            None,
            min(_reason(piece, of_batches) for piece in own),
            sum(piece.images for piece in own),
            sum(piece.views for piece in own),
            min(piece.task for piece in own),
            max(piece.task for piece in own),
            sum(others.pop(piece.batch or b"", 0) for piece in own),
        )
        for (device, _), own in grouped.items()
    ]
    return sorted(found, key=lambda item: (-item.views, item.device_name, item.class_name))


def _reason(piece: PieceRow, of_batches: dict[bytes, LedgerGroup]) -> str:
    if piece.dropped:
        return groups.LedgerState.DROPPED.value
    if piece.state == PieceState.POOLED and piece.batch in of_batches:
        return of_batches[piece.batch].state
    return "waiting" if piece.state in WAITING else piece.state


def _of_class(db: sa.Connection, name: str) -> sa.ColumnElement[bool]:
    """Return a condition for the pieces of a class, under any of its names.

    A class whose pieces all wait is not in the registry yet.
    """
    for known in classes.look_up(db, [name]).values():
        names = schema.class_names.c
        keys = sa.select(names.key).where(names.class_id == known.class_id)
        return _pieces.key.in_(list(db.scalars(keys)))
    condition = _pieces.key == name_key(name)
    if db.scalar(sa.select(_pieces.seq).where(condition).limit(1)) is None:
        raise InputError(f"The fleet has no class {name!r}. `aggregator status` lists them.")
    return condition


def _groups_of(db: sa.Connection, some: Iterable[PieceRow]) -> dict[bytes, LedgerGroup]:
    names = {piece.batch for piece in some if piece.batch and piece.state in IN_LEDGER}
    return {group.id: group for group in batches.groups_named(db, names)}


def _other_views(chosen: Iterable[PieceRow], found: dict[bytes, LedgerGroup]) -> dict[bytes, int]:
    """Count, by batch, the views that are in none of the chosen pieces."""
    others = {name: group.views for name, group in found.items()}
    for piece in chosen:
        if piece.batch in others:
            others[piece.batch] -= piece.views
    return others


def cost_of_forgetting(db: sa.Connection, devices: list[str]) -> tuple[int, int]:
    """Count these devices' images in pieces, and the other views that heads would lose too."""
    theirs = pieces.matching(db, _pieces.device.in_(devices), _pieces.state != PieceState.REMOVED)
    counted = {name: group for name, group in _groups_of(db, theirs).items() if group.counts}
    images = sum(piece.images for piece in theirs if piece.name)
    return images, sum(_other_views(theirs, counted).values())


def forget_devices(db: sa.Connection, devices: list[str]) -> None:
    """Delete these devices' pieces, and every batch with one."""
    is_theirs = _pieces.device.in_(devices)
    theirs = pieces.matching(db, is_theirs)
    db.execute(sa.delete(schema.pieces).where(is_theirs))
    _delete_batches(db, theirs)


def remove_class(db: sa.Connection, name: str) -> None:
    """Remove a class and its pieces.

    A batch with a piece of the class goes too, even if it is withdrawn and so in no class.
    """
    of_class = _of_class(db, name)
    removed = pieces.matching(db, of_class)
    db.execute(
        sa.update(schema.pieces).where(of_class), {"state": PieceState.REMOVED, **pieces.EMPTIED}
    )
    _delete_batches(db, removed)
    for known in classes.look_up(db, [name]).values():
        edits.remove_class(db, known.class_id)


def _delete_batches(db: sa.Connection, gone: list[PieceRow]) -> None:
    """Delete the means of these pieces' batches, here and in the helper's copies."""
    found = _groups_of(db, gone)
    others = [piece.seq for own in pieces.by_batch(db, list(found)).values() for piece in own]
    pieces.update(db, others, state=PieceState.WITHDRAWN)
    edits.apply(db, (Edit(group, None) for group in found.values()))
    batches.note_changed(db, {piece.batch for piece in gone if piece.batch})
    if gone:
        marks.tell_devices(db)


def follow_split(db: sa.Connection, keys: list[str]) -> None:
    """Have the batches with pieces of these names follow a split.

    A batch that has pieces of both classes is in neither.
    """
    query = sa.select(_pieces.batch).where(_pieces.key.in_(keys), _pieces.state.in_(IN_LEDGER))
    batches.follow_pieces(db, set(db.scalars(query)))
