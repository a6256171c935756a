"""What a method is: an aggregator half that builds heads, and a device half that answers rounds."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeAlias, get_args

import numpy as np

from fcil_learning.heads.packing import Packer
from fcil_learning.heads.scaling import Scaling
from fcil_learning.heads.statistics import Statistics
from fcil_proto import limits
from fcil_proto.arrays import Array, Bits, Floats, Ints
from fcil_proto.errors import MethodError
from fcil_proto.head import Head
from fcil_proto.messages import Recipe, Transform

Arrays: TypeAlias = dict[str, Array]
Shapes: TypeAlias = dict[str, tuple[int, ...]]
Residual: TypeAlias = dict[str, np.ndarray]
"""What rounds learned that the ledger does not hold. It is stored with the head."""
_SCALING_KEY = "fcil-scaling"


@dataclass(frozen=True)
class Options:
    """The operator's settings that bear on learning. None leaves the choice to the method."""

    defence: bool = True
    training: bool = True
    rounds: int | None = None
    round_fraction: float | None = None
    epochs: int = 10
    components: int | None = None
    proximal: float = 0.01


@dataclass(frozen=True)
class Job:
    """All that a head is built from."""

    statistics: Statistics
    space: str
    transform: Transform
    options: Options = field(default_factory=Options)
    previous: Head | None = None
    """The last head that was built, if it was for this space."""
    residual: Residual | None = None
    """What the method left with that head, unless groups were taken back since."""
    fresh_share: float = 1.0
    """The share of all views that the last head did not have."""
    is_first: bool = True
    has_rounds: bool = False
    """Whether devices have contributed since the last head, and so may answer rounds."""
    is_late: Callable[[], bool] = bool
    """Whether the task's rounds have had their time."""
    scaling: Scaling | None = None
    """For plain vectors: what has standardised all of the above. A method need not read it."""

    def head(self, weights: Floats, bias: Floats) -> Head:
        """A float32 head from `weights` [C, D] and `bias` [C], in the order of `statistics`.

        Raises ValueError if they have other shapes, or are not finite.
        """
        wanted = self.statistics.means.shape
        weights, bias = np.asarray(weights), np.asarray(bias)
        if (weights.shape, bias.shape) != (wanted, wanted[:1]):
            raise ValueError(
                f"a head needs weights {wanted} and a bias {wanted[:1]}, not {weights.shape} and "
                f"{bias.shape}"
            )
        return Packer(self.statistics, self.space, self.transform, 32).exact(weights, bias)


@dataclass(frozen=True)
class Round:
    """Asks `fraction` of the devices, but at least `least`; or the `same` ones as last time.

    Each gets `recipe`, with the round's `seed` if `seeded`, and answers with arrays of `shapes`.
    """

    head: Head
    recipe: Recipe
    shapes: Shapes
    index: int
    fraction: float
    least: int = 1
    same: bool = False
    seeded: bool = False


@dataclass(frozen=True)
class Outcome:
    head: Head
    residual: Residual | None = None
    rounds: int = 0


Updates: TypeAlias = dict[str, Arrays]
"""By device, in a repeatable order. Empty if no device took part."""
Building: TypeAlias = Generator[Round, Updates, Outcome | None]
"""Yields rounds and is sent their updates. None means that it must wait for devices."""


@dataclass(frozen=True)
class Examples:
    """A device's shared views of the open tasks, sorted by their rows in the head.

    `pages` are the transformed features [N, D] in slices, and may be read more than once.
    """

    pages: Iterable[Floats]
    labels: Ints
    sizes: Ints | None = None
    """[G]: the views come group by group, so many at a time. None makes each class one group."""


