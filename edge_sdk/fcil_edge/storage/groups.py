"""Groups: what each should be in the fleet, and what the fleet has been told of it."""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from fcil_edge.storage import records
from fcil_edge.storage.queries import column, rows_among
from fcil_edge.storage.records import GroupState, StoredPiece
from fcil_edge.storage.vectors import Owner

IN_FLEET = GroupState.STORED, GroupState.UNCONFIRMED
IS_IN_FLEET = f"state IN ({GroupState.STORED:d}, {GroupState.UNCONFIRMED:d})"


class Group(NamedTuple):
    number: int
    id: bytes
    views: int
    images: int
    is_open: bool
    """Whether the group is one view of a class that was open, so only an open class may send it."""
    space: str
    """The feature space in which the group was first sent."""
    packed_guesses: bytes | None
    packed_piece: bytes | None
    has_features: bool
    """Whether the group's parts may still have their own vectors, for rounds."""
    wanted: str | None
    """The class that the group should be in, which follows from the record, or None for none."""
    told: str | None
    """The class that the fleet was last given. `state` says what became of that."""
    state: int
    revision: int = 0
    task: int | None = None
    """The task of the group's last acknowledged entry."""
    former_class: str | None = None
    """The class in which the device's head has the group, if the group has left that since."""
    is_away: bool = False
    """Whether the group was made before a `leave`, and the present fleet is not to have it."""

    @property
    def guesses(self) -> dict[str, int]:
        """How many of the group's views the fleet's head took for each class."""
        packed = self.packed_guesses
        return records.decode(packed, dict[str, int]) if packed else {}

    @property
    def piece(self) -> StoredPiece | None:
        return records.decode(self.packed_piece, StoredPiece) if self.packed_piece else None

    @property
    def is_settled(self) -> bool:
        """Whether the fleet has the group, in the class that it should be in."""
        return self.state in IN_FLEET and self.wanted is not None and self.wanted == self.told


def pack_guesses(guesses: Mapping[str, int]) -> bytes | None:
    return msgspec.msgpack.encode(guesses) if guesses else None


def add(db: sqlite3.Connection, group: Group) -> int:
    """Store a new group, and return the number that it gets."""
    query = f"INSERT INTO groups VALUES (NULL{', ?' * (len(group) - 1)})"
    return db.execute(query, group[1:]).lastrowid or 0


def update(db: sqlite3.Connection, changed: Iterable[Group]) -> None:
    """Store the fields of these groups that can change."""
    db.executemany(
        "UPDATE groups SET space = ?, guesses = ?, piece = ?, has_features = ?, wanted = ?, "
        "told = ?, state = ?, revision = ?, task = ?, former_class = ?, is_away = ? "
        "WHERE number = ?",
        ((*group[Group._fields.index("space") :], group.number) for group in changed),
    )


def set_state(db: sqlite3.Connection, numbers: Iterable[int], state: GroupState) -> None:
    rows_among(db, "UPDATE groups SET state = ? WHERE number IN ({})", numbers, state)


def confirm(db: sqlite3.Connection, number: int) -> None:
    query = "UPDATE groups SET state = ? WHERE number = ? AND state = ?"
    db.execute(query, (GroupState.STORED, number, GroupState.UNCONFIRMED))


def delete(db: sqlite3.Connection, number: int) -> None:
    db.execute("DELETE FROM groups WHERE number = ?", (number,))


def numbered(db: sqlite3.Connection, numbers: Sequence[int]) -> list[Group]:
    found = {r[0]: r for r in rows_among(db, "SELECT * FROM groups WHERE number IN ({})", numbers)}
    return [Group(*found[number]) for number in numbers]


def numbers_by_id(db: sqlite3.Connection, ids: Iterable[bytes]) -> list[tuple[bytes, int]]:
    return rows_among(db, "SELECT id, number FROM groups WHERE id IN ({})", ids)


def where(db: sqlite3.Connection, condition: str, *arguments: object) -> list[Group]:
    query = f"SELECT * FROM groups WHERE {condition}"
    return sorted(map(Group._make, db.execute(query, arguments)))


