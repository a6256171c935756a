"""Federated training of a whole network, which to the aggregator is only named arrays.

The operator's command holds the loop and the checkpoint. It posts one round at a time to the
coordinator, so either can be stopped and started again. Of the recipe it reads two strings,
`weighted` and `server_momentum`.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from fcil_aggregator.coordination.network_rounds import IMAGES, NetworkOrder, bounded
from fcil_aggregator.store import cluster, mail
from fcil_aggregator.store.database import Database
from fcil_aggregator.store.state_folder import open_fleet
from fcil_proto.arrays import Array
from fcil_proto.errors import InputError, StateError
from fcil_proto.files import write_atomically
from fcil_proto.messages import TrainNetwork

_LAST_STEP = "aggregator/step/"
"""The prefix of a checkpoint's arrays that hold how the last round changed each array."""
_STATISTICS = (".running_mean", ".running_var")
"""The endings of arrays that batch norm measures.

They get no momentum, which could make a variance negative.
"""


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
    momentum = _server_momentum(recipe, start)
    steps = {name: arrays.pop(name) for name in list(arrays) if name.startswith(_LAST_STEP)}
    weights = {IMAGES: Array.of(np.zeros(1))} if recipe.get("weighted") == "true" else {}
    with open_fleet(state) as database:
        for index in range(done, rounds):
            request = TrainNetwork(0, index, rounds, seed, recipe, arrays | weights)
            mean = _await_round(database, NetworkOrder(request, fraction))
            if momentum:
                mean, steps = _with_momentum(arrays, mean, steps, momentum)
            arrays = mean
            tensors = {name: array.values() for name, array in (arrays | steps).items()}
            data = safetensors.numpy.save(tensors, recipe | {"round": str(index + 1)})
            write_atomically(output, data)
            if progress:
                progress(index + 1)


def _server_momentum(recipe: dict[str, str], start: Path) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (momentum := float(recipe.get("server_momentum", 0))) < 1:
            return momentum
    raise InputError(f"The server momentum in {start} must be at least 0 and under 1.")


def _with_momentum(
    before: dict[str, Array], mean: dict[str, Array], last_steps: dict[str, Array], momentum: float
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the mean plus a share of the last step, and this round's step.

    This is FedAvgM (Hsu et al., 2019).
    """
    after, steps = dict(mean), {}
    for name in mean:
        if not name.endswith(_STATISTICS):
            if last := last_steps.get(_LAST_STEP + name):
                after[name] = bounded(mean[name].values() + momentum * last.values())
            steps[_LAST_STEP + name] = bounded(after[name].values() - before[name].values())
    return after, steps


def _read(file: Path) -> tuple[dict[str, Array], dict[str, str]]:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            names = opened.keys()
            arrays = {name: Array.of(opened.get_tensor(name)) for name in names}
            return arrays, opened.metadata() or {}
    except (safetensors.SafetensorError, ValueError) as error:
        raise InputError(f"{file} is not a network from fcil-backbone: {error}.") from None


def _await_round(database: Database, order: NetworkOrder) -> dict[str, Array]:
    with database.write() as db:
        if not cluster.reports(db, time.time()):
            raise StateError("No aggregator is serving this fleet. Start `aggregator serve`.")
        mail.discard_all(db, for_coordinator=True)
        request_id = mail.post(db, mail.COORDINATOR, "", msgspec.msgpack.encode(order))
    try:
        reply = None
        while reply is None:
            time.sleep(mail.POLL_SECONDS)
            with database.read() as db:
                reply = mail.reply_to(db, request_id)
    finally:
        with database.write() as db:
            mail.discard(db, request_id)
    if not reply:
        raise StateError("Another `aggregator train` has taken over this fleet. Run only one.")
    return msgspec.msgpack.decode(reply, type=dict[str, Array])
