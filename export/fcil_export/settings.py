"""What an export can be asked for. Light enough for `--help` to import."""

import math
from dataclasses import dataclass
from typing import Literal

from fcil_proto.errors import InputError

FeatureSet = Literal["last", "wide", "fast"]

DEFAULT_WEIGHTS = "timm/resnet18.tv_in1k"
DEFAULT_ARCHITECTURE = "resnet18.tv_in1k"
DEFAULT_SIZE = 128
MIN_COSINE = 0.98


@dataclass(frozen=True)
class Normalisation:
    """A network takes (pixel / 255 - mean) / std. Both are given for red, green and blue."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        finite = all(map(math.isfinite, self.mean + self.std))
        if len(self.mean) != 3 or len(self.std) != 3 or not finite or min(self.std) <= 0:
            raise InputError(
                f"The mean {self.mean} and std {self.std} need three finite numbers each, for "
                "red, green and blue, and std must be above zero."
            )
