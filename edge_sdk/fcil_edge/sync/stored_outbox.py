"""The `Outbox` of a state folder: it sends ledger entries, and notes what became of them."""

import logging
import sqlite3
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from fcil_edge.storage import classes, counts, entries, groups, parts, verdicts
from fcil_edge.storage.counts import Counted
from fcil_edge.storage.entries import Entry
from fcil_edge.storage.groups import IN_FLEET, Group
from fcil_edge.storage.queries import pages
from fcil_edge.storage.records import Amendment, Contribution, EntryStage, GroupState, Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.storage.verdicts import NO_ROOM, FleetVerdict
from fcil_edge.sync import copies, differences, entry_messages
from fcil_edge.sync.consent import helper_problem
from fcil_edge.teaching import piece_maker, spaces, wanted
from fcil_edge.teaching.grouping import Grouping
from fcil_edge.teaching.live_classifier import LiveClassifier
from fcil_learning.masking.whitening import Whitener, digest_of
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

_log = logging.getLogger("fcil_edge")
_ANY_TASK = 2**31
_RELEASED_GROUPS = 256
"""The groups whose features are deleted in one transaction, unless the disk is nearly full."""


class SendingChoices(NamedTuple):
    """The owner's choices: the floor, whether to join rounds, and whether scores go with groups."""

    floor: int
    rounds: bool
    scores: bool


class _Sent(NamedTuple):
    """An entry, and its groups as they were sent. An `Ack` gives positions in `listed`."""

    entry: Entry
    listed: list[list[Group]]


