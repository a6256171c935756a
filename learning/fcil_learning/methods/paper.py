"""`fclpf` (Yoo and Park, 2024), and `fedavg` and `fedprox`, which lack its pseudo features.

The settings are those of the FCLPF authors' code. Each round samples a tenth of the devices that
have data, and their trained heads are averaged unweighted. The weights come from rounds alone, so a
correction or a withdrawal changes prototypes and counts, but as a rule not the weights.
"""

from collections.abc import Collection

import msgspec
import numpy as np

from fcil_learning.heads.packing import Packer
from fcil_learning.methods.base import (
    Arrays,
    Building,
    Examples,
    Job,
    Method,
    Outcome,
    Round,
    Shapes,
)
from fcil_learning.rounds import sgd
from fcil_learning.rounds.pseudo import TrainingSet
from fcil_proto.arrays import Array, Floats
from fcil_proto.head import Head
from fcil_proto.messages import Recipe

_ROUNDS, _FRACTION = 100, 0.1
_FIRST_RATE, _LAST_RATE, _DECAY = 0.1, 0.01, 1e-5
_FIRST_BATCH, _LATER_BATCH = 32, 64
_UNIT_GAIN = 100.0
"""The factor on the weights' rate for transformed features.

The rates suit raw features, which are far longer.
"""
_START_MARGIN = 8.0
"""In a head made of prototypes alone, twice a typical prototype's logit above the centre's."""


class FedAvg(Method):
    """`fedavg`: devices share one exact prototype a class, and only rounds train the head."""

    transform = "none"
    groups = 1
    bits = 32
    uses_scatter = False
    has_rounds = needs_rounds = True
    round_deadline = 60.0
    example_values = 30_000_000
    simulation_floor = 1
    uses_pseudo_features = False
    is_proximal = False

    def build(self, job: Job) -> Building:
        options, known = job.options, job.statistics
        packer = Packer(known, job.space, job.transform, 32)
        head = packer.exact(*_start(job))
        shapes: Shapes = {"weights": known.means.shape, "bias": (len(known.ids),)}
        rounds = (options.rounds or _ROUNDS) if job.has_rounds else 0
        for index in range(rounds):
            steps = sgd.SgdRecipe(
                epochs=options.epochs,
                batch=_FIRST_BATCH if job.is_first else _LATER_BATCH,
                rate=rate(index, rounds),
                decay=_DECAY,
                proximal=options.proximal if self.is_proximal else 0.0,
                gain=1.0 if job.transform == "none" else _UNIT_GAIN,
                components=options.components,
            )
            recipe, fraction = msgspec.to_builtins(steps), options.round_fraction or _FRACTION
            updates = yield Round(head, recipe, shapes, index, fraction, seeded=True)
            if not updates:
                return Outcome(head, rounds=index) if index else None
            mean = average(updates.values())
            head = packer.exact(mean["weights"], mean["bias"])
        return Outcome(head, rounds=rounds)

    def answer(self, recipe: Recipe, head: Head, examples: Examples, floor: int) -> Arrays:
        steps = msgspec.convert(recipe, sgd.SgdRecipe)
        prototypes = head.prototypes if self.uses_pseudo_features else None
        features = np.vstack(list(examples.pages))
        data = TrainingSet(features, examples.labels, prototypes, steps.components)
        weights, bias = sgd.train(head.weights, head.bias, data, steps)
        return {"weights": Array.of(weights), "bias": Array.of(bias)}


class FedProx(FedAvg):
    """`fedprox`: `fedavg`, with a pull towards the head that each round starts from."""

    is_proximal = True


class Fclpf(FedAvg):
    """`fclpf`: `fedavg`, with pseudo features for the classes that a device lacks."""

    uses_pseudo_features = True


def average(updates: Collection[Arrays]) -> dict[str, Floats]:
    """Return the unweighted mean of each array over the updates."""
    first, *rest = updates
    sums = {name: array.values().copy() for name, array in first.items()}
    for arrays in rest:
        for name, total in sums.items():
            total += arrays[name].values()
    for total in sums.values():
        total /= len(updates)
    return sums


def rate(index: int, rounds: int) -> float:
    """Return the learning rate of round `index`, which falls exponentially within a task."""
    return float(_FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (index / rounds))


def _start(job: Job) -> tuple[Floats, Floats]:
    """Return the weights and bias to start from: the last head's, and zeros for new classes.

    If classes are known but there is no head to go on from, they name the nearest prototype.
    """
    known, previous = job.statistics, job.previous
    if previous and not job.has_rounds and not previous.rows.keys() >= set(known.ids):
        previous = None  # A correction has made a class that no round will train.
    weights, bias = np.zeros_like(known.means), np.zeros(len(known.ids), np.float32)
    if previous is not None:
        for row, class_id in enumerate(known.ids):
            if (old := previous.rows.get(class_id)) is not None:
                weights[row], bias[row] = previous.weights[old], previous.bias[old]
    if previous is not None or (job.has_rounds and job.fresh_share == 1):
        return weights, bias
    centre = known.means.mean(axis=0)
    offsets = known.means - centre
    weights = offsets * (_START_MARGIN / max(float(np.vecdot(offsets, offsets).mean()), 1e-6))
    return weights, -np.vecdot(weights, centre + offsets / 2)
