"""The groups that a device has made: their means, their images and what became of them."""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from fcil_edge.storage import pairings
from fcil_edge.storage.queries import column, rows_among, scalar
from fcil_edge.storage.records import NO_ROOM, Delivery, Use, to_blob, to_rows, to_vector
from fcil_proto.arrays import Floats


class Group(NamedTuple):
    number: int
    id: bytes
    key: str
    views: int
    images: int
    space: str
    paired_space: str | None
    packed_guesses: bytes | None
    delivery: int
    task: int | None
    """The task of its last acknowledged entry, or None while one is under way."""
    offers: int
    """How often the fleet has had no room for it."""
    revision: int
    is_withdrawn: bool
    is_changed: bool
    """Whether it has changed since the last entry that named it."""
    former_class: str | None
    """The class in which the device's head has it, if it was taken back since."""
    later_space: str | None
    """The space in which it was paired after it had been made."""
    left_out: str
    detail: str

    @property
    def guesses(self) -> dict[str, int]:
        """How many of its views the fleet's head took for each class."""
        packed = self.packed_guesses
        return msgspec.msgpack.decode(packed, type=dict[str, int]) if packed else {}


class NewGroup(NamedTuple):
    id: bytes
    views: Sequence[int]
    weights: Mapping[int, float]
    """By sum: each of its images' share of their view."""
    images: int
    guesses: Mapping[str, int]
    means: Mapping[str, Floats]
    """By space."""


class Remainder(NamedTuple):
    """What stands for a group in the device's own head, in place of its mean."""

    space: str
    views: float
    images: int
    mean: Floats


def add(
    db: sqlite3.Connection, key: str, space: str, paired_space: str | None, made: Sequence[NewGroup]
) -> tuple[int, ...]:
    """Store groups of one class, after which their views are in no other. Returns their numbers."""
    numbers = []
    for group in made:
        guesses = msgspec.msgpack.encode(group.guesses) if group.guesses else None
        counts = len(group.views), group.images
        inserted = db.execute(
            "INSERT INTO groups (id, class, views, images, space, paired_space, guesses, delivery) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (group.id, key, *counts, space, paired_space, guesses, Delivery.UNSENT),
        )
        numbers.append(inserted.lastrowid or 0)
    numbered = list(zip(numbers, made, strict=True))
    db.executemany(
        "INSERT INTO means VALUES (?, ?, ?)",
        ((n, name, to_blob(mean)) for n, group in numbered for name, mean in group.means.items()),
    )
    members = [(number, view) for number, group in numbered for view in group.views]
    db.executemany("UPDATE views SET group_number = ? WHERE id = ?", members)
    # Frames of these views that are in another space are not in the mean.
    query = (
        "UPDATE sums SET use = CASE WHEN space = ? AND paired_space IS ? THEN ? ELSE ? END "
        "WHERE use = ? AND view IN ({})"
    )
    uses = Use.GROUPED, Use.LOCAL, Use.HELD
    rows_among(db, query, (view for _, view in members), space, paired_space, *uses)
    db.executemany(
        "UPDATE images SET group_number = ?, weight = ? WHERE sum = ?",
        ((n, weight, sum_id) for n, group in numbered for sum_id, weight in group.weights.items()),
    )
    return tuple(numbers)


def dissolve(db: sqlite3.Connection, number: int) -> None:
    """Undo `add`, for a group whose mean has not left the device."""
    members = "SELECT id FROM views WHERE group_number = ?"
    query = f"UPDATE sums SET use = ? WHERE use = ? AND view IN ({members})"
    db.execute(query, (Use.HELD, Use.GROUPED, number))
    for table in "views", "images":
        db.execute(f"UPDATE {table} SET group_number = NULL WHERE group_number = ?", (number,))
    db.execute("DELETE FROM groups WHERE number = ?", (number,))


def numbered(db: sqlite3.Connection, numbers: Sequence[int]) -> list[Group]:
    found = {r[0]: r for r in rows_among(db, "SELECT * FROM groups WHERE number IN ({})", numbers)}
    return [Group(*found[number]) for number in numbers]


