"""The fleet's one row: its method, its task and its extractors."""

import hashlib
from typing import Any, Literal

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store import schema
from fcil_proto.errors import ExtractorError
from fcil_proto.extractor import read_info
from fcil_proto.messages import ExtractorFile, Transform

_SELECT = sa.select(schema.fleet)
_files = schema.extractors.c


class FleetRow(msgspec.Struct, frozen=True):
    format: int
    revision: int
    method: str
    transform: Transform
    extractor: str | None
    previous: str | None
    upgrade: str | None
    stage: Literal["", "move", "move, refine", "refine"]
    upgrade_note: str
    task: int
    held: bool
    epoch: int
    head: int
    learned: int
    revocations: int
    coordinator: str
    lease: int


def read(db: sa.Connection) -> FleetRow:
    return FleetRow(*db.execute(_SELECT).one())


def update(db: sa.Connection, **values: Any) -> None:
    db.execute(sa.update(schema.fleet).values(**values))


def close_task(db: sa.Connection) -> None:
    """From now on, contributions go into the next task."""
    update(db, task=schema.fleet.c.task + 1, held=False)


def mark_edited(db: sa.Connection) -> None:
    """Have the head solved again from the whole ledger."""
    update(db, epoch=schema.fleet.c.epoch + 1)


def secret(db: sa.Connection, name: str) -> bytes | None:
    query = sa.select(schema.secrets.c.value).where(schema.secrets.c.name == name)
    value: bytes | None = db.scalar(query)
    return value


def set_secret(db: sa.Connection, name: str, value: bytes) -> None:
    db.execute(sa.delete(schema.secrets).where(schema.secrets.c.name == name))
    db.execute(sa.insert(schema.secrets).values(name=name, value=value))


def describe(data: bytes) -> ExtractorFile:
    info = read_info(data)
    return ExtractorFile(hashlib.sha256(data).hexdigest(), len(data), info.space, info.dim)


def add_extractor(db: sa.Connection, file: ExtractorFile, data: bytes) -> None:
    if file.sha256 not in extractors(db):
        db.execute(sa.insert(schema.extractors).values(**msgspec.structs.asdict(file), data=data))


def serve_extractor(db: sa.Connection, sha256: str) -> None:
    """Make a stored file the fleet's extractor."""
    current = read(db).extractor
    if current != sha256:
        update(db, extractor=sha256, previous=current)
    end_pairing(db)
    mark_edited(db)


def end_pairing(db: sa.Connection) -> None:
    update(db, upgrade=None, upgrade_note="", stage="")


def extractors(db: sa.Connection) -> dict[str, ExtractorFile]:
    """The stored files by hash, oldest first."""
    query = sa.select(_files.sha256, _files.length, _files.space, _files.dim).order_by(_files.seq)
    return {row.sha256: ExtractorFile(*row) for row in db.execute(query)}


def extractor_data(db: sa.Connection, sha256: str) -> bytes:
    data: bytes | None = db.scalar(sa.select(_files.data).where(_files.sha256 == sha256))
    if data is None:
        raise ExtractorError("The fleet has no such extractor file.")
    return data
