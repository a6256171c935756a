"""How entries are taken in, whether they hold groups or masked pieces.

Receipts, repeats, quotas, claims and revisions are handled here. A `Keeper` stores what is left.
A call that refuses has changed nothing.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import sqlalchemy as sa

from fcil_aggregator.store import classes, entries
from fcil_aggregator.store.batching import Batched
from fcil_aggregator.store.classes import Room
from fcil_aggregator.store.entries import NewEntry, Sender, Stored
from fcil_proto.errors import RefusedError
from fcil_proto.messages import Ack, Amend, Change, Check, Claim, Claimed, Contribute, Missing, Pool
from fcil_proto.names import name_key

_M = TypeVar("_M", Contribute, Pool)
_M_contra = TypeVar("_M_contra", Contribute, Pool, contravariant=True)
_NO_QUOTA = 2**62

GroupKey = tuple[str, bytes]
"""A family of devices, and the id that it gave to a group or a piece."""


class Quotas(NamedTuple):
    classes: Room
    device_bytes: int


class Present(NamedTuple):
    """What the store has under a `GroupKey`.

    `label` is the key of the name that its device last gave it, or empty. One that `is_removed`
    has no vector: its row only keeps a replay from bringing it back.
    """

    seq: int
    revision: int
    label: str
    is_removed: bool


class Written(NamedTuple):
    """What a keeper made of an entry. `added` has ids, and `no_room` is as in `Ack`."""

    added: Sequence[bytes] = ()
    data_bytes: int = 0
    views: int = 0
    no_room: tuple[int, ...] = ()


class Keeper(Protocol[_M_contra]):
    """A keeper that stores one kind of entry, in one transaction."""

    def find(self, wanted: Sequence[GroupKey]) -> dict[GroupKey, Present]: ...

    def prepare(self, messages: Sequence[_M_contra]) -> None:
        """Read at once what `add` will need for these messages."""

    def add(
        self, sender: Sender, task: int, message: _M_contra, new: set[bytes], room: Room
    ) -> Written:
        """Take those of the message's ids that are `new`, as far as there is room."""

    def keep_out(self, sender: Sender, task: int, changes: Sequence[Change]) -> None:
        """Add a removed row for each of these withdrawals."""

    def save(self, replaced: Sequence[int]) -> None:
        """Write what was added, and delete the rows `replaced`."""

    def change(
        self, sender: Sender, message: Amend, due: Mapping[int, Change], room: Room
    ) -> Written:
        """Apply changes to rows that have their vectors. `due` is by row."""


def adding(keeper_for: Callable[[sa.Connection], Keeper[_M]]) -> Batched[Ack, Sender, _M, Quotas]:
    """Return the job that takes in entries of new groups or pieces."""

    def together(
        db: sa.Connection, calls: Sequence[tuple[Sender, _M, Quotas]]
    ) -> list[Ack | RefusedError]:
        return _add_all(db, keeper_for(db), calls)

    return Batched(together)


def _add_all(
    db: sa.Connection, keeper: Keeper[_M], calls: Sequence[tuple[Sender, _M, Quotas]]
) -> list[Ack | RefusedError]:
    """Take entries in as if one after another, but with all reading first and all writing last."""
    offered = [(sender.family, message) for sender, message, _ in calls]
    messages = [message for _, message in offered]
    gaps = entries.unknown_receipts(db, (message.receipt for message in messages))
    stored = entries.find_all(db, [message.id for message in messages])
    usage = entries.usage_of(db, [family for family, _ in offered])
    claims = entries.Claims(db, ((family, c) for family, item in offered for c in item.claims))
    present = keeper.find([(family, own) for family, item in offered for own in item.group_ids])
    keeper.prepare(messages)
    new_entries: dict[bytes, NewEntry] = {}
    used: Counter[str] = Counter()
    replaced: list[int] = []

    def take(sender: Sender, message: _M, quotas: Quotas) -> None:
        family = sender.family
        if message.receipt in gaps:
            raise entries.gap()
        if message.id in stored or message.id in new_entries:
            return
        usage.require_room(family, quotas.device_bytes, used[family])
        if claims.reserve(family, message.id, message.claims):
            raise RefusedError("cloned", "A copy of this device has shared some of these images.")
        new = {own for own in message.group_ids if _is_new(present.get((family, own)), message)}
        written = keeper.add(sender, usage.task, message, new, quotas.classes)
        for own in written.added:
            if earlier := present.get((family, own)):
                replaced.append(earlier.seq)
            present[family, own] = Present(0, message.revision, "", is_removed=False)
        rows = 1 + len(written.added) + len(message.claims)
        used[family] += entries.quota_bytes(rows, written.data_bytes)
        about = sender.device, usage.task, written.views, written.no_room
        new_entries[message.id] = NewEntry(message.id, *about)

    refusals: dict[int, RefusedError] = {}
    for place, call in enumerate(calls):
        try:
            take(*call)
        except RefusedError as refusal:
            refusals[place] = refusal.with_traceback(None)
    claims.save()
    keeper.save(replaced)
    entries.use_all(db, used)
    stored |= entries.add_all(db, list(new_entries.values()))
    return [
        refusals.get(place) or _ack(db, sender, stored[message.id], quotas)
        for place, (sender, message, quotas) in enumerate(calls)
    ]


