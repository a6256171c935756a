"""Running counts for each class, which triggers keep, so that reading them never scans the record.

The triggers are not stored: the connection that writes sets them up.
"""

import enum
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fcil_edge.storage.records import GroupState, Use


class Counted(enum.IntEnum):
    """What a row of `counts` is of, and what its `item` is."""

    USE = 1
    """The images of a `Use`. For held ones, their views and scenes too."""
    ADDITION = 2
    """The images of an addition that is still kept."""
    VIEWS = 3
    """All of a class's views and scenes. The item is 0."""
    GROUPS = 4
    """The images and views of wanted groups. The item is 1 if the fleet has them, and else 0."""


class Count(NamedTuple):
    images: int = 0
    views: int = 0
    scenes: int = 0


class _Rule(NamedTuple):
    """What a row of `table` adds, as SQL in which `@` is the row. It reads only `columns`."""

    table: str
    columns: str
    counted: Counted
    key: str
    item: str
    amounts: tuple[str, str, str]
    condition: str = "1"


def _is_only(table: str, alike: str) -> str:
    return f"NOT EXISTS (SELECT 1 FROM {table} WHERE {alike} AND rowid != @.rowid)"


_HELD = f"@.use = {Use.HELD:d}"
_HELD_IN_SCENE = f"scene = @.scene AND use = {Use.HELD:d}"
_IS_SHARED = (
    f"(@.told IS NOT NULL AND @.state IN "
    f"({GroupState.STORED:d}, {GroupState.UNCONFIRMED:d}, {GroupState.UNSURE:d}))"
)
_RULES = (
    _Rule(
        "parts",
        "class, use, frames, scene, view",
        Counted.USE,
        "@.class",
        "@.use",
        (
            "@.frames",
            f"({_HELD} AND {_is_only('parts', _HELD_IN_SCENE + ' AND view = @.view')})",
            f"({_HELD} AND {_is_only('parts', _HELD_IN_SCENE)})",
        ),
        f"@.use != {Use.GROUPED:d}",
    ),
    _Rule(
        "parts",
        "class, addition, frames",
        Counted.ADDITION,
        "@.class",
        "@.addition",
        ("@.frames", "0", "0"),
        "EXISTS (SELECT 1 FROM additions WHERE id = @.addition)",
    ),
    _Rule(
        "views",
        "class, scene",
        Counted.VIEWS,
        "@.class",
        "0",
        (
            "0",
            _is_only("views", "id = @.id AND +scene IS NOT NULL"),
            _is_only("views", "scene = @.scene"),
        ),
        "@.scene IS NOT NULL",
    ),
    _Rule(
        "groups",
        "wanted, told, state",
        Counted.GROUPS,
        "@.wanted",
        _IS_SHARED,
        ("@.images", "@.views", "0"),
    ),
)


def keep(db: sqlite3.Connection) -> None:
    """Have the counts follow every change that this connection makes."""
    for statement in _triggers():
        db.execute(statement)


def _triggers() -> Iterator[str]:
    for rule in _RULES:
        start = f"CREATE TEMP TRIGGER IF NOT EXISTS count_{rule.counted.name.lower()}"
        add, subtract = _adding(rule, "NEW", "+"), _adding(rule, "OLD", "-") + _tidying(rule)
        yield f"{start}_added AFTER INSERT ON {rule.table} BEGIN {add} END"
        yield f"{start}_deleted AFTER DELETE ON {rule.table} BEGIN {subtract} END"
        event = f"UPDATE OF {rule.columns} ON {rule.table}"
        yield f"{start}_changed AFTER {event} BEGIN {add} {subtract} END"


def _adding(rule: _Rule, row: str, sign: str) -> str:
    amounts = ", ".join(f"{sign}({amount})" for amount in rule.amounts)
    statement = (
        f"INSERT INTO counts SELECT {rule.counted:d}, {rule.item}, {rule.key}, {amounts} "
        f"WHERE {rule.key} IS NOT NULL AND {rule.condition} "
        "ON CONFLICT (counted, item, class) DO UPDATE SET images = images + excluded.images, "
        "views = views + excluded.views, scenes = scenes + excluded.scenes;"
    )
    return statement.replace("@", row)


def _tidying(rule: _Rule) -> str:
    """Return SQL that deletes a count that has come to nothing, and its class's name with it."""
    statement = (
        f"DELETE FROM counts WHERE counted = {rule.counted:d} AND item = {rule.item} AND "
        f"class = {rule.key} AND images = 0 AND views = 0 AND scenes = 0;"
    )
    return statement.replace("@", "OLD")


def by_class(db: sqlite3.Connection, counted: Counted, item: int) -> defaultdict[str, Count]:
    query = "SELECT class, images, views, scenes FROM counts WHERE counted = ? AND item = ?"
    rows = db.execute(query, (counted, item))
    return defaultdict(Count, {key: Count(*amounts) for key, *amounts in rows})


def of_class(db: sqlite3.Connection, counted: Counted, item: int, key: str) -> Count:
    query = "SELECT images, views, scenes FROM counts WHERE counted = ? AND item = ? AND class = ?"
    return Count(*db.execute(query, (counted, item, key)).fetchone() or ())
