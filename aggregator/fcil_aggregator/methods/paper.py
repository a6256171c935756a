"""`fclpf` (Yoo and Park, 2024), and `fedavg` and `fedprox`, which lack its pseudo features."""

from collections.abc import Collection
from functools import partial

import numpy as np

from fcil_aggregator.methods.base import Job, Learning, Outcome, Round
from fcil_aggregator.methods.packing import Packer
from fcil_proto.arrays import Floats
from fcil_proto.messages import Sgd, Update

ROUNDS, FRACTION = 100, 0.1
_FIRST_RATE, _LAST_RATE, _DECAY = 0.1, 0.01, 1e-5
_UNIT_GAIN = 100.0
"""The rates suit raw features, which are far longer than transformed ones."""


def average(updates: Collection[Update]) -> dict[str, Floats]:
    """The unweighted mean of each array."""
    first, *rest = updates
    sums = {name: array.values().copy() for name, array in first.arrays.items()}
    for update in rest:
        for name, total in sums.items():
            total += update.arrays[name].values()
    for total in sums.values():
        total /= len(updates)
    return sums


def rate(index: int, rounds: int) -> float:
    """The learning rate falls exponentially within a task."""
    return float(_FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (index / rounds))


def learn(job: Job, *, pseudo: bool = False, proximal: bool = False) -> Learning:
    settings, packer = job.settings, Packer(job, 32)
    head = packer.exact(*_start(job))
    rounds = (settings.rounds or ROUNDS) if job.has_data else 0
    for index in range(rounds):
        recipe = partial(
            Sgd,
            settings.epochs,
            32 if job.is_first else 64,
            rate(index, rounds),
            _DECAY,
            pseudo=pseudo,
            proximal=settings.proximal * proximal,
            gain=1.0 if job.transform == "none" else _UNIT_GAIN,
            components=settings.components,
        )
        updates = yield Round(head, recipe, index, settings.round_fraction or FRACTION)
        if not updates:
            return Outcome(head, rounds=index) if index else None
        mean = average(updates.values())
        head = packer.exact(mean["weights"], mean["bias"])
    return Outcome(head, rounds=rounds)


def _start(job: Job) -> tuple[Floats, Floats]:
    """The last head, grown by a zero row for each new class.

    Where there is none to go on from, though classes are known, it is the nearest prototype.
    """
    known, previous = job.statistics, job.previous
    if previous is not None and previous.space == job.space:
        weights, bias = np.zeros_like(known.means), np.zeros(len(known.ids), np.float32)
        for row, class_id in enumerate(known.ids):
            if (old := previous.rows.get(class_id)) is not None:
                weights[row], bias[row] = previous.weights[old], previous.bias[old]
        return weights, bias
    if job.has_data and known.fresh_share == 1:
        return np.zeros_like(known.means), np.zeros(len(known.ids), np.float32)
    centre = known.means.mean(axis=0)
    offsets = known.means - centre
    weights = offsets * (8 / max(float(np.vecdot(offsets, offsets).mean()), 1e-6))
    return weights, -np.vecdot(weights, centre + offsets / 2)
