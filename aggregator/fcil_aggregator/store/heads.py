"""The heads that have been made. They thin out with age, to reach back a month."""

import io
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa
from msgspec.structs import replace

from fcil_aggregator.store import classes, fleet, schema
from fcil_aggregator.store.database import decoding
from fcil_aggregator.store.schema import heads
from fcil_learning.methods.base import Residual
from fcil_proto.head import Head
from fcil_proto.stored.records import load_head, store_head

_NEWEST_KEPT = 10
_PERIODS_KEPT = {600: 6, 3 * 3600: 8, 86400: 7, 7 * 86400: 7}
"""For each length in seconds: how many such periods keep their last head."""
_TASKS_IN_FORCE = sa.select(heads.c.tasks).where(heads.c.tag == schema.fleet.c.head)


class HeadRow(NamedTuple):
    version: int
    tag: int
    tasks: int
    space: str
    classes: int
    rounds: int
    created: float
    restored_from: int | None


def rows(db: sa.Connection) -> list[HeadRow]:
    """Return the kept heads, newest first."""
    query = sa.select(*(heads.c[field] for field in HeadRow._fields))
    return [HeadRow(*row) for row in db.execute(query.order_by(heads.c.version.desc()))]


def task_in_force(db: sa.Connection) -> int | None:
    """Return the last task that the head in force was made from. None if there is no head."""
    tasks: int | None = db.scalar(_TASKS_IN_FORCE)
    return None if tasks is None else tasks - 1


def load(db: sa.Connection, tag: int) -> Head | None:
    data = db.scalar(sa.select(heads.c.model).where(heads.c.tag == tag))
    return None if data is None else load_head(data)


def load_named(db: sa.Connection, name: bytes) -> Head | None:
    data = db.scalar(sa.select(heads.c.model).where(heads.c.name == name).limit(1))
    return None if data is None else load_head(data)


def add(
    db: sa.Connection,
    head: Head,
    tasks: int,
    now: float,
    *,
    rounds: int = 0,
    residual: Residual | None = None,
    restored_from: int | None = None,
) -> HeadRow:
    """Store a head that was made from the tasks before `tasks`."""
    # Versions come round again after a restore, so devices tell heads apart by a random tag.
    tag = 1 + secrets.randbelow(2**53 - 1)
    row = HeadRow(0, tag, tasks, head.space, len(head.classes), rounds, now, restored_from)
    values = row._asdict() | {
        "name": head.name,
        "model": store_head(Head(replace(head.model, tag=tag, tasks=tasks))),
        "residual": residual and _pack(residual),
    }
    del values["version"]
    key = db.execute(sa.insert(heads), values).inserted_primary_key
    assert key is not None
    return row._replace(version=key[0])


def restore(db: sa.Connection, old: HeadRow, now: float) -> HeadRow:
    """Store a copy of a kept head, with only the classes that the fleet still has, as now named."""
    head = load(db, old.tag)
    assert head is not None
    names = classes.names_for_heads(db)
    return add(db, head.with_classes(names), old.tasks, now, restored_from=old.version)


def follow_classes(db: sa.Connection, now: float) -> None:
    """Rename and remove classes in the head in force too.

    This is for a head that no new one will replace.
    """
    tag, names = fleet.read(db).head, classes.names_for_heads(db)
    head = load(db, tag)
    if head and any(names.get(c.id) != c.name for c in head.classes):
        in_force = next(row for row in rows(db) if row.tag == tag)
        fleet.update(db, head=restore(db, in_force, now).tag)


def newest_residual(db: sa.Connection, space: str) -> Residual | None:
    query = sa.select(heads.c.residual).where(heads.c.residual.is_not(None), heads.c.space == space)
    data = db.scalar(query.order_by(heads.c.version.desc()).limit(1))
    with decoding("residual"):
        return None if data is None else dict(np.load(io.BytesIO(data), allow_pickle=False))


def _pack(residual: Residual) -> bytes:
    content = io.BytesIO()
    np.savez(content, **residual)  # type: ignore[arg-type]
    return content.getvalue()


def extend(db: sa.Connection, tag: int, residual: Residual | None, tasks: int) -> None:
    """Have a head stand for the tasks before `tasks` too, as they would not have changed it."""
    values = {"residual": residual and _pack(residual), "tasks": tasks}
    db.execute(sa.update(heads).where(heads.c.tag == tag).values(values))


def discard_residuals(db: sa.Connection, task: int) -> None:
    """Delete what rounds learned in `task` and since. Earlier residuals owe it nothing."""
    touched = heads.c.tasks > task, heads.c.residual.is_not(None)
    db.execute(sa.update(heads).where(*touched).values(residual=None))


def thin_out(db: sa.Connection) -> None:
    row, stored = fleet.read(db), rows(db)
    kept = worth_keeping([head.created for head in stored])
    tags = {stored[index].tag for index in kept} | {row.head, row.newest}
    db.execute(sa.delete(heads).where(heads.c.tag.not_in(tags)))


def worth_keeping(created: Sequence[float]) -> set[int]:
    """Return the positions of the heads to keep, in a list of times that is newest first.

    Only periods that have a head are counted.
    """
    kept = set(range(min(len(created), _NEWEST_KEPT)))
    for seconds, count in _PERIODS_KEPT.items():
        last_of_period: dict[float, int] = {}
        for position, moment in enumerate(created):
            last_of_period.setdefault(moment // seconds, position)
        kept.update(list(last_of_period.values())[:count])
    return kept


def delete_all(db: sa.Connection) -> None:
    db.execute(sa.delete(heads))
    fleet.update(db, head=0, newest=0, held_back=fleet.HeldBack.NO)
