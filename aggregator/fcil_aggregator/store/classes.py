"""The registry of classes: their names, their counts, and who may add one."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from fcil_aggregator.store import fleet
from fcil_aggregator.store.schema import (
    blocks,
    class_names,
    classes,
    ledger,
    merge_suggestions,
    merges,
)
from fcil_proto.errors import InputError
from fcil_proto.names import clean_name, name_key

_DEVICE_SHARE = 0.75
"""A device's default share of the room that other devices have left."""
_LEAST_DEVICE_CLASSES = 16
_KEYS_A_STATEMENT = 10_000
"""The most keys in one statement, since a database takes only so many parameters."""
_LOOK_UP = sa.select(class_names.c.key, class_names.c.id, class_names.c.class_id).where(
    class_names.c.key.in_(sa.bindparam("keys", expanding=True))
)
_BLOCKED = sa.select(class_names.c.class_id).where(class_names.c.key.in_(sa.select(blocks.c.key)))
_COUNT = (
    sa.update(classes)
    .where(classes.c.id == sa.bindparam("class_id"))
    .values(
        images=classes.c.images + sa.bindparam("more_images"),
        views=classes.c.views + sa.bindparam("more_views"),
    )
)


class Name(NamedTuple):
    id: int
    class_id: int


class ClassRow(NamedTuple):
    id: int
    name: str
    first_task: int
    images: int
    views: int
    version: int


class Room(NamedTuple):
    """How many classes the fleet may have, and how many one device may found."""

    max_classes: int
    device_classes: int | None = None


def rows(db: sa.Connection) -> dict[int, ClassRow]:
    """Return every class by id, oldest first, whether or not it has a kept group."""
    query = sa.select(*(classes.c[field] for field in ClassRow._fields)).order_by(classes.c.id)
    return {row.id: ClassRow(*row) for row in db.execute(query)}


def look_up(db: sa.Connection, names: Iterable[str]) -> dict[str, Name]:
    """Return those of `names` that the fleet has, by key."""
    keys = list({name_key(name) for name in set(names)})
    return {
        key: Name(name_id, class_id)
        for start in range(0, len(keys), _KEYS_A_STATEMENT)
        for key, name_id, class_id in db.execute(
            _LOOK_UP, {"keys": keys[start : start + _KEYS_A_STATEMENT]}
        )
    }


def find(db: sa.Connection, name: str) -> int:
    for known in look_up(db, [name]).values():
        return known.class_id
    raise InputError(f"The fleet has no class {name!r}. `aggregator status` lists them.")


def add_missing(
    db: sa.Connection, names: Iterable[str], known: dict[str, Name], family: str, room: Room
) -> None:
    """Create the classes that `known` lacks, as far as there is room, and enter them in it."""
    missing = [name for name in names if name_key(name) not in known]
    if not missing:
        return
    left, task = room_left(db, family, room)[0], fleet.read(db).task
    for name in missing:
        if left > 0 and (key := name_key(name)) not in known:
            class_id = _insert(db, classes, name=clean_name(name), founder=family, first_task=task)
            known[key] = Name(_add_name(db, key, class_id), class_id)
            left -= 1


def room_left(db: sa.Connection, family: str, room: Room) -> tuple[int, str]:
    """Return how many more classes a family may found, and what to say when that is none."""
    own = sa.func.count().filter(classes.c.founder == family)
    total, founded = db.execute(sa.select(sa.func.count(), own).select_from(classes)).one()
    spare = room.max_classes - (total - founded)
    share = room.device_classes or max(_LEAST_DEVICE_CLASSES, int(_DEVICE_SHARE * spare))
    if share < spare:
        limit, setting = f"One device may add {share} classes", "device_classes"
    else:
        limit, setting = f"The fleet is limited to {room.max_classes} classes", "max_classes"
    reason = f"{limit}. Its operator can remove some, or raise `{setting}`."
    return min(share, spare) - founded, reason


def _add_name(db: sa.Connection, key: str, class_id: int) -> int:
    return _insert(db, class_names, key=key, class_id=class_id, origin=class_id)


def _insert(db: sa.Connection, table: sa.Table, **values: object) -> int:
    key = db.execute(sa.insert(table), values).inserted_primary_key
    assert key is not None
    return int(key[0])


def count(db: sa.Connection, more: Mapping[int, tuple[int, int]]) -> None:
    """Add (images, views) to each class's counts."""
    changes = [
        {"class_id": class_id, "more_images": images, "more_views": views}
        for class_id, (images, views) in more.items()
    ]
    if changes:
        db.execute(_COUNT, changes)


def mark_changed(db: sa.Connection, ids: Collection[int]) -> None:
    db.execute(sa.update(classes).where(classes.c.id.in_(ids)).values(version=fleet.new_stamp()))


def delete_empty(db: sa.Connection, ids: Collection[int]) -> None:
    """Delete any of these classes that no group belongs to, with all its names."""
    has_groups = sa.exists().where(ledger.c.class_id == classes.c.id)
    empty = list(db.scalars(sa.select(classes.c.id).where(classes.c.id.in_(ids), ~has_groups)))
    if empty:
        db.execute(sa.delete(classes).where(classes.c.id.in_(empty)))
        db.execute(sa.delete(class_names).where(class_names.c.class_id.in_(empty)))
        db.execute(sa.delete(merges).where(merges.c.id.not_in(sa.select(class_names.c.origin))))
        fleet.update(db, edition=fleet.new_stamp())  # There is room for another.


def rename(db: sa.Connection, class_id: int, name: str) -> None:
    known = look_up(db, [name]).get(key := name_key(name))
    if known is None:
        _add_name(db, key, class_id)
    elif known.class_id != class_id:
        raise InputError(f"{name!r} is a name of another class. To join them, use `class merge`.")
    db.execute(sa.update(classes).where(classes.c.id == class_id).values(name=clean_name(name)))
    fleet.update(db, edition=fleet.new_stamp())


def aliases(db: sa.Connection) -> dict[str, str]:
    """Return each class's present name, by the key of each earlier name."""
    query = sa.select(class_names.c.key, classes.c.name).where(
        class_names.c.class_id == classes.c.id, class_names.c.key != classes.c.name
    )
    return {key: name for key, name in db.execute(query) if key != name_key(name)}


def blocked_ids(db: sa.Connection) -> set[int]:
    return set(db.scalars(_BLOCKED))


def blocked_keys(db: sa.Connection) -> list[str]:
    return sorted(db.scalars(sa.select(blocks.c.key)))


def names_for_heads(db: sa.Connection) -> dict[int, str]:
    """Return the names, by id, of the classes that a head may have."""
    blocked = blocked_ids(db)
    return {row.id: row.name for row in rows(db).values() if row.id not in blocked}


def ids_by_name_id(db: sa.Connection) -> dict[int, int]:
    return dict(db.execute(sa.select(class_names.c.id, class_names.c.class_id)).all())


def suggested_merges(db: sa.Connection) -> dict[int, int]:
    """Return, for each class that seems to be another under a second name, that other."""
    return dict(db.execute(sa.select(merge_suggestions)).all())


def suggest_merges(db: sa.Connection, pairs: Mapping[int, int]) -> None:
    db.execute(sa.delete(merge_suggestions))
    if pairs:
        values = [{"source": source, "target": target} for source, target in pairs.items()]
        db.execute(sa.insert(merge_suggestions), values)
