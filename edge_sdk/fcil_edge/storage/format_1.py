"""The migration from format 1, which stored messages and kept no views."""

import contextlib
import hashlib
import sqlite3
import zlib
from typing import Any

import msgspec
import numpy as np

from fcil_edge.storage.damage import decoding
from fcil_learning.views.similarity import similarity_hashes
from fcil_proto.names import name_key
from fcil_proto.stored import format_1

_TABLES = "vectors", "features", "images", "contributions", "classes", "blobs"
_UNKNOWN_GROUP = 0
_ONE_VIEW_BITS, _COMPARED_VIEWS = 92, 2048
_HELD, _GROUPED = 1, 2
_UNSENT_GROUP, _STORED_GROUP = 1, 2
_UNSENT_ENTRY, _ACKNOWLEDGED_ENTRY = 2, 3
TABLES_OF_FORMAT_2 = """
CREATE TABLE classes (class TEXT PRIMARY KEY, name TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE images (
    id INTEGER PRIMARY KEY, hash BLOB NOT NULL UNIQUE, class TEXT, sum INTEGER, origin INTEGER,
    subject TEXT, group_number INTEGER, weight REAL);
CREATE INDEX images_by_sum ON images (sum);
CREATE INDEX images_by_group ON images (group_number) WHERE group_number IS NOT NULL;
CREATE TABLE sums (
    id INTEGER PRIMARY KEY AUTOINCREMENT, view INTEGER NOT NULL, use INTEGER NOT NULL,
    class TEXT NOT NULL, space TEXT NOT NULL, paired_space TEXT, frames INTEGER NOT NULL,
    traced INTEGER NOT NULL);
CREATE INDEX sums_by_view ON sums (view);
CREATE TABLE vectors (
    sum INTEGER PRIMARY KEY REFERENCES sums ON DELETE CASCADE, vector BLOB NOT NULL, paired BLOB);
CREATE TABLE views (
    id INTEGER PRIMARY KEY, class TEXT NOT NULL, space TEXT NOT NULL, origin INTEGER,
    group_number INTEGER, guess TEXT, is_hidden INTEGER NOT NULL DEFAULT 0, signature BLOB);
CREATE INDEX views_by_class ON views (class, space);
CREATE INDEX views_by_group ON views (group_number) WHERE group_number IS NOT NULL;
CREATE TABLE subjects (
    class TEXT NOT NULL, subject TEXT NOT NULL,
    view INTEGER NOT NULL REFERENCES views ON DELETE CASCADE,
    PRIMARY KEY (class, subject)) WITHOUT ROWID;
CREATE INDEX subjects_by_view ON subjects (view);
CREATE TABLE groups (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id BLOB NOT NULL, class TEXT NOT NULL,
    views INTEGER NOT NULL, images INTEGER NOT NULL, space TEXT NOT NULL, paired_space TEXT,
    guesses BLOB, delivery INTEGER NOT NULL, task INTEGER, offers INTEGER NOT NULL DEFAULT 0,
    revision INTEGER NOT NULL DEFAULT 0, is_withdrawn INTEGER NOT NULL DEFAULT 0,
    is_changed INTEGER NOT NULL DEFAULT 0, former_class TEXT, later_space TEXT,
    left_out TEXT NOT NULL DEFAULT '', detail TEXT NOT NULL DEFAULT '');
CREATE INDEX changed_groups ON groups (number) WHERE is_changed;
CREATE TABLE means (
    group_number INTEGER NOT NULL REFERENCES groups ON DELETE CASCADE, space TEXT NOT NULL,
    vector BLOB NOT NULL, PRIMARY KEY (group_number, space));
CREATE TABLE remainders (
    group_number INTEGER PRIMARY KEY REFERENCES groups ON DELETE CASCADE, space TEXT NOT NULL,
    views REAL NOT NULL, images INTEGER NOT NULL, vector BLOB NOT NULL);
CREATE TABLE pairings (
    image INTEGER PRIMARY KEY REFERENCES images ON DELETE CASCADE, space TEXT NOT NULL,
    vector BLOB NOT NULL)
"""


class _Format1Contribution(msgspec.Struct):
    space: str
    classes: tuple[format_1.Format1Groups, ...]
    paired_space: str | None = None


def set_tables_aside(db: sqlite3.Connection) -> None:
    for table in _TABLES:
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")


def move_contents(db: sqlite3.Connection) -> None:
    """Fill the tables of format 2, and drop those that were set aside."""
    blobs = dict(db.execute("SELECT name, data FROM old_blobs"))
    salt = _move_memory(db, blobs["memory"]) if "memory" in blobs else b""
    if "head" in blobs:
        # A damaged head is fetched again.
        with contextlib.suppress(msgspec.MsgspecError, ValueError, zlib.error):
            _write(db, "head", format_1.migrated_head(blobs["head"]))
    first_groups = _move_contributions(db)
    db.execute(
        "INSERT INTO images (hash, class, group_number) SELECT hash, class, ? FROM old_images",
        (_UNKNOWN_GROUP,),
    )
    _move_features(db, salt, first_groups)
    for table in _TABLES:
        db.execute(f"DROP TABLE old_{table}")


def _write(db: sqlite3.Connection, name: str, data: bytes) -> None:
    db.execute("INSERT INTO records VALUES (?, ?, ?)", (name, zlib.crc32(data), data))


