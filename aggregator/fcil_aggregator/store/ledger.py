"""How the ledger keeps the groups that devices send, and what it tells them of those."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from fcil_aggregator.store import classes, edits, fleet, groups, heads, intake, marks
from fcil_aggregator.store.batching import rows_with
from fcil_aggregator.store.classes import Name, Room
from fcil_aggregator.store.edits import Edit
from fcil_aggregator.store.entries import Sender
from fcil_aggregator.store.groups import IS_LEFT_OUT, NO_CLASS, LedgerGroup, LedgerState
from fcil_aggregator.store.intake import GroupKey, Present, Quotas, Written
from fcil_aggregator.store.schema import ledger
from fcil_proto.messages import (
    Ack,
    Amend,
    Change,
    Contribute,
    Groups,
    LeftOutGroups,
    Review,
    Standing,
)
from fcil_proto.names import name_key
from fcil_proto.stored.records import StoredArray

_MOST_SPACES = 8
"""The most spaces in which a group keeps means, which bounds what reading it costs."""
_IS_MARKED = ledger.c.mark > sa.literal_column("0")
"""The condition for a group that has a mark.

It is spelt out, since a partial index serves only a query that repeats its condition.
"""

LeftOutIds = defaultdict[tuple[str, int], list[bytes]]
"""The ids of groups that are left out, by the reason and by the class that they look like."""


class GroupKeeper:
    """The `Keeper` of a fleet that is not masked. Only a new class is written at once."""

    def __init__(self, db: sa.Connection) -> None:
        self._db = db
        self._known: dict[str, Name] = {}
        self._added: list[LedgerGroup] = []

    def find(self, wanted: Sequence[GroupKey]) -> dict[GroupKey, Present]:
        columns = ledger.c["seq", "revision", "label", "state"]
        rows = rows_with(self._db, (ledger.c.family, ledger.c.id), wanted, *columns)
        return {
            (family, group_id): Present(seq, revision, label, state == LedgerState.REMOVED)
            for family, group_id, seq, revision, label, state in rows
        }

    def prepare(self, messages: Sequence[Contribute]) -> None:
        names = (item.name for message in messages for item in message.classes)
        self._known = classes.look_up(self._db, chain(names, *(m.guessed for m in messages)))

    def add(
        self, sender: Sender, task: int, message: Contribute, new: set[bytes], room: Room
    ) -> Written:
        known = self._known
        wanted = {n: item for n, item in enumerate(message.classes) if not new.isdisjoint(item.ids)}
        classes.add_missing(self._db, [i.name for i in wanted.values()], known, sender.family, room)
        no_room = tuple(n for n, item in wanted.items() if name_key(item.name) not in known)
        added = {
            group.id: group
            for position, item in wanted.items()
            if position not in no_room
            for group in _new_groups(sender, task, message, item, known)
            if group.id in new
        }
        self._added += added.values()
        views = sum(group.views for group in added.values())
        return Written(list(added), _bytes_of(added.values()), views, no_room)

    def keep_out(self, sender: Sender, task: int, changes: Sequence[Change]) -> None:
        for change in changes:
            group = LedgerGroup(sender.family, change.group, sender.device, task)
            self._added.append(group._replace(state=LedgerState.REMOVED, revision=change.revision))

    def save(self, replaced: Sequence[int]) -> None:
        if replaced:
            self._db.execute(sa.delete(ledger).where(ledger.c.seq.in_(replaced)))
        if any(group.guesses for group in self._added):
            task = heads.task_in_force(self._db) or 0
            self._added = [group._replace(head_task=task) for group in self._added]
        edits.add(self._db, self._added)

    def change(
        self, sender: Sender, message: Amend, due: Mapping[int, Change], room: Room
    ) -> Written:
        db, names = self._db, [change.name for change in due.values() if change.name is not None]
        known = classes.look_up(db, names)
        classes.add_missing(db, names, known, sender.family, room)
        old = groups.fetch(db, sa.select(ledger).where(ledger.c.seq.in_(due)))
        new = [_changed(group, due[group.seq], message.paired_space, known) for group in old]
        edits.apply(db, map(Edit, old, new))
        no_room = tuple(
            position
            for position, change in enumerate(message.changes)
            if change.name in names and name_key(change.name or "") not in known
        )
        return Written(data_bytes=_bytes_of(new) - _bytes_of(old), no_room=no_room)


contribute = intake.adding(GroupKeeper)


def amend(db: sa.Connection, sender: Sender, message: Amend, quotas: Quotas) -> Ack:
    return intake.amend(db, GroupKeeper(db), sender, message, quotas)


def _bytes_of(some: Iterable[LedgerGroup]) -> int:
    return sum(len(mean) for group in some for mean in group.means.values())


def _new_groups(
    sender: Sender, task: int, message: Contribute, item: Groups, known: dict[str, Name]
) -> Iterator[LedgerGroup]:
    arrays = {message.space: item.means}
    if message.paired_space and item.paired:
        arrays.setdefault(message.paired_space, item.paired)
    means = {space: groups.pack_means(StoredArray.of(array)) for space, array in arrays.items()}
    label = name_key(item.name)
    for row, group_id in enumerate(item.ids):
        yield LedgerGroup(
            family=sender.family,
            id=group_id,
            device=sender.device,
            task=task,
            label=label,
            class_id=known[label].class_id,
            revision=message.revision,
            rank=groups.rank_of(means[message.space][row]),
            views=item.views[row],
            images=(item.images or item.views)[row],
            guesses=_guesses(item.guesses[row], message.guessed, known) if item.guesses else None,
            space=message.space,
            means={space: packed[row] for space, packed in means.items()},
        )


def _guesses(pairs: Sequence[int], guessed: Sequence[str], known: dict[str, Name]) -> bytes | None:
    """Pack a group's guesses as (name id, count) pairs.

    A name's id follows its class through renames and merges.
    """
    stored = [
        (name.id, count)
        for position, count in zip(pairs[::2], pairs[1::2], strict=True)
        if (name := known.get(name_key(guessed[position])))
    ]
    return msgspec.msgpack.encode(stored) if stored else None


def _changed(
    group: LedgerGroup, change: Change, space: str | None, known: dict[str, Name]
) -> LedgerGroup:
    label = name_key(change.name) if change.name is not None else ""
    group = edits.with_class(group, known[label].class_id if label in known else NO_CLASS)
    if change.paired and space and space != group.space and len(group.means) < _MOST_SPACES:
        (mean,) = groups.pack_means(StoredArray.of(change.paired))
        group = group._replace(means={**group.means, space: mean})
    return group._replace(label=label, revision=change.revision)


def standing(db: sa.Connection, family: str, review: Review) -> Standing:
    """Return what the operator and the aggregator have made of a family's groups."""
    since = marks.number_of(db, review.since)
    ids: LeftOutIds = defaultdict(list)
    for group_id, verdict in verdicts(db, family, since).items():
        ids[verdict].append(group_id)
    # Format 1 removed a class's groups without a trace, so their devices have to ask.
    asked = [(family, group_id) for group_id in review.groups]
    for _, group_id in set(asked) - GroupKeeper(db).find(asked).keys():
        ids[LedgerState.REMOVED, NO_CLASS].append(group_id)
    mark = marks.newest(db) if ids or since else b""
    return replace(standing_of(db, ids), mark=mark, is_partial=bool(since))


