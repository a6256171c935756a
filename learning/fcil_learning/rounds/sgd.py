"""Training the head by plain SGD, as `fclpf`, `fedavg` and `fedprox` do."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from fcil_learning.rounds.pseudo import TrainingSet
from fcil_proto.arrays import Floats
from fcil_proto.head import softmax
from fcil_proto.messages import Count, Number, Record


class SgdRecipe(Record, frozen=True):
    """The settings of a device's training, as in FCLPF.

    `gain` multiplies the weights' gradient, as if features were its square root times as long.
    `components` is how many principal components pseudo features keep, if not all.
    """

    epochs: Annotated[int, Meta(ge=1, le=1000)]
    batch: Annotated[int, Meta(ge=1)]
    rate: Number
    decay: Number
    seed: Count = 0
    proximal: Number = 0.0
    gain: Number = 1.0
    components: Annotated[int, Meta(ge=1)] | None = None


def train(
    weights: Floats, bias: Floats, data: TrainingSet, steps: SgdRecipe
) -> tuple[Floats, Floats]:
    """Minimise mean cross-entropy, with weight decay and FedProx's pull towards the start.

    weights [C, D], bias [C] -> the same shapes.
    """
    rng = np.random.default_rng(steps.seed)
    keep = 1 - steps.rate * (steps.decay + steps.proximal)
    pull = steps.rate * steps.proximal
    anchor_weights, anchor_bias = pull * weights, pull * bias
    weights, bias = weights.copy(), bias.copy()
    for _ in range(steps.epochs):
        order = rng.permutation(len(data))
        for start in range(0, len(data), steps.batch):
            features, labels = data.batch(order[start : start + steps.batch])
            errors = softmax(features @ weights.T + bias)
            errors[np.arange(len(labels)), labels] -= 1
            errors *= steps.rate / len(labels)
            weights *= keep
            weights -= (errors * steps.gain).T @ features
            bias *= keep
            bias -= errors.sum(axis=0)
            if pull:
                weights += anchor_weights
                bias += anchor_bias
    return weights, bias
