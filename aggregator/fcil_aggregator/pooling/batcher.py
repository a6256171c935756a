"""Turning the waiting pieces of closed tasks into groups, with the helper.

Nothing is stored about a batch before the helper has answered. If that answer is lost in a crash,
the helper says which batch each piece was in, and answers for that batch again. It then gets an
encrypted copy of the batch, from which a restored store takes it back.
"""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from fcil_aggregator.pooling import batches, contact, copies, pieces, waiting
from fcil_aggregator.pooling.batches import Unmasked
from fcil_aggregator.pooling.client import HelperError, HelperLink, linked
from fcil_aggregator.pooling.contact import HelperState
from fcil_aggregator.pooling.pieces import PieceRow
from fcil_aggregator.pooling.setup import MaskedFleet
from fcil_aggregator.settings import Settings
from fcil_aggregator.store import fleet
from fcil_aggregator.store.async_store import AsyncStore
from fcil_aggregator.store.classes import Room
from fcil_aggregator.store.live import LiveSnapshot
from fcil_aggregator.tasks import log
from fcil_learning.masking.batching import WaitingPiece, plan_batches
from fcil_proto import limits
from fcil_proto.arrays import Floats
from fcil_proto.commands.display import printable
from fcil_proto.masking.pieces import BOUNDS, UNITS, Layout, Words, read_label
from fcil_proto.masking.requests import (
    REQUEST_BATCHES,
    REQUEST_PIECES,
    Copies,
    Declined,
    Masks,
    Rules,
    Verdict,
)

_PASSES = 20
"""After a refusal, the other pieces are batched again, up to this often for one task."""
_RETRY_SECONDS = 1.0, 30.0
"""The first and the longest pause while the helper cannot be reached. The second is the usual."""
_DETAIL_LENGTH = 500
_ROUNDING = 1e-3
_NOISE_DEVIATIONS = 8
"""Noise is longer than usual by this many of its deviations less than once in 10**13 batches."""


class _Planned(NamedTuple):
    members: list[PieceRow]
    layout: Layout


