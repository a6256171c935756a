"""A masked piece as the store keeps it."""

import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import sqlalchemy as sa

from fcil_aggregator.store import fleet
from fcil_aggregator.store.schema import devices, pieces
from fcil_proto.masking.pieces import Layout, Words
from fcil_proto.messages import Seal

_T = TypeVar("_T")
_CHUNK = 500


class State(enum.StrEnum):
    """All but the first two are reasons that the device is told."""

    NEW = "new"
    POOLED = "pooled"
    UNFILLED = "unfilled"
    """There are not yet enough pieces of its kind for a batch."""
    HELPER = "helper"
    """The helper could not be asked."""
    REFUSED = "refused"
    """The helper cannot open it, or does not admit its device."""
    IMPOSSIBLE = "impossible"
    """No features have the mean that its batch came to."""
    WITHDRAWN = "withdrawn"
    """A piece of its batch was taken back, relabelled, dropped or forgotten."""
    FULL = "full"
    """The fleet has no room for its class."""
    REMOVED = "removed"


WAITING = State.NEW, State.UNFILLED, State.HELPER
IN_LEDGER = State.POOLED, State.WITHDRAWN, State.FULL
"""Its batch is a group in the ledger."""
EMPTIED = {"masked": b"", "label": b"", "box": b""}


class Piece(NamedTuple):
    """All of a row but for its masked words."""

    seq: int
    family: str
    id: bytes
    device: str
    task: int
    """The task that it came in, and later that in which its batch was unmasked."""
    name: str | None
    """None while its device has withdrawn it."""
    key: str | None
    revision: int
    state: str
    dropped: bool
    views: int
    images: int
    batch: bytes | None
    """The helper's name for its batch. If it is still waiting, the answer was lost."""
    batch_pieces: int
    label: bytes
    box: bytes

    @property
    def seal(self) -> Seal:
        return Seal(self.label, self.box)


_SELECT = sa.select(*pieces.c[Piece._fields])
IS_WAITING = pieces.c.state.in_(WAITING), pieces.c.name.is_not(None), ~pieces.c.dropped
OF_SEQS = pieces.c.seq.in_(sa.bindparam("seqs", expanding=True))
_UPDATE = sa.update(pieces).where(OF_SEQS)
_WORDS = sa.select(pieces.c.seq, pieces.c.masked).where(OF_SEQS)
_OF_BATCHES = _SELECT.where(pieces.c.batch.in_(sa.bindparam("batches", expanding=True)))


def matching(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Piece]:
    return list(map(Piece._make, db.execute(_SELECT.where(*conditions).order_by(pieces.c.seq))))


def by_batch(db: sa.Connection, names: Sequence[bytes]) -> defaultdict[bytes, list[Piece]]:
    """The pieces of batches that are in the ledger."""
    found = defaultdict(list)
    for chunk in chunks(names):
        for piece in map(Piece._make, db.execute(_OF_BATCHES, {"batches": chunk})):
            if piece.batch and piece.state in IN_LEDGER:
                found[piece.batch].append(piece)
    return found


def waiting(db: sa.Connection, before: int) -> list[Piece]:
    """Those of the tasks before `before`, in an order that does not depend on who came first."""
    query = _SELECT.join(devices, devices.c.id == pieces.c.device, isouter=True)
    query = query.where(*IS_WAITING, pieces.c.task < before)
    ordered = query.order_by(devices.c.name, pieces.c.device, pieces.c.seq)
    return list(map(Piece._make, db.execute(ordered)))


def masked_sums(
    db: sa.Connection, batches: Sequence[tuple[Sequence[Piece], Layout]]
) -> list[Words | None]:
    """For each batch, or None if one of its pieces is gone."""
    totals = [layout.zeros() for _, layout in batches]
    unread = {piece.seq: place for place, (own, _) in enumerate(batches) for piece in own}
    for chunk in chunks(sorted(unread)):
        for seq, masked in db.execute(_WORDS, {"seqs": chunk}):
            if masked:
                place = unread.pop(seq)
                totals[place] += batches[place][1].read(masked)
    lacking = set(unread.values())
    return [None if place in lacking else total for place, total in enumerate(totals)]


def update(db: sa.Connection, seqs: list[int], **values: object) -> None:
    for chunk in chunks(seqs):
        db.execute(_UPDATE, {"seqs": chunk} | values)


def set_waiting(db: sa.Connection, before: int, state: State) -> None:
    """Say why the pieces of the tasks before `before` are still in no batch."""
    others = pieces.c.state.in_([other for other in WAITING if other is not state])
    if db.execute(
        sa.update(pieces).where(others, pieces.c.task < before), {"state": state}
    ).rowcount:
        tell_devices(db)


def awaits_helper(db: sa.Connection) -> bool:
    return (
        db.scalar(sa.select(pieces.c.seq).where(pieces.c.state == State.HELPER).limit(1))
        is not None
    )


def tell_devices(db: sa.Connection) -> None:
    """Have each ask where its pieces stand."""
    fleet.update(db, edition=fleet.new_stamp())


def chunks(items: Sequence[_T]) -> Iterator[Sequence[_T]]:
    """Few enough at a time for an `IN (...)`."""
    return (items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK))
