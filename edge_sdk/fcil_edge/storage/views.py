"""Views, and the sums that hold their frames' features."""

import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fcil_edge.storage.queries import column, insert_rows, rows_among, scalar
from fcil_edge.storage.records import UNKNOWN_GROUP, Use, to_blob, to_vector
from fcil_learning.views import COMPARED_VIEWS, View
from fcil_proto.arrays import Floats

_SUM_COLUMNS = "id, view, use, class, space, paired_space, frames, traced, vector, paired"


@dataclass(eq=False)
class FrameSum:
    """The mean raw features of some of a view's frames: usually of one.

    `traced` of the `frames` have a row in `images`. During an upgrade, `paired` is their mean
    under the other extractor.
    """

    id: int
    view: int
    use: int
    key: str
    space: str
    paired_space: str | None
    frames: int
    traced: int
    vector: Floats
    paired: Floats | None


class HeldClass(NamedTuple):
    """The held views of one class that can be grouped together."""

    space: str
    paired_space: str | None
    key: str
    views: int


def latest(db: sqlite3.Connection, key: str, space: str) -> list[View]:
    """Those that a new frame is compared with, oldest first."""
    query = "SELECT id, signature FROM views WHERE class = ? AND space = ? ORDER BY id DESC LIMIT ?"
    return list(map(View._make, db.execute(query, (key, space, COMPARED_VIEWS))))[::-1]


def next_view(db: sqlite3.Connection) -> int:
    return int(scalar(db, "SELECT max(id) FROM views") or 0) + 1


def last_sum(db: sqlite3.Connection) -> int:
    """Ids of sums are never used again, so later ones are all above this."""
    return int(scalar(db, "SELECT seq FROM sqlite_sequence WHERE name = 'sums'") or 0)


def add(
    db: sqlite3.Connection, rows: Iterable[tuple[int, str, str, int, str | None, bytes]]
) -> None:
    """Each is (id, class, space, origin, guess, signature)."""
    insert_rows(
        db, "INSERT INTO views (id, class, space, origin, guess, signature) VALUES {}", rows
    )


def set_signatures(
    db: sqlite3.Connection, space: str, changed: Iterable[tuple[int, bytes]]
) -> None:
    """Each is (view, signature)."""
    query = "UPDATE views SET space = ?, signature = ? WHERE id = ?"
    db.executemany(query, ((space, signature, view) for view, signature in changed))


def of_subject(db: sqlite3.Connection, key: str, subject: str) -> int | None:
    query = "SELECT view FROM subjects WHERE class = ? AND subject = ?"
    view: int | None = scalar(db, query, key, subject)
    return view


def set_subjects(db: sqlite3.Connection, rows: Iterable[tuple[str, str, int]]) -> None:
    """Each is (class, subject, view)."""
    db.executemany("INSERT OR IGNORE INTO subjects VALUES (?, ?, ?)", rows)


def origins_and_groups(
    db: sqlite3.Connection, views: Iterable[int]
) -> dict[int, tuple[int, int | None]]:
    query = "SELECT id, origin, group_number FROM views WHERE id IN ({})"
    return {view: (origin, group) for view, origin, group in rows_among(db, query, views)}


def guesses(db: sqlite3.Connection, views: Iterable[int]) -> dict[int, str | None]:
    """What the fleet's head took each for, before it was learned."""
    return dict(rows_among(db, "SELECT id, guess FROM views WHERE id IN ({})", views))


def reveal(db: sqlite3.Connection, views: Iterable[int]) -> None:
    """Have the device's own head read their frames again, whatever became of their groups."""
    rows_among(db, "UPDATE views SET is_hidden = 0 WHERE is_hidden AND id IN ({})", views)


def bar(db: sqlite3.Connection, views: Sequence[int]) -> None:
    """These may never be shared, so their held frames stay on the device."""
    query = "UPDATE views SET group_number = ? WHERE group_number IS NULL AND id IN ({})"
    rows_among(db, query, views, UNKNOWN_GROUP)
    query = "UPDATE sums SET use = ? WHERE use = ? AND view IN ({})"
    rows_among(db, query, views, Use.LOCAL, Use.HELD)


