"""Classes that the operator keeps out of heads, whoever teaches them.

A block is on names, so it outlasts `class remove`. `edits` has the groups' states follow it.
"""

import sqlalchemy as sa

from fcil_aggregator.store import classes, edits, fleet
from fcil_aggregator.store.groups import IS_LEFT_OUT, LedgerState
from fcil_aggregator.store.schema import blocks, class_names, ledger
from fcil_proto.errors import InputError
from fcil_proto.names import clean_name, name_key


def block(db: sa.Connection, name: str) -> bool:
    """Block all of a class's names. Returns whether the fleet has such a class now."""
    name = clean_name(name)
    known = classes.look_up(db, [name]).get(name_key(name))
    keys = {name_key(name)}
    if known:
        name = classes.rows(db)[known.class_id].name
        is_own = class_names.c.class_id == known.class_id
        keys = set(db.scalars(sa.select(class_names.c.key).where(is_own)))
    if new := keys.difference(classes.blocked_keys(db)):
        db.execute(sa.insert(blocks), [{"key": key, "name": name} for key in new])
    _follow(db, {known.class_id} if known else set())
    return known is not None


def unblock(db: sa.Connection, name: str) -> None:
    blocked_as = _blocked_as(db, name)
    if blocked_as is None:
        raise InputError(f"{name!r} is not blocked. `aggregator status` lists the blocked classes.")
    before = classes.blocked_ids(db)
    db.execute(sa.delete(blocks).where(blocks.c.name == blocked_as))
    _follow(db, before - classes.blocked_ids(db))


def _blocked_as(db: sa.Connection, name: str) -> str | None:
    found: str | None = db.scalar(sa.select(blocks.c.name).where(blocks.c.key == name_key(name)))
    return found


def _follow(db: sa.Connection, class_ids: set[int]) -> None:
    edits.apply(db, edits.each(db, lambda group: group, ledger.c.class_id.in_(class_ids)))
    fleet.update(db, edition=fleet.new_stamp())


def require_unblocked(db: sa.Connection, *names: str) -> None:
    for name in names:
        if _blocked_as(db, name) is not None:
            raise InputError(
                f"{name!r} is blocked. End that with `aggregator class unblock` first."
            )


def images_kept_out(db: sa.Connection) -> dict[str, int]:
    """Count, for each blocked class, the images that would be taken in if it were not blocked."""
    found = dict.fromkeys(sorted(db.scalars(sa.select(blocks.c.name))), 0)
    query = sa.select(ledger.c.class_id, sa.func.sum(ledger.c.images)).group_by(ledger.c.class_id)
    registry = classes.rows(db) if found else {}
    for class_id, images in db.execute(
        query.where(IS_LEFT_OUT, ledger.c.state == LedgerState.BLOCKED)
    ):
        found[_blocked_as(db, registry[class_id].name) or ""] += int(images)
    return found
