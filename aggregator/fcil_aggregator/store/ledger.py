"""The ledger of contributions, and the registry of the classes that they name."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store import schema
from fcil_aggregator.store.schema import classes, contributions, groups, names
from fcil_proto import limits
from fcil_proto.errors import InputError, RefusedError
from fcil_proto.messages import Ack, Contribute, Groups
from fcil_proto.names import clean_name, name_key

_STORED = sa.select(contributions.c.task).where(contributions.c.id == sa.bindparam("id"))
_TASK = sa.select(schema.fleet.c.task)
_CLASS = sa.select(names.c.class_id).where(names.c.key == sa.bindparam("key"))
_COUNT = (
    sa.update(classes)
    .where(classes.c.id == sa.bindparam("class_id"))
    .values(samples=classes.c.samples + sa.bindparam("more"))
)
_ADD_CONTRIBUTION, _ADD_GROUPS = sa.insert(contributions), sa.insert(groups)
_ENTRIES = sa.select(
    groups.c.class_id,
    groups.c.device,
    groups.c.task,
    groups.c.space,
    groups.c.paired_space,
    groups.c.data,
).order_by(groups.c.seq)
_decoder = msgspec.msgpack.Decoder(Groups)


class Entry(NamedTuple):
    """What one contribution says of one class."""

    class_id: int
    device: str
    task: int
    space: str
    paired_space: str | None
    groups: Groups


def append(db: sa.Connection, device: str, message: Contribute, max_classes: int) -> Ack:
    """Store a contribution once, however often it comes. A refusal changes nothing."""
    keys = [name_key(item.name) for item in message.classes]
    ids = {key: db.scalar(_CLASS, {"key": key}) for key in keys}
    task = db.scalar(_STORED, {"id": message.id})
    if task is not None:
        return Ack(task, tuple(ids[key] or 0 for key in keys))
    if new := sum(found is None for found in ids.values()):
        room = min(max_classes, limits.CLASSES)
        if db.execute(sa.select(sa.func.count(classes.c.id))).scalar_one() + new > room:
            raise RefusedError(
                "limit",
                f"The fleet is limited to {room} classes. "
                "Its operator can remove some or raise `max_classes`.",
            )
    task = db.execute(_TASK).scalar_one()
    rows = []
    for key, item in zip(keys, message.classes, strict=True):
        if ids[key] is None:
            ids[key] = db.scalar(
                sa.insert(classes).values(name=clean_name(item.name)).returning(classes.c.id)
            )
            db.execute(sa.insert(names).values(key=key, class_id=ids[key]))
        rows.append(
            {
                "class_id": ids[key],
                "device": device,
                "task": task,
                "samples": sum(item.counts),
                "space": message.space,
                "paired_space": message.paired_space,
                "data": msgspec.msgpack.encode(item),
            }
        )
    db.execute(_ADD_CONTRIBUTION, {"id": message.id, "device": device, "task": task})
    db.execute(_ADD_GROUPS, rows)
    db.execute(_COUNT, [{"class_id": row["class_id"], "more": row["samples"]} for row in rows])
    return Ack(task, tuple(ids[key] or 0 for key in keys))


def class_names(db: sa.Connection) -> dict[int, str]:
    query = sa.select(classes.c.id, classes.c.name).order_by(classes.c.id)
    return {row.id: row.name for row in db.execute(query)}


def spaces(db: sa.Connection) -> set[str]:
    return set(db.scalars(sa.select(groups.c.space).distinct()))


def changed_classes(db: sa.Connection, since: int, before: int) -> list[int]:
    """The classes that got data in tasks `since` to `before` - 1."""
    query = sa.select(groups.c.class_id).where(groups.c.task >= since, groups.c.task < before)
    return sorted(db.scalars(query.distinct()))


def class_entries(db: sa.Connection, class_id: int, before: int) -> list[Entry]:
    # The task is tested here, since given both tests SQLite may pick the far worse index.
    return [entry for entry in _entries(db, groups.c.class_id == class_id) if entry.task < before]


def paired_entries(db: sa.Connection, space: str, before: int) -> list[Entry]:
    return [entry for entry in _entries(db, groups.c.paired_space == space) if entry.task < before]


def _entries(db: sa.Connection, condition: Any) -> Iterator[Entry]:
    for class_id, device, task, space, paired, data in db.execute(_ENTRIES.where(condition)):
        yield Entry(class_id, device, task, space, paired, _decoder.decode(data))


def arrivals(db: sa.Connection, task: int) -> int:
    """How many contributions a task has."""
    query = sa.select(sa.func.count()).where(contributions.c.task == task)
    return db.execute(query).scalar_one()


def has_arrivals(db: sa.Connection, since: int, before: int) -> bool:
    """Whether devices contributed to tasks `since` to `before` - 1."""
    task = contributions.c.task
    return db.scalar(sa.select(task).where(task >= since, task < before).limit(1)) is not None


def share_since(db: sa.Connection, since: int, before: int) -> float:
    """Of the images in tasks up to `before` - 1, the share from task `since` on."""
    fresh, later = (
        sa.select(sa.func.sum(groups.c.samples)).where(groups.c.task >= task)
        for task in (since, before)
    )
    everything = sa.select(sa.func.sum(classes.c.samples))
    recent, total, pending = (int(db.scalar(query) or 0) for query in (fresh, everything, later))
    return (recent - pending) / max(total - pending, 1)


def find_class(db: sa.Connection, name: str) -> int:
    found: int | None = db.scalar(_CLASS, {"key": name_key(name)})
    if found is None:
        raise InputError(f"The fleet has no class {name!r}. `aggregator status` lists them.")
    return found


def rename(db: sa.Connection, class_id: int, name: str) -> None:
    key = name_key(name)
    owner = db.scalar(_CLASS, {"key": key})
    if owner is None:
        db.execute(sa.insert(names).values(key=key, class_id=class_id))
    elif owner != class_id:
        raise InputError(f"{name!r} is a name of another class. To join them, use `class merge`.")
    db.execute(sa.update(classes).where(classes.c.id == class_id).values(name=clean_name(name)))


def merge(db: sa.Connection, source: int, target: int) -> None:
    if source == target:
        raise InputError("Those two names are one class already.")
    for table in (names, groups):
        db.execute(sa.update(table).where(table.c.class_id == source).values(class_id=target))
    _recount(db)


def remove(db: sa.Connection, class_id: int) -> None:
    db.execute(sa.delete(groups).where(groups.c.class_id == class_id))
    _recount(db)


def forget(db: sa.Connection, device: str) -> None:
    for table in (groups, contributions):
        db.execute(sa.delete(table).where(table.c.device == device))
    _recount(db)


def _recount(db: sa.Connection) -> None:
    """Bring the registry into line with the ledger, dropping classes that have no data."""
    total = sa.select(sa.func.coalesce(sa.func.sum(groups.c.samples), 0))
    total = total.where(groups.c.class_id == classes.c.id)
    db.execute(sa.update(classes).values(samples=total.scalar_subquery()))
    db.execute(sa.delete(classes).where(classes.c.samples == 0))
    db.execute(sa.delete(names).where(names.c.class_id.not_in(sa.select(classes.c.id))))
