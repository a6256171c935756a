"""Running a round: sampling devices, and reaching them on whichever process holds their link."""

import asyncio
import math
from collections.abc import Callable

import numpy as np

from fcil_aggregator.node import Node
from fcil_aggregator.store import cluster
from fcil_aggregator.store.cluster import Volunteer
from fcil_proto.codec import decode, encode
from fcil_proto.head import Head
from fcil_proto.messages import Train, TrainNetwork, Update

MAIL_SECONDS = 0.05


class Rounds:
    """The rounds of one task. `since` is its first task, or None for whole-network training."""

    def __init__(
        self, node: Node, since: int | None, deadline: float, rng: np.random.Generator
    ) -> None:
        self._node, self._since, self._deadline, self._rng = node, since, deadline, rng
        self._silent: set[str] = set()
        self._last: list[Volunteer] = []
        self._offered: tuple[int, list[Volunteer]] = -1, []

    async def run(
        self,
        request: Callable[[int], Train | TrainNetwork],
        head: Head | None,
        fraction: float,
        least: int = 1,
        same: bool = False,
    ) -> dict[str, Update]:
        """The updates of a sample of devices, in a repeatable order. `request` takes a seed.

        With `same`, the sample is the last one. A device that gives no update is not asked
        again. The result is empty only if no device is left to ask.
        """
        while True:
            offered = self._last if same else await self._volunteers()
            pool = [volunteer for volunteer in offered if volunteer.device not in self._silent]
            if not pool:
                return {}
            count = len(pool) if same else max(least, math.ceil(fraction * len(pool) - 1e-9))
            pool = [pool[index] for index in self._rng.permutation(len(pool))]
            self._last = pool[: min(count, self._node.settings.round_devices)]
            seeds = self._rng.integers(2**31, size=len(self._last)).tolist()
            answers = await asyncio.gather(
                *(
                    self._ask(volunteer, request(seed), head)
                    for volunteer, seed in zip(self._last, seeds, strict=True)
                )
            )
            updates = {}
            for volunteer, answer in zip(self._last, answers, strict=True):
                if answer and answer.arrays:
                    updates[volunteer.device] = answer
                else:
                    self._silent.add(volunteer.device)
            self._node.rounds += 1
            self._node.updates += len(updates)
            if updates:
                return updates

    async def _volunteers(self) -> list[Volunteer]:
        """Read again only if the store has changed, since quick rounds would feel it."""
        node = self._node
        revision, offered = self._offered
        if revision != node.view.row.revision:
            revision = node.view.row.revision
            offered = await node.store.read(cluster.volunteers, self._since)
            self._offered = revision, offered
        return offered

    async def _ask(
        self, volunteer: Volunteer, request: Train | TrainNetwork, head: Head | None
    ) -> Update | None:
        node = self._node
        if volunteer.node == node.id:
            session = node.sessions.get(volunteer.device)
            return await session.ask(request, head, self._deadline) if session else None
        letter = await node.store.write(
            cluster.post, volunteer.node, volunteer.device, encode(request)
        )
        try:
            # The other process keeps the deadline. If it dies, its mail is swept away.
            while (reply := await node.store.read(cluster.reply_to, letter)) is None:
                await asyncio.sleep(MAIL_SECONDS)
        finally:
            node.spawn(node.store.write(cluster.discard, letter))
        update = decode(reply) if reply else None
        return update if isinstance(update, Update) else None


async def forward(node: Node, letter_id: int, deadline: float) -> None:
    """Run a round that the coordinator has asked of a device on this process."""
    letter = await node.store.read(cluster.open_letter, letter_id)
    if letter is None:
        return
    request, session, update = decode(letter.request), node.sessions.get(letter.device), None
    if session and isinstance(request, Train):
        update = await session.ask(request, Head(request.model), deadline)
    elif session and isinstance(request, TrainNetwork):
        update = await session.ask(request, None, node.settings.network_deadline)
    await node.store.write(cluster.answer, letter_id, encode(update) if update else b"")
