"""The records of the present format. None is a message, and a change to one needs a migration."""

import enum
import sqlite3
import zlib
from typing import TypeVar

import msgspec

from fcil_edge.storage.damage import DamagedRowError, decoding
from fcil_proto.arrays import Bits
from fcil_proto.masking.pieces import WordBytes
from fcil_proto.messages import Transform
from fcil_proto.stored.records import StoredArray
from fcil_proto.vectors import vector_name

_T = TypeVar("_T")


class Use(enum.IntEnum):
    """What may be done with the frames of a part."""

    HELD = 1
    """The frames will be shared."""
    GROUPED = 2
    """The frames are in a group that the fleet has, or should have."""
    PRIVATE = 3
    LOCAL = 4
    """The frames repeat a shared view, or are in a group that the fleet should not have."""
    REST = 5
    """Other frames of the group were unlearned. It is withdrawn until all are learned again."""
    GONE = 6
    """The frames were unlearned. The part keeps their hashes, and their place in their group."""


class GroupState(enum.IntEnum):
    """A group's known place in the fleet. docs/explanation/architecture.md has a diagram."""

    OFFERED = 1
    """The group is in a contribution that has not been acknowledged."""
    STORED = 2
    """The fleet has the group in the class that it was told, or in none."""
    NO_ROOM = 3
    """The fleet had no room for the class that it was told for the group."""
    ABANDONED = 4
    """The group is never sent again: a folder's copy may have shared it, or its mean is lost."""
    UNSURE = 5
    """The fleet may have the group in any class, or not at all. An amendment settles that."""
    UNCONFIRMED = 6
    """The group was stored in format 1, in which a removed class left no trace.

    A review settles that.
    """
    LACKING = 7
    """The fleet has no mean of the group, so it is to be offered."""


class EntryStage(enum.IntEnum):
    """How far a ledger entry has got."""

    UNCLAIMED = 1
    UNSENT = 2
    ACKNOWLEDGED = 3


class StoredRecord(msgspec.Struct, frozen=True):
    pass


class StoredCredential(StoredRecord, frozen=True):
    secret: bytes
    voucher: bytes | None = None


class StoredCode(StoredRecord, frozen=True, array_like=True):
    """The fields of a join code that say how to connect, and to which fleet."""

    url: str
    secret: bytes
    authority: bytes = b""
    hostname: str = ""
    fleet: bytes = b""


class Pins(StoredRecord, frozen=True):
    """The method and the privacy that the device has agreed to."""

    method: str
    is_masked: bool = False
    epsilon: float | None = None


class StoredHelper(StoredRecord, frozen=True):
    """The fields of a helper code. Its `epsilon` and `spaces` go once a plan has met them."""

    key: bytes
    secret: bytes
    fleet: bytes = b""
    epsilon: float | None = None
    spaces: tuple[str, ...] = ()


class Identity(StoredRecord, frozen=True):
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
    """What the device has agreed to: from the join code or, if that had none, from the first plan.

    Its ε follows the plans.
    """
    epsilon: float | None = None
    """The owner's own limit on ε, which takes the place of that in `pins`."""
    helper: StoredHelper | None = None
    name: str = ""
    """The name under which the operator sees the device."""
    membership: int = 0
    """The present fleet's number.

    Fleets are numbered in the order in which they were first joined.
    """
    former: tuple["Identity", ...] = ()
    """The device's identity in each fleet that it has left, by membership.

    It is the same if it returns.
    """

    def __repr__(self) -> str:
        return "Identity(...)"

    @property
    def next_code(self) -> StoredCode | None:
        """The code for the next link, or None if the device has no fleet."""
        return self.offered or self.code

    @property
    def has_returned(self) -> bool:
        """Whether the device's fleet is one that it has left before."""
        return self.membership < len(self.former)

    @property
    def strictest_epsilon(self) -> float | None:
        """The lowest ε of the owner's limit, the codes' and the fleet's."""
        others = (item.epsilon for item in (self.pins, self.helper) if item)
        return min(filter(None, (self.epsilon, *others)), default=None)


class StoredFile(StoredRecord, frozen=True):
    space: str


class StoredPlan(StoredRecord, frozen=True):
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


