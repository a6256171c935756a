"""A masked piece as the store keeps it."""

import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import sqlalchemy as sa

from fcil_aggregator.store.schema import devices, pieces
from fcil_proto.masking.pieces import Layout, Words
from fcil_proto.messages import Seal

_T = TypeVar("_T")
_CHUNK = 500


class PieceState(enum.StrEnum):
    """Where a piece stands. All but `NEW` and `POOLED` are reasons that its device is told."""

    NEW = "new"
    POOLED = "pooled"
    UNFILLED = "unfilled"
    """There are not yet enough pieces of the piece's kind for a batch."""
    HELPER = "helper"
    """The helper could not be asked."""
    REFUSED = "refused"
    """The helper cannot open the piece, or does not admit its device."""
    IMPOSSIBLE = "impossible"
    """No features have the mean that the piece's batch came to."""
    WITHDRAWN = "withdrawn"
    """A piece of the same batch was taken back, relabelled, dropped or forgotten."""
    FULL = "full"
    """The fleet has no room for the piece's class."""
    REMOVED = "removed"


WAITING = PieceState.NEW, PieceState.UNFILLED, PieceState.HELPER
IN_LEDGER = PieceState.POOLED, PieceState.WITHDRAWN, PieceState.FULL
"""The states of a piece whose batch is a group in the ledger."""
EMPTIED = {"masked": b"", "label": b"", "box": b"", "kind": None}
UNINSPECTED = {"state": PieceState.NEW, "kind": None}
"""The columns to set on a waiting piece that the helper is to inspect again."""


class PieceRow(NamedTuple):
    """A row of the table `pieces`, without its masked words."""

    seq: int
    family: str
    id: bytes
    device: str
    task: int
    """The task that the piece came in, and later the task in which its batch was unmasked."""
    name: str | None
    """The piece's class name, or None while its device has withdrawn it."""
    key: str | None
    revision: int
    state: str
    dropped: bool
    views: int
    images: int
    batch: bytes | None
    """The helper's name for the piece's batch. If the piece still waits, the answer was lost."""
    batch_pieces: int
    label: bytes
    box: bytes
    kind: bytes | None
    """What the piece may be added to.

    It is set once the helper has inspected the piece, and while it may be batched.
    """

    @property
    def seal(self) -> Seal:
        return Seal(self.label, self.box)


SELECT = sa.select(*pieces.c[PieceRow._fields])
IS_WAITING = pieces.c.state.in_(WAITING), pieces.c.name.is_not(None), ~pieces.c.dropped
OF_SEQS = pieces.c.seq.in_(sa.bindparam("seqs", expanding=True))
_UPDATE = sa.update(pieces).where(OF_SEQS)
_WORDS = sa.select(pieces.c.seq, pieces.c.masked).where(OF_SEQS)
_OF_BATCHES = SELECT.where(pieces.c.batch.in_(sa.bindparam("batches", expanding=True)))


def matching(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[PieceRow]:
    return list(map(PieceRow._make, db.execute(SELECT.where(*conditions).order_by(pieces.c.seq))))


def by_batch(db: sa.Connection, names: Sequence[bytes]) -> defaultdict[bytes, list[PieceRow]]:
    """Return the pieces of each of the named batches that is in the ledger."""
    found = defaultdict(list)
    for chunk in chunks(names):
        for piece in map(PieceRow._make, db.execute(_OF_BATCHES, {"batches": chunk})):
            if piece.batch and piece.state in IN_LEDGER:
                found[piece.batch].append(piece)
    return found


def device_names(db: sa.Connection, ids: set[str]) -> dict[str, str]:
    """Return the names that these devices gave, by id. A name may be empty."""
    query = sa.select(devices.c.id, devices.c.name)
    found = (db.execute(query.where(devices.c.id.in_(some))) for some in chunks(sorted(ids)))
    return {device: name for rows in found for device, name in rows}


def masked_sums(
    db: sa.Connection, batches: Sequence[tuple[Sequence[PieceRow], Layout]]
) -> list[Words | None]:
    """Return the sum of each batch's masked words, or None for a batch that has lost a piece."""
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


def chunks(items: Sequence[_T]) -> Iterator[Sequence[_T]]:
    """Split `items` into runs that are short enough for an `IN (...)`."""
    return (items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK))
