"""What devices do to the ledger. A call that refuses has changed nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store import classes, edits, entries, fleet, groups
from fcil_aggregator.store.batching import Batched, rows_with
from fcil_aggregator.store.classes import Name, Room
from fcil_aggregator.store.edits import Edit
from fcil_aggregator.store.entries import NewEntry, Sender, Stored
from fcil_aggregator.store.groups import IS_LEFT_OUT, NO_CLASS, Group, State
from fcil_aggregator.store.schema import ledger
from fcil_proto.errors import RefusedError
from fcil_proto.messages import (
    Ack,
    Amend,
    Change,
    Check,
    Claim,
    Claimed,
    Contribute,
    Groups,
    LeftOut,
    Missing,
    Standing,
)
from fcil_proto.names import name_key
from fcil_proto.stored.records import StoredArray

_OWN_GROUPS = sa.select(ledger).where(
    ledger.c.family == sa.bindparam("family"),
    ledger.c.id.in_(sa.bindparam("ids", expanding=True)),
)
_ADD = sa.insert(ledger)


class Quotas(NamedTuple):
    classes: Room
    device_bytes: int


@Batched
def contribute(
    db: sa.Connection, calls: Sequence[tuple[Sender, Contribute, Quotas]]
) -> list[Ack | RefusedError]:
    """Store the groups of every class for which there is room."""
    intake = _Intake(db, [(sender.family, message) for sender, message, _ in calls])
    refusals: dict[int, RefusedError] = {}
    for place, call in enumerate(calls):
        try:
            intake.take(*call)
        except RefusedError as refusal:
            refusals[place] = refusal.with_traceback(None)
    stored = intake.save()
    return [
        refusals.get(place) or _ack(db, sender, stored[message.id], quotas)
        for place, (sender, message, quotas) in enumerate(calls)
    ]


class _Intake:
    """Takes contributions as if one after another, with all reading before and all writing after.

    Only a new class is written at once, for its id.
    """

    def __init__(self, db: sa.Connection, offered: Sequence[tuple[str, Contribute]]) -> None:
        self._db = db
        messages = [message for _, message in offered]
        self._gaps = entries.unknown_receipts(db, (message.receipt for message in messages))
        self._stored = entries.find_all(db, [message.id for message in messages])
        self._usage = entries.usage_of(db, [family for family, _ in offered])
        self._claims = entries.Claims(
            db, ((family, claim) for family, message in offered for claim in message.claims)
        )
        ids = (
            (family, group_id)
            for family, message in offered
            for item in message.classes
            for group_id in item.ids
        )
        self._present: defaultdict[str, set[bytes]] = defaultdict(set)
        for family, group_id in rows_with(db, (ledger.c.family, ledger.c.id), ids):
            self._present[family].add(group_id)
        names = [item.name for message in messages for item in message.classes]
        self._known = classes.look_up(db, chain(names, *(message.guessed for message in messages)))
        self._entries: dict[bytes, NewEntry] = {}
        self._groups: list[Group] = []
        self._used: Counter[str] = Counter()

    def take(self, sender: Sender, message: Contribute, quotas: Quotas) -> None:
        if message.receipt in self._gaps:
            raise entries.gap()
        if message.id in self._stored or message.id in self._entries:
            return
        family, known, task = sender.family, self._known, self._usage.task
        self._usage.require_room(family, quotas.device_bytes, self._used[family])
        if self._claims.reserve(family, message.id, message.claims):
            raise RefusedError("cloned", "A copy of this device has shared some of these images.")
        # After a restore, groups that once found no room may come in two entries.
        present = self._present[family]
        names = [item.name for item in message.classes if not present.issuperset(item.ids)]
        classes.add_missing(self._db, names, known, family, quotas.classes)
        no_room = tuple(
            position
            for position, item in enumerate(message.classes)
            if item.name in names and name_key(item.name) not in known
        )
        new = [
            group
            for item in message.classes
            if name_key(item.name) in known
            for group in _new_groups(sender, task, message, item, known)
            if group.id not in present
        ]
        present.update(group.id for group in new)
        self._groups += new
        data_bytes = sum(len(group.mean) + len(group.paired) for group in new)
        self._used[family] += entries.quota_bytes(1 + len(new) + len(message.claims), data_bytes)
        views = sum(group.views for group in new)
        self._entries[message.id] = NewEntry(message.id, sender.device, task, views, no_room)

    def save(self) -> dict[bytes, Stored]:
        """Every entry that was not refused, by id."""
        self._claims.save()
        add_groups(self._db, self._groups)
        entries.use_all(self._db, self._used)
        return self._stored | entries.add_all(self._db, list(self._entries.values()))


def add_groups(db: sa.Connection, new: Sequence[Group]) -> None:
    if new:
        db.execute(_ADD, [dict(zip(Group._fields[1:], g[1:], strict=True)) for g in new])
        classes.count(db, edits.counts_by_class(group for group in new if group.counts))


def _new_groups(
    sender: Sender, task: int, message: Contribute, item: Groups, known: dict[str, Name]
) -> Iterator[Group]:
    means = groups.pack_means(StoredArray.of(item.means))
    paired = groups.pack_means(StoredArray.of(item.paired)) if item.paired else [b""] * len(means)
    for row, mean in enumerate(means):
        yield Group(
            seq=0,
            family=sender.family,
            id=item.ids[row],
            device=sender.device,
            task=task,
            class_id=known[name_key(item.name)].class_id,
            state=State.KEPT,
            accepted=False,
            looks_like=NO_CLASS,
            revision=0,
            rank=groups.rank_of(mean),
            views=item.views[row],
            images=(item.images or item.views)[row],
            guesses=_guesses(item.guesses[row], message.guessed, known) if item.guesses else None,
            space=message.space,
            paired_space=message.paired_space or "",
            paired_dim=item.paired.shape[1] if item.paired else 0,
            mean=mean,
            paired=paired[row],
        )


def _guesses(pairs: Sequence[int], guessed: Sequence[str], known: dict[str, Name]) -> bytes | None:
    """(name id, count) pairs. A name's id follows its class through renames and merges."""
    stored = [
        (name.id, count)
        for position, count in zip(pairs[::2], pairs[1::2], strict=True)
        if (name := known.get(name_key(guessed[position])))
    ]
    return msgspec.msgpack.encode(stored) if stored else None


