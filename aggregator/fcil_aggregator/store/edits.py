"""Adding and changing the ledger's groups. Counts, sums and residuals follow in the same step."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import sqlalchemy as sa

from fcil_aggregator.store import classes, fleet, groups, heads, marks, schema, sums
from fcil_aggregator.store.groups import (
    IS_LEFT_OUT,
    IS_SET_ASIDE,
    JUDGED,
    NO_CLASS,
    LedgerGroup,
    LedgerState,
)
from fcil_aggregator.store.schema import claims, entries, ledger, means, usage

_BATCH = 512
_THIS = ledger.c.seq == sa.bindparam("row")
_UPDATE, _DELETE = sa.update(ledger).where(_THIS), sa.delete(ledger).where(_THIS)
_DELETE_MEANS = sa.delete(means).where(means.c.seq == sa.bindparam("row"))
_ADD, _ADD_MEANS = sa.insert(ledger), sa.insert(means)
_COLUMNS = LedgerGroup._fields[:-1]
_LAST_SEQS = sa.select(
    sa.select(sa.func.max(ledger.c.seq)).scalar_subquery(), schema.fleet.c.summed
)


class Edit(NamedTuple):
    """A group as it is, and as it is to be. None deletes it."""

    old: LedgerGroup
    new: LedgerGroup | None


class Selection(NamedTuple):
    """The groups of a device, a class and some tasks. None stands for any."""

    device: str | None = None
    class_id: int | None = None
    task: int | None = None
    before_task: int | None = None
    only_set_aside: bool = False

    def conditions(self) -> list[sa.ColumnElement[bool]]:
        given = {"device": self.device, "class_id": self.class_id, "task": self.task}
        found = [ledger.c[name] == value for name, value in given.items() if value is not None]
        if self.before_task is not None:
            found.append(ledger.c.task < self.before_task)
        return [*found, IS_SET_ASIDE] if self.only_set_aside else found


def add(db: sa.Connection, new: Sequence[LedgerGroup]) -> None:
    if not new:
        return
    if (blocked := classes.blocked_ids(db)) & {group.class_id for group in new}:
        new = [edit.new for edit in _settled(db, map(Edit, new, new), blocked) if edit.new]
    # A number that the running sums have passed is never used again, even if its row is gone.
    last = max(seq or 0 for seq in db.execute(_LAST_SEQS).one())
    numbered = [group._replace(seq=seq) for seq, group in enumerate(new, last + 1)]
    db.execute(_ADD, [dict(zip(_COLUMNS, group, strict=False)) for group in numbered])
    _add_means(db, numbered)
    classes.count(db, counts_by_class(group for group in new if group.counts))


def _add_means(db: sa.Connection, some: Iterable[LedgerGroup]) -> None:
    rows = [
        {"seq": group.seq, "space": space, "is_first": space == group.space, "mean": mean}
        for group in some
        for space, mean in group.means.items()
    ]
    if rows:
        db.execute(_ADD_MEANS, rows)


def apply(db: sa.Connection, edits: Iterable[Edit]) -> None:
    left_classes: set[int] = set()
    summed, remaining = fleet.read(db).summed, iter(edits)
    blocked = classes.blocked_ids(db)
    while batch := _settled(db, islice(remaining, _BATCH), blocked):
        _write(db, batch)
        old = [edit.old for edit in batch if edit.old.counts]
        new = [edit.new for edit in batch if edit.new and edit.new.counts]
        classes.count(db, counts_by_class(new, old))
        sums.add(db, (g for g in new if g.seq <= summed), (g for g in old if g.seq <= summed))
        classes.mark_changed(db, {group.class_id for edit in batch for group in edit if group})
        left_classes |= {edit.old.class_id for edit in batch}
        if tasks := [edit.old.task for edit in batch if _leaves_its_class(edit)]:
            heads.discard_residuals(db, min(tasks))
            fleet.update(db, removals=fleet.new_stamp())
    classes.delete_empty(db, left_classes)


def _settled(db: sa.Connection, edits: Iterable[Edit], blocked: set[int]) -> list[Edit]:
    """Return the edits with states that follow the blocks.

    All that a device must be told of gets a new mark.
    """
    found, mark = [], 0
    for old, wanted in edits:
        new = wanted and _heeding(wanted, blocked)
        if new and _verdict(new) != _verdict(old):
            mark = mark or marks.add(db)
            new = new._replace(mark=mark)
        found.append(Edit(old, new))
    return found


def _heeding(group: LedgerGroup, blocked: set[int]) -> LedgerGroup:
    if group.class_id in blocked:
        return (
            group if group.state == LedgerState.DROPPED else with_state(group, LedgerState.BLOCKED)
        )
    return with_state(group, LedgerState.KEPT) if group.state == LedgerState.BLOCKED else group


def _verdict(group: LedgerGroup) -> tuple[str, int, int] | None:
    """Return what a device is told of a group, or None if it is kept.

    A device holds a verdict only for the class that it was given for.
    """
    return (
        None if group.state == LedgerState.KEPT else (group.state, group.looks_like, group.class_id)
    )


def _leaves_its_class(edit: Edit) -> bool:
    old, new = edit
    return old.counts and not (new and new.counts and new.class_id == old.class_id)


def _write(db: sa.Connection, batch: list[Edit]) -> None:
    if deleted := [{"row": old.seq} for old, new in batch if new is None]:
        db.execute(_DELETE, deleted)
    other_means = [(old, new) for old, new in batch if new is None or new.means != old.means]
    if other_means:
        db.execute(_DELETE_MEANS, [{"row": old.seq} for old, _ in other_means])
        _add_means(db, (new for _, new in other_means if new))
    by_columns: dict[tuple[str, ...], list[dict[str, object]]] = defaultdict(list)
    for old, new in batch:
        fields = zip(_COLUMNS, old, new or old, strict=False)
        if changed := {name: value for name, before, value in fields if value != before}:
            by_columns[tuple(changed)].append(changed | {"row": old.seq})
    for rows in by_columns.values():
        db.execute(_UPDATE, rows)


def counts_by_class(
    added: Iterable[LedgerGroup], taken: Iterable[LedgerGroup] = ()
) -> dict[int, tuple[int, int]]:
    """Return the change in (images, views) of each class."""
    counts: dict[int, tuple[int, int]] = {}
    for sign, some in (1, added), (-1, taken):
        for group in some:
            images, views = counts.get(group.class_id, (0, 0))
            counts[group.class_id] = images + sign * group.images, views + sign * group.views
    return counts


def each(
    db: sa.Connection,
    change: Callable[[LedgerGroup], LedgerGroup | None],
    *conditions: sa.ColumnElement[bool],
) -> Iterator[Edit]:
    return (Edit(group, change(group)) for group in groups.matching(db, *conditions))


def with_state(group: LedgerGroup, state: LedgerState, looks_like: int = NO_CLASS) -> LedgerGroup:
    return group._replace(state=state, looks_like=looks_like)


def with_class(group: LedgerGroup, class_id: int) -> LedgerGroup:
    """Return the group in another class. What was decided about its old label no longer holds."""
    if class_id == group.class_id:
        return group
    group = group._replace(class_id=class_id, accepted=False)
    is_undecided = group.state in (*groups.SET_ASIDE, LedgerState.EXPIRED)
    return with_state(group, LedgerState.KEPT) if is_undecided else group


def accepted(group: LedgerGroup) -> LedgerGroup:
    is_ageless = group.is_ageless or group.state == LedgerState.EXPIRED
    return with_state(group, LedgerState.KEPT)._replace(accepted=True, is_ageless=is_ageless)


ACCEPTABLE_STATES = *groups.SET_ASIDE, LedgerState.DROPPED, LedgerState.EXPIRED
DROPPABLE = (
    ledger.c.state.in_([*JUDGED, LedgerState.EXPIRED, LedgerState.BLOCKED]),
    ledger.c.class_id != NO_CLASS,
)
ACCEPTABLE = IS_LEFT_OUT, ledger.c.state.in_(ACCEPTABLE_STATES)


def drop(db: sa.Connection, selection: Selection) -> None:
    def dropped(group: LedgerGroup) -> LedgerGroup:
        return with_state(group, LedgerState.DROPPED)._replace(accepted=False, is_ageless=False)

    apply(db, each(db, dropped, *DROPPABLE, *selection.conditions()))


def accept(db: sa.Connection, selection: Selection) -> None:
    apply(db, each(db, accepted, *ACCEPTABLE, *selection.conditions()))


def remove_class(db: sa.Connection, class_id: int) -> None:
    """Remove a class, and delete its means.

    Each group's row stays, so that a replay does not bring it back.
    """

    def removed(group: LedgerGroup) -> LedgerGroup:
        return with_state(group, LedgerState.REMOVED)._replace(
            class_id=NO_CLASS, guesses=None, means={}
        )

    apply(db, each(db, removed, ledger.c.class_id == class_id))


def forget_devices(db: sa.Connection, devices: list[str]) -> None:
    apply(db, each(db, lambda _: None, ledger.c.device.in_(devices)))
    db.execute(sa.delete(entries).where(entries.c.device.in_(devices)))
    for table in claims, usage:
        db.execute(sa.delete(table).where(table.c.family.in_(devices)))
