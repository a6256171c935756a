"""What a method is given and what it returns. A method has no socket, store or clock."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeAlias

from fcil_aggregator.settings import Settings
from fcil_proto.arrays import Bits, Floats, Ints
from fcil_proto.head import Head
from fcil_proto.messages import Refine, Sgd, Transform, Update


@dataclass(frozen=True)
class GroupSample:
    """Some of the ledger's group means [G, D], with their sizes [G] and class rows [G], sorted."""

    means: Floats
    sizes: Floats
    rows: Ints


@dataclass(frozen=True)
class Statistics:
    """The ledger, summed up for C classes of D features."""

    ids: list[int]
    names: list[str]
    means: Floats
    """[C, D]: the prototypes."""
    samples: Floats
    """[C]: how many images each prototype is trusted to hold."""
    doubts: Floats
    """[C]: 0 for a class measured with this extractor, and up to 1 for one carried over to it."""
    scatter: Floats
    """[D, D]: the sum over groups of size * (mean - prototype)(mean - prototype)'."""
    freedom: float
    """The scatter's degrees of freedom: groups, less one for each class."""
    sample: GroupSample
    fresh_share: float
    """The share of all images that the last head did not have."""


@dataclass(frozen=True)
class Job:
    statistics: Statistics
    space: str
    transform: Transform
    settings: Settings
    previous: Head | None
    residual: bytes | None
    """What earlier rounds learned, as the method last returned it."""
    is_first: bool
    has_data: bool
    """False if only an operator's edit calls for a new head."""
    is_late: Callable[[], bool] = bool
    """Whether the task's rounds have had their time."""


@dataclass(frozen=True)
class Round:
    """Asks `fraction` of the devices, but at least `least`; or the `same` ones as last time.

    `recipe` takes a seed.
    """

    head: Head
    recipe: Callable[[int], Sgd | Refine]
    index: int
    fraction: float
    least: int = 1
    same: bool = False


@dataclass(frozen=True)
class Outcome:
    head: Head
    residual: bytes | None = None
    rounds: int = 0


Updates: TypeAlias = dict[str, Update]
"""By device, in a repeatable order. Empty if no device took part."""
Learning: TypeAlias = Generator[Round, Updates, Outcome | None]
"""Yields rounds and is sent their updates. None means that it must wait for devices."""


@dataclass(frozen=True)
class Method:
    """The paper's methods share one exact prototype a class, and learn only in rounds."""

    learn: Callable[[Job], Learning]
    has_rounds: bool = True
    is_paper: bool = False

    @property
    def transform(self) -> Transform:
        return "none" if self.is_paper else "sqrt-l2"

    @property
    def groups(self) -> int:
        return 1 if self.is_paper else 100

    @property
    def bits(self) -> Bits:
        return 32 if self.is_paper else 8

    @property
    def deadline(self) -> float:
        return 60.0 if self.is_paper else 15.0
