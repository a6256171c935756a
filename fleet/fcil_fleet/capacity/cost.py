"""What a task costs, with no data: the real method and protocol run on made-up features."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from fcil_aggregator.settings import Settings
from fcil_aggregator.store.snapshot import plan_for
from fcil_edge.device import FLOOR
from fcil_fleet.capacity.dry_link import DryLink
from fcil_fleet.capacity.scale_model import SPACE, ScaleModel
from fcil_fleet.testing.links import LinkProfile, Phase
from fcil_learning.methods import method_named
from fcil_learning.methods.base import (
    Arrays,
    Examples,
    Job,
    Method,
    Round,
    build_alone,
    resume,
    start,
)
from fcil_proto import limits
from fcil_proto.arrays import Array
from fcil_proto.errors import InputError
from fcil_proto.messages import SHORT_ID_BYTES, Contribute, ExtractorFile, Groups, Plan
from fcil_proto.meter import wire_size

RESNET18_PARAMETERS = 11_176_512
"""The number of parameters of a ResNet-18, without its head."""
_NAME = "a class name"
_EXAMPLES = 200
_ANSWERED_ROUNDS = 5
"""The rounds that are really answered. Later ones are taken to cost what the last of these did."""
_DRAWS = 20_000
_SETTINGS = Settings()


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A task to cost: it adds `new_classes` of `images` each, which makes `classes` in all."""

    classes: int
    new_classes: int
    images: int
    features: int
    devices: int
    alpha: float = 1.0

    def __post_init__(self) -> None:
        if (
            not self.new_classes <= self.classes <= limits.CLASSES
            or self.features > limits.FEATURES
        ):
            raise InputError(
                f"A fleet has up to {limits.CLASSES} classes of {limits.FEATURES} features, and "
                "--new-classes are among --classes."
            )
        if not 0 < self.alpha < math.inf or self.images > 10**9:
            raise InputError("--alpha must be above 0, and --images at most a billion.")


class Cost(msgspec.Struct):
    """What a task costs.

    Bytes are the mean over all devices, and time is until the slowest has the new head.
    """

    bytes_up: float
    bytes_down: float
    bytes_per_task: float
    bytes_per_month: float
    seconds_per_task: float
    seconds_per_month: float


def idle_bytes_per_month() -> float:
    beat = wire_size(0, up=True, tls=True) + wire_size(0, up=False, tls=True)
    return beat * 30 * 86400 / _SETTINGS.heartbeat


class _RoundCost(NamedTuple):
    """What a device pays for each round, how many are in it, and what the new head costs then."""

    rounds: list[tuple[Phase, float]]
    head_after_rounds: Phase
    head_alone: Phase