def where(db: sqlite3.Connection, condition: str, *arguments: object) -> list[Group]:
    query = f"SELECT * FROM groups WHERE {condition} ORDER BY number"
    return list(map(Group._make, db.execute(query, arguments)))


def means(db: sqlite3.Connection, numbers: Sequence[int], space: str) -> Floats:
    """[G, D], of transformed features."""
    query = "SELECT group_number, vector FROM means WHERE space = ? AND group_number IN ({})"
    found = dict(rows_among(db, query, numbers, space))
    return to_rows(found[number] for number in numbers)


def mean_in(db: sqlite3.Connection, number: int, space: str) -> Floats | None:
    query = "SELECT vector FROM means WHERE group_number = ? AND space = ?"
    blob = scalar(db, query, number, space)
    return to_vector(blob) if blob else None


def pair(db: sqlite3.Connection, number: int, space: str, mean: Floats) -> None:
    db.execute("INSERT INTO means VALUES (?, ?, ?)", (number, space, to_blob(mean)))
    query = "UPDATE groups SET later_space = ?, is_changed = 1 WHERE number = ?"
    db.execute(query, (space, number))


def remainder(db: sqlite3.Connection, number: int) -> Remainder | None:
    query = "SELECT space, views, images, vector FROM remainders WHERE group_number = ?"
    row = db.execute(query, (number,)).fetchone()
    return Remainder(row[0], row[1], row[2], to_vector(row[3])) if row else None


def set_remainder(db: sqlite3.Connection, number: int, rest: Remainder | None) -> None:
    if rest is None:
        db.execute("DELETE FROM remainders WHERE group_number = ?", (number,))
    else:
        row = number, rest.space, rest.views, rest.images, to_blob(rest.mean)
        db.execute("REPLACE INTO remainders VALUES (?, ?, ?, ?, ?)", row)


def withdraw(db: sqlite3.Connection, number: int, head_tasks: int) -> None:
    """`head_tasks` are those of the device's head, which may still hold the group."""
    db.execute(
        "UPDATE groups SET is_withdrawn = 1, is_changed = 1, former_class = CASE "
        "WHEN NOT is_changed AND delivery = ? AND task < ? AND left_out = '' THEN class "
        "ELSE former_class END WHERE number = ? AND NOT is_withdrawn",
        (Delivery.STORED, head_tasks, number),
    )
    pairings.delete(db, number)


def forget_former_classes(db: sqlite3.Connection, head_tasks: int) -> None:
    """Of groups whose last change is in the device's head."""
    db.execute(
        "UPDATE groups SET former_class = NULL "
        "WHERE former_class IS NOT NULL AND NOT is_changed AND task < ?",
        (head_tasks,),
    )


def relearned_sums(db: sqlite3.Connection, number: int) -> list[tuple[int, int, str]]:
    """(id, view, class) of the sum of each image of a withdrawn group that was learned again."""
    query = (
        "SELECT sums.id, view, sums.class FROM images JOIN sums ON sums.id = sum "
        "WHERE group_number = ? AND use = ?"
    )
    return db.execute(query, (number, Use.RELEARNED)).fetchall()


def bring_back(db: sqlite3.Connection, number: int, key: str) -> None:
    """A withdrawn group stands again, in the class `key`."""
    query = "UPDATE groups SET is_withdrawn = 0, is_changed = 1, class = ? WHERE number = ?"
    db.execute(query, (key, number))
    set_remainder(db, number, None)
    members = "SELECT id FROM views WHERE group_number = ?"
    db.execute(f"UPDATE OR REPLACE subjects SET class = ? WHERE view IN ({members})", (key, number))
    query = f"UPDATE sums SET class = ? WHERE use = ? AND view IN ({members})"
    db.execute(query, (key, Use.GROUPED, number))
    db.execute("UPDATE views SET class = ? WHERE group_number = ?", (key, number))


