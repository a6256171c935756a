"""A masked piece as the store keeps it."""

import enum
from collections.abc import Collection, Iterator
from typing import NamedTuple

import sqlalchemy as sa

from fcil_aggregator.store import fleet
from fcil_aggregator.store.schema import devices, pieces
from fcil_proto.masking.pieces import Layout, Words
from fcil_proto.messages import Seal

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
_WORDS = sa.select(pieces.c.masked).where(OF_SEQS)
_OF_BATCH = _SELECT.where(pieces.c.batch == sa.bindparam("batch"))
_OWN = _SELECT.where(
    pieces.c.family == sa.bindparam("family"), pieces.c.id.in_(sa.bindparam("ids", expanding=True))
)


def matching(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Piece]:
    return list(map(Piece._make, db.execute(_SELECT.where(*conditions).order_by(pieces.c.seq))))


def own(db: sa.Connection, family: str, ids: Collection[bytes]) -> list[Piece]:
    return list(map(Piece._make, db.execute(_OWN, {"family": family, "ids": list(ids)})))


def in_batch(db: sa.Connection, batch: bytes) -> list[Piece]:
    return list(map(Piece._make, db.execute(_OF_BATCH, {"batch": batch})))


def waiting(db: sa.Connection, before: int) -> list[Piece]:
    """Those of the tasks before `before`, in an order that does not depend on who came first."""
    query = _SELECT.join(devices, devices.c.id == pieces.c.device, isouter=True)
    query = query.where(*IS_WAITING, pieces.c.task < before)
    ordered = query.order_by(devices.c.name, pieces.c.device, pieces.c.seq)
    return list(map(Piece._make, db.execute(ordered)))


def masked_sum(db: sa.Connection, seqs: list[int], layout: Layout) -> Words | None:
    """None if any of the pieces is gone."""
    total, count = layout.zeros(), 0
    for chunk in _chunks(seqs):
        for masked in filter(None, db.scalars(_WORDS, {"seqs": chunk})):
            total += layout.read(masked)
            count += 1
    return total if count == len(seqs) else None


def update(db: sa.Connection, seqs: list[int], **values: object) -> None:
    for chunk in _chunks(seqs):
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


def _chunks(seqs: list[int]) -> Iterator[list[int]]:
    return (seqs[start : start + _CHUNK] for start in range(0, len(seqs), _CHUNK))
