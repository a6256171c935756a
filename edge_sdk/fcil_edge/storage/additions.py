"""Additions: what one call of `learn` first brought. Only the latest are kept."""

import sqlite3

from fcil_edge.storage.counts import Counted
from fcil_edge.storage.queries import scalar
from fcil_edge.storage.records import Use

KEPT_ADDITIONS = 1000
NO_ADDITION = 0
"""The number for no addition, which is older than any.

Images have it if they were unlearned, or learned before format 4.
"""


def add(db: sqlite3.Connection, now: float) -> int:
    number = db.execute("INSERT INTO additions VALUES (NULL, ?)", (now,)).lastrowid or 0
    expired = number - KEPT_ADDITIONS
    db.execute("DELETE FROM additions WHERE id <= ?", (expired,))
    db.execute("DELETE FROM counts WHERE counted = ? AND item <= ?", (Counted.ADDITION, expired))
    return number


def oldest(db: sqlite3.Connection) -> int:
    """Return the oldest kept addition's number. Parts with a lower one are of no kept addition."""
    return int(scalar(db, "SELECT min(id) FROM additions") or NO_ADDITION + 1)


def is_kept(db: sqlite3.Connection, number: int) -> bool:
    return bool(scalar(db, "SELECT 1 FROM additions WHERE id = ?", number))


def with_images(db: sqlite3.Connection) -> list[tuple[int, float, str, int]]:
    """Return (addition, time, class, images) rows, newest first, and then by the most images."""
    query = (
        "SELECT id, time, class, images FROM additions JOIN counts ON counted = ? AND item = id "
        "ORDER BY id DESC, images DESC, class"
    )
    return db.execute(query, (Counted.ADDITION,)).fetchall()


def others_in_groups(db: sqlite3.Connection) -> list[tuple[int, int, int, bool]]:
    """Return (addition, group, its other images, whether it is a piece) for groups that stand."""
    query = (
        "SELECT addition, number, groups.images - sum(frames), piece IS NOT NULL FROM counts "
        "CROSS JOIN parts ON parts.class = counts.class AND use = ? AND addition = item "
        "CROSS JOIN groups ON number = group_number WHERE counted = ? GROUP BY addition, number"
    )
    return db.execute(query, (Use.GROUPED, Counted.ADDITION)).fetchall()
