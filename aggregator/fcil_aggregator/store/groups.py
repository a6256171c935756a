"""A group as the ledger stores it, and reading groups in bounded numbers."""

import enum
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from fcil_aggregator.store.database import damaged, decoding
from fcil_aggregator.store.schema import ledger, means
from fcil_proto.arrays import Floats, dequantise
from fcil_proto.stored.records import StoredArray

NO_CLASS = 0
"""The class id of a group that was withdrawn, or removed with its class."""
BATCHES = "batch"
"""The family of the groups that are batches of masked pieces."""
_FLOATS, _CODES = b"f", b"q"
_RANGE_BYTES = 8
_CHUNK = 500
_MEANS = sa.select(means.c.seq, means.c.space, means.c.mean).where(
    means.c.seq.in_(sa.bindparam("seqs", expanding=True))
)

Spaces = tuple[tuple[str, int], ...]
"""Some spaces, each with its number of features."""


class LedgerState(enum.StrEnum):
    """The state of a group in the ledger.

    Heads read only kept groups. Every other state is a reason that the device is told.
    """

    KEPT = "kept"
    DISPUTED = "disputed"
    HARMFUL = "harmful"
    DROPPED = "dropped"
    EXPIRED = "expired"
    """The group is older than `max_age`."""
    BLOCKED = "blocked"
    REMOVED = "removed"


SET_ASIDE = (LedgerState.DISPUTED, LedgerState.HARMFUL)
"""The states that the aggregator gives to what looks wrong."""
JUDGED = (LedgerState.KEPT, *SET_ASIDE)
"""The states of the groups that the aggregator judges."""
IS_SET_ASIDE = ledger.c.state.in_(SET_ASIDE)
IS_LEFT_OUT = ledger.c.state != sa.literal_column("'kept'")
"""The condition for a group that is left out.

It is spelt out, since a partial index serves only a query that repeats its condition.
"""


class LedgerGroup(NamedTuple):
    """A row of the ledger, and its means."""

    family: str
    """The group's device and that one's clones, any of which may amend the group by `id`."""
    id: bytes
    device: str
    task: int
    label: str = ""
    """The key of the name that the group's device last gave it, which no merge changes."""
    class_id: int = NO_CLASS
    state: str = LedgerState.KEPT
    accepted: bool = False
    """Whether the operator has vouched for the group, so that it is never set aside."""
    looks_like: int = NO_CLASS
    revision: int = 0
    rank: int = 0
    """The group's rank. A class's sample is its groups of lowest rank."""
    views: int = 0
    images: int = 0
    guesses: bytes | None = None
    head_task: int = 0
    """The last task of the head in force when the group came, which `guesses` score."""
    is_ageless: bool = False
    """Whether the operator took the group in after it expired, so that `max_age` spares it."""
    mark: int = 0
    """The row of `marks` at which the group's device last had to be told of its state."""
    space: str = ""
    """The space that the group was made in."""
    seq: int = 0
    means: Mapping[str, bytes] = MappingProxyType({})
    """The group's means by space, as `pack_means` gives them."""

    @property
    def mean(self) -> bytes:
        """The group's mean in the space that it was made in.

        It is empty once the group is removed.
        """
        return self.means.get(self.space, b"")

    @property
    def spaces(self) -> Spaces:
        """The spaces of the group's means, with its own first."""
        others = sorted(self.means.keys() - {self.space})
        return tuple((space, _dim_of(self.means[space])) for space in (self.space, *others))

    @property
    def counts(self) -> bool:
        """Whether the group is part of a class that heads read."""
        return self.state == LedgerState.KEPT and self.class_id != NO_CLASS


def rank_of(mean: bytes) -> int:
    """Return a hash of the mean, so that the same images give the same head in any fleet."""
    return zlib.crc32(mean) >> 1


