"""Running a round, and reaching each device on whichever process holds its link."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
from msgspec.structs import replace

from fcil_aggregator.coordination.panel import Panel
from fcil_aggregator.store import mail, presence
from fcil_aggregator.store.async_store import AsyncStore
from fcil_aggregator.store.live import LiveSnapshot
from fcil_aggregator.store.presence import Volunteer
from fcil_aggregator.tasks import BackgroundTasks, log
from fcil_learning.methods.base import Arrays, Round, Shapes, Updates
from fcil_proto.head import Head
from fcil_proto.messages import Train, TrainNetwork

DEADLINES_A_ROUND = 3
"""However slowly its devices keep their bytes moving, a round ends after this many deadlines."""


class Question(NamedTuple):
    """A round for some devices. `deadline` is in seconds from when one's bytes last moved."""

    request: Train | TrainNetwork
    head: Head | None
    shapes: Shapes
    deadline: float


class _RelayedQuestion(msgspec.Struct):
    request: Train | TrainNetwork
    shapes: dict[str, tuple[int, ...]]
    deadline: float


OnAnswer: TypeAlias = Callable[[str, Arrays], None]
"""A callback that takes a device and its update.

The update is empty if the device sits out, leaves or falls silent.
"""
AskDevices: TypeAlias = Callable[[Question, Collection[str], OnAnswer], Awaitable[None]]
"""A function that asks devices that are linked to this process.

It ends once each one's answer has been given.
"""
_Asking: TypeAlias = list[tuple[Question, list[Volunteer]]]
"""A round's questions, and whom each is for."""


@dataclass
class RoundCounts:
    """Counts of rounds since the process started."""

    rounds: int = 0
    updates: int = 0
    current: int | None = None


@dataclass(frozen=True)
class RoundRunner:
    """What this process needs in order to ask any device of the fleet."""

    process: str
    store: AsyncStore
    live: LiveSnapshot
    tasks: BackgroundTasks
    ask_local: AskDevices
    most_devices: int
    counts: RoundCounts = field(default_factory=RoundCounts)

    async def ask(self, question: Question, asked: list[Volunteer], on_answer: OnAnswer) -> None:
        async def relay(volunteer: Volunteer) -> None:
            on_answer(volunteer.device, await self._relay(volunteer, question))

        local = [item.device for item in asked if item.process == self.process]
        relays = (relay(item) for item in asked if item.process != self.process)
        await asyncio.gather(self.ask_local(question, local, on_answer), *relays)

    async def _relay(self, volunteer: Volunteer, question: Question) -> Arrays:
        relayed = _RelayedQuestion(question.request, question.shapes, question.deadline)
        content = msgspec.msgpack.encode(relayed)
        request_id = await self.store.write(mail.post, volunteer.process, volunteer.device, content)
        try:
            while (reply := await self.store.read(mail.reply_to, request_id)) is None:
                await asyncio.sleep(mail.POLL_SECONDS)
        finally:
            self.tasks.spawn(self.store.write(mail.discard, request_id))
        return msgspec.msgpack.decode(reply, type=Arrays) if reply else {}

    async def answer_relayed(self, request_id: int) -> None:
        """Run a round that the coordinator has asked of a device on this process."""
        found = await self.store.read(mail.read, request_id)
        if found is None:
            return
        relayed = msgspec.msgpack.decode(found.content, type=_RelayedQuestion)
        head = Head(relayed.request.model) if isinstance(relayed.request, Train) else None
        question = Question(relayed.request, head, relayed.shapes, relayed.deadline)
        answers: dict[str, Arrays] = {}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DEADLINES_A_ROUND * relayed.deadline):
                await self.ask_local(question, [found.device], answers.__setitem__)
        reply = msgspec.msgpack.encode(answers.get(found.device, {}))
        await self.store.write(mail.answer, request_id, reply)