class StoredOutbox:
    """The `Outbox` of a state folder.

    `released` gives the last part of the calls of `learn` that are ready to be shared.
    """

    def __init__(
        self,
        store: DeviceStore,
        classifier: LiveClassifier,
        released: Callable[[], int],
        choices: SendingChoices,
    ) -> None:
        self._store, self._classifier = store, classifier
        self._released, self._choices = released, choices
        self._last_part = self._last_earlier_origin = 0
        self._grouping: Grouping | None = None
        self._keeps_features = False
        self._sent: _Sent | None = None
        self._contested: bytes | None = None
        """An entry that was refused for a copy's claims. Claiming them again shows which."""
        self._needs_no_map: object = None
        self._wanted_whitening = b""
        self.is_frugal = False
        """Set while the disk is nearly full: each step then frees more than it writes."""
        self.is_leaving = False
        """Set while the device leaves its fleet: nothing more is grouped."""

    @property
    def receipt(self) -> bytes:
        return self._store.fleet.receipt

    def begin_link(self) -> None:
        with self._store.transaction() as db:
            self._last_earlier_origin = entries.last_origin(db)
        if self.is_frugal:
            self.release_features(_ANY_TASK)

    def begin_sharing(self, *, everything: bool) -> None:
        with self._store.transaction() as db:
            last = parts.last_id(db) if everything else self._released()
        self._last_part, self._grouping = max(self._last_part, last), None

    def offer_again(self) -> None:
        with self._store.transaction() as db:
            found = [group for group in groups.in_state(db, GroupState.NO_ROOM) if group.wanted]
            groups.update(db, (g._replace(state=GroupState.UNSURE, told=None) for g in found))

    # Sending

    def next_entry(self, plan: Plan, skip: Collection[bytes]) -> Claim | LedgerEntry | None:
        self._keeps_features = self._choices.rounds and plan.rounds
        if helper_problem(self._store.identity, plan):
            return None
        with self._store.transaction() as db:
            while entry := self._choose(db, plan, skip):
                message, listed = self._message(db, plan, entry)
                if message:
                    self._sent = _Sent(entry, listed)
                    return message
                entries.delete(db, entry.number)
        return None

    def _choose(self, db: sqlite3.Connection, plan: Plan, skip: Collection[bytes]) -> Entry | None:
        waiting = []
        for number in entries.unacknowledged(db):
            entry = entries.numbered(db, number)
            if entry.id in skip:
                waiting.append(entry)
            elif isinstance(entry.record, Amendment):
                entries.delete(db, number)  # Its groups are still unsure, so another is made.
            elif entry.record.is_masked == bool(plan.masking):
                return entry
        busy = {number for entry in waiting for number in entry.record.groups}
        made = differences.amendment(self._store, plan, busy) or differences.offer(
            self._store, plan
        )
        # Claims are given back in the order in which they were taken, so one waits at a time.
        if made or any(entry.stage == EntryStage.UNCLAIMED for entry in waiting):
            return made
        return self._make_contribution(db, plan)

    def _make_contribution(self, db: sqlite3.Connection, plan: Plan) -> Entry | None:
        if self.is_leaving or piece_maker.lacks_whitening(db, plan.masking):
            return None
        if self._grouping is None or self._grouping.plan != plan:
            self._grouping = Grouping(self._store, plan, self._choices.floor, self._last_part)
        grouping, self._grouping = self._grouping, None
        made = grouping.make(frugal=self.is_frugal)
        # What it remembers holds only if this commits.
        self._store.after_commit(lambda: setattr(self, "_grouping", grouping))
        if made is None:
            self.is_frugal = False
            return None
        claims = entries.take_claims(db, sorted(made.origins)[: limits.CLAIMS])
        space, *paired = made.spaces
        record = Contribution(
            space,
            paired[0] if paired else None,
            plan.bits,
            tuple(group.number for group in made.groups),
            tuple(claims.values()),
            tuple(claims),
            is_masked=bool(plan.masking),
        )
        # Any copy of the folder that holds these images would have to end this link to send them.
        is_fresh = min(made.origins) > self._last_earlier_origin
        entry_id = differences.entry_id(self._store, *(group.id for group in made.groups))
        return entries.add(
            db, entry_id, EntryStage.UNSENT if is_fresh else EntryStage.UNCLAIMED, record
        )

    def _message(
        self, db: sqlite3.Connection, plan: Plan, entry: Entry
    ) -> tuple[Claim | LedgerEntry | None, list[list[Group]]]:
        """Return an entry's message, and the groups that it lists.

        A contribution is sent with those of its groups that are still as it was made.
        """
        store, record = self._store, entry.record
        found = groups.numbered(db, record.groups)
        if isinstance(record, Amendment):
            space = differences.newest_space(plan)
            message = entry_messages.amendment(store, entry.id, found, space, plan.bits)
            return message, [[group] for group in found]
        if entry.stage == EntryStage.UNCLAIMED or entry.id == self._contested:
            return Claim(entry.id, record.claims), []
        own = [g for g in found if g.state == GroupState.OFFERED and g.revision == record.revision]
        same = [group for group in own if group.wanted == group.told]
        made: tuple[LedgerEntry | None, list[list[Group]]]
        if record.is_masked:
            made = entry_messages.pool(store, entry.id, record, same)
        else:
            scores = self._choices.scores
            made = entry_messages.contribution(store, entry.id, record, same, with_scores=scores)
        sent = {group.number for some in made[1] for group in some}
        groups.set_state(db, {group.number for group in own} - sent, GroupState.UNSURE)
        if made[0] and plan.columns == ():  # The fleet takes names, and has none yet.
            return replace(made[0], columns=store.fleet.vector_columns or ()), made[1]
        return made

    # What the aggregator answers

    def _answered(self, entry_id: bytes) -> _Sent:
        assert self._sent is not None
        assert self._sent.entry.id == entry_id
        return self._sent

    def settle_claim(self, claim: Claim, taken: Collection[bytes]) -> None:
        store, entry = self._store, self._answered(claim.id).entry
        record = entry.record
        assert isinstance(record, Contribution)
        self._contested = self._grouping = None
        with store.transaction() as db:
            if not taken:
                entries.set_stage(db, entry.number, EntryStage.UNSENT)
                return
            _log.warning("A copy of this device has shared some of its images. Those stay here.")
            entries.delete(db, entry.number)
            if entry.stage == EntryStage.UNCLAIMED:
                copies.undo(store, record, taken)
            elif part := copies.own_part(store, record, taken):
                ids = (group.id for group in groups.numbered(db, part.groups))
                entries.add(db, differences.entry_id(store, *ids), EntryStage.UNSENT, part)
            self._classifier.invalidate_on_commit()

    def acknowledge(self, entry: LedgerEntry, ack: Ack) -> None:
        (stored, listed), store = self._answered(entry.id), self._store
        is_amendment = isinstance(stored.record, Amendment)
        sent = {group.number: group for some in listed for group in some}
        # A repeat is answered as the entry first was, which may have had more groups than now.
        places = ack.no_room if len(sent) == len(stored.record.groups) else range(len(listed))
        no_room = _at(listed, places) if ack.no_room and not isinstance(entry, Pool) else set()
        lacking = _at(listed, ack.lacking) if is_amendment else set()
        states = dict.fromkeys(no_room, GroupState.NO_ROOM) | dict.fromkeys(
            lacking, GroupState.LACKING
        )
        with store.transaction() as db:
            store.save_fleet(replace(store.fleet, receipt=ack.receipt))
            entries.set_stage(db, stored.number, EntryStage.ACKNOWLEDGED, ack.task)
            if not is_amendment and no_room == sent.keys():
                entries.delete(db, stored.number)
            groups.update(
                db,
                (
                    group._replace(
                        told=sent[group.number].wanted,
                        state=states.get(group.number, GroupState.STORED),
                        task=ack.task,
                    )
                    for group in groups.numbered(db, list(sent))
                ),
            )
            verdicts.clear(db, sent.keys() - states.keys(), NO_ROOM if is_amendment else None)
            verdicts.give(db, no_room - lacking, FleetVerdict(NO_ROOM, ack.reason))
            if isinstance(entry, Pool):
                verdicts.await_batch(db, sent)
            wanted.refresh(store, states)
            if states or is_amendment:
                self._classifier.invalidate_on_commit()
            if not (self.is_frugal or self._keeps_features):
                groups.delete_features(db, list(sent))
        if self.is_frugal:  # The journal may have no room for a whole entry's features.
            self.release_features(_ANY_TASK)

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
        """Have the entries that the fleet lacks sent again.

        An unchanged group goes in its missing contribution again. Any other is unsure.
        """
        with self._store.transaction() as db:
            numbers = entries.acknowledged(db)
            for number in sorted(numbers[entry_id] for entry_id in numbers.keys() & ids):
                record = entries.numbered(db, number).record
                entries.set_stage(db, number, EntryStage.UNSENT)
                lost = [g for g in groups.numbered(db, record.groups) if g.state in IN_FLEET]
                revision = record.revision if isinstance(record, Contribution) else None
                for group in lost:
                    state = GroupState.OFFERED if group.revision == revision else GroupState.UNSURE
                    groups.set_state(db, [group.number], state)
                wanted.refresh(self._store, [group.number for group in lost])
                self._classifier.invalidate_on_commit()
            entries.limit_tasks(db, task)
            self._store.save_fleet(replace(self._store.fleet, receipt=receipt))

    def last_task(self) -> int | None:
        with self._store.transaction() as db:
            return entries.last_task(db)

    def release_features(self, before_task: int) -> None:
        with self._store.transaction() as db:
            numbers = groups.past_their_rounds(db, before_task)
        for page in pages(numbers, 1 if self.is_frugal else _RELEASED_GROUPS):
            with self._store.transaction() as db:
                groups.delete_features(db, page)

    # After an upgrade

    def space_to_map(self) -> str | None:
        """Return an earlier space whose features the device's own head needs a map for, or None.

        Looking may read the whole record, so it is done only when the answer may differ.
        """
        store = self._store
        if not store.fleet.plan or len(store.fleet.plan.spaces) < 2:
            return None
        with store.transaction() as db:
            fleet, private = store.fleet, set(counts.by_class(db, Counted.USE, Use.PRIVATE))
            names = store.head and store.head.names, set(classes.read_all(db)), private
            grounds = fleet.plan, fleet.space, fleet.aliases, names
            if grounds == self._needs_no_map or (space := spaces.space_to_map(store)) is None:
                self._needs_no_map = grounds
                return None
        return space

    def save_map(self, space: str, translation: Translation) -> None:
        with self._store.transaction():
            spaces.save_map(self._store, space, translation)
            self._classifier.invalidate_on_commit()

    # Only in a masked fleet

    def obstacle(self, plan: Plan) -> RefusedError | None:
        if (problem := helper_problem(self._store.identity, plan)) is None:
            return None
        with self._store.transaction() as db:
            return problem if _holds_any(db) or entries.unacknowledged(db) else None

    def needs_whitening(self, plan: Plan) -> bool:
        """Return whether the device must fetch the fleet's whitening.

        A device that only listens does without.
        """
        self._wanted_whitening = plan.masking.whitening if plan.masking else b""
        with self._store.transaction() as db:
            return piece_maker.lacks_whitening(db, plan.masking) and _holds_any(db)

    def save_whitening(self, whitening: Whitening) -> None:
        # The helper sums only pieces that name one whitening, so no device can be given its own.
        if digest_of(whitening) != self._wanted_whitening:
            raise ProtocolError("The aggregator sent another whitening than its plan names.")
        Whitener(whitening)
        with self._store.transaction() as db:
            piece_maker.save_whitening(db, self._wanted_whitening, whitening)


def _holds_any(db: sqlite3.Connection) -> bool:
    return bool(counts.by_class(db, Counted.USE, Use.HELD))


def _at(listed: list[list[Group]], places: Collection[int]) -> set[int]:
    return {group.number for place, some in enumerate(listed) if place in places for group in some}
