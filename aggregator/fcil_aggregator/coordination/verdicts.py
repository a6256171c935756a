"""What the aggregator sets aside by itself: disputed groups, and those that the gate finds."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import sqlalchemy as sa

from fcil_aggregator.coordination.class_cache import ClassCache
from fcil_aggregator.store import access, audit, classes, edits
from fcil_aggregator.store.groups import NO_CLASS, SET_ASIDE, State
from fcil_aggregator.store.schema import ledger
from fcil_aggregator.tasks import log
from fcil_learning.outliers import gate, likeness
from fcil_learning.outliers.disputes import Dispute, Jury
from fcil_proto.commands.display import printable
from fcil_proto.head import Head


class Verdict(NamedTuple):
    """For the groups of one device, class and task."""

    about: Dispute
    state: State
    looks_like: int = NO_CLASS


class Findings(NamedTuple):
    """What differs from the store. `merges` is None if the suggestions are as they were."""

    verdicts: list[Verdict]
    merges: dict[int, int] | None

    @property
    def is_news(self) -> bool:
        return bool(self.verdicts) or self.merges is not None


def find_disputes(db: sa.Connection, cache: ClassCache) -> Findings:
    records = cache.records
    jury = Jury({key: item.evidence for key, item in records.items() if item.evidence}, cache.names)
    disputed = {
        about: rival
        for about, rival in jury.disputes().items()
        if (about.device, about.task) not in records[about.class_id].vouched
    }
    stored = {
        Dispute(class_id, *key): verdict
        for class_id, record in records.items()
        for key, verdict in (record.set_aside or {}).items()
    }
    found = [
        Verdict(about, State.DISPUTED, rival)
        for about, rival in disputed.items()
        if stored.get(about) != (State.DISPUTED, rival)
    ]
    # The gate trusts what came first. Once that is in dispute, what it turned away gets its turn.
    reopened = {verdict.about.class_id for verdict in found if verdict.about not in stored}
    found += [
        Verdict(about, State.KEPT)
        for about, (state, _) in stored.items()
        if about not in disputed and (state == State.DISPUTED or about.class_id in reopened)
    ]
    # A class that holds what the gate turned away is a mixture, which may resemble another.
    mixed = {about.class_id for about, (state, _) in stored.items() if state == State.HARMFUL}
    merges = {key: other for key, other in jury.merges().items() if mixed.isdisjoint((key, other))}
    return Findings(found, None if merges == classes.suggested_merges(db) else merges)


def record_disputes(db: sa.Connection, findings: Findings) -> None:
    record(db, findings.verdicts)
    if findings.merges is not None:
        classes.suggest_merges(db, findings.merges)


def find_harmful(cache: ClassCache, last: Head, new: Head) -> list[Verdict]:
    records = cache.records
    changes = {key: record.change for key, record in records.items() if record.change}
    noises = [item.evidence.noise for item in records.values() if item.evidence]
    if not changes or not any(noises):
        return []

    def earlier(class_id: int) -> gate.Earlier | None:
        summary = records[class_id].summary
        if summary is None or not records[class_id].has_earlier_groups:
            return None
        mean = likeness.Mean(summary.mean, summary.views)
        return gate.Earlier(mean, summary.residuals(gate.SAMPLE_GROUPS))

    usual = likeness.pooled([noise for noise in noises if noise])
    return [
        Verdict(Dispute(class_id, batch.device, task), State.HARMFUL, looks_like or NO_CLASS)
        for class_id, batch, looks_like in gate.culprits(last, new, changes, earlier, usual)
        for task in batch.tasks
        if (batch.device, task) not in records[class_id].vouched
    ]


def record(db: sa.Connection, verdicts: list[Verdict]) -> None:
    tasks: dict[tuple[int, str, State, int], list[int]] = defaultdict(list)
    for about, state, looks_like in verdicts:
        tasks[about.class_id, about.device, state, looks_like].append(about.task)
    edits.apply(db, chain.from_iterable(_edits(db, *key, some) for key, some in tasks.items()))
    names = {row.id: repr(row.name) for row in classes.rows(db).values()}
    devices = access.device_names(db, {verdict.about.device for verdict in verdicts})
    for (class_id, device, state, looks_like), some in tasks.items():
        detail = f"{names.get(class_id)} from {devices[device]}, task {_listed(some)}"
        if looks_like in names:
            detail += f", looks like {names[looks_like]}"
        action = "taken in again" if state is State.KEPT else f"set aside as {state}"
        audit.record(db, audit.Actor.AGGREGATOR, action, detail, device)
        log.warning("%s: %s.", action.capitalize(), printable(detail))


def _edits(
    db: sa.Connection, class_id: int, device: str, state: State, looks_like: int, tasks: list[int]
) -> Iterable[edits.Edit]:
    return edits.each(
        db,
        lambda group: edits.with_state(group, state, looks_like),
        *edits.Selection(device, class_id).conditions(),
        ledger.c.task.in_(tasks),
        ledger.c.state.in_([State.KEPT, *SET_ASIDE]),
        ~ledger.c.accepted,
    )


def _listed(tasks: list[int]) -> str:
    return f"{min(tasks)} to {max(tasks)}" if len(tasks) > 1 else str(tasks[0])
