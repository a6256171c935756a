"""A group as the ledger stores it, and reading groups in bounded numbers."""

import enum
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from fcil_aggregator.store.schema import ledger
from fcil_proto.arrays import Floats, dequantise
from fcil_proto.stored.records import StoredArray

NO_CLASS = 0
"""The class id of a group that was withdrawn, or removed with its class."""
BATCHES = "batch"
"""The family of the groups that are batches of masked pieces."""
_FLOATS, _CODES = b"f", b"q"
_CHUNK = 500


class State(enum.StrEnum):
    """Heads read only kept groups. Every other state is a reason that the device is told."""

    KEPT = "kept"
    DISPUTED = "disputed"
    HARMFUL = "harmful"
    DROPPED = "dropped"
    REMOVED = "removed"


SET_ASIDE = (State.DISPUTED, State.HARMFUL)
"""The states that the aggregator gives by itself."""
IS_LEFT_OUT = ledger.c.state != sa.literal_column("'kept'")
"""Spelt out, since a partial index serves only a query that repeats its condition."""


class Group(NamedTuple):
    seq: int
    family: str
    """Its device and that one's clones, any of which may amend it by `id`."""
    id: bytes
    device: str
    task: int
    class_id: int
    state: str
    accepted: bool
    """The operator has vouched for it, so the aggregator never sets it aside."""
    looks_like: int
    revision: int
    rank: int
    """A class's sample is its groups of lowest rank."""
    views: int
    images: int
    guesses: bytes | None
    space: str
    paired_space: str
    paired_dim: int
    mean: bytes
    paired: bytes
    """Its mean under a second extractor, or empty."""

    @property
    def counts(self) -> bool:
        """Whether it is part of a class that heads read."""
        return self.state == State.KEPT and self.class_id != NO_CLASS


def rank_of(mean: bytes) -> int:
    """A hash of the content, so that the same images give the same head in any fleet."""
    return zlib.crc32(mean) >> 1


def pack_means(array: StoredArray) -> list[bytes]:
    """[G, D] or [D] -> for each group, a letter and then float32, or (low, step) and codes."""
    count = array.shape[0] if len(array.shape) == 2 else 1
    width = len(array.data) // count
    letter = _FLOATS if array.bits == 32 else _CODES
    return [
        letter + array.ranges[8 * row : 8 * row + 8] + array.data[width * row : width * (row + 1)]
        for row in range(count)
    ]


def unpack_means(packed: Sequence[bytes]) -> Floats:
    """Means of one length -> [G, D]."""
    is_codes = np.array([item.startswith(_CODES) for item in packed])
    if is_codes.any() and not is_codes.all():
        return np.vstack([unpack_means([item]) for item in packed])
    rows = np.frombuffer(b"".join(packed), np.uint8).reshape(len(packed), -1)[:, 1:]
    if is_codes.all():
        return dequantise(rows[:, 8:], rows[:, :8].copy().view("<f4"))
    return rows.copy().view("<f4")


def fetch(db: sa.Connection, query: sa.Select[Any], **parameters: object) -> list[Group]:
    return list(map(Group._make, db.execute(query, parameters)))


def matching(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> Iterator[Group]:
    """Any number of groups, a few at a time. They may be changed on the way."""
    seqs = sorted(db.scalars(sa.select(ledger.c.seq).where(*conditions)))
    for start in range(0, len(seqs), _CHUNK):
        chunk = ledger.c.seq.in_(seqs[start : start + _CHUNK])
        yield from fetch(db, sa.select(ledger).where(chunk))


_OF_CLASS = sa.select(ledger).where(
    ledger.c.class_id == sa.bindparam("class_id"),
    # The sum keeps the planner from scanning by `seq`, where the class's index is far better.
    ledger.c.seq + 0 <= sa.bindparam("summed"),
)
_LOWEST = (
    _OF_CLASS.where(ledger.c.state == sa.bindparam("state"))
    .order_by(ledger.c.rank)
    .limit(sa.bindparam("count"))
)
_OF_DEVICE = (
    _OF_CLASS.where(ledger.c.device == sa.bindparam("device"))
    .order_by(ledger.c.rank)
    .limit(sa.bindparam("count"))
)
_NEWEST = _OF_CLASS.order_by(ledger.c.seq.desc()).limit(sa.bindparam("count"))
_NEXT_DEVICE = sa.select(sa.func.min(ledger.c.device)).where(
    ledger.c.class_id == sa.bindparam("class_id"), ledger.c.device > sa.bindparam("after")
)


class ClassReader(NamedTuple):
    """Reads one class, up to the ledger row `summed`. Each call's cost follows its `count`."""

    db: sa.Connection
    class_id: int
    summed: int

    def lowest(self, state: State, count: int) -> list[Group]:
        return self._fetch(_LOWEST, state=state, count=count)

    def newest(self, count: int) -> list[Group]:
        return self._fetch(_NEWEST, count=count)

    def of_each_device(self, devices: int, count: int) -> list[Group]:
        """The `count` groups of lowest rank of each of so many devices."""
        found, device = [], ""
        for _ in range(devices):
            device = self.db.scalar(_NEXT_DEVICE, {"class_id": self.class_id, "after": device})
            if device is None:
                break
            found += self._fetch(_OF_DEVICE, device=device, count=count)
        return found

    def _fetch(self, query: sa.Select[Any], **parameters: object) -> list[Group]:
        return fetch(self.db, query, class_id=self.class_id, summed=self.summed, **parameters)
