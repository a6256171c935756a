"""Groups of the ledger, counted by device and class, as an operator is shown them."""

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store import access, classes, edits, fleet, sums
from fcil_aggregator.store.groups import IS_LEFT_OUT, IS_SET_ASIDE, NO_CLASS, State
from fcil_aggregator.store.schema import ledger, means


class Portion(msgspec.Struct):
    """What one device taught of one class, from `first_task` to `last_task`."""

    device: str
    device_name: str
    class_name: str = msgspec.field(name="class")
    looks_like: str | None
    reason: str
    """`disputed`, `harmful` or `dropped`; or `kept` if heads read it."""
    images: int
    views: int
    first_task: int
    last_task: int
    other_views: int = 0
    """In a masked fleet: the views of other pieces that go, or return, with these."""


def portions(
    db: sa.Connection, *conditions: sa.ColumnElement[bool], by_device: bool = True
) -> list[Portion]:
    """The largest first. What is set aside is counted apart from the rest."""
    owner = [ledger.c.device] if by_device else []
    query = sa.select(
        ledger.c.device if by_device else sa.literal("").label("device"),
        ledger.c.class_id,
        sa.func.max(ledger.c.looks_like),
        sa.func.min(ledger.c.state),
        sa.func.sum(ledger.c.images),
        sa.func.sum(ledger.c.views),
        sa.func.min(ledger.c.task),
        sa.func.max(ledger.c.task),
    )
    query = query.where(ledger.c.class_id != NO_CLASS, *conditions)
    rows = db.execute(query.group_by(*owner, ledger.c.class_id, IS_SET_ASIDE)).all()
    names = {row.id: row.name for row in classes.rows(db).values()} if rows else {}
    devices = access.device_names(db, {row.device for row in rows})
    found = [
        Portion(device, devices[device], names[own], names.get(rival), state, *map(int, counts))
        for device, own, rival, state, *counts in rows
    ]
    return sorted(found, key=lambda item: (-item.views, item.device_name, item.class_name))


def left_out(db: sa.Connection, *states: State) -> list[Portion]:
    return portions(db, IS_LEFT_OUT, ledger.c.state.in_(states))


def unpaired(db: sa.Connection, space: str) -> list[Portion]:
    """The kept groups that have no mean in `space`. A masked fleet's batches have no one device."""
    has_mean = sa.exists().where(means.c.seq == ledger.c.seq, means.c.space == space)
    in_need = ledger.c.class_id.in_(sums.classes_outside(db, space))
    conditions = in_need, ledger.c.state == State.KEPT, ~has_mean
    return portions(db, *conditions, by_device=not fleet.read(db).is_masked)


class GroupSelection:
    """The groups of a device, of a class and of a task. None stands for any.

    `drop` and `accept` return what the groups that they change were.
    """

    def __init__(
        self, db: sa.Connection, device: str | None, class_name: str | None, task: int | None
    ) -> None:
        self._db = db
        self.device = "" if device is None else access.find_device(db, device)
        class_id = None if class_name is None else classes.find(db, class_name)
        self._selection = edits.Selection(self.device or None, class_id, task)

    def drop(self, *, dry_run: bool, only_set_aside: bool) -> list[Portion]:
        selection = self._selection._replace(only_set_aside=only_set_aside)
        found = portions(self._db, *edits.DROPPABLE, *selection.conditions())
        if found and not dry_run:
            edits.drop(self._db, selection)
        return found

    def accept(self, *, dry_run: bool) -> list[Portion]:
        found = portions(self._db, *edits.ACCEPTABLE, *self._selection.conditions())
        if found and not dry_run:
            edits.accept(self._db, self._selection)
        return found