def pack_means(array: StoredArray) -> list[bytes]:
    """Pack means [G, D] or [D] as bytes for each group.

    Each is a letter and then float32, or (low, step) and codes.
    """
    count = array.shape[0] if len(array.shape) == 2 else 1
    width = len(array.data) // count
    letter = _FLOATS if array.bits == 32 else _CODES
    return [
        letter + array.ranges[8 * row : 8 * row + 8] + array.data[width * row : width * (row + 1)]
        for row in range(count)
    ]


def _dim_of(packed: bytes) -> int:
    values = len(packed) - len(_CODES)
    return values - _RANGE_BYTES if packed.startswith(_CODES) else values // 4


def unpack_means(packed: Sequence[bytes]) -> Floats:
    """Unpack means of one length into an array [G, D]."""
    with decoding("mean"):
        is_codes = np.array([item.startswith(_CODES) for item in packed])
        if is_codes.any() and not is_codes.all():
            return np.vstack([unpack_means([item]) for item in packed])
        rows = np.frombuffer(b"".join(packed), np.uint8).reshape(len(packed), -1)[:, 1:]
        if is_codes.all():
            return dequantise(rows[:, _RANGE_BYTES:], rows[:, :_RANGE_BYTES].copy().view("<f4"))
        return rows.copy().view("<f4")


def fetch(db: sa.Connection, query: sa.Select[Any], **parameters: object) -> list[LedgerGroup]:
    """Return the groups of `query`, which selects whole rows of the ledger, with their means."""
    rows = db.execute(query, parameters).all()
    found: dict[int, dict[str, bytes]] = {row[-1]: {} for row in rows}
    seqs = list(found)
    for start in range(0, len(seqs), _CHUNK):
        for seq, space, mean in db.execute(_MEANS, {"seqs": seqs[start : start + _CHUNK]}).all():
            found[seq][space] = mean
    some = [LedgerGroup._make((*row, found[row[-1]])) for row in rows]
    if not all(group.mean or group.state == LedgerState.REMOVED for group in some):
        raise damaged("a group has no mean")
    return some


def matching(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> Iterator[LedgerGroup]:
    """Yield any number of matching groups, reading a few at a time.

    They may be changed on the way.
    """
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
_OLDEST = (
    _OF_CLASS.where(ledger.c.state == sa.bindparam("state"))
    .where(ledger.c.is_ageless == sa.bindparam("is_ageless"))
    .order_by(ledger.c.task, ledger.c.seq)
    .limit(sa.bindparam("count"))
)
_NEXT_DEVICE = sa.select(sa.func.min(ledger.c.device)).where(
    ledger.c.class_id == sa.bindparam("class_id"), ledger.c.device > sa.bindparam("after")
)


class ClassReader(NamedTuple):
    """A reader of one class, up to the ledger row `summed`.

    Each call's cost follows its `count`.
    """

    db: sa.Connection
    class_id: int
    summed: int

    def lowest(self, state: LedgerState, count: int) -> list[LedgerGroup]:
        return self._fetch(_LOWEST, state=state, count=count)

    def newest(self, count: int) -> list[LedgerGroup]:
        return self._fetch(_NEWEST, count=count)

    def oldest(self, count: int) -> list[LedgerGroup]:
        """Return the oldest `count` of the class's groups that are judged.

        Each kind is asked for apart, so that an index serves it.
        """
        found = [
            group
            for state, is_ageless in product(JUDGED, (False, True))
            for group in self._fetch(_OLDEST, state=state, is_ageless=is_ageless, count=count)
        ]
        return sorted(found, key=lambda group: group.seq)[:count]

    def of_each_device(self, devices: int, count: int) -> list[LedgerGroup]:
        """Return the `count` groups of lowest rank of each of so many devices."""
        found, device = [], ""
        for _ in range(devices):
            device = self.db.scalar(_NEXT_DEVICE, {"class_id": self.class_id, "after": device})
            if device is None:
                break
            found += self._fetch(_OF_DEVICE, device=device, count=count)
        return found

    def _fetch(self, query: sa.Select[Any], **parameters: object) -> list[LedgerGroup]:
        return fetch(self.db, query, class_id=self.class_id, summed=self.summed, **parameters)
