"""The records of the present format. None is a message, and a change to one needs a migration."""

import enum
import sqlite3
import zlib
from collections.abc import Iterable
from typing import Literal

import msgspec
import numpy as np

from fcil_proto.arrays import Bits, Floats, is_in_range
from fcil_proto.messages import Transform
from fcil_proto.vectors import vector_name

UNKNOWN_GROUP = 0
"""The group number of images and views that were shared in format 1, or by a copy of the folder."""
NO_ROOM = "no_room"
"""Why a group is left out, besides the aggregator's reasons, if its class did not fit."""
TAKEN_OUT = ("removed", "dropped")
"""The aggregator's reasons for leaving a group out that are the operator's decision."""


class Use(enum.IntEnum):
    """What may be done with the frames of a sum."""

    HELD = 1
    """They will be shared."""
    GROUPED = 2
    """Their group stands for them. They are kept for rounds, until its task has closed."""
    PRIVATE = 3
    LOCAL = 4
    """They repeat a view that was shared, so they never can be."""
    RELEARNED = 5
    """One image of a withdrawn group, which was learned again."""


class Delivery(enum.IntEnum):
    """How far a group has got."""

    UNSENT = 1
    STORED = 2
    NO_ROOM = 3
    """The fleet had no room for its class, and did not store it."""
    ABANDONED = 4
    """It will never be sent, since a copy of the folder may have shared its images."""


class Stage(enum.IntEnum):
    """How far a ledger entry has got."""

    UNCLAIMED = 1
    UNSENT = 2
    ACKNOWLEDGED = 3


class Record(msgspec.Struct, frozen=True):
    pass


class StoredCredential(Record, frozen=True):
    secret: bytes
    voucher: bytes | None = None


class StoredCode(Record, frozen=True, array_like=True):
    """The fields of a join code that say how to connect."""

    url: str
    secret: bytes
    authority: bytes = b""
    hostname: str = ""


class Pins(Record, frozen=True):
    """The method and the privacy that the device has agreed to."""

    method: str
    is_masked: bool = False
    epsilon: float | None = None


class StoredHelper(Record, frozen=True):
    """The fields of a helper code."""

    key: bytes
    secret: bytes


class Identity(Record, frozen=True):
    """Who the device is, and how it reaches its fleet."""

    credential: StoredCredential
    salt: bytes
    token: bytes
    next_token: bytes | None = None
    parent: StoredCredential | None = None
    connections: int = 0
    code: StoredCode | None = None
    """The code that admitted the device, with its secret erased."""
    offered: StoredCode | None = None
    """A code that has not been used yet."""
    code_hash: bytes = b""
    authority: bytes = b""
    pins: Pins | None = None
    """From the join code or, if that had none, from the first plan."""
    epsilon: float | None = None
    """The owner's own limit, which takes the place of that in `pins`."""
    helper: StoredHelper | None = None

    def __repr__(self) -> str:
        return "Identity(...)"

    @property
    def next_code(self) -> StoredCode | None:
        """The code for the next link, or None if the device has no fleet."""
        return self.offered or self.code

    def least_views(self, floor: int) -> int:
        """The fewest that are shared at a time. In a masked fleet, batches reach the floor."""
        return 1 if self.helper else floor


class StoredFile(Record, frozen=True):
    space: str


class StoredPlan(Record, frozen=True):
    """What the device needs of the fleet's plan while it has no link."""

    transform: Transform
    extractor: StoredFile | None = None
    upgrade: StoredFile | None = None
    spaces: tuple[str, ...] = ()

    @property
    def new_space(self) -> str | None:
        """During an upgrade, the space that the fleet is moving to, or has just moved to."""
        if self.extractor is None or self.upgrade is None:
            return None
        has_moved = self.upgrade.space in self.spaces
        return self.extractor.space if has_moved else self.upgrade.space


class FleetRecord(Record, frozen=True):
    """What the device knows of its fleet."""

    plan: StoredPlan | None = None
    space: str | None = None
    """The feature space in which the device learns and predicts."""
    extractor_hashes: dict[str, str] = {}
    """The SHA-256 of each space's file in the folder."""
    receipt: bytes = b""
    edition: int = 0
    aliases: dict[str, str] = {}
    """The name now, by the `name_key` of each earlier name."""
    held_back: str = ""
    vector_length: int | None = None
    """For plain vectors, once it is known."""

    @property
    def is_for_vectors(self) -> bool:
        return vector_name(self.space) is not None

    @property
    def transform(self) -> Transform:
        if self.plan:
            return self.plan.transform
        return "none" if self.is_for_vectors else "sqrt-l2"


class Spending(Record, frozen=True):
    """The bytes spent in the period that began at `since`, by the wall clock."""

    spent: int = 0
    since: float = 0.0
    behind_since: float | None = None
    """When the clock was first seen to be before `since`."""


class PieceTerms(Record, frozen=True, array_like=True):
    """What a piece was made under."""

    floor: int
    word_bytes: Literal[4, 8]
    epsilon: float | None
    whitening: bytes


class ContributedClass(Record, frozen=True, array_like=True):
    name: str
    groups: tuple[int, ...]


class Contribution(Record, frozen=True, tag="contribution"):
    """An entry that adds groups, which it names by their numbers."""

    space: str
    paired_space: str | None
    bits: Bits
    classes: tuple[ContributedClass, ...]
    claims: tuple[bytes, ...] = ()
    origins: tuple[int, ...] = ()
    """The origin of each claim."""
    is_masked: bool = False
    """Its groups are pieces, whose means must never be sent."""

    @property
    def groups(self) -> list[int]:
        return [number for item in self.classes for number in item.groups]


class GroupChange(Record, frozen=True, array_like=True):
    group: int
    revision: int
    name: str | None
    is_paired: bool


class Amendment(Record, frozen=True, tag="amendment"):
    """An entry that relabels, withdraws, brings back or pairs groups."""

    paired_space: str | None
    bits: Bits
    changes: tuple[GroupChange, ...]

    @property
    def groups(self) -> list[int]:
        return [change.group for change in self.changes]


def read(db: sqlite3.Connection, name: str) -> bytes | None:
    """Raises ValueError if the record is not as it was written."""
    row = db.execute("SELECT checksum, data FROM records WHERE name = ?", (name,)).fetchone()
    if row is None:
        return None
    checksum, data = row
    if not isinstance(data, bytes) or zlib.crc32(data) != checksum:
        raise ValueError(f"its {name} record fails its checksum")
    return data


def write(db: sqlite3.Connection, name: str, value: Record | bytes) -> None:
    data = value if isinstance(value, bytes) else msgspec.msgpack.encode(value)
    db.execute("REPLACE INTO records VALUES (?, ?, ?)", (name, zlib.crc32(data), data))


def to_blob(vector: Floats) -> bytes:
    return vector.astype("<f4", copy=False).tobytes()


def to_rows(blobs: Iterable[bytes]) -> Floats:
    """[N, D] from at least one stored vector. Raises ValueError if they are damaged."""
    found = list(blobs)
    rows = np.frombuffer(b"".join(found), "<f4").reshape(len(found), -1)
    if not is_in_range(rows):
        raise ValueError("a stored feature is out of range")
    return rows


def to_vector(blob: bytes) -> Floats:
    vector: Floats = to_rows([blob])[0]
    return vector
