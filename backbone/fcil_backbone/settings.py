"""Everything that can be set about training. Light enough for `--help` to import.

Each field's bounds and description serve the command line and the check of a received recipe.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from fcil_export.settings import FeatureSet
from fcil_proto import limits
from fcil_proto.errors import InputError
from fcil_proto.names import name_key

RECIPE_FORMAT = "2"
MIN_GROUP = 5
"""The fewest images behind anything that leaves a trainer: a group mean, or an update."""

Augmentation = Literal["none", "flip", "shift", "crop", "crop-brightness", "rotate", "resized-crop"]
Schedule = Literal["exponential", "trapezoid"]

FORMAT_1_VALUES: Mapping[str, Any] = {
    "depth": 18,
    "first_scale": 1.0,
    "nesterov": False,
    "clip": 0.0,
    "head_boost": 1.0,
    "first_quick": False,
    "schedule": "exponential",
    "balance": False,
    "weighted": False,
    "server_momentum": 0.0,
    "features": "last",
}
"""What networks and run folders of format 1 were trained with, for settings that they lack."""


def _about(description: str, low: float | None = None, high: float | None = None) -> Meta:
    return Meta(description=description, ge=low, le=high)


class SettingsGroup(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A flat group of settings."""

    def changed(self, **changes: Any) -> Self:
        """Return a checked copy with `changes`, whose values may also be given as text."""
        try:
            return msgspec.convert(self.values() | changes, type(self), strict=False)
        except msgspec.ValidationError as error:
            problem = str(error).replace("`$.", "`")
            raise InputError(f"A setting cannot be used: {problem}. See --help.") from None

    def values(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)


class Study(SettingsGroup, frozen=True):
    """Which images a run learns, and in which order."""

    scenario: Annotated[str, _about("first classes + later tasks x their classes")] = "50+5x10"
    order_seed: Annotated[int | None, _about("shuffles the classes; null for name order")] = None
    per_class: Annotated[int | None, _about("use at most this many images of a class")] = None
    validation: Annotated[bool, _about("test on a tenth of the training images")] = False
    seed: Annotated[int, _about("seeds everything but the class order", 0, 2**32 - 1)] = 0


class Federation(SettingsGroup, frozen=True):
    """A simulated fleet and its rounds. The defaults are FCLPF's for CIFAR-100."""

    devices: Annotated[int, _about("the number of devices", 1, 10_000)] = 50
    alpha: Annotated[float, _about("the Dirichlet split's concentration", 1e-3, 1e6)] = 1.0
    rounds: Annotated[int, _about("whole-network rounds of the first task", 1, 100_000)] = 100
    fraction: Annotated[float, _about("the share of devices in such a round", 1e-4, 1)] = 0.1
    later_rounds: Annotated[int, _about("whole-network rounds of a later task", 1, 100_000)] = 100
    later_batch: Annotated[int, _about("a whole network's batch in later tasks", 4, 1024)] = 64
    head_rounds: Annotated[int, _about("a head's rounds a task; 0 for the method's", 0, 10_000)] = 0


class Training(SettingsGroup, frozen=True):
    """A ResNet and how it learns one task. The defaults are FCLPF's for CIFAR-100."""

    stem: Annotated[Literal[3, 4, 7], _about("3x3; 4x4 at stride 2; or ImageNet's 7x7")] = 3
    depth: Annotated[Literal[10, 18], _about("one block a stage, or two")] = 18
    width: Annotated[int, _about("channels of the first stage; features are 8x", 8, 128)] = 64
    attention: Annotated[bool, _about("put CBAM in every block")] = False
    size: Annotated[int, _about("the side of an image, in pixels", 8, 512)] = 32
    first_scale: Annotated[float, _about("images grow from this share of it", 0.1, 1)] = 1.0
    augmentation: Annotated[Augmentation, _about("all but none also mirror images")] = "crop"
    epochs: Annotated[int, _about("passes over the images, a round or a task", 1, 1000)] = 10
    batch: Annotated[int, _about("images a step, before label augmentation", 4, 1024)] = 32
    optimizer: Annotated[Literal["sgd", "adam"], _about("the optimizer")] = "sgd"
    rate: Annotated[float, _about("the highest learning rate of a task", 1e-8, 10)] = 0.1
    momentum: Annotated[float, _about("SGD's momentum", 0, 0.999)] = 0.0
    nesterov: Annotated[bool, _about("make SGD's momentum Nesterov's")] = False
    clip: Annotated[float, _about("the largest norm of a gradient; 0 for no limit", 0, 1e6)] = 0.0
    head_boost: Annotated[float, _about("multiplies the head's rate", 1e-3, 1000)] = 1.0
    weight_decay: Annotated[float, _about("the L2 penalty", 0, 1)] = 1e-5
    temperature: Annotated[float, _about("divides the logits", 1e-3, 100)] = 1.0
    rotations: Annotated[bool, _about("learn each quarter turn of a class as a class")] = False
    mixes: Annotated[int, _about("blends an image, each pair of classes a class", 0, 8)] = 0
    contrast: Annotated[float, _about("lambda, the weight of FCS eq. 8 and 9", 0, 100)] = 0.0
    contrast_temperature: Annotated[float, _about("tau in FCS eq. 8 and 9", 1e-3, 100)] = 0.07


