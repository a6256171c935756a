"""Parts: some frames that are alike in all but their hashes. Most have one frame.

A part's own vector is the mean of its frames' raw features. Once it is in a group, a *pool* stands
for it instead: the mean of the transformed features of one or more of that group's parts.
"""

import sqlite3
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fcil_edge.storage import counts, vectors
from fcil_edge.storage.additions import NO_ADDITION
from fcil_edge.storage.counts import Counted
from fcil_edge.storage.queries import column, insert_rows, rows_among, scalar
from fcil_edge.storage.records import Use
from fcil_edge.storage.vectors import Owner

ANY_USE = f"use IN ({', '.join(f'{use:d}' for use in Use)})"
"""An SQL condition that lets a query use the columns of an index that follow `use`."""
_HAS_SPACE = (
    "EXISTS (SELECT 1 FROM vectors WHERE owner = coalesce(pool, id) AND space = ? AND "
    f"kind = CASE WHEN pool IS NULL THEN {Owner.PART:d} ELSE {Owner.POOL:d} END)"
)


class ViewPart(NamedTuple):
    id: int
    key: str | None
    """The key of the part's class, or None once the part is unlearned."""
    use: int
    addition: int
    scene: int | None
    view: int | None
    frames: int
    traced: int
    """How many of the frames have a row in `images`."""
    group: int | None = None
    weight: float | None = None
    """Each frame's share of a view, in its group's mean."""
    pool: int | None = None

    @property
    def views(self) -> float:
        """The views that the part counts for in its group."""
        return self.frames * (self.weight or 0)

    def unlearned(self) -> "ViewPart":
        """Return the part as unlearned: it keeps only its place in its group."""
        return self._replace(key=None, use=Use.GONE, addition=NO_ADDITION, scene=None, view=None)


def last_id(db: sqlite3.Connection) -> int:
    """Return the highest id that a part has had.

    Ids are never used again, so later ones are all above it.
    """
    return int(scalar(db, "SELECT seq FROM sqlite_sequence WHERE name = 'parts'") or 0)


def add(db: sqlite3.Connection, new: Iterable[ViewPart]) -> None:
    insert_rows(db, "INSERT INTO parts VALUES {}", new)


def update(db: sqlite3.Connection, changed: Iterable[ViewPart]) -> None:
    db.executemany(
        "UPDATE parts SET class = ?, use = ?, addition = ?, scene = ?, view = ?, frames = ?, "
        "traced = ?, group_number = ?, weight = ?, pool = ? WHERE id = ?",
        ((*part[1:], part.id) for part in changed),
    )


def put_in_groups(db: sqlite3.Connection, grouped: Iterable[ViewPart]) -> None:
    db.executemany(
        "UPDATE parts SET use = ?, group_number = ?, weight = ?, pool = ? WHERE id = ?",
        ((part.use, part.group, part.weight, part.pool, part.id) for part in grouped),
    )


def delete(db: sqlite3.Connection, ids: Sequence[int]) -> None:
    """Delete these parts, with their own vectors."""
    rows_among(db, "DELETE FROM parts WHERE id IN ({})", ids)
    vectors.delete(db, Owner.PART, ids)


def where(db: sqlite3.Connection, condition: str, *arguments: object) -> list[ViewPart]:
    query = f"SELECT * FROM parts WHERE {condition}"
    return sorted(map(ViewPart._make, db.execute(query, arguments)))


def numbered(db: sqlite3.Connection, number: int) -> ViewPart:
    return where(db, "id = ?", number)[0]


def of_group(db: sqlite3.Connection, number: int) -> list[ViewPart]:
    return where(db, "group_number = ?", number)


def of_pool(db: sqlite3.Connection, member: ViewPart) -> list[ViewPart]:
    return where(db, "group_number = ? AND pool = ?", member.group, member.pool)


def of_class(db: sqlite3.Connection, key: str) -> list[ViewPart]:
    return where(db, "class = ?", key)


def of_view(db: sqlite3.Connection, scene: int, view: int) -> list[ViewPart]:
    return where(db, f"scene = ? AND {ANY_USE} AND view = ?", scene, view)


def of_addition(db: sqlite3.Connection, number: int) -> list[ViewPart]:
    keys = counts.by_class(db, Counted.ADDITION, number)
    condition = f"class = ? AND {ANY_USE} AND addition = ?"
    return [part for key in keys for part in where(db, condition, key, number)]


def groups_of_class(db: sqlite3.Connection, key: str) -> list[int]:
    query = "SELECT DISTINCT group_number FROM parts WHERE class = ? AND +group_number NOTNULL"
    return column(db, query, key)


def any_only_in(db: sqlite3.Connection, key: str, uses: Sequence[Use], old: str, new: str) -> bool:
    """Return whether a part of the class, with one of `uses`, has the space `old` but not `new`."""
    query = f"SELECT 1 FROM parts WHERE {_lacking_space(uses)} AND {_HAS_SPACE}"
    return bool(scalar(db, query, key, new, old))


def images_lacking(
    db: sqlite3.Connection, key: str, uses: Sequence[Use], space: str
) -> dict[int | None, int]:
    """Count, by group, the class's known images that have one of these uses and lack `space`."""
    query = f"SELECT group_number, sum(traced) FROM parts WHERE {_lacking_space(uses)} GROUP BY 1"
    return dict(db.execute(query, (key, space)))


def _lacking_space(uses: Sequence[Use]) -> str:
    return f"class = ? AND use IN ({', '.join(f'{use:d}' for use in uses)}) AND NOT {_HAS_SPACE}"


def settle_use(db: sqlite3.Connection, condition: str, *arguments: object, is_open: bool) -> None:
    """Hold the ungrouped parts that match and may still be shared, and make the others local.

    A frame like one that has been in a group would let two means isolate the others. In an open
    class that bars only its view, and in any other its whole scene.
    """
    alike = "id = parts.view" if is_open else "scene = parts.scene"
    is_barred = f"traced < frames OR EXISTS (SELECT 1 FROM views WHERE {alike} AND is_spent = 1)"
    held, local = f"{Use.HELD:d}", f"{Use.LOCAL:d}"
    use = f"CASE WHEN {is_barred} THEN {local} ELSE {held} END"
    db.execute(
        f"UPDATE parts SET use = {use} WHERE {condition} AND use IN ({held}, {local}) AND "
        f"group_number IS NULL AND use != {use}",
        arguments,
    )
