"""Views, which are a class's near-identical frames, and scenes, which are views that count as one.

A scene is one view, unless the app gave a subject. It has the number of its first view. A view has
a row for each space in which it has a signature, and `is_spent` once it has been in a group.

A full signature says much about a feature. So when a spent view is unlearned, its row keeps only a
short one, and no scene: enough to hold back a frame that is nearly the same. Being rough, it also
holds back a few that are not, so the row goes if the view is learned again.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fcil_edge.storage import parts
from fcil_edge.storage.queries import column, insert_rows, rows_among, scalar
from fcil_learning.views.assignment import COMPARED_VIEWS, SHORT_SIGNATURE_BYTES, View

_IS_FULL = f"length(signature) > {SHORT_SIGNATURE_BYTES}"
_IS_SHORT = f"length(signature) = {SHORT_SIGNATURE_BYTES}"
_INDEXED_BYTES = 8


class ViewRow(NamedTuple):
    id: int
    space: str
    key: str
    scene: int | None
    is_spent: bool
    guess: str | None
    """What the fleet's head took the view for, before it was learned."""
    signature: bytes


def next_id(db: sqlite3.Connection) -> int:
    return int(scalar(db, "SELECT max(id) FROM views") or 0) + 1


def add(db: sqlite3.Connection, rows: Sequence[ViewRow]) -> None:
    """Store views. A spent one takes the place of the row that it left when it was unlearned."""
    insert_rows(db, "INSERT INTO views VALUES {}", rows)
    starts: defaultdict[tuple[str, str], set[bytes]] = defaultdict(set)
    for row in rows:
        if row.is_spent and len(row.signature) > SHORT_SIGNATURE_BYTES:
            starts[row.key, row.space].add(row.signature[:SHORT_SIGNATURE_BYTES])
    query = "DELETE FROM views WHERE space = ? AND scene IS NULL AND id IN ({})"
    for (key, space), own in starts.items():
        earlier = [view.number for view in _shortened(db, key, space) if view.signature in own]
        rows_among(db, query, earlier, space)


def numbered(db: sqlite3.Connection, ids: Iterable[int]) -> list[ViewRow]:
    return list(map(ViewRow._make, rows_among(db, "SELECT * FROM views WHERE id IN ({})", ids)))


def latest(db: sqlite3.Connection, key: str, space: str) -> list[View]:
    """Return the views of a class that a new frame is compared with, oldest first."""
    return _newest(db, f"class = ? AND space = ? AND {_IS_FULL}", key, space)


def of_scene(db: sqlite3.Connection, scene: int, space: str) -> list[View]:
    return _newest(db, f"scene = ? AND space = ? AND {_IS_FULL}", scene, space)


def short_signatures(db: sqlite3.Connection, key: str, space: str) -> list[bytes]:
    return [view.signature for view in _shortened(db, key, space)]


def _shortened(db: sqlite3.Connection, key: str, space: str) -> list[View]:
    return _newest(db, f"class = ? AND space = ? AND {_IS_SHORT}", key, space)


def _newest(db: sqlite3.Connection, condition: str, *arguments: object) -> list[View]:
    query = f"SELECT id, signature FROM views WHERE {condition} ORDER BY id DESC LIMIT ?"
    return list(map(View._make, db.execute(query, (*arguments, COMPARED_VIEWS))))[::-1]


def equal_to(db: sqlite3.Connection, key: str, signatures: Iterable[bytes]) -> list[View]:
    """Return the views that may have these signatures.

    This is for plain vectors, where only equal rows are one view.
    """
    query = (
        "SELECT id, signature FROM views INDEXED BY equal_views WHERE space GLOB 'vectors:*' AND "
        f"class = ? AND {_IS_FULL} AND substr(signature, 1, {_INDEXED_BYTES}) IN ({{}})"
    )
    starts = (signature[:_INDEXED_BYTES] for signature in signatures)
    return sorted(map(View._make, rows_among(db, query, starts, key)))


def ids_in_scene(db: sqlite3.Connection, scene: int, most: int) -> list[int]:
    return column(db, "SELECT DISTINCT id FROM views WHERE scene = ? LIMIT ?", scene, most)


def guesses(db: sqlite3.Connection, ids: Iterable[int]) -> list[str]:
    """Return the class that the fleet's head took each view for, of those that it scored."""
    query = "SELECT max(guess) FROM views WHERE guess IS NOT NULL AND id IN ({}) GROUP BY id"
    return [guess for (guess,) in rows_among(db, query, ids)]


def spent_scenes(db: sqlite3.Connection, scenes: Iterable[int]) -> set[int]:
    query = "SELECT 1 FROM views WHERE scene = ? AND is_spent = 1 LIMIT 1"
    return {scene for scene in scenes if scalar(db, query, scene)}


def set_spent(db: sqlite3.Connection, ids: Iterable[int], is_spent: bool = True) -> None:
    rows_among(db, "UPDATE views SET is_spent = ? WHERE id IN ({})", ids, is_spent)


def join_scenes(db: sqlite3.Connection, ids: Iterable[int]) -> int:
    """Make the scenes of these views one, and return it."""
    scenes = {row.scene for row in numbered(db, ids) if row.scene}
    first = min(scenes)
    for table in "views", "parts":
        others = (scene for scene in scenes if scene != first)
        rows_among(db, f"UPDATE {table} SET scene = ? WHERE scene IN ({{}})", others, first)
    return first


def shorten(db: sqlite3.Connection, ids: Iterable[int]) -> None:
    query = (
        "UPDATE views SET signature = substr(signature, 1, ?), guess = NULL "
        f"WHERE {_IS_FULL} AND id IN ({{}})"
    )
    rows_among(db, query, ids, SHORT_SIGNATURE_BYTES)


def retire(db: sqlite3.Connection, ids: Iterable[int]) -> None:
    """Take those of these views that have no part any more out of their classes."""
    query = (
        "SELECT DISTINCT id FROM views WHERE NOT EXISTS (SELECT 1 FROM parts WHERE "
        f"scene = views.scene AND {parts.ANY_USE} AND view = views.id) AND id IN ({{}})"
    )
    empty = [view for (view,) in rows_among(db, query, ids)]
    rows_among(db, "DELETE FROM views WHERE NOT is_spent AND id IN ({})", empty)
    rows_among(db, "UPDATE views SET scene = NULL WHERE id IN ({})", empty)
    shorten(db, empty)


def move_retired(db: sqlite3.Connection, old: str, key: str) -> None:
    retired = column(db, f"SELECT id FROM views WHERE class = ? AND {_IS_SHORT}", old)
    rows_among(db, "UPDATE views SET class = ? WHERE id IN ({})", retired, key)
