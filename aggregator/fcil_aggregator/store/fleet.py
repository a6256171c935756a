"""The fleet's one row, its secrets and its extractor files."""

import enum
import hashlib
import secrets
import time
from typing import TypedDict, Unpack

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store import schema
from fcil_aggregator.store.database import decoding
from fcil_proto.errors import ExtractorError, RefusedError
from fcil_proto.extractor import read_info
from fcil_proto.limits import FEATURES, MESSAGE_BYTES
from fcil_proto.messages import ExtractorFile, Transform
from fcil_proto.vectors import vector_name

_SELECT = sa.select(schema.fleet)
_files = schema.extractors.c


class UpgradeStage(enum.StrEnum):
    """What is still to do with the pairs that devices make under a second extractor."""

    NONE = "none"
    MOVE = "move"
    MOVE_THEN_REFINE = "move-then-refine"
    REFINE = "refine"


class HeldBack(enum.StrEnum):
    """Why the head in force lacks some of the decided tasks."""

    NO = ""
    PIN = "pin"
    ROLLBACK = "rollback"
    UNTRAINED = "untrained"


class FleetRow(msgspec.Struct, frozen=True):
    format: int
    revision: int
    """A counter that every write transaction raises first, which makes it the only writer."""
    method: str
    transform: Transform
    extractor: str | None
    previous: str | None
    upgrade: str | None
    """The second extractor that devices run."""
    stage: UpgradeStage
    upgrade_note: str
    task: int
    """The task that contributions go into."""
    held: bool
    """Whether an operator holds the current task open."""
    ledger_version: int
    """A value that changes with each edit that calls for a new head without a closed task."""
    removals: int
    """A value that changes whenever a kept group leaves its class."""
    edition: int
    """A value that changes whenever a device's `Standing` may have."""
    summed: int
    """The last ledger row that is in the running sums. Heads read no later one."""
    decided: int
    decided_version: int
    """The coordinator has dealt with the tasks before `decided`, at this ledger version."""
    learned: int
    """The tasks before this one have been in a head."""
    head: int
    newest: int
    """The tags of the head in force and of the last one made. A pin parts them."""
    held_back: HeldBack
    revocations: int
    coordinator: str
    lease: int
    helper: bytes | None = None
    """In a masked fleet, the helper's public key."""
    epsilon: float | None = None
    whitening: bytes | None = None
    directions: int | None = None
    """With an ε: the digest of the whitening, and the length of a whitened view."""
    column_names: tuple[str, ...] | None = None
    """The names of plain vectors' columns, once an entry has given them."""

    @property
    def is_masked(self) -> bool:
        return self.helper is not None

    @property
    def is_decided(self) -> bool:
        """Whether every closed task and every edit has been dealt with."""
        wanted = self.task, self.ledger_version
        return self.task == 0 or (self.decided, self.decided_version) == wanted

    @property
    def is_pinned(self) -> bool:
        return self.held_back is HeldBack.PIN


class _Changes(TypedDict, total=False):
    extractor: str
    previous: str | None
    upgrade: str | None
    stage: UpgradeStage
    upgrade_note: str
    task: int
    held: bool
    ledger_version: int
    removals: int
    edition: int
    summed: int
    decided: int
    decided_version: int
    learned: int
    head: int
    newest: int
    held_back: HeldBack
    revocations: int
    coordinator: str
    lease: int
    helper: bytes
    epsilon: float
    whitening: bytes
    directions: int
    column_names: tuple[str, ...]


def read(db: sa.Connection) -> FleetRow:
    result = db.execute(_SELECT)
    with decoding("fleet"):
        (row,) = result
        return msgspec.convert(dict(zip(map(str, result.keys()), row, strict=True)), FleetRow)


def update(db: sa.Connection, **values: Unpack[_Changes]) -> None:
    db.execute(sa.update(schema.fleet), values)


