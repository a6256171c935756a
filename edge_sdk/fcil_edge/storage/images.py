"""The images that a device has learned, by their hashes.

An image that has been in a group keeps its row for good, so that it never enters another.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fcil_edge.storage import vectors
from fcil_edge.storage.parts import ViewPart
from fcil_edge.storage.queries import insert_rows, rows_among, scalar
from fcil_edge.storage.records import Use
from fcil_edge.storage.vectors import Owner


class KnownImage(NamedTuple):
    id: int
    hash: bytes
    origin: int | None
    """The source of the image's claim: see `entries.take_claims`."""
    subject: str | None
    is_spent: bool
    """Whether the image was shared in a group unknown here: in format 1, or by a folder's copy."""
    part: ViewPart

    @property
    def key(self) -> str | None:
        """The key of the image's class, or None if the image was unlearned."""
        return self.part.key

    @property
    def is_awaited(self) -> bool:
        """Whether the image is in a withdrawn group, and has not been given again since."""
        return self.part.pool is not None and self.part.use in (Use.LOCAL, Use.REST)

    @property
    def is_untraced(self) -> bool:
        """Whether the image is in a group of format 1, which did not record its images."""
        return self.part.use == Use.GROUPED and self.part.group is None


def find(db: sqlite3.Connection, hashes: Iterable[bytes]) -> dict[bytes, KnownImage]:
    query = (
        "SELECT images.id, hash, origin, subject, is_spent, parts.* FROM images "
        "CROSS JOIN parts ON parts.id = part WHERE hash IN ({})"
    )
    rows = rows_among(db, query, hashes)
    return {row[1]: KnownImage._make((*row[:5], ViewPart._make(row[5:]))) for row in rows}


def add(
    db: sqlite3.Connection, rows: Iterable[tuple[bytes, int, int | None, str | None, bool]]
) -> None:
    """Store images, each given as (hash, part, origin, subject, is_spent)."""
    insert_rows(db, "INSERT INTO images (hash, part, origin, subject, is_spent) VALUES {}", rows)


def delete(db: sqlite3.Connection, image: int) -> None:
    db.execute("DELETE FROM images WHERE id = ?", (image,))
    vectors.delete(db, Owner.IMAGE, [image])


def in_parts(db: sqlite3.Connection, parts: Iterable[int]) -> list[tuple[int, int, bytes, int]]:
    """Return (part, id, hash, origin) for each image of these parts."""
    return rows_among(db, "SELECT part, id, hash, origin FROM images WHERE part IN ({})", parts)


def origin_in(db: sqlite3.Connection, part: int) -> int | None:
    origin: int | None = scalar(db, "SELECT origin FROM images WHERE part = ?", part)
    return origin


def subjects_in(db: sqlite3.Connection, parts: Iterable[int]) -> list[tuple[int, str]]:
    """Return the distinct pairs (part, subject) of these parts' images."""
    query = "SELECT DISTINCT part, subject FROM images WHERE +subject NOTNULL AND part IN ({})"
    return rows_among(db, query, parts)


def is_subject_shared(db: sqlite3.Connection, subject: str) -> bool:
    """Return whether an image of the subject, in any class, has been in a group."""
    query = (
        "SELECT 1 FROM images CROSS JOIN parts ON parts.id = part "
        "WHERE subject = ? AND (is_spent OR +group_number NOTNULL) LIMIT 1"
    )
    return bool(scalar(db, query, subject))


def place_of_subject(db: sqlite3.Connection, key: str, subject: str) -> tuple[int | None, ...]:
    """Return the subject's scene in the class, and one of its views.

    Both are None if it has none.
    """
    query = (
        "SELECT scene, view FROM images CROSS JOIN parts ON parts.id = part "
        "WHERE subject = ? AND class = ? ORDER BY images.id DESC LIMIT 1"
    )
    return tuple(db.execute(query, (subject, key)).fetchone() or (None, None))


def move(db: sqlite3.Connection, old_part: int, part: int) -> None:
    db.execute("UPDATE images SET part = ? WHERE part = ?", (part, old_part))


def forget(db: sqlite3.Connection, some: Sequence[ViewPart]) -> Counter[int]:
    """Keep only the hashes that have been in a group. Returns how many each part still has."""
    ids = [part.id for part in some]
    vectors.delete(db, Owner.IMAGE, [image for _, image, _, _ in in_parts(db, ids)])
    ungrouped = (part.id for part in some if part.group is None)
    rows_among(db, "DELETE FROM images WHERE NOT is_spent AND part IN ({})", ungrouped)
    rows_among(db, "UPDATE images SET subject = NULL WHERE part IN ({})", ids)
    return Counter(part for part, *_ in in_parts(db, ids))


def spend_held(db: sqlite3.Connection, origins: Iterable[int]) -> set[int]:
    """Mark the held images of these origins as shared by a copy of the folder.

    Return their views.
    """
    query = (
        "SELECT images.id, view FROM parts CROSS JOIN images ON part = parts.id "
        "WHERE use = ? AND origin IN ({})"
    )
    found = rows_among(db, query, origins, Use.HELD)
    rows_among(db, "UPDATE images SET is_spent = 1 WHERE id IN ({})", (image for image, _ in found))
    return {view for _, view in found}
