"""Merging one class into another, and splitting it off again.

Each name remembers the class that first had it, and each group the name that its device gave it.
"""

import sqlalchemy as sa

from fcil_aggregator.store import classes, edits, fleet, schema
from fcil_aggregator.store.groups import IS_LEFT_OUT, SET_ASIDE, LedgerGroup, LedgerState
from fcil_aggregator.store.schema import class_names, ledger, merges
from fcil_proto.errors import InputError
from fcil_proto.names import name_key

_REMEMBERED = "id", "name", "founder", "first_task"


def merge(db: sa.Connection, source: int, target: int) -> None:
    """Merge the class `source` into `target`.

    Groups that were set aside for looking like the other class are in use again.
    """
    if source == target:
        raise InputError("Those two names are one class already.")

    def merged(group: LedgerGroup) -> LedgerGroup:
        if group.state in SET_ASIDE and group.looks_like in (source, target):
            group = edits.with_state(group, LedgerState.KEPT)
        return group._replace(class_id=target)

    about = sa.select(*schema.classes.c[_REMEMBERED]).where(schema.classes.c.id == source)
    db.execute(sa.insert(merges), db.execute(about).one()._asdict() | {"target": target})
    moved = class_names.c.class_id == source
    db.execute(sa.update(class_names).where(moved).values(class_id=target))
    edits.apply(db, edits.each(db, merged, ledger.c.class_id == source))
    edits.apply(db, edits.each(db, merged, ledger.c.class_id == target, IS_LEFT_OUT))


def split(db: sa.Connection, name: str) -> tuple[int, list[str]]:
    """Undo the merge of the class `name`. Returns the class, and the keys of its names.

    What had been merged into it before stays with it.
    """
    joined = classes.find(db, name)
    own = db.scalar(sa.select(class_names.c.origin).where(class_names.c.key == name_key(name)))
    about = db.execute(sa.select(*merges.c[_REMEMBERED]).where(merges.c.id == own)).first()
    if about is None:
        raise InputError(
            f"No merge of {name!r} into another class is on record. Give the name of the class "
            "that was merged: `aggregator log` lists merges."
        )
    origins, generation = [], [about.id]
    while generation:
        origins += generation
        generation = list(db.scalars(sa.select(merges.c.id).where(merges.c.target.in_(generation))))
    is_own = class_names.c.origin.in_(origins)
    keys = list(db.scalars(sa.select(class_names.c.key).where(is_own)))
    db.execute(sa.delete(merges).where(merges.c.id == about.id))
    db.execute(sa.insert(schema.classes), about._asdict())
    db.execute(sa.update(class_names).where(is_own).values(class_id=about.id))
    returning = ledger.c.class_id == joined, ledger.c.label.in_(keys)
    edits.apply(db, edits.each(db, lambda group: edits.with_class(group, about.id), *returning))
    fleet.update(db, edition=fleet.new_stamp())
    return about.id, keys