class FleetRecord(StoredRecord, frozen=True):
    """What the device knows of its fleet."""

    plan: StoredPlan | None = None
    space: str | None = None
    """The feature space in which the device learns and predicts."""
    extractor_hashes: dict[str, str] = {}
    """The SHA-256 of each space's file in the folder."""
    receipt: bytes = b""
    edition: int = 0
    standing_mark: bytes = b""
    aliases: dict[str, str] = {}
    """Each class's present name, by the `name_key` of each earlier name."""
    blocked: frozenset[str] = frozenset()
    """The `name_key` of each name that the operator keeps out."""
    held_back: str = ""
    is_arriving: bool = False
    """Set after `leave`: the next plan decides which of the groups that are away the fleet gets."""
    takes_earlier_groups: bool = False
    """Whether the fleet that the device has arrived in is a plain one."""
    vector_length: int | None = None
    """The length of plain vectors, once it is known."""
    scales: dict[str, float] = {}
    """The scale of each space's extractor, once the extractor has been loaded."""
    calibrations: dict[str, float] = {}
    """The limit of known images that `calibrate` found, as `Spread` has it, by space."""
    vector_columns: tuple[str, ...] | None = None
    """The names of plain vectors' values, in stored order: the fleet's, or the first table's."""
    first_table_columns: tuple[str, ...] | None = None
    """The columns of the first table that was taught here, in its own order."""

    @property
    def is_for_vectors(self) -> bool:
        return vector_name(self.space) is not None

    @property
    def transform(self) -> Transform:
        if self.plan:
            return self.plan.transform
        return "none" if self.is_for_vectors else "sqrt-l2"


class Spending(StoredRecord, frozen=True):
    """The bytes spent in the period that began at `since`, by the wall clock."""

    spent: int = 0
    since: float = 0.0
    behind_since: float | None = None
    """When the clock was first seen to be before `since`."""


class StoredLayout(StoredRecord, frozen=True, array_like=True):
    """The fields of a piece's `Layout`."""

    space: str
    paired_space: str | None
    words: int
    word_bytes: WordBytes
    epsilon: float | None
    whitening: bytes


class StoredPiece(StoredRecord, frozen=True, array_like=True):
    """What a group of a masked fleet is sent as."""

    layout: StoredLayout
    floor: int
    seed: bytes
    """The seed of the piece's mask. It never changes, so the helper unmasks the piece once."""
    total: bytes | None
    """The sum of the piece's views, in fixed point and not yet masked.

    None while one is unlearned.
    """
    name: str
    """The name that the piece was last sealed with."""
    membership: int = 0
    """The membership of the fleet which the piece was made for, and which alone may have it."""


class StoredMap(StoredRecord, frozen=True):
    """A map between spaces: new = old @ matrix + offset, on transformed features."""

    target: str
    matrix: StoredArray
    offset: StoredArray


class Contribution(StoredRecord, frozen=True, tag="contribution"):
    """An entry that adds groups, which it names by their numbers."""

    space: str
    paired_space: str | None
    bits: Bits
    groups: tuple[int, ...]
    claims: tuple[bytes, ...] = ()
    origins: tuple[int, ...] = ()
    """The origin of each claim."""
    is_masked: bool = False
    """Whether the entry's groups are pieces, whose means must never be sent."""
    revision: int = 0
    """The revision of the entry's groups.

    One that has been revised since is no longer sent in it.
    """


class Amendment(StoredRecord, frozen=True, tag="amendment"):
    """An entry that relabels, withdraws, brings back or pairs groups. It is never sent twice."""

    groups: tuple[int, ...]


def read(db: sqlite3.Connection, name: str) -> bytes | None:
    row = db.execute("SELECT checksum, data FROM records WHERE name = ?", (name,)).fetchone()
    if row is None:
        return None
    checksum, data = row
    if not isinstance(data, bytes) or zlib.crc32(data) != checksum:
        raise DamagedRowError(f"its {name} record fails its checksum")
    return data


def load(db: sqlite3.Connection, name: str, kind: type[_T]) -> _T | None:
    data = read(db, name)
    return decode(data, kind) if data else None


def decode(data: bytes, kind: type[_T]) -> _T:
    with decoding("record"):
        return msgspec.msgpack.decode(data, type=kind)


def write(db: sqlite3.Connection, name: str, value: object) -> None:
    data = value if isinstance(value, bytes) else msgspec.msgpack.encode(value)
    db.execute("REPLACE INTO records VALUES (?, ?, ?)", (name, zlib.crc32(data), data))