def verdicts(db: sqlite3.Connection) -> list[tuple[int, bytes, str, str]]:
    """(number, id, reason, detail) of each group. The reason is empty unless it is left out."""
    return db.execute("SELECT number, id, left_out, detail FROM groups").fetchall()


def leave_out(db: sqlite3.Connection, number: int, reason: str, detail: str) -> None:
    query = "UPDATE groups SET left_out = ?, detail = ? WHERE number = ?"
    db.execute(query, (reason, detail, number))


def hide_views(db: sqlite3.Connection, number: int, is_hidden: bool) -> None:
    """Whether the device's own head leaves out the frames that repeat the group's views."""
    db.execute("UPDATE views SET is_hidden = ? WHERE group_number = ?", (is_hidden, number))


def set_delivery(
    db: sqlite3.Connection, numbers: Iterable[int], delivery: Delivery, task: int | None = None
) -> None:
    query = "UPDATE groups SET delivery = ?, task = ? WHERE number IN ({})"
    rows_among(db, query, numbers, delivery, task)


def mark_changed(db: sqlite3.Connection, numbers: Iterable[int]) -> None:
    """An amendment is to tell the fleet what these are now."""
    rows_among(db, "UPDATE groups SET is_changed = 1 WHERE number IN ({})", numbers)


def begin_revision(db: sqlite3.Connection, numbers: Iterable[int]) -> None:
    """An amendment is about to tell the fleet what these are now."""
    query = (
        "UPDATE groups SET is_changed = 0, revision = revision + 1, task = NULL "
        "WHERE number IN ({})"
    )
    rows_among(db, query, numbers)


def mark_without_room(db: sqlite3.Connection, numbers: Iterable[int], detail: str) -> None:
    query = "UPDATE groups SET left_out = ?, detail = ?, offers = offers + 1 WHERE number IN ({})"
    rows_among(db, query, numbers, NO_ROOM, detail)


def mark_accepted(db: sqlite3.Connection, numbers: Sequence[int], task: int) -> None:
    set_delivery(db, numbers, Delivery.STORED, task)
    query = "UPDATE groups SET left_out = '', detail = '' WHERE left_out = ? AND number IN ({})"
    rows_among(db, query, numbers, NO_ROOM)


def delete_features(db: sqlite3.Connection, numbers: Iterable[int]) -> None:
    """Those that were kept for rounds."""
    query = (
        "DELETE FROM sums WHERE use = ? AND "
        "view IN (SELECT id FROM views WHERE group_number IN ({}))"
    )
    rows_among(db, query, numbers, Use.GROUPED)


def with_features(db: sqlite3.Connection, before_task: int) -> list[int]:
    """Groups that still have features, though they are in a task before this, or in none."""
    query = (
        "SELECT DISTINCT number FROM sums CROSS JOIN views ON views.id = view "
        "CROSS JOIN groups ON number = group_number WHERE use = ? AND "
        "(task < ? OR delivery IN (?, ?)) ORDER BY number"
    )
    return column(db, query, Use.GROUPED, before_task, Delivery.NO_ROOM, Delivery.ABANDONED)


_IN_ROUNDS = f"""
    FROM sums CROSS JOIN views ON views.id = view CROSS JOIN groups ON number = group_number
    WHERE use = {Use.GROUPED:d} AND ? IN (sums.space, sums.paired_space) AND task IS NOT NULL AND
    delivery = {Delivery.STORED:d} AND NOT is_withdrawn AND NOT is_changed AND left_out = ''
"""


def round_sums(db: sqlite3.Connection, space: str) -> list[tuple[str, int, int, int, int]]:
    """(class, group, view, sum, frames) for kept features of groups that the fleet's head reads."""
    columns = "groups.class, number, view, sums.id, frames"
    query = f"SELECT {columns} {_IN_ROUNDS} ORDER BY view, sums.id"
    return db.execute(query, (space,)).fetchall()


def count_round_views(db: sqlite3.Connection, space: str) -> int:
    return int(scalar(db, f"SELECT count(DISTINCT view) {_IN_ROUNDS}", space))