def new_stamp() -> int:
    """Return a random value for a column that says "this has changed".

    A counter would come round after a failover.
    """
    return 1 + secrets.randbelow(2**31 - 1)


def close_task(db: sa.Connection) -> None:
    """Close the open task. From now on, contributions go into the next."""
    task = read(db).task
    db.execute(sa.insert(schema.task_ends), {"task": task, "time": time.time()})
    update(db, task=task + 1, held=False)


def first_task_after(db: sa.Connection, moment: float) -> int:
    """Return the first task that had not closed by `moment`, in seconds since 1970."""
    ends = schema.task_ends.c
    query = sa.select(ends.task).where(ends.time > moment).order_by(ends.time, ends.task)
    task: int | None = db.scalar(query.limit(1))
    return read(db).task if task is None else task


def mark_edited(db: sa.Connection) -> None:
    """Call for a new head."""
    update(db, ledger_version=new_stamp())


def name_columns(db: sa.Connection, names: tuple[str, ...]) -> None:
    """Keep the first names of the vectors' columns. Raises RefusedError for any others."""
    known = read(db).column_names
    if known is None:
        update(db, column_names=names)
    elif known != names:
        raise RefusedError("extractor", "The fleet has other columns, or another order of them.")


def secret(db: sa.Connection, name: str) -> bytes:
    query = sa.select(schema.secrets.c.value).where(schema.secrets.c.name == name)
    value: bytes = db.execute(query).scalar_one()
    return value


def set_secret(db: sa.Connection, name: str, value: bytes) -> None:
    db.execute(sa.delete(schema.secrets).where(schema.secrets.c.name == name))
    db.execute(sa.insert(schema.secrets), {"name": name, "value": value})


def describe(data: bytes) -> ExtractorFile:
    """Describe an extractor file. Raises ExtractorError if no device could be offered it."""
    info = read_info(data)
    if info.dim > FEATURES or len(data) > MESSAGE_BYTES:
        raise ExtractorError(
            f"The extractor has {info.dim} features in {len(data)} bytes, and a fleet takes up to "
            f"{FEATURES} in {MESSAGE_BYTES}. Export a smaller one."
        )
    return ExtractorFile(hashlib.sha256(data).hexdigest(), len(data), info.space, info.dim)


def add_extractor(db: sa.Connection, file: ExtractorFile, data: bytes) -> None:
    """Store an extractor file. Raises ExtractorError in a fleet of plain vectors."""
    files = extractors(db)
    if any(vector_name(known.space) for known in files.values()):
        raise ExtractorError(
            "This is a fleet of plain vectors, which takes no extractor. For other features, "
            "start a new fleet in another state folder."
        )
    if file.sha256 not in files:
        values = {"sha256": file.sha256, "space": file.space, "dim": file.dim}
        db.execute(sa.insert(schema.extractors).values(**values, length=file.length, data=data))


def serve_extractor(db: sa.Connection, sha256: str) -> None:
    """Make a stored file the fleet's extractor."""
    current = read(db).extractor
    if current != sha256:
        update(db, extractor=sha256, previous=current)
    end_pairing(db)
    mark_edited(db)


def end_pairing(db: sa.Connection) -> None:
    update(db, upgrade=None, upgrade_note="", stage=UpgradeStage.NONE)


def extractors(db: sa.Connection) -> dict[str, ExtractorFile]:
    """Return the stored files by hash, oldest first."""
    query = sa.select(_files.sha256, _files.length, _files.space, _files.dim).order_by(_files.seq)
    return {row.sha256: ExtractorFile(*row) for row in db.execute(query)}


def extractor_data(db: sa.Connection, sha256: str) -> bytes:
    query = sa.select(_files.space, _files.data).where(_files.sha256 == sha256)
    row = db.execute(query).first()
    if row is None:
        raise ExtractorError("The fleet has no such extractor file.")
    if vector_name(row.space):
        raise ExtractorError("This is a fleet of plain vectors, so it has no extractor for images.")
    data: bytes = row.data
    return data
