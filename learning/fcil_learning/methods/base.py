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
"""The arrays of one device's update, by name."""
Shapes: TypeAlias = dict[str, tuple[int, ...]]
"""The shape of each array of an update, by name."""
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
    """All that a head is built from: the argument of `Method.build`.

    Its features are already transformed or, if they are plain vectors, standardised.
    """

    statistics: Statistics
    """The classes' names, prototypes and scatter, without the disputed and dropped groups."""
    space: str
    """The id of the feature space that the head is for."""
    transform: Transform
    """The transform that the features have been through: "sqrt-l2" or "none"."""
    options: Options = field(default_factory=Options)
    """The operator's settings that bear on learning, such as `rounds` and `epochs`."""
    previous: Head | None = None
    """The last head that was built, or None if there is none for this space.

    Its `rows` maps class ids to its rows.
    """
    residual: Residual | None = None
    """The dict of arrays that the method last left in `Outcome.residual`, or None.

    When a group is taken back, the residuals of its task and of later ones are deleted, and this is
    the newest earlier one.
    """
    fresh_share: float = 1.0
    """The share of all views that the last head did not have."""
    is_first: bool = True
    """Whether this is the fleet's first task."""
    has_rounds: bool = False
    """Whether devices have contributed since the last head, and so may answer rounds."""
    is_late: Callable[[], bool] = bool
    """A function that returns whether the task's rounds have used up their time."""
    scaling: Scaling | None = None
    """The scaling that has standardised plain vectors, or None. A method need not read it."""

    def head(self, weights: Floats, bias: Floats) -> Head:
        """Return a float32 head for this job's classes, whose logits are `x @ weights.T + bias`.

        Args:
            weights: The weights [C, D], with the classes in the order of `statistics`.
            bias: The bias [C], in the same order.

        Raises:
            ValueError: The arrays have other shapes, or hold NaN.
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
    """A request to some devices to run `Method.answer`. `Method.build` yields it.

    The `yield` gives back a dict of each device's arrays, checked against `shapes`. The dict is
    empty if no device took part.
    """

    head: Head
    """The head that the devices are sent, usually from `Job.head`."""
    recipe: Recipe
    """A dict of plain values, which `Method.answer` is given on each device."""
    shapes: Shapes
    """The name and the shape of each array that a device must answer with."""
    index: int
    """The round's number within its task, from 0."""
    fraction: float
    """The share of the willing devices to ask. The operator's `round_devices` caps their number."""
    least: int = 1
    """The fewest devices to ask, if there are so many."""
    same: bool = False
    """Whether to ask the same devices as in the last round."""
    seeded: bool = False
    """Whether the aggregator adds the round's random `seed` to the recipe."""


@dataclass(frozen=True)
class Outcome:
    """What `Method.build` returns: the head to publish, and what to keep with it."""

    head: Head
    """The head to publish, usually from `Job.head`."""
    residual: Residual | None = None
    """A dict of arrays to store with the head. The next build gets it as `Job.residual`.

    None stores nothing, so the next build gets the newest earlier one.
    """
    rounds: int = 0
    """The number of rounds that went into the head, which is stored and logged with it."""


Updates: TypeAlias = dict[str, Arrays]
"""The answers to a round, by device, in a repeatable order. It is empty if no device took part."""
Building: TypeAlias = Generator[Round, Updates, Outcome | None]
"""A running `Method.build`, which yields rounds and is sent their updates.

It returns None if it must wait for devices.
"""


@dataclass(frozen=True)
class Examples:
    """A device's shared views of the open tasks, which `Method.answer` is given.

    There are N views in G groups, sorted by their rows in the head.
    """

    pages: Iterable[Floats]
    """The features [N, D] in slices, already transformed or standardised.

    They may be read more than once.
    """
    labels: Ints
    """The class of each view [N], as a row of the head."""
    sizes: Ints | None = None
    """The number of views in each group [G].

    The views come group by group, and None makes each class one group.
    """


