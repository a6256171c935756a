"""The process that holds the lease carries out what `CoordinatorCore` decides."""

import asyncio
import math
import time

import sqlalchemy as sa

from fcil_aggregator.coordination import ageing
from fcil_aggregator.coordination.core import Action, BuildResult, CoordinatorCore
from fcil_aggregator.coordination.head_maker import HeadMaker
from fcil_aggregator.coordination.publishing import postpone
from fcil_aggregator.coordination.schedule import Attendance
from fcil_aggregator.settings import Settings
from fcil_aggregator.store import entries, fleet, presence
from fcil_aggregator.store.async_store import AsyncStore
from fcil_aggregator.store.live import LiveSnapshot
from fcil_aggregator.tasks import BackgroundTasks
from fcil_proto.errors import MethodError

_AGE_CHECKS = 100
"""Ages are checked this often within `max_age`, so that data also expires in a quiet fleet."""


class Coordinator:
    """The maker of heads, in the process that holds the lease.

    `wake` is set to ask for the next `step` at once.
    """

    def __init__(
        self,
        settings: Settings,
        store: AsyncStore,
        live: LiveSnapshot,
        maker: HeadMaker,
        tasks: BackgroundTasks,
        wake: asyncio.Event,
    ) -> None:
        self._store, self._live, self._maker = store, live, maker
        self._tasks, self._wake = tasks, wake
        self._core = CoordinatorCore(settings)
        self._making: asyncio.Task[None] | None = None
        self.method_failure: MethodError | None = None
        self._counted: tuple[int, Attendance] | None = None
        self._max_age, self._check_ages_at = settings.max_age_seconds, -math.inf

    async def step(self) -> None:
        row = self._live.current.row
        if self._maker.batcher and self._maker.batcher.take_retry():
            self._tasks.spawn(self._maker.batcher.retry())
        # A new head would end a rollback.
        is_quiet = row.is_decided and row.held_back is not fleet.HeldBack.ROLLBACK
        if is_quiet and time.monotonic() >= self._check_ages_at:
            pause = math.inf if self._max_age is None else self._max_age / _AGE_CHECKS
            self._check_ages_at = time.monotonic() + pause
            self._tasks.spawn(self._check_ages())
        attendance = await self._attendance(row) if self._core.needs_attendance(row) else None
        actions = self._core.tick(time.monotonic(), row, attendance)
        try:
            if Action.CLOSE_TASK in actions:
                await self._store.write(_close, row.task)
            if Action.POSTPONE in actions:
                await self._store.write(postpone, time.time())
        except asyncio.CancelledError:  # The process is stopping, and nothing would stop the head.
            actions = []
            raise
        finally:
            if Action.MAKE_HEAD in actions:
                self._making = self._tasks.spawn(self._make_head())

    async def _check_ages(self) -> None:
        if await self._store.read(ageing.find, self._max_age):
            await self._store.write(fleet.mark_edited)

    async def _attendance(self, row: fleet.FleetRow) -> Attendance:
        if self._counted is None or self._counted[0] != row.revision:
            self._counted = row.revision, await self._store.read(_count, row.task)
        return self._counted[1]

    async def _make_head(self) -> None:
        result = BuildResult.FAILED
        try:
            result = await self._maker.make()
        except MethodError as error:
            self.method_failure = error
            raise
        finally:
            self._core.finished(time.monotonic(), result)
            self._wake.set()

    def resign(self) -> None:
        if self._making:
            self._making.cancel()


def _count(db: sa.Connection, task: int) -> Attendance:
    arrivals = entries.last_arrival(db, task)
    return Attendance(arrivals, *presence.count(db, task)) if arrivals else Attendance(0, 0, 0)


def _close(db: sa.Connection, task: int) -> None:
    row = fleet.read(db)
    if row.task == task and not row.held:
        fleet.close_task(db)
