"""Making a head from the closed tasks, in three steps: judge, build, publish."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar, TypeVarTuple

import numpy as np
import sqlalchemy as sa

from fcil_aggregator.coordination import ageing, verdicts
from fcil_aggregator.coordination.class_cache import ClassCache
from fcil_aggregator.coordination.core import BuildResult
from fcil_aggregator.coordination.publishing import publish
from fcil_aggregator.coordination.rounds import RoundRunner, RoundSeries
from fcil_aggregator.pooling.batcher import Batcher
from fcil_aggregator.pooling.setup import MaskedFleet
from fcil_aggregator.settings import Settings
from fcil_aggregator.store import entries, fleet, heads, presence, sums
from fcil_aggregator.store.async_store import AsyncStore
from fcil_aggregator.store.live import LiveSnapshot
from fcil_aggregator.tasks import log
from fcil_aggregator.upgrade import moving
from fcil_learning.heads.packing import Packer, makes_no_difference
from fcil_learning.methods import method_named
from fcil_learning.methods.base import Job, Outcome, Round, resume, start
from fcil_learning.methods.whitened import WhitenedPrototypes

_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")


class _Basis(NamedTuple):
    """What a head is built from, and the fleet's row at the moment that it was read."""

    row: fleet.FleetRow
    job: Job


class HeadMaker:
    def __init__(
        self,
        process: str,
        settings: Settings,
        store: AsyncStore,
        live: LiveSnapshot,
        runner: RoundRunner,
        masked: MaskedFleet | None = None,
    ) -> None:
        self._process, self._settings = process, settings
        self._store, self._live, self._runner = store, live, runner
        self._thread = store.computing
        self._method = method_named(live.current.row.method)
        if masked and masked.public:
            self._method = WhitenedPrototypes(masked.public)
        self.batcher = Batcher(process, settings, store, live, masked) if masked else None
        self._defend = settings.defence and self._method.uses_scatter
        self._cache = ClassCache(scatter=self._method.uses_scatter, defend=self._defend)

    async def _compute(self, work: Callable[[*_Ts], _T], *arguments: *_Ts) -> _T:
        """Run `work` on the one thread for heads.

        The allocator keeps each thread's peak for that thread alone.
        """
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def _compute_from_store(
        self, work: Callable[[sa.Connection, *_Ts], _T], *arguments: *_Ts
    ) -> _T:
        def in_snapshot() -> _T:
            with self._store.database.snapshot() as db:
                return work(db, *arguments)

        return await self._compute(in_snapshot)

    async def make(self) -> BuildResult:
        """Publish a head for every closed task, unless something overtakes it."""
        started, row = time.monotonic(), (await self._live.refresh()).row
        since, before = row.learned, row.task
        if self._method.needs_rounds and await self._store.read(_lacks_devices, since, before):
            return BuildResult.NO_DEVICES
        if self.batcher:
            await self.batcher.pool(before)
        while not await self._store.write(sums.catch_up, before):
            pass
        if row.upgrade:
            await self._compute(moving.advance, self._store.database)
        basis = await self._read_settled(since, before)
        if basis.row.coordinator != self._process:
            return BuildResult.FAILED
        outcome = await self._build(basis, before)
        if outcome is None:
            return BuildResult.NO_DEVICES
        last = basis.job.previous
        is_news = last is None or not makes_no_difference(last, outcome.head)
        version = await self._store.write(
            publish, basis.row, before, outcome, time.time(), is_news=is_news
        )
        await self._live.refresh()
        if version is not None:
            figures = len(outcome.head.classes), before - 1, outcome.rounds
            seconds = time.monotonic() - started
            log.info(
                "Head %d: %d classes after task %d, %d rounds, %.1f s.", version, *figures, seconds
            )
        return BuildResult.DONE

    async def _read_settled(self, since: int, before: int) -> _Basis:
        """Read the ledger, once its outliers are set aside and its old groups have expired."""
        await self._set_outliers_aside()  # First, so that wrong views push no good ones out.
        if due := await self._compute_from_store(ageing.find, self._settings.max_age_seconds):
            await self._store.write(ageing.record, due)
            await self._set_outliers_aside()
        return await self._compute_from_store(self._read, since, before)

    async def _set_outliers_aside(self) -> None:
        if self._defend:
            found = await self._compute_from_store(self._judge)
            if found.is_any:
                await self._store.write(verdicts.record, found)

    def _judge(self, db: sa.Connection) -> verdicts.News:
        self._cache.refresh(db)
        return verdicts.find(db, self._cache)

    def _read(self, db: sa.Connection, since: int, before: int) -> _Basis:
        row, file = self._cache.refresh(db)
        statistics, last = self._cache.statistics(), self._live.current.head
        if last is None or last.model.tag != row.newest:
            last = heads.load(db, row.newest)
        if last and self._cache.scaling:
            last = self._cache.scaling.convert(last)
        new_views = entries.new_views(db, since, before)
        job = Job(
            statistics,
            file.space,
            row.transform,
            self._settings.options(),
            previous=last if last and last.space == file.space else None,
            residual=heads.newest_residual(db, file.space),
            fresh_share=min(1.0, new_views / max(self._cache.views(), 1)),
            is_first=since == 0,
            has_rounds=new_views > 0,
            scaling=self._cache.scaling,
        )
        return _Basis(row, job)

    async def _build(self, basis: _Basis, before: int) -> Outcome | None:
        """Run the method's arithmetic off the loop, and the rounds that it asks for on it."""
        settings, job = self._settings, basis.job
        if not job.statistics.ids:  # Every class has been removed.
            packer = Packer(job.statistics, job.space, job.transform, 32)
            return Outcome(packer.exact(job.statistics.means, job.statistics.views))
        building = start(self._method, replace(job, is_late=_timer(settings.rounds_time)))
        rounds = RoundSeries(
            self._runner,
            basis.row.learned,
            settings.round_deadline or self._method.round_deadline,
            np.random.default_rng([settings.seed, before]),
            is_essential=self._method.needs_rounds,
        )
        try:
            step = await self._compute(resume, building, None)
            while isinstance(step, Round):
                self._runner.counts.current = step.index
                step = await self._compute(resume, building, await rounds.train_head(step))
        finally:
            self._runner.counts.current = None
        return step


def _lacks_devices(db: sa.Connection, since: int, before: int) -> bool:
    return entries.new_views(db, since, before) > 0 and not presence.volunteers(db, since)


def _timer(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end
