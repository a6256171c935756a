"""Leaving out the groups that are older than `max_age`, but for each class's newest views.

Which those are follows from the ledger, the setting and the time alone. So they come back if the
setting is raised, or if the newer views are taken back.
"""

import time
from collections import Counter
from collections.abc import Iterator

import sqlalchemy as sa

from fcil_aggregator.store import audit, edits, fleet
from fcil_aggregator.store.edits import Edit
from fcil_aggregator.store.groups import IS_LEFT_OUT, JUDGED, LedgerState
from fcil_aggregator.store.schema import classes, ledger

NEWEST_VIEWS = 30
"""A class keeps its newest tasks that have this many views.

benchmarks/second_year.py gives the cost.
"""

_CAN_AGE = ledger.c.is_ageless == sa.false()
_NEWEST = (
    sa.select(ledger.c.task, ledger.c.views)
    .where(*(ledger.c[name] == sa.bindparam(name) for name in ("class_id", "state", "is_ageless")))
    .where(ledger.c.seq + 0 <= sa.bindparam("summed"))
    .order_by(ledger.c.task.desc())
    .limit(NEWEST_VIEWS)
)
_COUNTED = (LedgerState.KEPT, False), (LedgerState.KEPT, True), (LedgerState.EXPIRED, False)
"""The kinds of group that may be a class's newest views, by state and by `is_ageless`."""


def _first(state: LedgerState, order: sa.ColumnElement[int]) -> sa.ScalarSelect[int]:
    own = ledger.c.class_id == classes.c.id, ledger.c.state == state, _CAN_AGE
    return sa.select(ledger.c.task).where(*own).order_by(order).limit(1).scalar_subquery()


_EXTENTS = sa.select(
    classes.c.id,
    _first(LedgerState.EXPIRED, ledger.c.task.desc()),
    *(_first(state, ledger.c.task) for state in JUDGED),
)
_ANY_EXPIRED = (
    sa.select(ledger.c.seq).where(IS_LEFT_OUT, ledger.c.state == LedgerState.EXPIRED).limit(1)
)


def find(db: sa.Connection, max_age: float | None) -> dict[int, int]:
    """Return the first task to keep of each class that has groups to age out or bring back."""
    if max_age is None and db.scalar(_ANY_EXPIRED) is None:
        return {}
    young = 0 if max_age is None else fleet.first_task_after(db, time.time() - max_age)
    summed, found = fleet.read(db).summed, {}
    for class_id, last_expired, *firsts in db.execute(_EXTENTS).all():
        oldest = min((task for task in firsts if task is not None), default=young)
        if oldest < young or last_expired is not None:
            first = min(young, _first_of_newest(db, class_id, summed))
            if oldest < first or (last_expired is not None and last_expired >= first):
                found[class_id] = first
    return found


def _first_of_newest(db: sa.Connection, class_id: int, summed: int) -> int:
    """Return the task from which on a class has `NEWEST_VIEWS`, or 0 if it has fewer in all."""
    by_task: Counter[int] = Counter()
    for state, is_ageless in _COUNTED:
        wanted = {"class_id": class_id, "state": state, "is_ageless": is_ageless, "summed": summed}
        for task, views in db.execute(_NEWEST, wanted):
            by_task[task] += views
    total = 0
    for task in sorted(by_task, reverse=True):
        total += by_task[task]
        if total >= NEWEST_VIEWS:
            return task
    return 0


def record(db: sa.Connection, first_tasks: dict[int, int]) -> None:
    """Carry out what `find` gave."""
    images: dict[str, Counter[int]] = {LedgerState.EXPIRED: Counter(), LedgerState.KEPT: Counter()}

    def changes(
        class_id: int, state: LedgerState, *which: sa.ColumnElement[bool]
    ) -> Iterator[Edit]:
        own = ledger.c.class_id == class_id, _CAN_AGE, *which
        for edit in edits.each(db, lambda group: edits.with_state(group, state), *own):
            images[state][class_id] += edit.old.images
            yield edit

    def of_all_classes() -> Iterator[Edit]:
        state, task = ledger.c.state, ledger.c.task
        for class_id, first in first_tasks.items():
            yield from changes(class_id, LedgerState.EXPIRED, state.in_(JUDGED), task < first)
            yield from changes(
                class_id, LedgerState.KEPT, state == LedgerState.EXPIRED, task >= first
            )

    edits.apply(db, of_all_classes())
    for state, action in (
        (LedgerState.EXPIRED, "aged out"),
        (LedgerState.KEPT, "no longer aged out"),
    ):
        if counts := images[state]:
            classes_named = "one class" if len(counts) == 1 else f"{len(counts)} classes"
            detail = f"{counts.total()} images of {classes_named}"
            audit.record(db, audit.Actor.AGGREGATOR, action, detail)