def estimate(work: Workload, name: str, link: LinkProfile, tasks_per_month: int) -> Cost:
    """Estimate what a task costs with the method `name`.

    `name` may also be "full-model", for FedAvg of a whole ResNet-18 on FCLPF's schedule.
    """
    extra = 4 * RESNET18_PARAMETERS if name == "full-model" else 0
    name = "fedavg" if extra else name
    method = method_named(name)
    floor = method.simulation_floor or FLOOR
    counts = _counts(work, floor)
    groups = np.minimum(counts // floor, method.groups)
    volunteers = work.devices * float(np.mean(counts.sum(axis=1) >= method.least_views(floor)))
    model = ScaleModel(
        method, work.classes, work.features, work.images, groups.mean() * work.devices
    )
    plan = msgspec.structs.replace(
        plan_for(name, method.transform, _SETTINGS),
        extractor=ExtractorFile("0" * 64, 1, SPACE, model.features),
        spaces=(SPACE,),
    )
    fresh = work.new_classes / work.classes
    earlier = build_alone(method, model.job(1 - fresh)) if fresh < 1 else None
    previous = earlier.head if earlier else None
    sharer, member, listener = (DryLink(plan, model.length, previous) for _ in range(3))
    uploads, answers = _sharing(sharer, model, plan, groups)
    job = replace(model.job(1), previous=previous, fresh_share=fresh, has_rounds=volunteers > 0)
    own = np.clip(counts.sum(axis=1).mean(), method.least_views(floor), _EXAMPLES)
    examples = model.examples(int(own), math.ceil((counts > 0).sum(axis=1).mean()) or 1)
    training = _train(method, job, (member, listener), examples, floor, volunteers, link)
    rounds = [(Phase(p.up + extra, p.down + extra, 1), size) for p, size in training.rounds]
    alone, after = training.head_alone, training.head_after_rounds
    in_rounds = rounds[-1][1] / work.devices if rounds else 0.0
    up = uploads.mean() + alone.up + sum(p.up * size for p, size in rounds) / work.devices
    down = answers + extra + sum(p.down * size for p, size in rounds) / work.devices
    down += in_rounds * after.down + (1 - in_rounds) * alone.down
    # The slowest of this many devices, on average over fleets.
    slowest = float(np.quantile(uploads, 1 - 0.57 / (work.devices + 0.14)))
    last = after if in_rounds == 1 else alone
    ending = replace(last, down=last.down + extra)
    seconds = sum(p.seconds(link) for p in (Phase(slowest, 0, 2), *(p for p, _ in rounds), ending))
    total = float(up + down)
    return Cost(float(up), down, total, total * tasks_per_month, seconds, seconds * tasks_per_month)


def _train(
    method: Method,
    job: Job,
    devices: tuple[DryLink, DryLink],
    examples: Examples,
    floor: int,
    volunteers: float,
    link: LinkProfile,
) -> _RoundCost:
    """Run the method, with the first of `devices` in every round and the second in none."""
    member, listener = devices
    rounds: list[tuple[Phase, float]] = []
    building = start(
        method,
        replace(
            job,
            options=replace(_SETTINGS.options(), epochs=1),
            is_late=lambda: sum(p.seconds(link) for p, _ in rounds) > _SETTINGS.rounds_time,
        ),
    )
    update: Arrays = {}
    step = resume(building, None)
    while isinstance(step, Round):
        if len(rounds) < _ANSWERED_ROUNDS:
            update = method.answer(step.recipe, step.head, examples, floor)
            phase = member.train(step, update)
        asked = max(step.least, math.ceil(step.fraction * volunteers))
        rounds.append((phase, min(asked, volunteers, _SETTINGS.round_devices)))
        # Devices' updates are mostly independent, so their sum grows as the root of their number.
        step = resume(building, dict.fromkeys(map(str, range(math.isqrt(asked))), update))
    assert step is not None
    return _RoundCost(rounds, member.publish(step.head), listener.publish(step.head))


def _counts(work: Workload, floor: int) -> np.ndarray:
    """Draw how many images of each new class a device can share, as [draws, new classes]."""
    rng = np.random.default_rng(0)
    shape = (max(100, _DRAWS // work.new_classes), work.new_classes)
    others = work.alpha * (work.devices - 1)
    shares = rng.beta(work.alpha, others, shape) if others else np.ones(shape)
    counts = np.floor(shares * work.images + rng.random(shape)).astype(int)
    return np.where(counts >= floor, counts, 0)


def _sharing(
    link: DryLink, model: ScaleModel, plan: Plan, groups: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return each drawn device's bytes up for `groups` [draws, new classes], and the mean down."""
    rng = np.random.default_rng(0)

    def share(classes: int, count: int) -> Phase:
        ids = tuple(rng.bytes(SHORT_ID_BYTES) for _ in range(count))
        item = Groups(_NAME, ids, (FLOOR,) * count, Array.of(model.means(-1, count), plan.bits))
        return link.share(Contribute(rng.bytes(16), SPACE, (item,) * classes))

    one = share(1, 1)
    per_group, per_class = (share(1, 11).up - one.up) / 10, share(2, 1).up - one.up
    classes = (groups > 0).sum(axis=1)
    further = groups.sum(axis=1) - classes
    total = (classes > 0) * (one.up - per_class) + classes * per_class + further * per_group
    return total, float(np.mean(classes > 0)) * one.down
