"""The coordinator's part in training a whole network, which to it is only named arrays."""

import asyncio
from collections.abc import Collection
from functools import reduce

import msgspec
import numpy as np

from fcil_aggregator.coordination.rounds import RoundRunner, RoundSeries
from fcil_aggregator.store import mail
from fcil_aggregator.tasks import log
from fcil_learning.methods.base import Arrays
from fcil_proto import limits
from fcil_proto.arrays import Array, Floats
from fcil_proto.messages import TrainNetwork

IMAGES = "aggregator/images"
"""The name of an array of one value.

If a round has it, each device answers with its number of images.
"""
_RETRY_SECONDS = 1.0


class NetworkOrder(msgspec.Struct):
    """One round, as `aggregator train` asks for it."""

    request: TrainNetwork
    fraction: float


def bounded(values: Floats) -> Array:
    """Encode `values`, which rounding or momentum may have taken past what a message allows."""
    return Array.of(values.clip(-limits.MAGNITUDE, limits.MAGNITUDE))


def mean_network(updates: Collection[Arrays]) -> dict[str, Array]:
    """Return each array's mean, weighted by the devices' images if the round asked for those."""
    counts = [
        max(update[IMAGES].values().item(), 1) if IMAGES in update else 1 for update in updates
    ]
    shares = [count / sum(counts) for count in counts]
    mean = {}
    for name in next(iter(updates)).keys() - {IMAGES}:
        parts = (
            share * update[name].values() for share, update in zip(shares, updates, strict=True)
        )
        mean[name] = bounded(reduce(np.add, parts))
    return mean


async def run_round(runner: RoundRunner, request_id: int, deadline: float) -> None:
    """Answer an order with the devices' mean arrays, once some device can train."""
    found = await runner.store.read(mail.read, request_id)
    if found is None:
        return
    order = msgspec.msgpack.decode(found.content, type=NetworkOrder)
    rng = np.random.default_rng([order.request.seed, order.request.round])
    rounds = RoundSeries(runner, None, deadline, rng, is_essential=True)
    updates = await rounds.train_network(order.request, order.fraction)
    if not updates:
        log.info("Network round %d is waiting for a device that can train.", order.request.round)
        await asyncio.sleep(_RETRY_SECONDS)
        return
    mean = await asyncio.to_thread(mean_network, updates.values())
    reply = msgspec.msgpack.encode(mean)
    await runner.store.write(mail.answer, request_id, reply)
    log.info("Network round %d: averaged %d devices.", order.request.round, len(updates))
