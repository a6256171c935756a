"""The `Outbox` of a state folder: it makes ledger entries, and notes what became of them."""

import hashlib
import logging
import sqlite3
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from fcil_edge.storage import entries, groups, images, pieces, views
from fcil_edge.storage.entries import Entry
from fcil_edge.storage.groups import Group
from fcil_edge.storage.queries import pages
from fcil_edge.storage.records import (
    NO_ROOM,
    Amendment,
    ContributedClass,
    Contribution,
    Delivery,
    GroupChange,
    Stage,
)
from fcil_edge.storage.store import DeviceStore
from fcil_edge.sync import copies
from fcil_edge.sync.consent import helper_problem
from fcil_edge.sync.entry_messages import message_of
from fcil_edge.teaching import spaces
from fcil_edge.teaching.grouping import Grouping
from fcil_edge.teaching.live_classifier import LiveClassifier
from fcil_learning.whitening import Whitener, digest_of
from fcil_proto import limits
from fcil_proto.errors import ProtocolError, RefusedError
from fcil_proto.messages import (
    Ack,
    Claim,
    Contribute,
    LedgerEntry,
    Plan,
    Pool,
    Refusal,
    Translation,
    Whitening,
)
from fcil_proto.names import name_key
from fcil_proto.stored.records import StoredArray

if TYPE_CHECKING:
    from fcil_edge.sync.sealing import Sealer

_log = logging.getLogger("fcil_edge")
_ANY_TASK = 2**31
_RELEASED_GROUPS = 256
"""Groups whose features are deleted in one transaction, unless the disk is nearly full."""