def _is_new(present: Present | None, message: Contribute | Pool) -> bool:
    """Return whether a group is new to the ledger.

    After a restore, a group may come in two entries. It counts once.
    """
    return present is None or (present.is_removed and message.revision > present.revision)


def amend(
    db: sa.Connection, keeper: Keeper[_M], sender: Sender, message: Amend, quotas: Quotas
) -> Ack:
    """Relabel, withdraw, bring back or pair what a device has sent."""
    entries.require(db, message.receipt)
    family = sender.family
    newest = {change.group: change for change in sorted(message.changes, key=lambda c: c.revision)}
    present = {own: row for (_, own), row in keeper.find([(family, own) for own in newest]).items()}
    lacking = tuple(
        position
        for position, change in enumerate(message.changes)
        if _needs_its_vector(change, present.get(change.group))
    )
    if stored := entries.find(db, message.id):
        return _ack(db, sender, stored, quotas, lacking)
    due: dict[int, Change] = {}
    kept_out, replaced = [], []
    for own, change in newest.items():
        row = present.get(own)
        if row and change.revision <= row.revision:
            continue
        if row and not row.is_removed:
            due[row.seq] = change
        elif change.name is None:  # A copy of the device may yet send it.
            kept_out.append(change)
            replaced += [row.seq] if row else []
    # A device at its quota can still take back what it taught.
    is_withdrawal = bool(due) and all(change.name is None for change in due.values())
    quota = _NO_QUOTA if is_withdrawal else quotas.device_bytes
    task = entries.open_task_within_quota(db, family, quota)
    written = keeper.change(sender, message, due, quotas.classes)
    keeper.keep_out(sender, task, kept_out)
    keeper.save(replaced)
    entries.use(db, family, 1 + len(kept_out) - len(replaced), written.data_bytes)
    stored = entries.add(db, message.id, sender.device, task, 0, written.no_room)
    return _ack(db, sender, stored, quotas, lacking)


def _needs_its_vector(change: Change, present: Present | None) -> bool:
    """Return whether a change needs a vector that the store lacks.

    What was removed stays out under the name that it had then.
    """
    if change.name is None:
        return False
    return present is None or (present.is_removed and present.label != name_key(change.name))


def _ack(
    db: sa.Connection, sender: Sender, stored: Stored, quotas: Quotas, lacking: tuple[int, ...] = ()
) -> Ack:
    reason = classes.room_left(db, sender.family, quotas.classes)[1] if stored.no_room else ""
    return Ack(stored.task, stored.receipt, stored.no_room, reason, lacking)


def claim(db: sa.Connection, sender: Sender, message: Claim, quotas: Quotas) -> Claimed:
    entries.open_task_within_quota(db, sender.family, quotas.device_bytes)
    claims = entries.Claims(db, ((sender.family, claim) for claim in message.claims))
    taken = claims.reserve(sender.family, message.id, message.claims)
    claims.save()
    entries.use(db, sender.family, 0 if taken else len(message.claims))
    return Claimed(tuple(taken))


def check(db: sa.Connection, message: Check) -> Missing:
    tasks = entries.tasks_of(db, message.ids)
    missing = tuple(entry_id for entry_id in message.ids if entry_id not in tasks)
    return Missing(missing, entries.newest_receipt(db), max(tasks.values(), default=0))
