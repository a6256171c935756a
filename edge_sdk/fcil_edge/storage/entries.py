"""The ledger entries that a device has made. Each is stored before it is sent, and kept after."""

import hashlib
import secrets
import sqlite3
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from fcil_edge.storage.damage import decoding
from fcil_edge.storage.queries import column, rows_among, scalar
from fcil_edge.storage.records import Amendment, Contribution, EntryStage
from fcil_proto.messages import SHORT_ID_BYTES

_decoder: msgspec.msgpack.Decoder[Contribution | Amendment] = msgspec.msgpack.Decoder(
    Contribution | Amendment
)


class Entry(NamedTuple):
    number: int
    id: bytes
    stage: int
    record: Contribution | Amendment


def add(
    db: sqlite3.Connection, entry_id: bytes, stage: EntryStage, record: Contribution | Amendment
) -> Entry:
    row = entry_id, stage, msgspec.msgpack.encode(record)
    number = db.execute("INSERT INTO entries VALUES (NULL, ?, ?, NULL, ?)", row).lastrowid
    return Entry(number or 0, entry_id, stage, record)


def unacknowledged(db: sqlite3.Connection) -> list[int]:
    """Return the numbers of the entries that are not acknowledged, oldest first."""
    query = "SELECT number FROM entries WHERE stage < ? ORDER BY number"
    return column(db, query, EntryStage.ACKNOWLEDGED)


def numbered(db: sqlite3.Connection, number: int) -> Entry:
    query = "SELECT id, stage, record FROM entries WHERE number = ?"
    entry_id, stage, record = db.execute(query, (number,)).fetchone()
    with decoding("entry"):
        return Entry(number, entry_id, stage, _decoder.decode(record))


def acknowledged(db: sqlite3.Connection) -> dict[bytes, int]:
    """Return the numbers of the acknowledged entries, by id."""
    return dict(
        db.execute("SELECT id, number FROM entries WHERE stage = ?", (EntryStage.ACKNOWLEDGED,))
    )


def set_stage(
    db: sqlite3.Connection, number: int, stage: EntryStage, task: int | None = None
) -> None:
    db.execute("UPDATE entries SET stage = ?, task = ? WHERE number = ?", (stage, task, number))


def delete(db: sqlite3.Connection, number: int) -> None:
    db.execute("DELETE FROM entries WHERE number = ?", (number,))


def delete_all(db: sqlite3.Connection) -> None:
    db.execute("DELETE FROM entries")


def last_task(db: sqlite3.Connection) -> int | None:
    """Return the latest task that holds an entry from this device."""
    query = "SELECT max(task) FROM entries WHERE stage = ?"
    task = scalar(db, query, EntryStage.ACKNOWLEDGED)
    return None if task is None else int(task)


def limit_tasks(db: sqlite3.Connection, task: int) -> None:
    """Lower the task of every later entry and group to `task`, since the fleet has gone back."""
    for table in "entries", "groups":
        db.execute(f"UPDATE {table} SET task = :task WHERE task > :task", {"task": task})


def new_origin(db: sqlite3.Connection) -> int:
    """Store a new origin, and return its id.

    Images that are stored together have one origin, from which their claims are derived.
    """
    query = "INSERT INTO origins VALUES (NULL, ?, 0)"
    return db.execute(query, (secrets.token_bytes(16),)).lastrowid or 0


def last_origin(db: sqlite3.Connection) -> int:
    return int(scalar(db, "SELECT max(id) FROM origins") or 0)


def take_claims(db: sqlite3.Connection, origins: Iterable[int]) -> dict[int, bytes]:
    """Take the next claim of each origin.

    Copies of a folder derive the same ones, in the same order.
    """
    found = rows_among(db, "SELECT id, secret, uses FROM origins WHERE id IN ({})", origins)
    rows_among(db, "UPDATE origins SET uses = uses + 1 WHERE id IN ({})", [r[0] for r in found])
    return {
        origin: hashlib.sha256(secret + uses.to_bytes(8, "little")).digest()[:SHORT_ID_BYTES]
        for origin, secret, uses in found
    }


def give_back_claims(db: sqlite3.Connection, origins: Sequence[int]) -> None:
    """Undo `take_claims`, for claims that were not reserved."""
    rows_among(db, "UPDATE origins SET uses = uses - 1 WHERE id IN ({})", origins)
