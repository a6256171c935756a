"""`prototypes` and `fclpf-warm`: a discriminant, trained further on pseudo features.

`fclpf-warm` adds rounds, which measure how far the gradient on devices' features is from the
surrogate's. That correction is all that they leave behind: it is the residual, and later tasks
start with it.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np

from fcil_aggregator.methods import discriminant
from fcil_aggregator.methods.base import Job, Learning, Outcome, Round, Updates
from fcil_aggregator.methods.discriminant import Covariance, Linear
from fcil_aggregator.methods.packing import Packer, head_bits
from fcil_aggregator.methods.surrogate import Surrogate
from fcil_proto.arrays import Array, Bits, Floats
from fcil_proto.head import Head, softmax
from fcil_proto.messages import Refine

_EFFORT = 3.0
"""The share of devices in a round is this many times the task's share of all images."""
_SMALL_DATA_ROUNDS = 4
LEAST_DEVICES = 5
MOST_CLASSES = 1024
"""Past this, training would grow with the square of the classes, so the discriminant stands."""
_HEAD_START = 0.55
"""Of a typical margin, for a class that is wholly in doubt among classes that are not."""
_LEAST_GAIN = 0.003
_TOLERATED_ERRORS = 0.02


class _Residual(msgspec.Struct):
    """The correction [C, D + 1] about the origin, and the state of the fleet that it suited."""

    space: str
    ids: list[int]
    samples: list[float]
    margin: float
    correction: Array


@dataclass(frozen=True)
class _Candidate:
    correction: Floats
    head: Head
    linear: Linear


def effort(fresh_share: float, freedom: float, features: int) -> tuple[int, float]:
    """The most rounds that a task gets, and the share of devices in them."""
    if freedom < features:  # Too few groups to know the covariance, and so few devices to ask.
        return _SMALL_DATA_ROUNDS, 1.0
    return 1, min(1.0, _EFFORT * fresh_share)


def learn(job: Job, *, rounds: bool) -> Learning:
    known, settings = job.statistics, job.settings
    spread, calibrated, packer = _discriminant(job, 8 if rounds else 4)
    if not 2 <= len(known.ids) <= MOST_CLASSES or not settings.training:
        return Outcome(_levelled(_pack(packer, calibrated, spread), job, calibrated))
    # With little data, training starts less sure of itself, or it would find nothing to learn.
    start = replace(calibrated, rows=calibrated.rows * np.float32(max(1 - spread.shrinkage, 0.7)))
    surrogate = Surrogate(known, spread, start)
    floor = surrogate.accuracy(surrogate.start_logits) - _TOLERATED_ERRORS

    def candidate(correction: Floats) -> _Candidate | None:
        """None if the aggregator's own pseudo features speak against it."""
        correction = correction * min(1, surrogate.reach / (surrogate.length(correction) + 1e-30))
        rows, accuracy = surrogate.minimise(correction)
        if not np.isfinite(rows).all() or accuracy < floor:
            return None
        linear = replace(start, rows=rows)
        return _Candidate(correction, _pack(packer, linear, spread), linear)

    carried, nothing = _carried(job, start), np.zeros_like(start.rows)
    best = (
        candidate(carried)
        or candidate(nothing)
        or _Candidate(nothing, _pack(packer, start, spread), start)
    )
    carried = best.correction
    most, fraction = effort(known.fresh_share, known.freedom, known.means.shape[1])
    most, fraction = settings.rounds or most, settings.round_fraction or fraction
    is_known = known.freedom >= known.means.shape[1]
    # Where the covariance is poorly known, so is the curvature, and a full stride overshoots.
    stride = 1.0 if is_known else 0.25
    trial, done = best, 0
    losses: dict[str, float] = {}
    for index in range(most + 1 if rounds and job.has_data else 0):
        # The last round only scores. Devices keep the head that they scored, so it is free.
        is_last = index == most or (index > 0 and job.is_late())
        recipe = Refine(None if is_last else head_bits(*known.means.shape))
        updates = yield Round(
            trial.head, partial(_always, recipe), index, fraction, LEAST_DEVICES, index > 0
        )
        if not updates:
            break
        scores = {
            device: float(item.arrays["loss"].values()[0]) for device, item in updates.items()
        }
        gain = _median_gain(losses, scores) if index else math.inf
        if gain > 0:
            best, losses, done = trial, scores, index
        if recipe.bits is None or 0 < gain < _LEAST_GAIN or (gain <= 0 < done and is_known):
            break
        if gain > 0:
            wanted = carried + _correction(updates, trial, surrogate, defend=settings.defence)
        else:
            stride /= 2
        following = None
        while following is None and stride > 0.05:
            following = candidate(best.correction + stride * (wanted - best.correction))
            stride /= 1 if following else 2
        if following is None:
            break
        trial = following
    scale = calibrated.margin(known.means) / best.linear.margin(known.means)
    head = _levelled(best.head.rescaled(scale), job, calibrated)
    return Outcome(head, _to_carry(job, best.correction, start), done)


