"""The app's classes: how it spelled each, and the sharing that its owner chose."""

import sqlite3
from typing import Literal, NamedTuple, TypeAlias, get_args

from fcil_edge.storage.queries import scalar

Sharing: TypeAlias = Literal["private", "blended", "open"]
SHARINGS: tuple[Sharing, ...] = get_args(Sharing)
"""The kinds of sharing, from the strictest."""


class OwnClass(NamedTuple):
    name: str
    sharing: Sharing


def read_all(db: sqlite3.Connection) -> dict[str, OwnClass]:
    """Return all of the app's classes, by key."""
    query = "SELECT class, name, coalesce(sharing, 'blended') FROM classes"
    return {key: OwnClass(name, sharing) for key, name, sharing in db.execute(query)}


def name_of(db: sqlite3.Connection, key: str) -> str:
    return str(scalar(db, "SELECT name FROM classes WHERE class = ?", key))


def chosen_sharing(db: sqlite3.Connection, key: str) -> Sharing | None:
    chosen: Sharing | None = scalar(db, "SELECT sharing FROM classes WHERE class = ?", key)
    return chosen


def sharing_of(db: sqlite3.Connection, key: str) -> Sharing:
    return chosen_sharing(db, key) or "blended"


def add(db: sqlite3.Connection, key: str, name: str) -> None:
    """Add a class, unless it is known. A class keeps the first spelling that it was given."""
    db.execute("INSERT OR IGNORE INTO classes VALUES (?, ?, NULL)", (key, name))


def respell(db: sqlite3.Connection, key: str, name: str) -> None:
    db.execute("UPDATE classes SET name = ? WHERE class = ?", (name, key))


def choose(db: sqlite3.Connection, key: str, sharing: Sharing | None) -> None:
    """Store a class's sharing. A class whose sharing was chosen stays, even with no image."""
    db.execute("UPDATE classes SET sharing = ? WHERE class = ?", (sharing, key))


def drop_unused(db: sqlite3.Connection) -> None:
    db.execute(
        "DELETE FROM classes WHERE sharing IS NULL AND "
        "NOT EXISTS (SELECT 1 FROM parts WHERE class = classes.class)"
    )


def has_images(db: sqlite3.Connection) -> bool:
    """Return whether any class has an image, or an image that was unlearned is still known."""
    return bool(scalar(db, "SELECT 1 FROM parts LIMIT 1"))