def _move_memory(db: sqlite3.Connection, data: bytes) -> bytes:
    """Split format 1's one record into those of format 2, and return the salt.

    A reader ignores fields that it lacks.
    """
    with decoding("record"):
        memory = msgspec.msgpack.decode(data, type=dict[str, Any])
    plan, space = memory.pop("plan", None), memory.pop("space", None)
    records = {
        "spending": {"spent": memory.pop("spent", 0), "since": memory.pop("spent_since", 0.0)},
        "fleet": {"plan": plan, "space": space},
        "identity": memory | {"pins": plan and {"method": plan["method"]}},
    }
    for name, record in records.items():
        _write(db, name, msgspec.msgpack.encode(record))
    return bytes(memory["salt"])


def _move_contributions(db: sqlite3.Connection) -> dict[tuple[int, str], int]:
    """Move the contributions, and return the number of each class's first group in each."""
    first_groups: dict[tuple[int, str], int] = {}
    query = "SELECT seq, id, task, message FROM old_contributions ORDER BY seq"
    for number, entry_id, task, data in db.execute(query):
        with decoding("entry"):
            message = msgspec.msgpack.decode(data, type=_Format1Contribution)
        classes = []
        for groups in message.classes:
            numbers = _move_groups(db, message, groups, task)
            first_groups.setdefault((number, name_key(groups.name)), numbers[0])
            classes.append((groups.name, numbers))
        bits = message.classes[0].means.bits
        spaces = {"space": message.space, "paired_space": message.paired_space}
        record = {"type": "contribution", **spaces, "bits": bits, "classes": classes}
        stage = _UNSENT_ENTRY if task is None else _ACKNOWLEDGED_ENTRY
        row = number, entry_id, stage, task, msgspec.msgpack.encode(record)
        db.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", row)
    return first_groups


def _move_groups(
    db: sqlite3.Connection,
    message: _Format1Contribution,
    groups: format_1.Format1Groups,
    task: int | None,
) -> tuple[int, ...]:
    key, delivery = name_key(groups.name), _UNSENT_GROUP if task is None else _STORED_GROUP
    db.execute("INSERT OR IGNORE INTO classes VALUES (?, ?)", (key, groups.name))
    means = {message.space: groups.means.stored().values()}
    if message.paired_space and groups.paired:
        means[message.paired_space] = groups.paired.stored().values()
    numbers = []
    for index, (group_id, images) in enumerate(zip(groups.ids(), groups.counts, strict=True)):
        number = db.execute(
            "INSERT INTO groups (id, class, views, images, space, paired_space, delivery, task) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (group_id, key, images, images, message.space, message.paired_space, delivery, task),
        ).lastrowid
        for space, rows in means.items():
            row = number, space, rows[index].astype("<f4").tobytes()
            db.execute("INSERT INTO means VALUES (?, ?, ?)", row)
        numbers.append(number or 0)
    return tuple(numbers)


def _signature(vector: bytes) -> bytes:
    """Return a vector's signature. Format 2 hashes the signed square roots of the features."""
    values = np.frombuffer(vector, "<f4")[None]
    return similarity_hashes(np.copysign(np.sqrt(np.abs(values)), values)).tobytes()


def _move_features(
    db: sqlite3.Connection, salt: bytes, first_groups: dict[tuple[int, str], int]
) -> None:
    """Turn held features into views.

    Those kept for rounds count as part of their class's groups.
    """
    query = (
        "SELECT id, hash, class, name, contribution, space, paired_space, vector, paired "
        "FROM old_features JOIN old_vectors USING (id) ORDER BY id"
    )
    known: dict[tuple[str, str], list[tuple[int, int]]] = {}
    for row in db.execute(query):
        number, image, key, name, contribution, space, paired_space, vector, paired = row
        group = first_groups[contribution, key] if contribution else None
        # A view takes the number of its first feature. Shared ones were each counted as a view.
        held = [] if group else known.setdefault((key, space), [])
        signature = _signature(vector)
        bits = int.from_bytes(signature)
        distances = (((bits ^ first).bit_count(), view) for view, first in held[-_COMPARED_VIEWS:])
        _, view = min([(_ONE_VIEW_BITS, number), *distances])
        db.execute("INSERT OR IGNORE INTO classes VALUES (?, ?)", (key, name))
        if view == number:
            held.append((view, bits))
            # From the image, so that copies of the folder that migrate apart derive one claim.
            secret = hashlib.sha256(salt + image).digest()[:16]
            db.execute("INSERT INTO origins VALUES (?, ?, 0)", (view, secret))
            db.execute(
                "INSERT INTO views (id, class, space, origin, group_number) VALUES (?, ?, ?, ?, ?)",
                (view, key, space, view, group),
            )
            db.execute("UPDATE views SET signature = ? WHERE id = ?", (signature, view))
        use = _GROUPED if group else _HELD
        db.execute(
            "INSERT INTO sums VALUES (?, ?, ?, ?, ?, ?, 1, 1)",
            (number, view, use, key, space, paired_space),
        )
        db.execute("INSERT INTO vectors VALUES (?, ?, ?)", (number, vector, paired))
        if group is None:
            db.execute(
                "UPDATE images SET sum = ?, origin = ?, group_number = NULL WHERE hash = ?",
                (number, view, image),
            )
