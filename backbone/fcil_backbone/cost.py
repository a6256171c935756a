"""What training a task across a fleet costs, worked out from its settings."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from fcil_backbone.network import Network
from fcil_backbone.schedules import image_size
from fcil_backbone.settings import Federation, Recipe

_PASSES = 3
"""A training step costs three forward passes: one, and a gradient for inputs and for weights."""


class TrainingCost(NamedTuple):
    """Sums over all rounds and devices. Which devices are drawn changes the first two a little."""

    images: int  # How often an image, or a view of it with a label of its own, is trained on.
    operations: int  # Multiplications and additions, in convolutions and the head.
    bytes: int  # Of networks, to devices and back.

    def __str__(self) -> str:
        return (
            f"{self.images:,} images, {self.operations / 1e12:,.1f} trillion operations "
            f"and {self.bytes / 1e9:,.1f} GB"
        )


def training_cost(recipe: Recipe, fleet: Federation, classes: int, images: int) -> TrainingCost:
    """Return the cost of a first task of `images` in `classes`."""
    with torch.device("meta"):
        network = Network(recipe, classes).eval()
    drawn = math.ceil(round(fleet.fraction * fleet.devices, 6))
    a_round = recipe.epochs * images * drawn / fleet.devices
    views = network.rows_per_class + recipe.mixes
    passes = _PASSES * views + (network.rows_per_class if recipe.contrast else 0)
    sizes = Counter(image_size(recipe, index, fleet.rounds) for index in range(fleet.rounds))
    operations = sum(rounds * _forward(network, size) for size, rounds in sizes.items())
    network_bytes = sum(array.nbytes for array in network.shared_state().values())
    return TrainingCost(
        round(a_round * views * fleet.rounds),
        round(a_round * passes * operations),
        2 * network_bytes * drawn * fleet.rounds,
    )


def _forward(network: Network, size: int) -> int:
    """Count the operations for one image of `size`."""
    with FlopCounterMode(display=False) as counter:
        network.head(network.extractor(torch.empty(1, 3, size, size, device="meta")))
    return int(counter.get_total_flops())
