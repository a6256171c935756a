"""Turning the waiting pieces of closed tasks into groups, with the helper.

Nothing is stored about a batch before the helper has answered. If that answer is lost, in a crash
or a restore, the helper says which batch each piece was in, and answers for that batch again.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from fcil_aggregator.pooling import batches, pieces
from fcil_aggregator.pooling.batches import Unmasked
from fcil_aggregator.pooling.client import HelperError, HelperLink, linked
from fcil_aggregator.pooling.pieces import Piece, State
from fcil_aggregator.pooling.setup import MaskedFleet
from fcil_aggregator.settings import Settings
from fcil_aggregator.store import fleet
from fcil_aggregator.store.async_store import AsyncStore
from fcil_aggregator.store.classes import Room
from fcil_aggregator.store.live import LiveSnapshot
from fcil_aggregator.tasks import log
from fcil_learning.masking.batching import Waiting, plan_batches
from fcil_proto import limits
from fcil_proto.arrays import Floats
from fcil_proto.commands.display import printable
from fcil_proto.masking.pieces import BOUNDS, UNITS, Kind, Layout, Words, read_label
from fcil_proto.masking.requests import (
    REQUEST_BATCHES,
    REQUEST_PIECES,
    Declined,
    Masks,
    Rules,
    Verdict,
)

_PASSES = 20
"""After a refusal, the other pieces are batched again, up to this often for one task."""
_RETRY_SECONDS = 1.0, 30.0
"""The first and the longest pause while the helper cannot be reached."""
_ROUNDING = 1e-3
_NOISE_DEVIATIONS = 8
"""Noise is longer than usual by this many of its deviations less than once in 10**13 batches."""


class _Planned(NamedTuple):
    members: list[Piece]
    layout: Layout


class Batcher:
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
        self._retry_at, self._pause = 0.0, _RETRY_SECONDS[0]

    def take_retry(self) -> bool:
        """Whether it is time to call `retry`."""
        is_due = time.monotonic() >= self._retry_at and not self._pooling.locked()
        if is_due:
            self._retry_at = math.inf
        return is_due

    async def retry(self) -> None:
        """For pieces whose tasks were decided while the helper could not be reached."""
        self._retry_at = time.monotonic() + _RETRY_SECONDS[1]
        if await self._store.read(pieces.awaits_helper):
            await self.pool(self._live.current.row.task, is_late=True)

    async def pool(self, before: int, *, is_late: bool = False) -> None:
        """Unmask what can be of the tasks before `before`. It ends, even if the helper is down."""
        async with self._pooling:
            # Rows of the ledger are in the order of their tasks.
            before = self._before = max(self._before, before)
            state = State.UNFILLED
            try:
                await self._pool(before, is_late)
                self._pause = _RETRY_SECONDS[0]
            except HelperError as error:
                if self._pause == _RETRY_SECONDS[0]:
                    log.warning("%s Pieces wait for it.", printable(str(error)))
                state, self._retry_at = State.HELPER, time.monotonic() + self._pause
                self._pause = min(2 * self._pause, _RETRY_SECONDS[1])
            await self._store.write(pieces.set_waiting, before, state)
            await self._store.write(batches.find_room, self._room)

    async def _pool(self, before: int, is_late: bool) -> None:
        waiting = await self._store.read(pieces.waiting, before)
        if not waiting:
            return
        async with linked(self._masked.code) as helper:
            rules = await helper.rules(self._masked.epsilon)
            for _ in range(_PASSES):
                planned = await asyncio.to_thread(self._plan, waiting, rules)
                is_settled = True
                for some in _requests(planned):
                    is_settled &= await self._unmask(helper, some, rules, before, is_late)
                if is_settled:
                    return
                waiting = await self._store.read(pieces.waiting, before)

    def _plan(self, waiting: list[Piece], rules: Rules) -> list[_Planned]:
        kinds: defaultdict[Kind, list[tuple[Piece, Waiting]]] = defaultdict(list)
        answered: defaultdict[tuple[bytes, Layout], list[Piece]] = defaultdict(list)
        for piece in waiting:
            label = read_label(piece.label)
            if piece.batch:
                answered[piece.batch, label.layout].append(piece)
            else:
                kinds[label.kind].append((piece, Waiting(label.owner, label.views, label.floor)))
        planned, incomplete = [], set()
        for (_, layout), own in answered.items():
            if len(own) >= own[0].batch_pieces:
                planned.append(_Planned(own[: limits.BATCH_PIECES], layout))
            else:
                incomplete.add(Kind(own[0].key or "", layout))
        for kind in sorted(kinds, key=lambda kind: kind.key):
            members, sizes = zip(*kinds[kind], strict=True)
            # With fewer views, the noise of a batch's mean would be longer than a view.
            worthwhile = math.ceil(rules.noise * math.sqrt(kind.layout.words))
            views = max(rules.views, self._settings.batch_views or worthwhile)
            chosen = plan_batches(sizes, views, rules.devices, large=rules.noise > 0)
            if kind in incomplete:  # The helper declines a lone piece, but names its batch.
                batched = set(chain.from_iterable(chosen))
                chosen += [[n] for n in range(len(members)) if n not in batched]
            planned += (_Planned([members[n] for n in some], kind.layout) for some in chosen)
        return planned

    async def _unmask(
        self, helper: HelperLink, some: list[_Planned], rules: Rules, before: int, is_late: bool
    ) -> bool:
        """Returns False if some of the pieces should be batched again."""
        sums = await self._store.read(pieces.masked_sums, some)
        asked = [(item, total) for item, total in zip(some, sums, strict=True) if total is not None]
        verdicts = await helper.unmask([[p.seal for p in item.members] for item, _ in asked])
        unmasked, declined = [], []
        for (item, total), verdict in zip(asked, verdicts, strict=True):
            if isinstance(verdict, Masks):
                means = self._means(item, total, verdict, rules)
                unmasked.append(Unmasked(verdict.batch, item.members, item.layout, means))
            else:
                report = log.warning if verdict.invalid else log.debug
                report("The helper declined a batch: %s", printable(verdict.reason))
                declined.append((item.members, verdict))
        await self._store.write(self._record, unmasked, declined, before - 1, is_late)
        return len(asked) == len(some) and not any(map(_names_a_piece, verdicts))

    def _means(self, item: _Planned, total: Words, masks: Masks, rules: Rules) -> list[Floats]:
        """One for each space, or none if no features could have such a mean."""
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
        declined: list[tuple[list[Piece], Declined]],
        task: int,
        is_late: bool,
    ) -> None:
        if fleet.read(db).coordinator != self._process:
            return
        for members, verdict in declined:
            batches.record_refusal(db, members, verdict)
        if unmasked:
            batches.record(db, unmasked, task, self._room)
            if is_late:
                fleet.mark_edited(db)


def _names_a_piece(verdict: Verdict) -> bool:
    return isinstance(verdict, Declined) and bool(verdict.invalid or verdict.taken)


def _requests(planned: Sequence[_Planned]) -> Iterator[list[_Planned]]:
    """As many batches at a time as one request may hold."""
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
