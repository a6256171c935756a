"""The tables of `device.db`, and the migrations that lead to them.

A `class` column holds the `name_key` of a label as the app gave it, never as the fleet renamed it.
The module of each table's name says what its rows mean.
docs/explanation/architecture.md tells how the tables fit together.
"""

import contextlib
import sqlite3
from collections.abc import Callable

from fcil_edge.storage import counts, format_1, format_3

FORMAT = 4

_RECORD = """
CREATE TABLE classes (class TEXT PRIMARY KEY, name TEXT NOT NULL, sharing TEXT) WITHOUT ROWID;
CREATE TABLE additions (id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL NOT NULL);
CREATE TABLE images (
    id INTEGER PRIMARY KEY, hash BLOB NOT NULL UNIQUE, part INTEGER NOT NULL, origin INTEGER,
    subject TEXT, is_spent INTEGER NOT NULL);
CREATE INDEX images_by_part ON images (part);
CREATE INDEX images_by_subject ON images (subject) WHERE subject IS NOT NULL;
CREATE TABLE parts (
    id INTEGER PRIMARY KEY AUTOINCREMENT, class TEXT, use INTEGER NOT NULL,
    addition INTEGER NOT NULL, scene INTEGER, view INTEGER, frames INTEGER NOT NULL,
    traced INTEGER NOT NULL, group_number INTEGER, weight REAL, pool INTEGER);
CREATE INDEX parts_by_class ON parts (class, use, addition, scene);
CREATE INDEX parts_by_scene ON parts (scene, use, view, addition);
CREATE INDEX unpooled_parts ON parts (class, scene) WHERE pool IS NULL;
CREATE INDEX parts_by_group ON parts (group_number) WHERE group_number IS NOT NULL;
CREATE TABLE views (
    id INTEGER NOT NULL, space TEXT NOT NULL, class TEXT NOT NULL, scene INTEGER,
    is_spent INTEGER NOT NULL, guess TEXT, signature BLOB NOT NULL, PRIMARY KEY (id, space));
CREATE INDEX views_by_class ON views (class, space, id) WHERE length(signature) > 32;
CREATE INDEX short_views ON views (class, space, id) WHERE length(signature) = 32;
CREATE INDEX equal_views ON views (substr(signature, 1, 8)) WHERE space GLOB 'vectors:*';
CREATE INDEX views_by_scene ON views (scene, is_spent);
CREATE TABLE vectors (
    kind INTEGER NOT NULL, owner INTEGER NOT NULL, space TEXT NOT NULL, vector BLOB NOT NULL,
    PRIMARY KEY (kind, owner, space));
CREATE TABLE counts (
    counted INTEGER, item INTEGER, class TEXT, images INTEGER, views INTEGER, scenes INTEGER,
    PRIMARY KEY (counted, item, class)) WITHOUT ROWID
"""
_SHARING = """
CREATE TABLE groups (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id BLOB NOT NULL, views INTEGER NOT NULL,
    images INTEGER NOT NULL, is_open INTEGER NOT NULL, space TEXT NOT NULL, guesses BLOB,
    piece BLOB, has_features INTEGER NOT NULL, wanted TEXT, told TEXT, state INTEGER NOT NULL,
    revision INTEGER NOT NULL, task INTEGER, former_class TEXT, is_away INTEGER NOT NULL);
CREATE INDEX groups_by_id ON groups (id);
CREATE INDEX sampled_groups ON groups (wanted, (number * 2654435761 & 4294967295));
CREATE INDEX groups_by_state ON groups (state, task);
CREATE INDEX changed_groups ON groups (state) WHERE wanted IS NOT told;
CREATE INDEX groups_with_features ON groups (number) WHERE has_features;
CREATE INDEX groups_taken_back ON groups (former_class) WHERE former_class IS NOT NULL;
CREATE TABLE verdicts (
    group_number INTEGER PRIMARY KEY, reason TEXT NOT NULL DEFAULT '',
    detail TEXT NOT NULL DEFAULT '', last_part INTEGER, batch INTEGER, batch_views INTEGER);
CREATE INDEX verdicts_by_reason ON verdicts (reason);
CREATE INDEX verdicts_by_batch ON verdicts (batch, reason)
"""
_UNCHANGED_SINCE_FORMAT_2 = """
CREATE TABLE records (name TEXT PRIMARY KEY, checksum INTEGER NOT NULL, data BLOB NOT NULL);
CREATE TABLE origins (id INTEGER PRIMARY KEY, secret BLOB NOT NULL, uses INTEGER NOT NULL);
CREATE TABLE entries (
    number INTEGER PRIMARY KEY, id BLOB NOT NULL, stage INTEGER NOT NULL, task INTEGER,
    record BLOB NOT NULL);
CREATE INDEX entries_by_stage ON entries (stage, task)
"""


def _run(db: sqlite3.Connection, script: str) -> None:
    # `executescript` would commit the transaction that is open.
    for statement in script.split(";"):
        db.execute(statement)


def _lay_out_format_4(db: sqlite3.Connection) -> None:
    _run(db, _RECORD)
    _run(db, _SHARING)


def _from_format_1(db: sqlite3.Connection) -> None:
    format_1.set_tables_aside(db)
    _run(db, _UNCHANGED_SINCE_FORMAT_2)
    _run(db, format_1.TABLES_OF_FORMAT_2)
    format_1.move_contents(db)


def _from_format_2(db: sqlite3.Connection) -> None:
    db.execute("CREATE TABLE pieces (group_number INTEGER, batch, batch_views, terms, total)")


def _from_format_3(db: sqlite3.Connection) -> None:
    format_3.set_tables_aside(db)
    _lay_out_format_4(db)
    counts.keep(db)
    format_3.move_contents(db)


_MIGRATIONS: dict[int, Callable[[sqlite3.Connection], None]] = {
    1: _from_format_1,
    2: _from_format_2,
    3: _from_format_3,
}
"""The migrations, each of which takes a database from its format to the next."""


def create(db: sqlite3.Connection) -> None:
    """Lay out a new database, in the caller's transaction."""
    _run(db, _UNCHANGED_SINCE_FORMAT_2)
    _lay_out_format_4(db)
    db.execute(f"PRAGMA user_version = {FORMAT}")


def migrate_once(db: sqlite3.Connection, found: int) -> None:
    """Take a database of the format `found` to the next, in the caller's transaction."""
    _MIGRATIONS[found](db)
    db.execute(f"PRAGMA user_version = {found + 1}")


def damage_in(db: sqlite3.Connection) -> str | None:
    """Read the whole file, and return what SQLite finds wrong, or that its tables are not these.

    The result is None for a sound file.
    """
    (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok" or db.execute("PRAGMA user_version").fetchone() != (FORMAT,):
        return None if verdict == "ok" else str(verdict)
    query = "SELECT CAST(sql AS BLOB) FROM sqlite_master"
    with contextlib.closing(sqlite3.connect(":memory:")) as new:
        create(new)
        is_whole = set(new.execute(query)) <= set(db.execute(query))
    return None if is_whole else "its tables are not as they were made"