class Method(ABC):
    """A way to learn heads. Neither half has a socket, a store or a clock."""

    transform: Transform = "sqrt-l2"
    groups: int = 100
    """The most groups that a device makes of one class at a time."""
    bits: Bits = 8
    """Of the group means that devices send."""
    uses_scatter: bool = True
    """Whether `build` reads more of the statistics than the prototypes. If not, they are plain
    weighted means, with no defence."""
    has_rounds: bool = False
    needs_rounds: bool = False
    """Whether new data gives no head until some device has trained on it."""
    round_deadline: float = 15.0
    example_values: int = 1_500_000
    """A device with more feature values than this gives `answer` a fair sample."""
    most_scorings: int | None = None
    """If set, a view enters one round, ever, and then at most this many that only score. Every
    answer must hold a `loss` [1], of which only this leaves the device: whether it has fallen."""
    simulation_floor: int | None = None
    """The floor of its published experiments, if that is not a device's default."""

    @abstractmethod
    def build(self, job: Job) -> Building:
        """The aggregator half: a generator, which yields nothing if there are no rounds."""

    def least_views(self, floor: int) -> int:
        """With fewer, a device sits rounds out: its update would say too much about each."""
        return floor

    def is_scoring(self, recipe: Recipe) -> bool:
        """Whether the answer to `recipe` is only a score. See `most_scorings`."""
        return False

    def answer(self, recipe: Recipe, head: Head, examples: Examples, floor: int) -> Arrays:
        """The device half: the arrays of an update, or none to sit the round out."""
        return {}

    def check(self) -> None:
        """Raises ValueError for an attribute that the protocol cannot carry."""
        if self.transform not in get_args(Transform):
            raise ValueError(f"`transform` must be one of {get_args(Transform)}")
        if self.bits not in get_args(Bits):
            raise ValueError(f"`bits` must be one of {get_args(Bits)}")
        if not (isinstance(self.groups, int) and 1 <= self.groups <= limits.GROUPS):
            raise ValueError(f"`groups` must be from 1 to {limits.GROUPS}")
        if self.needs_rounds and not self.has_rounds:
            raise ValueError("`needs_rounds` is set, but `has_rounds` is not")


def start(method: Method, job: Job) -> Building:
    """`method.build`, with the job's scaling on every head, and any failure as a MethodError."""
    try:
        building = method.build(replace(job, residual=_usable_residual(job)))
        if not isinstance(building, Generator):
            raise TypeError("`build` must be a generator; with no rounds, use `yield from ()`")
        step = resume(building, None)
        while isinstance(step, Round):
            if not method.has_rounds:
                raise TypeError("it yielded a Round, so it must set `has_rounds`")
            asked = replace(step, head=job.scaling.attach(step.head)) if job.scaling else step
            step = resume(building, (yield asked))
        if step is not None and not (isinstance(step, Outcome) and isinstance(step.head, Head)):
            raise TypeError("`build` must yield only Rounds, and return Outcome(job.head(...))")
    except Exception as error:
        name = f"{type(method).__module__}.{type(method).__name__}"
        raise MethodError(f"The method {name} failed: {_described(error)}") from error
    if step is None or job.scaling is None:
        return step
    residual = step.residual and step.residual | {_SCALING_KEY: job.scaling.packed().values()}
    return Outcome(job.scaling.attach(step.head), residual, step.rounds)


def _usable_residual(job: Job) -> Residual | None:
    """One that was learned under another scaling means nothing now."""
    if job.residual is None or job.scaling is None:
        return job.residual
    residual = dict(job.residual)
    learned_under = residual.pop(_SCALING_KEY, ())
    return residual if np.array_equal(learned_under, job.scaling.packed().values()) else None


def _described(error: Exception) -> str:
    """With the line of `build` that failed, since a command shows no traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    place = next((frame for frame in reversed(frames) if frame.name == "build"), None)
    where = f" ({place.filename}, line {place.lineno})" if place else ""
    return f"{type(error).__name__}: {error}{where}"


def build_alone(method: Method, job: Job) -> Outcome | None:
    """Build a head with no device to ask."""
    building = start(method, job)
    step = resume(building, None)
    while isinstance(step, Round):
        step = resume(building, {})
    return step


def resume(building: Building, updates: Updates | None) -> Round | Outcome | None:
    """Run a build up to its next round or its end. `updates` is None the first time."""
    try:
        return next(building) if updates is None else building.send(updates)
    except StopIteration as finished:
        outcome: Outcome | None = finished.value
        return outcome