def drop_if_empty(db: sqlite3.Connection, views: Iterable[int]) -> None:
    """A view that has been in a group stays, so that frames like it are never shared."""
    query = (
        "DELETE FROM views WHERE (group_number IS NULL OR group_number = ?) AND "
        "NOT EXISTS (SELECT 1 FROM sums WHERE view = views.id) AND id IN ({})"
    )
    rows_among(db, query, views, UNKNOWN_GROUP)


def forget_class(db: sqlite3.Connection, key: str) -> None:
    emptied = column(db, "SELECT DISTINCT view FROM sums WHERE class = ?", key)
    db.execute("DELETE FROM sums WHERE class = ?", (key,))
    drop_if_empty(db, emptied)


# Sums


def sums_of(db: sqlite3.Connection, views: Iterable[int]) -> list[FrameSum]:
    query = f"SELECT {_SUM_COLUMNS} FROM sums JOIN vectors ON sum = id WHERE view IN ({{}})"
    return [_frame_sum(row) for row in rows_among(db, query, views)]


def sums_numbered(db: sqlite3.Connection, ids: Iterable[int]) -> list[FrameSum]:
    query = f"SELECT {_SUM_COLUMNS} FROM sums JOIN vectors ON sum = id WHERE id IN ({{}})"
    return [_frame_sum(row) for row in rows_among(db, query, ids)]


def _frame_sum(row: tuple[int, int, int, str, str, str, int, int, bytes, bytes]) -> FrameSum:
    vector, paired = row[8:]
    return FrameSum(*row[:8], to_vector(vector), to_vector(paired) if paired else None)


def save_sums(db: sqlite3.Connection, sums: Sequence[FrameSum]) -> None:
    insert_rows(
        db,
        "REPLACE INTO sums VALUES {}",
        ((s.id, s.view, s.use, s.key, s.space, s.paired_space, s.frames, s.traced) for s in sums),
    )
    insert_rows(
        db,
        "REPLACE INTO vectors VALUES {}",
        ((s.id, to_blob(s.vector), None if s.paired is None else to_blob(s.paired)) for s in sums),
    )


def delete_sums(db: sqlite3.Connection, ids: Iterable[int]) -> None:
    rows_among(db, "DELETE FROM sums WHERE id IN ({})", ids)


def vectors_in(db: sqlite3.Connection, space: str, ids: Iterable[int]) -> dict[int, bytes]:
    """Of sums that have a vector in `space`, as either their first or their paired one."""
    query = (
        "SELECT id, CASE space WHEN ? THEN vector ELSE paired END "
        "FROM sums JOIN vectors ON sum = id WHERE id IN ({})"
    )
    return dict(rows_among(db, query, ids, space))


def values_in_sum(db: sqlite3.Connection, space: str, paired_space: str | None) -> int:
    """How many numbers a sum of these spaces has. There must be one."""
    query = (
        "SELECT length(vector) + coalesce(length(paired), 0) FROM sums JOIN vectors ON sum = id "
        "WHERE space = ? AND paired_space IS ? LIMIT 1"
    )
    return int(scalar(db, query, space, paired_space)) // 4


def sums_to_translate(db: sqlite3.Connection, source: str, target: str) -> list[int]:
    query = "SELECT id FROM sums WHERE space = ? AND paired_space IS NOT ? AND use != ?"
    return column(db, query, source, target, Use.GROUPED)


def held_classes(db: sqlite3.Connection, last: int | None = None) -> list[HeldClass]:
    """The one that has waited longest comes first. Sums after `last` are not counted."""
    query = (
        "SELECT space, paired_space, class, count(DISTINCT view) FROM sums WHERE use = ? AND "
        "id <= coalesce(?, id) GROUP BY space, paired_space, class ORDER BY min(id)"
    )
    return [HeldClass(*row) for row in db.execute(query, (Use.HELD, last))]


def held_sums(db: sqlite3.Connection, held: HeldClass) -> list[tuple[int, int, int]]:
    """(id, view, frames) of each, oldest first."""
    query = (
        "SELECT sums.id, view, frames FROM views JOIN sums ON view = views.id WHERE "
        "views.class = ? AND group_number IS NULL AND use = ? AND sums.space = ? AND "
        "paired_space IS ? ORDER BY sums.id"
    )
    return db.execute(query, (held.key, Use.HELD, held.space, held.paired_space)).fetchall()