class RoundSeries:
    """The rounds of one head. `since` is its first task, or None for whole-network training."""

    def __init__(
        self,
        runner: RoundRunner,
        since: int | None,
        deadline: float,
        rng: np.random.Generator,
        *,
        is_essential: bool,
    ) -> None:
        self._runner, self._since, self._deadline, self._rng = runner, since, deadline, rng
        self._panel = Panel(rng, runner.most_devices, is_essential=is_essential)
        self._offered: tuple[int, list[Volunteer]] | None = None

    async def train_head(self, step: Round) -> Updates:
        def one_for_all(chosen: list[Volunteer], seeds: list[int]) -> _Asking:
            recipe = step.recipe | {"seed": seeds[0]} if step.seeded else step.recipe
            request = Train(0, step.head.model, recipe)
            return [(Question(request, step.head, step.shapes, self._deadline), chosen)]

        return await self._run(one_for_all, step.fraction, step.least, same=step.same)

    async def train_network(self, request: TrainNetwork, fraction: float) -> Updates:
        shapes = {name: array.shape for name, array in request.arrays.items()}

        def one_each(chosen: list[Volunteer], seeds: list[int]) -> _Asking:
            return [
                (Question(replace(request, seed=seed), None, shapes, self._deadline), [volunteer])
                for volunteer, seed in zip(chosen, seeds, strict=True)
            ]

        return await self._run(one_each, fraction)

    async def _run(
        self,
        questions: Callable[[list[Volunteer], list[int]], _Asking],
        fraction: float,
        least: int = 1,
        *,
        same: bool = False,
    ) -> Updates:
        """Run a round, and return its updates in a repeatable order.

        They are empty only if no device is left to ask, or the time is up.
        """
        loop, counts = asyncio.get_running_loop(), self._runner.counts
        end = loop.time() + DEADLINES_A_ROUND * self._deadline
        while loop.time() < end:
            offered = self._panel.members if same else await self._volunteers()
            chosen = self._panel.draw(offered, 1.0 if same else fraction, least, time.time())
            if not chosen:
                break
            seeds = self._rng.integers(2**31, size=len(chosen)).tolist()
            updates = await self._gather(questions(chosen, seeds), end)
            counts.rounds += 1
            counts.updates += len(updates)
            if updates:
                return updates
        return {}

    async def _gather(self, asking: _Asking, end: float) -> Updates:
        """Collect a round's updates. Once half have answered, the rest get one more deadline."""
        loop = asyncio.get_running_loop()
        started, answers = loop.time(), dict[str, Arrays]()
        asked = {item.device: item for _, volunteers in asking for item in volunteers}
        missed, half = dict(asked), math.ceil(len(asked) / 2)

        def on_answer(device: str, arrays: Arrays) -> None:
            if arrays or loop.time() - started < self._deadline:
                del missed[device]
            if arrays:
                answers[device] = arrays
                if len(answers) == half and not timer.expired():
                    timer.reschedule(min(end, loop.time() + self._deadline))

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(end) as timer:
                await asyncio.gather(*(self._runner.ask(*each, on_answer) for each in asking))
        for device in asked.keys() - answers.keys():
            self._panel.gave_nothing(device)
        await self._record(missed.values(), [device for device in answers if asked[device].missed])
        return {device: answers[device] for device in asked if device in answers}

    async def _record(self, missed: Collection[Volunteer], recovered: list[str]) -> None:
        for volunteer in missed:
            is_repeat = volunteer.missed + 1 >= presence.MISSES_ALLOWED
            log.warning(
                "Device %s missed a round%s.",
                volunteer.device[:8],
                " again, and is not asked for an hour" if is_repeat else "",
            )
        if missed or recovered:
            devices = [volunteer.device for volunteer in missed]
            await self._runner.store.write(presence.record_round, devices, recovered, time.time())

    async def _volunteers(self) -> list[Volunteer]:
        """Return the volunteers.

        They are read again only if the store has changed, since quick rounds would feel it.
        """
        revision = self._runner.live.current.row.revision
        if self._offered is None or self._offered[0] != revision:
            found = await self._runner.store.read(presence.volunteers, self._since)
            self._offered = revision, found
        return self._offered[1]
