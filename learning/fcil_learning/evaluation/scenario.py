"""Scenarios: which classes come in which task, and which device holds which image."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from fcil_proto.errors import InputError

_COUNT = "([1-9][0-9]{0,5})"


@dataclass(frozen=True)
class Scenario:
    """The number of new classes in each task."""

    sizes: tuple[int, ...]

    @classmethod
    def even(cls, first: int, later: int, step: int) -> "Scenario":
        """Return a scenario of `first` classes, then `later` tasks of `step` classes each."""
        return cls((first, *[step] * later))

    @classmethod
    def parse(cls, text: str) -> "Scenario":
        """Read `50+5x10` (50 classes, then 5 tasks of 10), `20,5,12` (three tasks) or `6` (one)."""
        if match := re.fullmatch(rf"{_COUNT}\+{_COUNT}x{_COUNT}", text.strip()):
            return cls.even(*map(int, match.groups()))
        sizes = [size.strip() for size in text.split(",")]
        if not all(re.fullmatch(_COUNT, size) for size in sizes):
            raise InputError(
                f"{text!r} is not a scenario. Write 50+5x10 for 50 first classes and then 5 tasks "
                "of 10, or each task's classes, as in 20,5,12."
            )
        return cls(tuple(map(int, sizes)))

    def __str__(self) -> str:
        first, *later = self.sizes
        if len(set(later)) == 1:
            return f"{first}+{len(later)}x{later[0]}"
        return ",".join(map(str, self.sizes))

    @property
    def later(self) -> int:
        """The number of tasks after the first."""
        return len(self.sizes) - 1

    @property
    def total(self) -> int:
        """The number of classes in all tasks."""
        return sum(self.sizes)

    def tasks(self, classes: Sequence[str], order_seed: int | None = None) -> list[list[str]]:
        """Return the classes of each task: in name order, or in NumPy's legacy permutation of it.

        Seed 1993 gives the order of iCaRL, PyCIL and FCS. Classes left over are in no task.
        """
        if len(classes) < self.total:
            raise InputError(
                f"The scenario {self} needs {self.total} classes and the data has {len(classes)}. "
                "Choose a smaller scenario."
            )
        order = sorted(classes)
        if order_seed is not None:
            if not 0 <= order_seed < 2**32:
                raise InputError(f"A class-order seed is from 0 to 2**32 - 1, not {order_seed}.")
            order = [order[i] for i in np.random.RandomState(order_seed).permutation(len(order))]
        return [order[start:end] for start, end in pairwise(accumulate(self.sizes, initial=0))]


def site_split(sites: Sequence[str], names: Sequence[str]) -> list[np.ndarray]:
    """Return, for each of `names`, the ascending indices at which `sites` has that name."""
    owners = np.asarray(sites, dtype=str)
    return [np.flatnonzero(owners == name) for name in names]


def dirichlet_split(
    labels: Sequence[str], devices: int, alpha: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the ascending indices into `labels` that each device holds. A device may hold none.

    Each class is divided by its own Dirichlet draw: a small `alpha` puts it on few devices.
    """
    if devices < 1:
        raise InputError(f"A fleet needs at least one device, not {devices}.")
    if not 0 < alpha < math.inf:
        raise InputError(f"The Dirichlet alpha must be a number above 0, not {alpha}.")
    names = np.asarray(labels, dtype=str)
    owners = np.empty(len(names), dtype=np.int64)
    for name in np.unique(names):
        members = rng.permutation(np.flatnonzero(names == name))
        shares = rng.dirichlet(np.full(devices, alpha))
        cuts = np.rint(np.cumsum(shares[:-1]) * len(members))
        owners[members] = np.searchsorted(cuts, np.arange(len(members)), side="right")
    return [np.flatnonzero(owners == device) for device in range(devices)]
