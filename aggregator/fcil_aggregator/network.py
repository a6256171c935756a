"""Federated training of a whole network, which to the aggregator is only named arrays.

The operator's command holds the loop and the checkpoint. It posts one round at a time to the
coordinator, so either can be stopped and started again.
"""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from msgspec.structs import replace

from fcil_aggregator.methods.paper import average
from fcil_aggregator.node import Node, log
from fcil_aggregator.rounds import MAIL_SECONDS, Rounds
from fcil_aggregator.store import cluster
from fcil_aggregator.store.database import Database
from fcil_proto.arrays import Array
from fcil_proto.errors import InputError, StateError
from fcil_proto.files import write_atomically
from fcil_proto.messages import TrainNetwork

_RETRY_SECONDS = 1.0


class _Order(msgspec.Struct):
    request: TrainNetwork
    fraction: float


def train_network(
    state: Path,
    start: Path,
    output: Path,
    *,
    rounds: int,
    fraction: float = 0.1,
    seed: int = 0,
    progress: Callable[[int], None] | None = None,
) -> None:
    """Train the network in `start` on a serving fleet, rewriting `output` after each round.

    If `output` holds earlier rounds of the same recipe, training goes on from there.
    `progress` is given the number of rounds done.
    """
    if not 0 < fraction <= 1:
        raise InputError(f"The fraction of devices must be above 0 and at most 1, not {fraction}.")
    arrays, recipe = _read(start)
    recipe.pop("round", None)
    done = 0
    if output.exists():
        arrays, found = _read(output)
        done = int(found.pop("round", -1))
        if done < 0 or found != recipe:
            raise InputError(f"{output} is not a checkpoint of {start}. Choose another output.")
    with Database(state) as database:
        for index in range(done, rounds):
            order = _Order(TrainNetwork(0, index, rounds, seed, recipe, arrays), fraction)
            arrays = _await_round(database, order)
            tensors = {name: array.values() for name, array in arrays.items()}
            data = safetensors.numpy.save(tensors, recipe | {"round": str(index + 1)})
            write_atomically(output, data)
            if progress:
                progress(index + 1)


def _read(file: Path) -> tuple[dict[str, Array], dict[str, str]]:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            names = opened.keys()
            arrays = {name: Array.of(opened.get_tensor(name)) for name in names}
            return arrays, opened.metadata() or {}
    except (safetensors.SafetensorError, ValueError) as error:
        raise InputError(f"{file} is not a network from fcil-backbone: {error}.") from None


def _await_round(database: Database, order: _Order) -> dict[str, Array]:
    with database.write() as db:
        if not cluster.reports(db, time.time()):
            raise StateError("No aggregator is serving this fleet. Start `aggregator serve`.")
        cluster.discard_all(db, for_coordinator=True)
        letter = cluster.post(db, cluster.COORDINATOR, "", msgspec.msgpack.encode(order))
    try:
        reply = None
        while reply is None:
            time.sleep(MAIL_SECONDS)
            with database.read() as db:
                reply = cluster.reply_to(db, letter)
    finally:
        with database.write() as db:
            cluster.discard(db, letter)
    if not reply:
        raise StateError("Another `aggregator train` has taken over this fleet. Run only one.")
    return msgspec.msgpack.decode(reply, type=dict[str, Array])


async def run_round(node: Node, letter_id: int) -> None:
    """The coordinator's part: one round, once some device can train."""
    letter = await node.store.read(cluster.open_letter, letter_id)
    if letter is None:
        return
    order = msgspec.msgpack.decode(letter.request, type=_Order)
    rng = np.random.default_rng([order.request.seed, order.request.round])
    rounds = Rounds(node, None, node.settings.network_deadline, rng)
    updates = await rounds.run(lambda seed: replace(order.request, seed=seed), None, order.fraction)
    if not updates:
        log.info("Network round %d is waiting for a device that can train.", order.request.round)
        await asyncio.sleep(_RETRY_SECONDS)
        return
    mean = await asyncio.to_thread(average, updates.values())
    reply = msgspec.msgpack.encode({name: Array.of(values) for name, values in mean.items()})
    await node.store.write(cluster.answer, letter_id, reply)
    log.info("Network round %d: averaged %d devices.", order.request.round, len(updates))
