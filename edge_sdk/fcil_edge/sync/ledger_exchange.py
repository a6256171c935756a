"""The part of a session that gets a device's entries into the aggregator's ledger."""

import logging

from fcil_edge.sync.member import Outbox
from fcil_proto import limits
from fcil_proto.errors import RefusedError
from fcil_proto.messages import (
    Ack,
    Check,
    Claim,
    LedgerEntry,
    Message,
    Missing,
    Plan,
    Refusal,
    Translate,
    Whiten,
)

_log = logging.getLogger("fcil_edge")


class LedgerExchange:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._is_due = False
        self._refused: dict[bytes, RefusedError] = {}
        """The refusals, by entry. Refused entries are kept, and do not hold up the others."""
        self._unchecked: list[bytes] | None = None
        """During a check, the entries that are still to be asked about."""
        self._missing: list[bytes] = []
        self._check_receipt: bytes | None = None
        self._checked_task = 0

    def begin_link(self, *, gap: bool) -> None:
        self._outbox.begin_link()
        self.offer_again()
        # A device with entries and no receipt comes from a format that had none.
        if gap or (not self._outbox.receipt and self._outbox.last_task() is not None):
            self.begin_check()

    def begin_check(self) -> None:
        self._unchecked = list(self._outbox.acknowledged())
        self._missing, self._check_receipt, self._checked_task = [], None, 0

    def begin_sharing(self, *, everything: bool) -> None:
        self._outbox.begin_sharing(everything=everything)
        self._is_due = True

    def resume(self) -> None:
        """Note that something has changed that may let more be shared."""
        self._is_due = True

    def retry_refused(self) -> None:
        self._refused.clear()
        self._is_due = True

    def offer_again(self) -> None:
        self._outbox.offer_again()
        self._is_due = True

    def refusal(self, plan: Plan) -> RefusedError | None:
        """Return why something that could be shared is not in the ledger, if it is not."""
        obstacle = self._outbox.obstacle(plan) if plan.masking else None
        return next(iter(self._refused.values()), obstacle)

    def next_request(self, plan: Plan) -> Message | None:
        if self._unchecked is not None:
            return Check(tuple(self._unchecked[: limits.CHECKED_ENTRIES]))
        if not self._is_due:
            return None
        if plan.masking and self._outbox.needs_whitening(plan):
            return Whiten()
        if entry := self._outbox.next_entry(plan, self._refused):
            return entry
        if space := self._outbox.space_to_map():
            return Translate(space)
        self._is_due = False
        return None

    def on_missing(self, asked: Check, answer: Missing) -> None:
        self._missing += answer.ids
        self._checked_task = max(self._checked_task, answer.task)
        # The first, so that a ledger that goes back during the check is noticed too.
        if self._check_receipt is None:
            self._check_receipt = answer.receipt
        self._unchecked = (self._unchecked or [])[len(asked.ids) :] or None
        if self._unchecked is None:
            if self._missing:
                _log.info("The aggregator has lost %d entries. Sending them.", len(self._missing))
            self._outbox.mark_missing(self._missing, self._check_receipt, self._checked_task)
            self._is_due = True

    def on_ack(self, asked: LedgerEntry, ack: Ack) -> None:
        if ack.no_room:
            _log.warning("Some classes are held, since the fleet has no room. %s", ack.reason)
        self._outbox.acknowledge(asked, ack)

    def on_refusal(self, asked: Claim | LedgerEntry, refusal: Refusal) -> None:
        _log.warning("An entry was refused, and what it holds is kept: %s", refusal.reason)
        if self._outbox.note_refusal(asked, refusal):
            self._refused[asked.id] = RefusedError(refusal.code, refusal.reason)