class Batcher:
    """The coordinator's part that has the helper unmask batches, and enters them in the ledger."""

    def __init__(
        self,
        process: str,
        settings: Settings,
        store: AsyncStore,
        live: LiveSnapshot,
        masked: MaskedFleet,
    ) -> None:
        self._process, self._settings = process, settings
        self._store, self._live, self._masked = store, live, masked
        self._room = Room(settings.max_classes, settings.device_classes)
        self._pooling = asyncio.Lock()
        self._before = 0
        self._planned_under: Rules | None = None
        self._retry_at, self._pause = 0.0, _RETRY_SECONDS[0]

    def take_retry(self) -> bool:
        """Return whether it is time to call `retry`, and if so, clear the timer."""
        is_due = time.monotonic() >= self._retry_at and not self._pooling.locked()
        if is_due:
            self._retry_at = math.inf
        return is_due

    async def retry(self) -> None:
        """Ask the helper though no task has closed: it may be back, or have what the store lost."""
        self._retry_at = time.monotonic() + _RETRY_SECONDS[1]
        await self.pool(self._live.current.row.task, is_late=True)

    async def pool(self, before: int, *, is_late: bool = False) -> None:
        """Unmask what can be batched of the tasks before `before`.

        This ends even if the helper is down.
        """
        async with self._pooling:
            # Rows of the ledger are in the order of their tasks.
            self._before = max(self._before, before)
            if is_late or await self._store.read(_has_work, self._before):
                await self._try_helper(is_late)
            if not is_late:
                await self._store.write(batches.find_room, self._room)

    async def _try_helper(self, is_late: bool) -> None:
        state, detail = HelperState.OK, ""
        try:
            async with linked(self._masked.code) as helper:
                await self._exchange(helper, is_late)
            self._pause = _RETRY_SECONDS[0]
        except HelperError as error:
            state, detail = error.state, printable(str(error))[:_DETAIL_LENGTH]
            if self._pause == _RETRY_SECONDS[0]:
                log.warning("%s Pieces wait for it.", detail)
            self._retry_at = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _RETRY_SECONDS[1])
        await self._store.write(self._note_outcome, state, detail)

    def _note_outcome(self, db: sa.Connection, state: HelperState, detail: str) -> None:
        if not self._coordinates(db):
            return
        waiting.settle(db, self._before, has_asked=state is HelperState.OK)
        known = contact.read(db)._replace(state=state, detail=detail)
        if rules := self._planned_under:
            known = known._replace(views=rules.views, devices=rules.devices)
        contact.save(db, known)

    def _coordinates(self, db: sa.Connection) -> bool:
        return fleet.read(db).coordinator == self._process

    async def _exchange(self, helper: HelperLink, is_late: bool) -> None:
        store, masked, plan = self._store, self._masked, self._live.current.plan
        spaces = (*plan.spaces, *([plan.upgrade.space] if plan.upgrade else []))
        rules = await helper.rules(masked.epsilon, masked.id, spaces)
        last_copy = (await store.read(contact.read)).last_copy
        while last_copy < rules.last_copy:
            recalled = await helper.recall(last_copy)
            await store.write(self._take_in, recalled, plan.spaces)
            last_copy = recalled.last
        await self._make_batches(helper, self._with_own_least(rules), is_late)
        await self._leave_copies(helper)

    def _with_own_least(self, rules: Rules) -> Rules:
        # With fewer views, the noise of a batch's mean would be longer than a view.
        worthwhile = math.ceil(rules.noise * math.sqrt(self._live.current.directions or 0))
        views = max(rules.views, self._settings.batch_views or worthwhile)
        return Rules(views, rules.devices, rules.noise)

    def _take_in(self, db: sa.Connection, recalled: Copies, spaces: Sequence[str]) -> None:
        if not self._coordinates(db):
            return
        if not self._before:  # A head is made only of closed tasks.
            fleet.update(db, task=max(fleet.read(db).task, 1))
        task = max(self._before, fleet.read(db).task) - 1
        copies.take_in(db, recalled.copies, spaces, task, self._room)
        contact.save(db, contact.read(db)._replace(last_copy=recalled.last))
        fleet.mark_edited(db)
        self._before = task + 1

    async def _leave_copies(self, helper: HelperLink) -> None:
        while True:
            seqs, due = await self._store.read(copies.due)
            if not due:
                return
            await self._store.write(_note_kept, seqs, await helper.keep(due))

    async def _make_batches(self, helper: HelperLink, rules: Rules, is_late: bool) -> None:
        store = self._store
        for _ in range(_PASSES):
            while asked := await store.read(waiting.uninspected, self._before):
                verdict = await helper.inspect([piece.seal for piece in asked])
                _log_refusal(verdict)
                await store.write(waiting.record_inspection, asked, verdict)
            is_settled = True
            for some in _requests(await store.read(self._plan, rules)):
                is_settled &= await self._unmask(helper, some, rules, is_late)
                await self._leave_copies(helper)
            if is_settled:
                break
        self._planned_under = rules

    def _plan(self, db: sa.Connection, rules: Rules) -> list[_Planned]:
        """Choose the batches to ask for.

        Under the same rules as last time, only a kind that has a fresh piece can have a new batch.
        """
        chosen: list[list[PieceRow]] = []
        is_large = rules.noise > 0
        for kind, is_lost in waiting.kinds(db, only_fresh=rules == self._planned_under):
            if is_lost:
                own = waiting.of_lost_batch(db, kind)
                chosen += [own[: limits.BATCH_PIECES]] if _is_whole(own) else []
                continue
            own = waiting.candidates(db, kind, None if is_large else rules.views, rules.devices)
            labels = (read_label(piece.label) for piece in own)
            sizes = [WaitingPiece(label.owner, label.views, label.floor) for label in labels]
            planned = plan_batches(sizes, rules.views, rules.devices, large=is_large)
            chosen += ([own[n] for n in some] for some in planned)
        return [_Planned(own, read_label(own[0].label).layout) for own in chosen]

    async def _unmask(
        self, helper: HelperLink, some: list[_Planned], rules: Rules, is_late: bool
    ) -> bool:
        """Unmask some batches and record them. Return False if some pieces need batching again."""
        sums = await self._store.read(pieces.masked_sums, some)
        asked = [(item, total) for item, total in zip(some, sums, strict=True) if total is not None]
        verdicts = await helper.unmask([[p.seal for p in item.members] for item, _ in asked])
        unmasked, declined = [], []
        for (item, total), verdict in zip(asked, verdicts, strict=True):
            if isinstance(verdict, Masks):
                means = self._means(item, total, verdict, rules)
                unmasked.append(Unmasked(verdict.batch, item.members, item.layout, means))
            else:
                _log_refusal(verdict)
                declined.append((item.members, verdict))
        await self._store.write(self._record, unmasked, declined, self._before - 1, is_late)
        return len(asked) == len(some) and not any(map(_names_a_piece, verdicts))

    def _means(self, item: _Planned, total: Words, masks: Masks, rules: Rules) -> list[Floats]:
        """Return a batch's mean in each space, or none if no features could have such a mean."""
        layout, views = item.layout, sum(piece.views for piece in item.members)
        if len(masks.words) != layout.length:
            raise HelperError("The helper's masks do not fit their batch.")
        mean = (total - layout.read(masks.words)) / (UNITS[layout.word_bytes] * views)
        means = [mean]
        if layout.paired_space:
            means = np.split(mean, [self._live.current.dims[layout.space]])
        norm = np.inf if layout.word_bytes == 8 else 2
        noise = rules.noise * (math.sqrt(layout.words) + _NOISE_DEVIATIONS) / views
        longest = BOUNDS[layout.word_bytes] * (1 + _ROUNDING) + noise
        if any(np.linalg.norm(part, norm) > longest for part in means):
            log.warning("A batch is set aside, since its mean is impossible.")
            return []
        if public := self._masked.public:
            means = [public.unwhitened(mean)]
        return [part.clip(-limits.MAGNITUDE, limits.MAGNITUDE) for part in means]

    def _record(
        self,
        db: sa.Connection,
        unmasked: list[Unmasked],
        declined: list[tuple[list[PieceRow], Declined]],
        task: int,
        is_late: bool,
    ) -> None:
        if not self._coordinates(db):
            return
        for members, verdict in declined:
            waiting.record_refusal(db, members, verdict)
        if unmasked:
            batches.record(db, unmasked, task, self._room)
            if is_late:
                fleet.mark_edited(db)


def _has_work(db: sa.Connection, before: int) -> bool:
    return waiting.has_fresh(db, before) or copies.any_due(db)


def _note_kept(db: sa.Connection, seqs: list[int], last_copy: int) -> None:
    copies.note_kept(db, seqs)
    contact.save(db, contact.read(db)._replace(last_copy=last_copy))


def _is_whole(members: list[PieceRow]) -> bool:
    return bool(members) and len(members) >= members[0].batch_pieces


def _log_refusal(verdict: Declined) -> None:
    if verdict.reason:
        report = log.warning if verdict.invalid else log.debug
        report("The helper declined some pieces: %s", printable(verdict.reason))


def _names_a_piece(verdict: Verdict) -> bool:
    return isinstance(verdict, Declined) and bool(verdict.invalid or verdict.taken)


def _requests(planned: Sequence[_Planned]) -> Iterator[list[_Planned]]:
    """Yield the planned batches, as many at a time as one request may hold."""
    some: list[_Planned] = []
    count = 0
    for item in planned:
        if len(some) == REQUEST_BATCHES or count + len(item.members) > REQUEST_PIECES:
            yield some
            some, count = [], 0
        some.append(item)
        count += len(item.members)
    if some:
        yield some
