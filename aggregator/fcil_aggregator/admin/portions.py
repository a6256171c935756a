"""Groups of the ledger, counted by device and class, as an operator is shown them."""

from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store import access, classes, edits, fleet, sums
from fcil_aggregator.store.groups import IS_LEFT_OUT, IS_SET_ASIDE, NO_CLASS, LedgerState
from fcil_aggregator.store.schema import ledger, means


class Portion(msgspec.Struct):
    """What one device taught of one class, from `first_task` to `last_task`."""

    device: str
    device_name: str
    class_name: str = msgspec.field(name="class")
    looks_like: str | None
    reason: str
    """Why the portion is left out of heads, or `kept` if heads read it.

    The reasons are `disputed`, `harmful`, `dropped`, `expired` and `blocked`.
    """
    images: int
    views: int
    first_task: int
    last_task: int
    other_views: int = 0
    """In a masked fleet: the views of other pieces that go, or return, with these."""


def portions(
    db: sa.Connection, *conditions: sa.ColumnElement[bool], by_device: bool = True
) -> list[Portion]:
    """Return the matching groups as portions, the largest first.

    Each state is counted apart, but for those that are set aside.
    """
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
    kind = sa.case((IS_SET_ASIDE, ""), else_=ledger.c.state)
    rows = db.execute(query.group_by(*owner, ledger.c.class_id, kind)).all()
    names = {row.id: row.name for row in classes.rows(db).values()} if rows else {}
    devices = access.device_names(db, {row.device for row in rows})
    found = [
        Portion(device, devices[device], names[own], names.get(rival), state, *map(int, counts))
        for device, own, rival, state, *counts in rows
    ]
    return sorted(found, key=lambda item: (-item.views, item.device_name, item.class_name))


def left_out(db: sa.Connection, *states: LedgerState, by_device: bool = True) -> list[Portion]:
    return portions(db, IS_LEFT_OUT, ledger.c.state.in_(states), by_device=by_device)


def unpaired(db: sa.Connection, space: str) -> list[Portion]:
    """Return the kept groups that have no mean in `space`.

    A masked fleet's batches have no one device.
    """
    has_mean = sa.exists().where(means.c.seq == ledger.c.seq, means.c.space == space)
    in_need = ledger.c.class_id.in_(sums.classes_outside(db, space))
    conditions = in_need, ledger.c.state == LedgerState.KEPT, ~has_mean
    return portions(db, *conditions, by_device=not fleet.read(db).is_masked)


class Criteria(NamedTuple):
    """What `drop` or `accept` is to change: all that matches each of these. None is any."""

    device: str | None = None
    class_name: str | None = None
    task: int | None = None
    before_task: int | None = None
    set_aside: bool = False

    def described(self) -> str:
        named = zip(("device", "class", "task", "before task"), self, strict=False)
        terms = [f"{key} {value!r}" for key, value in named if value is not None]
        return ", ".join([*terms, "set aside"] if self.set_aside else terms)


class GroupSelection:
    """The groups that match a command's criteria.

    `drop` and `accept` return what the groups that they change were.
    """

    def __init__(self, db: sa.Connection, wanted: Criteria) -> None:
        self._db = db
        self.device = "" if wanted.device is None else access.find_device(db, wanted.device)
        class_id = None if wanted.class_name is None else classes.find(db, wanted.class_name)
        self._selection = edits.Selection(
            self.device or None, class_id, wanted.task, wanted.before_task, wanted.set_aside
        )

    def drop(self, *, dry_run: bool) -> list[Portion]:
        found = portions(self._db, *edits.DROPPABLE, *self._selection.conditions())
        if found and not dry_run:
            edits.drop(self._db, self._selection)
        return found

    def accept(self, *, dry_run: bool) -> list[Portion]:
        found = portions(self._db, *edits.ACCEPTABLE, *self._selection.conditions())
        if found and not dry_run:
            edits.accept(self._db, self._selection)
        return found
