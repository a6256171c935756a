"""Whole-network federated training: the file that an aggregator averages, and a device's part."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from fcil_backbone import losses
from fcil_backbone.augment import shrunk
from fcil_backbone.hardware import Hardware
from fcil_backbone.network import Network, load_pretrained
from fcil_backbone.schedules import image_size, round_rate
from fcil_backbone.settings import MIN_GROUP, Recipe, check_classes, read_recipe, write_recipe
from fcil_backbone.steps import Descent, balancing_offsets, forward, shuffled_batches
from fcil_datasets.splits import Split
from fcil_proto.errors import InputError
from fcil_proto.files import write_atomically

_log = logging.getLogger(__name__)
_AGGREGATORS = "aggregator/"
"""The prefix of each array's name that `aggregator train` puts beside the network's."""
_IMAGES = f"{_AGGREGATORS}images"
"""The name of an array that asks for a count.

If a round has this array, the answer gives in it the number of images that were trained on.
"""


@dataclass(frozen=True)
class FleetNetwork:
    """A network, how devices are to train it, and the names of its classes."""

    network: Network
    recipe: Recipe
    classes: list[str]

    @classmethod
    def start(
        cls, recipe: Recipe, classes: list[str], seed: int = 0, weights: str | None = None
    ) -> Self:
        """Return a random network, or one whose extractor is the published ResNet-18 `weights`."""
        check_classes(classes)
        network = Network(recipe, len(classes))
        network.initialise(seed % 2**64)
        if weights is not None:
            load_pretrained(network.extractor, weights)
            # A random head would send noise back through the pretrained layers.
            torch.nn.init.zeros_(network.head.weight)
        return cls(network, recipe, classes)

    def with_more_classes(self, classes: list[str], recipe: Recipe, seed: int = 0) -> Self:
        """Return the same network with fresh rows for more `classes`, to learn them by `recipe`."""
        larger = self.start(recipe, self.classes + classes, seed)
        larger.network.copy_weights_from(self.network)
        return larger

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], strings: Mapping[str, str]) -> Self:
        recipe, classes = read_recipe(strings)
        own = {name: x for name, x in arrays.items() if not name.startswith(_AGGREGATORS)}
        return cls(Network.from_arrays(own, recipe, len(classes)), recipe, classes)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.from_arrays(*_read(path))

    def write(self, path: Path) -> None:
        strings = write_recipe(self.recipe, self.classes)
        write_atomically(path, safetensors.numpy.save(self.network.arrays(), strings))


def rounds_done(path: Path) -> int:
    """Return how many rounds `aggregator train` has put into the network file at `path`."""
    return int(_read(path)[1].get("round", 0))


def _read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (SafetensorError, OSError, TypeError) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Give a file that fcil-backbone start or "
            "aggregator train wrote."
        ) from None


@dataclass
class Trainer:
    """A trainer of a fleet's network on this device's images.

    Use it as `Device(state, trainer=Trainer(...))`.

    Images of classes that the network lacks are left out. With fewer than `min_images` left, the
    device sits the round out, since its update would reveal too much about each.
    """

    images: Split
    hardware: Hardware
    min_images: int = MIN_GROUP

    def train(
        self,
        arrays: dict[str, np.ndarray],
        recipe: Mapping[str, str],
        *,
        round: int,
        rounds: int,
        seed: int,
    ) -> dict[str, np.ndarray] | None:
        """Train one round of FedAvg, or of FedProx if the recipe has a proximal weight."""
        received = FleetNetwork.from_arrays(arrays, recipe)
        settings, own = received.recipe, self.images.spelled_as(received.classes)
        if len(own) < max(self.min_images, 2):  # Batch norm needs two.
            _log.info("Round %d: sat out, with %d images of its classes.", round, len(own))
            return None
        network = received.network.move_to(self.hardware.processor)
        pixels, labels = self.hardware.load(own, received.classes, settings.size)
        pixels = shrunk(pixels, image_size(settings, round, rounds))
        descent = Descent(network.parameters(), network.head, settings)
        rate, generator = round_rate(settings, round, rounds), self.hardware.generator(seed, round)
        offsets = balancing_offsets(network, labels) if settings.balance else None
        start = network.weights().detach()
        for _ in range(settings.epochs):
            for batch in shuffled_batches(len(labels), settings.batch, generator):
                examples = pixels[batch], labels[batch]
                step = forward(
                    network, *examples, settings, self.hardware, generator, offsets=offsets
                )
                loss = step.classification + settings.contrast * step.contrast
                if settings.proximal:
                    loss = loss + losses.proximal(network.weights(), start, settings.proximal)
                descent.step(loss, rate)
        if network.has_diverged():
            _log.warning("Round %d: sat out, since training diverged. Lower the rate.", round)
            return None
        _log.info("Round %d of %d: trained on %d images.", round + 1, rounds, len(own))
        weight = {_IMAGES: np.array([len(own)], np.float32)} if _IMAGES in arrays else {}
        return network.arrays() | weight
