"""The tables of `device.db`, and the migrations that lead to them.

An image's features are in a sum, a sum belongs to a view, a shared view is in a group, and a group
is sent in an entry. A `class` column holds a `name_key`, and `classes` has its spelling. Vectors
are little-endian float32, and records are msgpack.
"""

import sqlite3
from collections.abc import Callable

from fcil_edge.storage import format_1

FORMAT = 3

_FORMAT_2 = """
CREATE TABLE records (name TEXT PRIMARY KEY, checksum INTEGER NOT NULL, data BLOB NOT NULL);
CREATE TABLE classes (class TEXT PRIMARY KEY, name TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE origins (id INTEGER PRIMARY KEY, secret BLOB NOT NULL, uses INTEGER NOT NULL);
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
-- Apart, since SQLite rewrites a whole row to change one column.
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
    vector BLOB NOT NULL);
CREATE TABLE entries (
    number INTEGER PRIMARY KEY, id BLOB NOT NULL, stage INTEGER NOT NULL, task INTEGER,
    record BLOB NOT NULL);
CREATE INDEX entries_by_stage ON entries (stage, task)
"""


_ADDED_IN_FORMAT_3 = """
CREATE TABLE pieces (
    group_number INTEGER PRIMARY KEY REFERENCES groups ON DELETE CASCADE, batch INTEGER,
    batch_views INTEGER, terms BLOB NOT NULL, total BLOB NOT NULL);
CREATE INDEX pieces_by_batch ON pieces (batch)
"""


def _run(db: sqlite3.Connection, script: str) -> None:
    # `executescript` would commit the transaction that is open.
    for statement in script.split(";"):
        db.execute(statement)


def _from_format_1(db: sqlite3.Connection) -> None:
    format_1.set_tables_aside(db)
    _run(db, _FORMAT_2)
    format_1.move_contents(db)


def _from_format_2(db: sqlite3.Connection) -> None:
    _run(db, _ADDED_IN_FORMAT_3)


_MIGRATIONS: dict[int, Callable[[sqlite3.Connection], None]] = {
    1: _from_format_1,
    2: _from_format_2,
}
"""Each takes a database from its format to the next."""


def create(db: sqlite3.Connection) -> None:
    """Lay out a new database, in the caller's transaction."""
    _run(db, _FORMAT_2)
    _run(db, _ADDED_IN_FORMAT_3)
    db.execute(f"PRAGMA user_version = {FORMAT}")


def migrate_once(db: sqlite3.Connection, found: int) -> None:
    """Take a database of the format `found` to the next, in the caller's transaction."""
    _MIGRATIONS[found](db)
    db.execute(f"PRAGMA user_version = {found + 1}")
