"""The images that a device has learned, by their hashes, and the spelling of their classes."""

import secrets
import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

from fcil_edge.storage import views
from fcil_edge.storage.queries import insert_rows, rows_among, scalar
from fcil_edge.storage.records import UNKNOWN_GROUP, Use


class KnownImage(NamedTuple):
    """An image's row, with what its sum, its view and its group say of it."""

    id: int
    hash: bytes
    key: str | None
    """None if it was unlearned. Its row stays only if it has been in a group."""
    origin: int | None
    subject: str | None
    group: int | None
    weight: float | None
    """Its share of a view, in its group's mean."""
    sum: int | None
    """None once its features are deleted."""
    use: int | None
    space: str | None
    view_group: int | None
    is_withdrawn: bool | None

    @property
    def has_own_features(self) -> bool:
        """Whether the device's head reads it from a sum, and not from its group's mean."""
        return self.sum is not None and self.use != Use.GROUPED

    @property
    def is_untraced(self) -> bool:
        """Whether it is in a group of format 1, which did not record its images."""
        return self.group == UNKNOWN_GROUP and self.key is not None and self.sum is None

    @property
    def is_shared(self) -> bool:
        """Whether it is in a group that stands."""
        return self.is_untraced or (bool(self.group) and not self.is_withdrawn)

    @property
    def is_spent(self) -> bool:
        """Whether it, or a frame of its view, has been in a group, so that it can join no other."""
        return self.group is not None or self.view_group is not None


def find(db: sqlite3.Connection, hashes: Iterable[bytes]) -> dict[bytes, KnownImage]:
    query = (
        "SELECT images.id, hash, images.class, images.origin, subject, images.group_number, "
        "weight, sums.id, use, sums.space, views.group_number, is_withdrawn FROM images "
        "LEFT JOIN sums ON sums.id = images.sum LEFT JOIN views ON views.id = sums.view "
        "LEFT JOIN groups ON groups.number = images.group_number WHERE hash IN ({})"
    )
    return {row[1]: KnownImage(*row) for row in rows_among(db, query, hashes)}


def put(db: sqlite3.Connection, rows: Iterable[tuple[bytes, str, int, int, str | None]]) -> None:
    """Each is (hash, class, sum, origin, subject). A known image keeps its group."""
    insert_rows(
        db,
        "INSERT INTO images (hash, class, sum, origin, subject) VALUES {} "
        "ON CONFLICT (hash) DO UPDATE SET class = excluded.class, sum = excluded.sum, "
        "origin = excluded.origin, subject = excluded.subject",
        rows,
    )


def in_sums(db: sqlite3.Connection, sums: Iterable[int]) -> list[tuple[int, bytes, int]]:
    """(sum, hash, origin) of each of their images."""
    return rows_among(db, "SELECT sum, hash, origin FROM images WHERE sum IN ({})", sums)


def forget(db: sqlite3.Connection, image: KnownImage) -> None:
    if image.group is None:
        db.execute("DELETE FROM images WHERE id = ?", (image.id,))
    else:
        db.execute("UPDATE images SET class = NULL, sum = NULL WHERE id = ?", (image.id,))


def forget_class(db: sqlite3.Connection, key: str) -> int:
    """Returns how many images it had."""
    deleted = db.execute("DELETE FROM images WHERE class = ? AND group_number IS NULL", (key,))
    kept = db.execute("UPDATE images SET class = NULL, sum = NULL WHERE class = ?", (key,))
    return deleted.rowcount + kept.rowcount


def new_origin(db: sqlite3.Connection) -> int:
    """Images that are stored together have one origin, from which their claims are derived."""
    query = "INSERT INTO origins VALUES (NULL, ?, 0)"
    return db.execute(query, (secrets.token_bytes(16),)).lastrowid or 0


def origins_in_groups(db: sqlite3.Connection, numbers: Iterable[int]) -> dict[int, set[int]]:
    """By group: the origins of its images."""
    query = "SELECT DISTINCT group_number, origin FROM images WHERE group_number IN ({})"
    found: dict[int, set[int]] = {}
    for number, origin in rows_among(db, query, numbers):
        found.setdefault(number, set()).add(origin)
    return found


def mark_shared_elsewhere(db: sqlite3.Connection, origins: Iterable[int]) -> None:
    """A copy of the folder has shared the held images of these origins, so this one never may."""
    query = (
        "SELECT images.id, view FROM sums JOIN images ON sum = sums.id "
        "WHERE use = ? AND origin IN ({})"
    )
    found = rows_among(db, query, origins, Use.HELD)
    query = "UPDATE images SET group_number = ? WHERE id IN ({})"
    rows_among(db, query, (image for image, _ in found), UNKNOWN_GROUP)
    views.bar(db, list({view for _, view in found}))


def last_origin(db: sqlite3.Connection) -> int:
    return int(scalar(db, "SELECT max(id) FROM origins") or 0)


def name_class(db: sqlite3.Connection, key: str, name: str) -> None:
    """A class keeps the first spelling that it was given."""
    db.execute("INSERT OR IGNORE INTO classes VALUES (?, ?)", (key, name))


def class_name(db: sqlite3.Connection, key: str) -> str:
    return str(scalar(db, "SELECT name FROM classes WHERE class = ?", key))


def class_names(db: sqlite3.Connection) -> dict[str, str]:
    """By key."""
    return dict(db.execute("SELECT class, name FROM classes"))


def drop_unused_names(db: sqlite3.Connection) -> None:
    db.execute(
        "DELETE FROM classes WHERE class NOT IN (SELECT class FROM sums) "
        "AND class NOT IN (SELECT class FROM groups)"
    )


def rename_class(db: sqlite3.Connection, old: str, key: str, name: str) -> None:
    """Move all that has the key `old` into the class `key`, which is now spelled `name`."""
    db.execute("DELETE FROM classes WHERE class = ?", (old,))
    db.execute("REPLACE INTO classes VALUES (?, ?)", (key, name))
    for table in "images", "sums", "views", "subjects", "groups":
        db.execute(f"UPDATE OR REPLACE {table} SET class = ? WHERE class = ?", (key, old))
    db.execute("UPDATE groups SET former_class = ? WHERE former_class = ?", (key, old))
