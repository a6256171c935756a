"""Finding held views. Each query costs what it returns, however much is held."""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fcil_edge.storage import parts
from fcil_edge.storage.parts import ViewPart
from fcil_edge.storage.queries import column, scalar
from fcil_edge.storage.records import Use
from fcil_edge.storage.vectors import Owner

_HELD = f"use = {Use.HELD:d}"
_HAS_SPACE = (
    f" AND EXISTS (SELECT 1 FROM vectors WHERE kind = {Owner.PART:d} AND owner = parts.id AND "
    "space = ?)"
)

Place = tuple[int, int | None]
"""A scene or, in an open class, a scene and one of its views."""


class Choice(NamedTuple):
    """A class's held views that have vectors in all of `spaces`, and a part up to `last_part`."""

    key: str
    spaces: Sequence[str]
    last_part: int
    is_open: bool

    @property
    def has_spaces(self) -> str:
        return _HAS_SPACE * len(self.spaces)


def additions_from(db: sqlite3.Connection, key: str, first: int) -> Iterator[int]:
    """Yield the additions from `first` on that have held parts in the class, in order."""
    query = f"SELECT min(addition) FROM parts WHERE class = ? AND {_HELD} AND addition >= ?"
    while (number := scalar(db, query, key, first)) is not None:
        yield number
        first = number + 1


def latest_parts(db: sqlite3.Connection, most: int) -> list[int]:
    """Return the newest held parts, of any class."""
    return column(db, f"SELECT id FROM parts WHERE {_HELD} ORDER BY id DESC LIMIT ?", most)


def reaches(db: sqlite3.Connection, key: str, addition: int, floor: int) -> bool:
    """Return whether an addition has this many scenes in the class that are held or in groups."""
    query = (
        "SELECT count(*) FROM (SELECT DISTINCT scene FROM parts WHERE class = ? AND "
        f"use IN ({Use.HELD:d}, {Use.GROUPED:d}) AND addition = ? LIMIT ?)"
    )
    return bool(scalar(db, query, key, addition, floor) >= floor)


def first_views(
    db: sqlite3.Connection, choice: Choice, sources: Sequence[range], most: int
) -> list[Place]:
    """Return up to `most` held views from these ranges of additions."""
    query = (
        f"SELECT DISTINCT scene, {'view' if choice.is_open else 'NULL'} FROM parts "
        f"INDEXED BY parts_by_class WHERE class = ? AND {_HELD} AND addition >= ? AND addition < ? "
        f"AND id <= ?{choice.has_spaces} LIMIT ?"
    )
    found: dict[Place, None] = {}
    for source in sources:
        arguments = choice.key, source.start, source.stop, choice.last_part, *choice.spaces, most
        found |= dict.fromkeys(db.execute(query, arguments))
        if len(found) >= most:
            break
    return list(found)[:most]


def parts_of(
    db: sqlite3.Connection, choice: Choice, sources: Sequence[range], places: Sequence[Place]
) -> list[list[ViewPart]]:
    """Return, for each of the views that `first_views` gave, its parts from those additions."""
    first, others = sources[0], {source.start for source in sources[1:]}
    condition = f"scene = ? AND {_HELD}{' AND view = ?' * choice.is_open}{choice.has_spaces}"
    found = (
        parts.where(db, condition, *place[: 1 + choice.is_open], *choice.spaces) for place in places
    )
    return [[p for p in own if p.addition in first or p.addition in others] for own in found]


def bar_repeats(db: sqlite3.Connection, grouped: Sequence[ViewPart], *, is_open: bool) -> None:
    """Keep here what is still held of these parts' scenes or, in an open class, their views."""
    query = f"UPDATE parts SET use = {Use.LOCAL:d} WHERE scene = ? AND {_HELD}"
    if is_open:
        db.executemany(f"{query} AND view = ?", ((part.scene, part.view) for part in grouped))
    else:
        db.executemany(query, ((part.scene,) for part in grouped))