def in_state(db: sqlite3.Connection, state: GroupState, most: int = -1) -> list[Group]:
    return where(db, "state = ? LIMIT ?", state, most)


def changed(db: sqlite3.Connection, most: int = -1) -> list[Group]:
    """Return groups that should be in another class than the fleet was given, or in none."""
    query = (
        "SELECT * FROM groups INDEXED BY changed_groups "
        "WHERE wanted IS NOT told AND state != ? LIMIT ?"
    )
    return list(map(Group._make, db.execute(query, (GroupState.ABANDONED, most))))


def with_features(db: sqlite3.Connection) -> list[Group]:
    query = "SELECT * FROM groups INDEXED BY groups_with_features WHERE has_features"
    return list(map(Group._make, db.execute(query)))


def past_their_rounds(db: sqlite3.Connection, before_task: int) -> list[int]:
    """Return groups that still have features, though in an earlier task or refused for room."""
    query = (
        "SELECT number FROM groups INDEXED BY groups_with_features WHERE has_features AND "
        f"(({IS_IN_FLEET} AND wanted IS told AND task < ?) OR state = ?)"
    )
    return column(db, query, before_task, GroupState.NO_ROOM)


def delete_features(db: sqlite3.Connection, numbers: Sequence[int]) -> None:
    """Delete the vectors that were kept for rounds. Their pools stand for them."""
    query = (
        "DELETE FROM vectors WHERE kind = ? AND owner IN "
        "(SELECT id FROM parts WHERE pool IS NOT NULL AND group_number IN ({}))"
    )
    rows_among(db, query, numbers, Owner.PART)
    rows_among(db, "UPDATE groups SET has_features = 0 WHERE number IN ({})", numbers)


def has_pieces(db: sqlite3.Connection, membership: int) -> bool:
    packed = db.execute("SELECT piece FROM groups WHERE piece IS NOT NULL")
    return any(records.decode(data, StoredPiece).membership == membership for (data,) in packed)


def all_numbers(db: sqlite3.Connection) -> list[int]:
    return column(db, "SELECT number FROM groups")


def put_all_away(db: sqlite3.Connection) -> None:
    db.execute("UPDATE groups SET is_away = 1")


def forget_the_fleet(db: sqlite3.Connection) -> None:
    """Mark every group as told to no fleet, and delete the scores that a fleet's head gave."""
    db.execute(
        "UPDATE groups SET told = NULL, task = NULL, former_class = NULL, guesses = NULL, "
        "state = CASE state WHEN :abandoned THEN state ELSE :stored END",
        {"abandoned": GroupState.ABANDONED, "stored": GroupState.STORED},
    )


def forget_former_classes(db: sqlite3.Connection, head_tasks: int) -> None:
    """Clear the former class of the groups whose last change is in the device's head."""
    db.execute(
        "UPDATE groups INDEXED BY groups_taken_back SET former_class = NULL "
        "WHERE former_class IS NOT NULL AND wanted IS told AND state != ? AND task < ?",
        (GroupState.UNSURE, head_tasks),
    )


def views_taken_back(db: sqlite3.Connection) -> dict[str, int]:
    """Count, by class, the views that the device's head still has there though they have left."""
    query = (
        "SELECT former_class, sum(views) FROM groups "
        "WHERE former_class IS NOT NULL AND wanted IS NOT former_class GROUP BY 1"
    )
    return dict(db.execute(query))


def images_from_task(db: sqlite3.Connection, task: int) -> list[tuple[str, int]]:
    """Return (class, images) for the groups in `task` or later that have no verdict."""
    query = (
        f"SELECT wanted, sum(images) FROM groups WHERE {IS_IN_FLEET} AND task >= ? AND "
        "wanted = told AND NOT EXISTS "
        "(SELECT 1 FROM verdicts WHERE group_number = number AND reason != '') GROUP BY 1"
    )
    return db.execute(query, (task,)).fetchall()