class StoredOutbox:
    """`released` gives the last sum of the calls of `learn` that are ready to be shared."""

    def __init__(
        self,
        store: DeviceStore,
        classifier: LiveClassifier,
        released: Callable[[], int],
        floor: int,
        *,
        rounds: bool,
    ) -> None:
        self._store, self._classifier, self._released = store, classifier, released
        self._floor, self._rounds = floor, rounds
        self._last_sum = self._last_earlier_origin = 0
        self._keeps_features = False
        self._to_offer: list[int] = []
        self._sent: Entry | None = None
        self._contested: bytes | None = None
        """An entry that was refused for a copy's claims. Claiming them again shows which."""
        self._wanted_whitening = b""
        self.is_frugal = False
        """Set while the disk is nearly full: each step then frees more than it writes."""

    @property
    def receipt(self) -> bytes:
        return self._store.fleet.receipt

    @property
    def _least_views(self) -> int:
        return self._store.identity.least_views(self._floor)

    def begin_link(self) -> None:
        with self._store.transaction() as db:
            self._last_earlier_origin = images.last_origin(db)
        if self.is_frugal:
            self.release_features(_ANY_TASK)

    def begin_sharing(self, *, everything: bool) -> None:
        with self._store.transaction() as db:
            last = views.last_sum(db) if everything else self._released()
            self._last_sum = max(self._last_sum, last)

    def offer_again(self) -> None:
        with self._store.transaction() as db:
            found = groups.where(db, "left_out = ? AND NOT is_withdrawn", NO_ROOM)
            groups.mark_changed(db, [g.number for g in found if g.delivery == Delivery.STORED])
        self._to_offer = [group.number for group in found if group.delivery == Delivery.NO_ROOM]

    # Making entries

    def next_entry(self, plan: Plan, skip: Collection[bytes]) -> Claim | LedgerEntry | None:
        self._keeps_features = self._rounds and plan.rounds
        if helper_problem(self._store.identity, plan):
            return None
        with self._store.transaction() as db:
            entry = self._sent = self._choose(db, plan, skip)
            if entry is None:
                return None
            needs_claims = entry.stage == Stage.UNCLAIMED or entry.id == self._contested
            if needs_claims and isinstance(entry.record, Contribution):
                return Claim(entry.id, entry.record.claims)
            return message_of(db, entry, self.receipt, self._sealer() if plan.masking else None)

    def _sealer(self) -> "Sealer":
        from fcil_edge.sync.sealing import Sealer  # It needs the `masked` extra.

        identity = self._store.identity
        assert identity.helper is not None
        return Sealer(identity.helper, identity.salt)

    def _choose(self, db: sqlite3.Connection, plan: Plan, skip: Collection[bytes]) -> Entry | None:
        refused = []
        for number in entries.unacknowledged(db):
            entry = entries.numbered(db, number)
            if entry.id in skip:
                refused.append(entry)
            elif isinstance(entry.record, Amendment):
                # One that is made afresh suits the plan as it is now, and outranks this one.
                self._discard(db, entry)
            elif entry.record.is_masked == (plan.masking is not None):
                return entry
        if made := self._make_amendment(db, plan):
            return made
        if not plan.masking and (made := self._make_offer(db, plan)):
            return made
        # Claims are given back in the order in which they were taken, so one waits at a time.
        if any(entry.stage == Stage.UNCLAIMED for entry in refused):
            return None
        return self._make_contribution(db, plan)

    def _discard(self, db: sqlite3.Connection, amendment: Entry) -> None:
        groups.mark_changed(db, amendment.record.groups)
        entries.delete(db, amendment.number)

    def _make_amendment(self, db: sqlite3.Connection, plan: Plan) -> Entry | None:
        changed = groups.where(db, "is_changed AND delivery = ?", Delivery.STORED)
        if not changed:
            return None
        known = {file.space for file in (plan.extractor, plan.upgrade) if file} | {*plan.spaces}

        def kind(group: Group) -> tuple[bool, str | None]:
            is_paired = not group.is_withdrawn and group.later_space in known and not plan.masking
            return not group.is_withdrawn, group.later_space if is_paired else None

        # Withdrawals go first and alone, since they are accepted even past the device's quota.
        first = kind(min(changed, key=lambda group: not group.is_withdrawn))
        paired_space, names = first[1], images.class_names(db)
        chosen = [group for group in changed if kind(group) == first][: _groups_at_once(plan)]
        changes = tuple(
            GroupChange(
                group.number,
                group.revision + 1,
                None if group.is_withdrawn else names[group.key],
                paired_space is not None,
            )
            for group in chosen
        )
        record = Amendment(paired_space, plan.bits, changes)
        groups.begin_revision(db, record.groups)
        entry_id = self._entry_id(msgspec.msgpack.encode(record), *(g.id for g in chosen))
        return entries.add(db, entry_id, Stage.UNSENT, record)

    def _make_offer(self, db: sqlite3.Connection, plan: Plan) -> Entry | None:
        """The same groups again. Their means have left the device, so they are never remade."""
        waiting = [
            group
            for group in groups.numbered(db, self._to_offer)
            if group.delivery == Delivery.NO_ROOM and not group.is_withdrawn
        ]
        if not waiting:
            self._to_offer = []
            return None
        first = waiting[0]
        kind = first.key, first.space, first.paired_space
        alike = [group for group in waiting if (group.key, group.space, group.paired_space) == kind]
        chosen = alike[: min(plan.groups, _groups_at_once(plan))]
        self._to_offer = [group.number for group in waiting if group not in chosen]
        item = ContributedClass(images.class_name(db, first.key), tuple(g.number for g in chosen))
        record = Contribution(first.space, first.paired_space, plan.bits, (item,))
        groups.set_delivery(db, record.groups, Delivery.UNSENT)
        parts = (group.id + group.offers.to_bytes(4, "little") for group in chosen)
        return entries.add(db, self._entry_id(*parts), Stage.UNSENT, record)

    def _make_contribution(self, db: sqlite3.Connection, plan: Plan) -> Entry | None:
        store = self._store
        if store.fleet.plan:
            spaces.drop_useless_pairs(db, store.fleet.plan, self._least_views)
        if self._has_no_whitening(db, plan):
            return None
        grouping = Grouping(db, plan, self._floor, store.identity.salt, frugal=self.is_frugal)
        made = grouping.make(self._last_sum)
        if made is None:
            self.is_frugal = False
            return None
        claims = entries.take_claims(db, sorted(made.origins)[: limits.CLAIMS])
        parts = made.space, made.paired_space, plan.bits, made.classes
        record = Contribution(*parts, tuple(claims.values()), tuple(claims), bool(plan.masking))
        # Any copy of the folder that holds these images would have to end this link to send them.
        is_fresh = min(made.origins) > self._last_earlier_origin
        stage = Stage.UNSENT if is_fresh else Stage.UNCLAIMED
        return entries.add(db, self._entry_id(*made.group_ids), stage, record)

    def _entry_id(self, *parts: bytes) -> bytes:
        """From the content, so that the same entry from two copies of the folder counts once."""
        return hashlib.sha256(b"".join([b"entry", self._store.identity.salt, *parts])).digest()[:16]

    # What the aggregator answers

    def _answered(self, entry_id: bytes) -> Entry:
        assert self._sent is not None
        assert self._sent.id == entry_id
        return self._sent

    def settle_claim(self, claim: Claim, taken: Collection[bytes]) -> None:
        entry = self._answered(claim.id)
        record = entry.record
        assert isinstance(record, Contribution)
        self._contested = None
        with self._store.transaction() as db:
            if not taken:
                entries.set_stage(db, entry.number, Stage.UNSENT)
                return
            _log.warning("A copy of this device has shared some of its images. Those stay here.")
            entries.delete(db, entry.number)
            if entry.stage == Stage.UNCLAIMED:
                copies.undo(db, record, taken)
            elif part := copies.own_part(db, record, taken):
                ids = (group.id for group in groups.numbered(db, part.groups))
                entries.add(db, self._entry_id(*ids), Stage.UNSENT, part)
            self._classifier.invalidate_on_commit()

    def acknowledge(self, entry: LedgerEntry, ack: Ack) -> None:
        stored, store = self._answered(entry.id), self._store
        record = stored.record
        if isinstance(entry, Pool):  # A group that finds no room is offered again, as its mean.
            ack = replace(ack, no_room=())
        with store.transaction() as db:
            store.save_fleet(replace(store.fleet, receipt=ack.receipt))
            entries.set_stage(db, stored.number, Stage.ACKNOWLEDGED, ack.task)
            if isinstance(record, Amendment):
                lacking = [n for place, n in enumerate(record.groups) if place in ack.no_room]
                groups.mark_accepted(db, record.groups, ack.task)
            else:
                lacking = self._note_contribution(db, record, ack)
                if len(lacking) == len(record.groups):
                    entries.delete(db, stored.number)
            groups.mark_without_room(db, lacking, ack.reason)
            if self.is_frugal or not self._keeps_features:
                groups.delete_features(db, record.groups)

    def _note_contribution(
        self, db: sqlite3.Connection, record: Contribution, ack: Ack
    ) -> list[int]:
        """Returns the groups for which there was no room."""
        lacking: list[int] = []
        for place, item in enumerate(record.classes):
            if place in ack.no_room:
                groups.set_delivery(db, item.groups, Delivery.NO_ROOM)
                lacking += item.groups
                continue
            groups.mark_accepted(db, item.groups, ack.task)
            # After a restore the fleet has them as they first were, so any change is told again.
            key = name_key(self._store.current_name(item.name))
            found = groups.numbered(db, item.groups)
            groups.mark_changed(db, [g.number for g in found if g.revision or g.key != key])
        return lacking

    def note_refusal(self, entry: Claim | LedgerEntry, refusal: Refusal) -> bool:
        if refusal.code != "cloned" or not isinstance(entry, Contribute | Pool):
            return True
        self._contested = entry.id
        return False

    # After a restore

    def acknowledged(self) -> Sequence[bytes]:
        with self._store.transaction() as db:
            return list(entries.acknowledged(db))

    def mark_missing(self, ids: Collection[bytes], receipt: bytes, task: int) -> None:
        with self._store.transaction() as db:
            numbers = entries.acknowledged(db)
            for entry_id in numbers.keys() & ids:
                entry = entries.numbered(db, numbers[entry_id])
                entries.set_stage(db, entry.number, Stage.UNSENT)
                if isinstance(entry.record, Contribution):
                    groups.set_delivery(db, entry.record.groups, Delivery.UNSENT)
            entries.limit_tasks(db, task)
            self._store.save_fleet(replace(self._store.fleet, receipt=receipt))

    def last_task(self) -> int | None:
        with self._store.transaction() as db:
            return entries.last_task(db)

    def release_features(self, before_task: int) -> None:
        with self._store.transaction() as db:
            numbers: Iterable[int] = groups.with_features(db, before_task)
        for page in pages(numbers, 1 if self.is_frugal else _RELEASED_GROUPS):
            with self._store.transaction() as db:
                groups.delete_features(db, page)

    def space_to_translate(self) -> str | None:
        return spaces.space_to_translate(self._store, self._least_views)

    def translate(self, space: str, translation: Translation) -> None:
        with self._store.transaction():
            spaces.translate(self._store, space, translation)
            self._classifier.invalidate_on_commit()

    # Only in a masked fleet

    def obstacle(self, plan: Plan) -> RefusedError | None:
        if (problem := helper_problem(self._store.identity, plan)) is None:
            return None
        with self._store.transaction() as db:
            return problem if views.held_classes(db) or entries.unacknowledged(db) else None

    def needs_whitening(self, plan: Plan) -> bool:
        """A device that only listens does without."""
        self._wanted_whitening = plan.masking.whitening if plan.masking else b""
        with self._store.transaction() as db:
            return self._has_no_whitening(db, plan) and bool(views.held_classes(db))

    def _has_no_whitening(self, db: sqlite3.Connection, plan: Plan) -> bool:
        if plan.masking is None or plan.masking.epsilon is None:
            return False
        return pieces.whitening_digest(db) != plan.masking.whitening

    def save_whitening(self, whitening: Whitening) -> None:
        # The helper sums only pieces that name one whitening, so no device can be given its own.
        if digest_of(whitening) != self._wanted_whitening:
            raise ProtocolError("The aggregator sent another whitening than its plan names.")
        Whitener(whitening)
        arrays = whitening.centre, whitening.scale, whitening.matrix
        with self._store.transaction() as db:
            pieces.save_whitening(db, self._wanted_whitening, list(map(StoredArray.of, arrays)))

    def pieces_without_batch(self) -> Sequence[bytes]:
        with self._store.transaction() as db:
            return pieces.without_batch(db, limits.CHECKED_ENTRIES)


def _groups_at_once(plan: Plan) -> int:
    """As many as fit in a request, with a mean from each of the plan's extractors."""
    values = sum(file.dim for file in (plan.extractor, plan.upgrade) if file)
    return min(limits.GROUPS, limits.REQUEST_BYTES // 4 // (values * plan.bits // 8 + 256))