def verdicts(db: sa.Connection, family: str, since: int) -> dict[bytes, tuple[str, int]]:
    """Return by id why each of a family's groups is left out, and the class that it looks like.

    After the mark `since`, what was dropped, expired or blocked is listed only if it has changed,
    since that piles up with the years. A group that is kept again has an empty reason.
    """
    own = sa.select(*ledger.c["id", "state", "looks_like"]).where(ledger.c.family == family)
    states = (
        [*groups.SET_ASIDE, LedgerState.REMOVED] if since else set(LedgerState) - {LedgerState.KEPT}
    )
    rows = list(db.execute(own.where(IS_LEFT_OUT, ledger.c.state.in_(states))))
    if since:
        rows += db.execute(own.where(_IS_MARKED, ledger.c.mark > since))
    return {key: ("" if state == LedgerState.KEPT else state, like) for key, state, like in rows}


def standing_of(db: sa.Connection, ids: LeftOutIds) -> Standing:
    names = {row.id: row.name for row in classes.rows(db).values()} if ids else {}
    left_out = tuple(
        LeftOutGroups(LedgerState.DROPPED, tuple(members), cause=state)
        if state in (LedgerState.EXPIRED, LedgerState.BLOCKED)
        else LeftOutGroups(state, tuple(members), names.get(looks_like, ""))
        for (state, looks_like), members in ids.items()
    )
    edition, blocked = fleet.read(db).edition, tuple(classes.blocked_keys(db))
    return Standing(edition, classes.aliases(db), left_out, blocked=blocked)


def spaces(db: sa.Connection) -> set[str]:
    query = sa.select(ledger.c.space).where(ledger.c.state != LedgerState.REMOVED)
    return set(db.scalars(query.distinct()))
