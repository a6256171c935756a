"""The one process that holds the lease closes tasks, and turns closed tasks into heads."""

import asyncio
import time

import numpy as np
import sqlalchemy as sa

from fcil_aggregator import upgrade
from fcil_aggregator.methods import METHODS
from fcil_aggregator.methods.base import Job, Learning, Outcome, Round, Updates
from fcil_aggregator.methods.packing import Packer
from fcil_aggregator.node import Node, log
from fcil_aggregator.rounds import Rounds
from fcil_aggregator.schedule import Schedule
from fcil_aggregator.store import cluster, fleet, heads, ledger
from fcil_aggregator.tally import Tally
from fcil_proto.messages import Train

_RETRY_SECONDS = 1.0


class Coordinator:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._schedule = Schedule(node.settings)
        self._tally: Tally | None = None
        self._building: asyncio.Task[None] | None = None
        self._counted: tuple[int, tuple[int, int, int]] = (-1, (0, 0, 0))
        self._stalled = False

    async def step(self) -> None:
        """Do what is due. Contributions keep arriving, into the next task, during a build."""
        # A view from before the last build ended would call for the same head again.
        node, view = self._node, self._node.view
        row = view.row
        if self._building and not self._building.done():
            return
        published = view.published
        is_current = row.task == 0 or (
            published is not None and (view.notice.tasks, published.epoch) == (row.task, row.epoch)
        )
        if (is_current or self._stalled) and not row.held and not node.settings.manual_tasks:
            if self._counted[0] != row.revision:
                self._counted = row.revision, await node.store.read(_count, row.task)
            if self._schedule.is_due(time.monotonic(), row.task, *self._counted[1]):
                await node.store.write(_close, row.task)
                is_current = False
        if not is_current:
            self._building = node.spawn(self._build_or_pause())

    def resign(self) -> None:
        if self._building:
            self._building.cancel()

    async def _build_or_pause(self) -> None:
        self._stalled = True
        try:
            self._stalled = not await self._build()
        finally:
            self._node.round = None
            if self._stalled and not _is_cancelled():
                await asyncio.sleep(_RETRY_SECONDS)
            self._node.wake.set()

    async def _build(self) -> bool:
        """Publish a head for every closed task. False if its rounds found no device."""
        node, started = self._node, time.monotonic()
        view = await node.refresh()
        if view.row.upgrade:
            await asyncio.to_thread(upgrade.advance, node.store.database, view.row)
            view = await node.refresh()
        row, since = view.row, view.row.learned
        if view.plan.extractor is None:
            return False
        method = METHODS[row.method]
        has_data = await node.store.read(ledger.has_arrivals, since, row.task)
        if has_data and method.is_paper and not await node.store.read(cluster.volunteers, since):
            return False
        tally, self._tally = self._tally, None  # One that fails halfway is not used again.
        if tally is None or tally.epoch != row.epoch:
            defend = node.settings.defence and not method.is_paper
            tally = Tally(
                row.epoch, view.plan.extractor, scatter=not method.is_paper, defend=defend
            )
        statistics = await node.store.read(tally.advance, since, row.task)
        self._tally = tally
        job = Job(
            statistics,
            view.plan.extractor.space,
            row.transform,
            node.settings,
            view.published.head if view.published else None,
            view.published.residual if view.published else None,
            is_first=since == 0,
            has_data=has_data,
            is_late=lambda: time.monotonic() - started > node.settings.rounds_time,
        )
        rng = np.random.default_rng([node.settings.seed, row.task])
        rounds = Rounds(node, since, node.settings.round_deadline or method.deadline, rng)
        outcome = await self._drive(method.learn(job), rounds) if statistics.ids else _empty(job)
        if outcome is None:
            return False
        version = await node.store.write(_publish, node.id, row, outcome)
        await node.refresh()
        if version is not None:
            log.info(
                "Head %d: %d classes after task %d, %d rounds, %.1f s.",
                version,
                len(outcome.head.classes),
                row.task - 1,
                outcome.rounds,
                time.monotonic() - started,
            )
        return True

    async def _drive(self, learning: Learning, rounds: Rounds) -> Outcome | None:
        """Run a method's arithmetic off the loop, and the rounds that it asks for on it."""
        step = await asyncio.to_thread(_resume, learning, None)
        while isinstance(step, Round):
            self._node.round = step.index
            updates = await self._run(step, rounds)
            step = await asyncio.to_thread(_resume, learning, updates)
        return step

    @staticmethod
    async def _run(step: Round, rounds: Rounds) -> Updates:
        def request(seed: int) -> Train:
            return Train(0, step.head.model, step.recipe(seed))

        return await rounds.run(request, step.head, step.fraction, step.least, step.same)


def _resume(learning: Learning, updates: Updates | None) -> Round | Outcome | None:
    try:
        return next(learning) if updates is None else learning.send(updates)
    except StopIteration as finished:
        outcome: Outcome | None = finished.value
        return outcome


def _empty(job: Job) -> Outcome:
    """The head of a fleet whose classes have all been removed."""
    return Outcome(Packer(job, 32).exact(job.statistics.means, job.statistics.samples))


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _count(db: sa.Connection, task: int) -> tuple[int, int, int]:
    arrivals = ledger.arrivals(db, task)
    return (arrivals, *cluster.presence(db, task)) if arrivals else (0, 0, 0)


def _close(db: sa.Connection, task: int) -> None:
    row = fleet.read(db)
    if row.task == task and not row.held:
        fleet.close_task(db)


def _publish(db: sa.Connection, node: str, basis: fleet.FleetRow, outcome: Outcome) -> int | None:
    """Store the head, unless the lease was lost or an operator changed what it rests on."""
    row = fleet.read(db)
    if (row.coordinator, row.epoch, row.head) != (node, basis.epoch, basis.head):
        return None
    item = heads.Published(outcome.head, row.epoch, outcome.residual)
    return heads.publish(db, item, basis.task, outcome.rounds, time.time())