class Method(ABC):
    """A way to learn heads, in two halves: `build` on the aggregator, and `answer` on devices.

    Subclass it, set the attributes that differ, and register the subclass under the entry point
    `fcil.methods`. Features are always transformed or standardised before either half sees them.
    Neither half has a socket, a store or a clock.
    """

    transform: Transform = "sqrt-l2"
    """The transform of features: "sqrt-l2" or "none".

    "sqrt-l2" takes square roots, keeping their signs, and scales each feature to unit length.
    """
    groups: int = 100
    """The most group means that a device sends of one class at a time."""
    bits: Bits = 8
    """The precision of the group means that devices send: 4, 8 or 32 bits."""
    uses_scatter: bool = True
    """Whether `build` reads more of the statistics than the prototypes.

    If not, the prototypes are plain weighted means, with no defence and nothing set aside.
    """
    has_rounds: bool = False
    """Whether `build` may yield rounds."""
    needs_rounds: bool = False
    """Whether the method has no head without rounds: new data waits until a device trains on it."""
    round_deadline: float = 15.0
    """The seconds that devices have to answer a round, unless the operator sets another time."""
    example_values: int = 1_500_000
    """The most feature values that `answer` is given. A device with more gives a fair sample."""
    most_scorings: int | None = None
    """The most rounds that may only score a view, or None for no limit on rounds.

    If it is set, a view enters one round, ever, and then at most this many for which `is_scoring`
    is true. Every answer must then hold a `loss` [1], which leaves the device only as whether it
    has fallen.
    """
    simulation_floor: int | None = None
    """The floor in simulations: that of the method's paper, or None for a device's default."""

    @abstractmethod
    def build(self, job: Job) -> Building:
        """Make a head on the aggregator, asking devices for rounds if need be.

        This must be a generator, so with no rounds, write `yield from ()` in it.

        Args:
            job: The fleet's statistics, the last head and the operator's options.

        Yields:
            A `Round` for each request to devices, if `has_rounds` is set. Each `yield` gives back
            the devices' arrays, by device; there may be none.

        Returns:
            An `Outcome` with the head, or None if there can be no head until devices answer.
        """

    def least_views(self, floor: int) -> int:
        """Return the fewest views with which a device joins rounds. By default it is the floor.

        A device with fewer sits rounds out, since its update would say too much about each view.

        Args:
            floor: The device's floor: the fewest views that it averages into a group.
        """
        return floor

    def is_scoring(self, recipe: Recipe) -> bool:
        """Return whether the answer to `recipe` is only a score. By default it is not.

        This matters only if `most_scorings` is set.

        Args:
            recipe: The `recipe` of a `Round`.
        """
        return False

    def answer(self, recipe: Recipe, head: Head, examples: Examples, floor: int) -> Arrays:
        """Answer a round on a device. What this returns leaves the device.

        Args:
            recipe: The `recipe` of the `Round`.
            head: The `head` of the `Round`.
            examples: The device's shared views of the open tasks.
            floor: The device's floor. It protects group means, but cannot see inside your arrays.

        Returns:
            An `Array` for each name in the round's `shapes`, or `{}` to sit the round out, which is
            the default.
        """
        return {}

    def check(self) -> None:
        """Check the method's attributes. fcil calls this when it loads an installed method.

        Raises:
            ValueError: The protocol cannot carry an attribute, or two attributes disagree.
        """
        if self.transform not in get_args(Transform):
            raise ValueError(f"`transform` must be one of {get_args(Transform)}")
        if self.bits not in get_args(Bits):
            raise ValueError(f"`bits` must be one of {get_args(Bits)}")
        if not (isinstance(self.groups, int) and 1 <= self.groups <= limits.GROUPS):
            raise ValueError(f"`groups` must be from 1 to {limits.GROUPS}")
        if self.needs_rounds and not self.has_rounds:
            raise ValueError("`needs_rounds` is set, but `has_rounds` is not")


def start(method: Method, job: Job) -> Building:
    """Run `method.build`, putting the job's scaling on every head. Any failure is a MethodError."""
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
    """Return the job's residual, unless it was learned under another scaling and so is void."""
    if job.residual is None or job.scaling is None:
        return job.residual
    residual = dict(job.residual)
    learned_under = residual.pop(_SCALING_KEY, ())
    return residual if np.array_equal(learned_under, job.scaling.packed().values()) else None


def _described(error: Exception) -> str:
    """Describe `error` with the line of `build` that failed, since a command shows no traceback."""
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