def _always(recipe: Refine, seed: int) -> Refine:
    return recipe


def _discriminant(job: Job, prototype_bits: Bits) -> tuple[Covariance, Linear, Packer]:
    known, unit = job.statistics, job.transform == "sqrt-l2"
    spread = discriminant.covariance(known, unit=unit)
    distance = discriminant.unit_spread(known) if unit else float(spread.variances.sum())
    linear = discriminant.calibrated(known, spread, unit=unit)
    return spread, linear, Packer(job, prototype_bits, distance)


def _pack(packer: Packer, linear: Linear, spread: Covariance) -> Head:
    return packer.quantised(linear.weights, linear.bias, np.sqrt(spread.variances))


def _levelled(head: Head, job: Job, calibrated: Linear) -> Head:
    """A carried prototype is inexact, so it would lose images to measured ones. Give it a start."""
    doubts = job.statistics.doubts
    if not doubts.any():
        return head
    start = _HEAD_START * calibrated.margin(job.statistics.means) * np.mean(doubts == 0) * doubts
    bias = Array.of(head.model.bias.values() + start / head.model.scale)
    return Head(msgspec.structs.replace(head.model, bias=bias))


def _median_gain(before: dict[str, float], after: dict[str, float]) -> float:
    """The typical device's fall in loss, as a share. A minority of liars cannot sway it."""
    gains = [1 - loss / max(before[device], 1e-12) for device, loss in after.items()]
    return float(np.median(gains))


def _correction(updates: Updates, at: _Candidate, surrogate: Surrogate, *, defend: bool) -> Floats:
    """The devices' gradient, less the part of the surrogate's that it takes the place of."""
    head, centre = at.head, at.linear.centre
    shift = head.prototypes.mean(axis=0) - centre
    gradients, masses = [], []
    for update in updates.values():
        weights, bias = (
            update.arrays["weights"].values() / head.columns,
            update.arrays["bias"].values(),
        )
        gradients.append(np.column_stack([weights + np.outer(bias, shift), bias]))
        masses.append(update.arrays["mass"].values().clip(0, 1))
    trust = np.ones(len(gradients), np.float32)
    if defend:
        lengths = [np.linalg.norm(gradient[:, :-1] * head.columns) for gradient in gradients]
        for sizes in np.array(lengths), np.sum(masses, axis=1):
            trust = np.minimum(trust, 3 * np.median(sizes) / np.maximum(sizes, 1e-30))
    gradient = sum(factor * part for factor, part in zip(trust, gradients, strict=True))
    mass = trust @ np.array(masses)
    sent = np.column_stack([head.weights, head.bias + head.weights @ centre])
    correction: Floats = gradient - surrogate.gradient(softmax(surrogate.logits(sent)), mass)
    return correction / max(1, mass.max())


def _carried(job: Job, start: Linear) -> Floats:
    """The residual, faded as far as a class or the whole fleet has changed since."""
    known, correction = job.statistics, np.zeros_like(start.rows)
    if job.residual is None:
        return correction
    residual = msgspec.msgpack.decode(job.residual, type=_Residual)
    if residual.space != job.space or not set(residual.ids) <= set(known.ids):
        return correction
    row_of = {class_id: row for row, class_id in enumerate(known.ids)}
    rows = [row_of[class_id] for class_id in residual.ids]
    ratio = residual.margin / start.margin(known.means)
    fading = np.minimum(1, residual.samples / known.samples[rows]) * min(1, 1.25 * ratio)
    correction[rows] = residual.correction.values() * fading[:, None]
    correction[:, :-1] -= np.outer(correction[:, -1], start.centre)
    return correction


def _to_carry(job: Job, correction: Floats, start: Linear) -> bytes | None:
    if not correction.any():
        return None
    known, about_origin = job.statistics, correction.copy()
    about_origin[:, :-1] += np.outer(correction[:, -1], start.centre)
    margin = start.margin(known.means)
    return msgspec.msgpack.encode(
        _Residual(job.space, known.ids, known.samples.tolist(), margin, Array.of(about_origin))
    )