def amend(db: sa.Connection, sender: Sender, message: Amend, quotas: Quotas) -> Ack:
    """Relabel, withdraw, bring back or pair groups. Changes to unknown groups are ignored."""
    entries.require(db, message.receipt)
    if stored := entries.find(db, message.id):
        return _ack(db, sender, stored, quotas)
    ids = [change.group for change in message.changes]
    own = groups.fetch(db, _OWN_GROUPS, family=sender.family, ids=ids)
    newest = {change.group: change for change in sorted(message.changes, key=lambda c: c.revision)}
    due = [
        (group, newest[group.id])
        for group in own
        if newest[group.id].revision > group.revision and group.state != State.REMOVED
    ]
    names = [change.name for _, change in due if change.name is not None]
    # A device at its quota can still take back what it taught.
    is_withdrawal = bool(due) and not names
    quota = 2**62 if is_withdrawal else quotas.device_bytes
    task = entries.open_task_within_quota(db, sender.family, quota)
    known = classes.look_up(db, names)
    classes.add_missing(db, names, known, sender.family, quotas.classes)
    changed = [Edit(g, _changed(g, change, message.paired_space, known)) for g, change in due]
    edits.apply(db, changed)
    no_room = tuple(
        position
        for position, change in enumerate(message.changes)
        if change.name in names and name_key(change.name or "") not in known
    )
    paired_bytes = sum(len(new.paired) - len(old.paired) for old, new in changed if new)
    entries.use(db, sender.family, 1, paired_bytes)
    return _ack(db, sender, entries.add(db, message.id, sender.device, task, 0, no_room), quotas)


def _changed(
    group: Group, change: Change, paired_space: str | None, known: dict[str, Name]
) -> Group:
    name = known.get(name_key(change.name)) if change.name is not None else None
    group = edits.with_class(group, name.class_id if name else NO_CLASS)
    if change.paired and paired_space and paired_space != group.space:
        (paired,) = groups.pack_means(StoredArray.of(change.paired))
        dim = change.paired.shape[0]
        group = group._replace(paired_space=paired_space, paired_dim=dim, paired=paired)
    return group._replace(revision=change.revision)


def _ack(db: sa.Connection, sender: Sender, stored: Stored, quotas: Quotas) -> Ack:
    reason = classes.room_left(db, sender.family, quotas.classes)[1] if stored.no_room else ""
    return Ack(stored.task, stored.receipt, stored.no_room, reason)


def claim(db: sa.Connection, sender: Sender, message: Claim, quotas: Quotas) -> Claimed:
    entries.open_task_within_quota(db, sender.family, quotas.device_bytes)
    taken = entries.reserve(db, sender.family, message.id, message.claims)
    entries.use(db, sender.family, 0 if taken else len(message.claims))
    return Claimed(tuple(taken))


def check(db: sa.Connection, message: Check) -> Missing:
    tasks = entries.tasks_of(db, message.ids)
    missing = tuple(entry_id for entry_id in message.ids if entry_id not in tasks)
    return Missing(missing, entries.newest_receipt(db), max(tasks.values(), default=0))


def standing(db: sa.Connection, family: str) -> Standing:
    """What the operator and the aggregator have made of a family's groups."""
    query = sa.select(ledger.c.state, ledger.c.looks_like, ledger.c.id).where(
        IS_LEFT_OUT,
        ledger.c.state.in_([state for state in State if state is not State.KEPT]),
        ledger.c.family == family,
    )
    ids: dict[tuple[str, int], list[bytes]] = defaultdict(list)
    for state, looks_like, group_id in db.execute(query):
        ids[state, looks_like].append(group_id)
    names = {row.id: row.name for row in classes.rows(db).values()} if ids else {}
    left_out = tuple(
        LeftOut(state, tuple(members), names.get(looks_like, ""))
        for (state, looks_like), members in ids.items()
    )
    return Standing(fleet.read(db).edition, classes.aliases(db), left_out)


def spaces(db: sa.Connection) -> set[str]:
    query = sa.select(ledger.c.space).where(ledger.c.state != State.REMOVED)
    return set(db.scalars(query.distinct()))