class FcsTraining(Training, frozen=True):
    """What FCS adds for the tasks after the first. A weight of 0 switches its term off."""

    first_epochs: Annotated[int, _about("epochs of the first task", 1, 1000)] = 100
    first_sgd: Annotated[bool, _about("train the first task by ImageNet's SGD schedule")] = False
    first_quick: Annotated[bool, _about("train it by the quick recipe instead")] = False
    distillation: Annotated[float, _about("alpha, the weight of eq. 1", 0, 1000)] = 10.0
    prototypes: Annotated[float, _about("beta, the weight of eq. 2 or 7", 0, 1000)] = 10.0
    prototype_noise: Annotated[bool, _about("augment prototypes with Gaussian noise")] = True
    calibration: Annotated[float, _about("gamma, the weight of eq. 6", 0, 1000)] = 1.0
    calibration_hidden: Annotated[int, _about("its hidden layer's size; 0 for none", 0, 8192)] = 0
    prototype_negatives: Annotated[bool, _about("contrast by eq. 9 instead of eq. 8")] = True


class Recipe(Training, frozen=True):
    """What devices and the aggregator need, beside the arrays, to train the network."""

    schedule: Annotated[Schedule, _about("the rate falls, or rises, holds and falls")] = (
        "exponential"
    )
    final_rate: Annotated[float, _about("the rate falls to this over the rounds", 1e-8, 10)] = 0.01
    proximal: Annotated[float, _about("FedProx's mu; 0 is FedAvg", 0, 100)] = 0.0
    balance: Annotated[bool, _about("offset a device's logits by its log class counts")] = False
    weighted: Annotated[bool, _about("weight each device's network by its images")] = False
    server_momentum: Annotated[float, _about("the share of a round's step to repeat", 0, 0.99)] = (
        0.0
    )
    features: Annotated[FeatureSet, _about("what its extractor puts out")] = "last"


def write_recipe(recipe: Recipe, classes: list[str]) -> dict[str, str]:
    """Return the strings that travel with a network. `classes` names its outputs."""
    return _as_strings(recipe.values()) | {"format": RECIPE_FORMAT, "classes": json.dumps(classes)}


def _as_strings(values: Mapping[str, Any]) -> dict[str, str]:
    """Return those of `values` that are a recipe's, as strings."""
    return {name: str(values[name]).lower() for name in Recipe.__struct_fields__ if name in values}


def read_recipe(strings: Mapping[str, str]) -> tuple[Recipe, list[str]]:
    """Read what `write_recipe` wrote. Every field must be there and in bounds, and no other."""
    fields = dict(strings)
    fields.pop("round", None)  # The aggregator's note of how far it has come.
    found_format = fields.pop("format", None)
    if found_format == "1":
        fields = _as_strings(FORMAT_1_VALUES) | fields
    elif found_format != RECIPE_FORMAT:
        raise InputError(
            f"The network has no recipe of format {RECIPE_FORMAT}. Write it with fcil-backbone "
            "start, and run the same version of fcil on every machine."
        )
    try:
        missing = {"classes", *Recipe.__struct_fields__} - fields.keys()
        if missing:
            raise ValueError(f"it lacks {', '.join(sorted(missing))}")
        classes = msgspec.json.decode(fields.pop("classes"), type=list[str])
        check_classes(classes)
        return msgspec.convert(fields, Recipe, strict=False), classes
    except (ValueError, msgspec.DecodeError) as error:
        raise InputError(
            f"The network's recipe cannot be used: {str(error).rstrip('.')}. "
            "Write the network again with fcil-backbone start."
        ) from None


def check_classes(classes: list[str]) -> None:
    if not 2 <= len(classes) <= limits.CLASSES:
        raise InputError(f"A network learns 2 to {limits.CLASSES} classes, not {len(classes)}.")
    if len(set(map(name_key, classes))) < len(classes):
        raise InputError("A class is named twice. Letter case does not tell classes apart.")
