"""How a network wants its pixels scaled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fcil_edge.inference.images import Pixels
from fcil_proto.errors import InputError


@dataclass(frozen=True)
class Normalisation:
    """A network takes (pixel / 255 - mean) / std. Both are given for red, green and blue."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: Sequence[float], std: Sequence[float]) -> Self:
        if len(mean) != 3 or len(std) != 3 or not np.isfinite([mean, std]).all() or min(std) <= 0:
            raise InputError(
                f"The mean {mean} and std {std} need three finite numbers each, for red, green "
                "and blue, and std must be above zero."
            )
        return cls(tuple(map(float, mean)), tuple(map(float, std)))

    def apply(self, pixels: Pixels) -> NDArray[np.float32]:
        """Normalise pixels [..., 3].

        Exports are checked against this; their graphs do the same sum.
        """
        return np.asarray((pixels / 255 - np.array(self.mean)) / np.array(self.std), np.float32)
