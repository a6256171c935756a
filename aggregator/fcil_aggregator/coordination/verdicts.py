"""What the aggregator sets aside by itself, and the merges that it suggests."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import sqlalchemy as sa

from fcil_aggregator.coordination.class_cache import ClassCache
from fcil_aggregator.store import access, audit, classes, edits
from fcil_aggregator.store.groups import JUDGED, NO_CLASS, LedgerState
from fcil_aggregator.store.schema import ledger
from fcil_aggregator.tasks import log
from fcil_learning.outliers.verdicts import BatchKey, judge
from fcil_proto.commands.display import printable


class LessonVerdict(NamedTuple):
    """A verdict for the groups of one device, class and task."""

    about: BatchKey
    state: LedgerState
    looks_like: int = NO_CLASS


class News(NamedTuple):
    """The verdicts that differ from the store.

    `merges` is None if the suggestions are as they were.
    """

    verdicts: list[LessonVerdict]
    merges: dict[int, int] | None

    @property
    def is_any(self) -> bool:
        return bool(self.verdicts) or self.merges is not None


def find(db: sa.Connection, cache: ClassCache) -> News:
    records = cache.records
    stored = {
        BatchKey(class_id, *key): verdict
        for class_id, record in records.items()
        for key, verdict in (record.set_aside or {}).items()
    }
    models = {key: record.model for key, record in records.items() if record.model}
    found = judge(models, cache.names, stored)
    wanted = {
        about: (
            LedgerState.DISPUTED if is_outvoted else LedgerState.HARMFUL,
            looks_like or NO_CLASS,
        )
        for about, (is_outvoted, looks_like) in found.set_aside.items()
        if (about.device, about.task) not in records[about.class_id].vouched
    }
    verdicts = [
        LessonVerdict(about, *new) for about, new in wanted.items() if stored.get(about) != new
    ]
    verdicts += [LessonVerdict(about, LedgerState.KEPT) for about in stored if about not in wanted]
    return News(verdicts, None if found.merges == classes.suggested_merges(db) else found.merges)


def record(db: sa.Connection, news: News) -> None:
    if news.merges is not None:
        classes.suggest_merges(db, news.merges)
    verdicts = news.verdicts
    tasks: dict[tuple[int, str, LedgerState, int], list[int]] = defaultdict(list)
    for about, state, looks_like in verdicts:
        tasks[about.class_id, about.device, state, looks_like].append(about.task)
    edits.apply(db, chain.from_iterable(_edits(db, *key, some) for key, some in tasks.items()))
    names = {row.id: repr(row.name) for row in classes.rows(db).values()}
    devices = access.device_names(db, {verdict.about.device for verdict in verdicts})
    for (class_id, device, state, looks_like), some in tasks.items():
        detail = f"{names.get(class_id)} from {devices[device]}, task {_listed(some)}"
        if looks_like in names:
            detail += f", looks like {names[looks_like]}"
        action = "taken in again" if state is LedgerState.KEPT else f"set aside as {state}"
        audit.record(db, audit.Actor.AGGREGATOR, action, detail, device)
        log.warning("%s: %s.", action.capitalize(), printable(detail))


def _edits(
    db: sa.Connection,
    class_id: int,
    device: str,
    state: LedgerState,
    looks_like: int,
    tasks: list[int],
) -> Iterable[edits.Edit]:
    return edits.each(
        db,
        lambda group: edits.with_state(group, state, looks_like),
        *edits.Selection(device, class_id).conditions(),
        ledger.c.task.in_(tasks),
        ledger.c.state.in_(JUDGED),
        ~ledger.c.accepted,
    )


def _listed(tasks: list[int]) -> str:
    return f"{min(tasks)} to {max(tasks)}" if len(tasks) > 1 else str(tasks[0])
