"""`fclpf-warm`: `prototypes`, corrected by rounds.

A round measures how far the gradient on devices' features is from the surrogate's. That correction
is all that rounds leave behind: it is the residual, and later tasks start with it.

The same devices then score the corrected head. It is kept if the loss fell on the median device,
and if it does well enough on the aggregator's own pseudo features. Otherwise half the step is
scored, unless the setting `rounds` is 1.
"""

import math
from collections.abc import Generator, Iterator
from itertools import islice

import numpy as np

from fcil_learning.heads.discriminant import Linear
from fcil_learning.methods.base import (
    Arrays,
    Building,
    Examples,
    Job,
    Method,
    Outcome,
    Residual,
    Round,
    Shapes,
    Updates,
)
from fcil_learning.methods.prototypes import Candidate, HeadTraining
from fcil_learning.rounds.gradient import expected_gradient, gradient, loss
from fcil_proto.arrays import Array, Floats
from fcil_proto.head import Head
from fcil_proto.messages import Recipe

_EFFORT = 6.0
"""The share of devices in a round is this many times the task's share of all views."""
_LEAST_DEVICES = 5
"""The fewest devices that a round asks, however small the task."""
_GRADIENT_STEP = 0.6
"""A gradient's rounding step, as a share of its values' typical size.

The `steps` section of benchmarks/accuracy.py varies it.
"""
_STRIDES = 0.11, 2.0
"""The shortest and the longest stride along the devices' correction.

Where the covariance is poorly known, so is the curvature, and a full stride overshoots. A full one
is above 1, since errors are clipped.
"""
_STRIDE_GAIN = 1.3
"""Within `_STRIDES`, a stride is this * sqrt(degrees of freedom for each feature).

Set on validation splits, for `small` in benchmarks/situations.py.
"""
_TEMPERATURES = 1.0, 2.0
"""The temperatures at which errors are taken, with much data and with little.

A head of little data has learned its own views, so at 1 only a few of them have any error. Set with
the stride.
"""
_MOST_HALVINGS = 4
_MOST_SCORINGS = 2
"""The most scorings after a gradient.

Each gives away one bit, which a crafted head can aim at one view.
"""
_FLOORS_FOR_A_ROUND = 4
"""A device joins rounds once it has this many times its floor of views."""
_CLIP_MEDIANS = 3
"""No device's gradient counts for more than this many times the median one."""
_MARGIN_SLACK = 1.25
"""The residual fades only once the discriminant's margin has grown by more than this."""


class FclpfWarm(Method):
    """`fclpf-warm`: the head of `prototypes`, corrected by one round of devices' gradients."""

    has_rounds = True
    most_scorings = _MOST_SCORINGS

    def build(self, job: Job) -> Building:
        training = HeadTraining(job, prototype_bits=8)
        if not training.is_worthwhile:
            return Outcome(training.without_rounds())
        best, rounds = training.first_candidate(_earlier_correction(job, training.start)), 0
        if job.has_rounds:
            best, rounds = yield from _rounds(job, training, best)
        residual = _residual(job, best.correction, training.start)
        return Outcome(training.finished(best), residual, rounds)

    def least_views(self, floor: int) -> int:
        return _FLOORS_FOR_A_ROUND * floor

    def is_scoring(self, recipe: Recipe) -> bool:
        return not recipe.get("gradient")

    def answer(self, recipe: Recipe, head: Head, examples: Examples, floor: int) -> Arrays:
        pages, labels, sizes = examples.pages, examples.labels, examples.sizes
        arrays = {"loss": Array.of(np.array([loss(head, pages, labels)]))}
        if self.is_scoring(recipe):
            return arrays
        if sizes is None:
            sizes = np.unique(labels, return_counts=True)[1]
        temperature = recipe.get("temperature", 1.0)
        if not (isinstance(temperature, float) and temperature >= 1):
            return {}
        return arrays | gradient(
            head, pages, labels, sizes, temperature=temperature, floor=floor, step=_GRADIENT_STEP
        )


def _rounds(
    job: Job, training: HeadTraining, first: Candidate
) -> Generator[Round, Updates, tuple[Candidate, int]]:
    """Run the rounds. Return the candidate that scored best, and 1 if that is not `first`."""
    known, options = job.statistics, job.options
    classes, features = known.means.shape
    degrees = known.degrees_of_freedom / features
    # With too few groups to know the covariance there are few devices to ask, so all are asked.
    usual_fraction = 1.0 if degrees < 1 else min(1.0, _EFFORT * job.fresh_share)
    fraction = options.round_fraction or usual_fraction
    coolest, warmest = _TEMPERATURES
    temperature = float(coolest + (warmest - coolest) / (1 + degrees**2))
    recipe: Recipe = {"gradient": True, "temperature": temperature}
    shapes: Shapes = {"loss": (1,), "weights": (classes, features), "mass": (classes,)}
    updates = yield Round(first.head, recipe, shapes, 0, fraction, _LEAST_DEVICES)
    # A device with few views only scores.
    gradients = [arrays for arrays in updates.values() if arrays["mass"].values().any()]
    if not gradients:
        return first, 0
    stride = float(np.clip(_STRIDE_GAIN * math.sqrt(degrees), *_STRIDES))
    change = stride * _correction(job, gradients, first.head, temperature)
    scorings = min(options.rounds or _MOST_SCORINGS, _MOST_SCORINGS)
    for index, trial in enumerate(islice(_trials(training, first, change), scorings), 1):
        # Devices keep the head that they scored, so a scoring is nearly free.
        scores = yield Round(trial.head, {}, {"loss": (1,)}, index, fraction, same=True)
        if scores and _median_gain(updates, scores) > 0:
            return trial, 1
        if not scores or job.is_late():
            break
    return first, 0


def _trials(training: HeadTraining, first: Candidate, change: Floats) -> Iterator[Candidate]:
    """Yield candidates trained with `change`, half of it, and so on.

    A candidate is skipped if the pseudo features speak against it.
    """
    for halvings in range(_MOST_HALVINGS + 1):
        if trial := training.candidate(first.correction + change / 2**halvings):
            yield trial


def _median_gain(before: Updates, after: Updates) -> float:
    """Return the median device's fall in loss, as a share. A minority of liars cannot sway it."""
    gains = [1 - _loss_in(after[device]) / max(_loss_in(before[device]), 1e-12) for device in after]
    return float(np.median(gains))


def _loss_in(arrays: Arrays) -> float:
    return float(arrays["loss"].values()[0])


def _correction(job: Job, updates: list[Arrays], head: Head, temperature: float) -> Floats:
    """Return the devices' gradient [C, D + 1], less the same part of the surrogate's."""
    masses = np.array([arrays["mass"].values().clip(0, 1) for arrays in updates])
    trusts = np.ones(len(updates), np.float32)
    if job.options.defence:
        # Each is decoded twice, so that a round's memory is that of one gradient.
        lengths = [np.linalg.norm(arrays["weights"].values()) for arrays in updates]
        for sizes in np.array(lengths), masses.sum(axis=1):
            trusts = np.minimum(trusts, _CLIP_MEDIANS * np.median(sizes) / np.maximum(sizes, 1e-30))
    measured, rows_sent = np.zeros_like(head.weights), []
    for trust, arrays in zip(trusts, updates, strict=True):
        weights = arrays["weights"].values()
        measured += trust * weights
        rows_sent.append(weights.any(axis=1))
    by_row = (masses.T * trusts) @ np.array(rows_sent)
    expected = expected_gradient(job.statistics, head, by_row, temperature)
    change = (measured / head.columns - expected) / max(1, by_row.max())
    return np.pad(change, ((0, 0), (0, 1)))


def _earlier_correction(job: Job, start: Linear) -> Floats | None:
    """Return the stored residual, faded as far as a class or the whole fleet has changed since."""
    known, residual = job.statistics, job.residual
    if residual is None or not set(residual["ids"].tolist()) <= set(known.ids):
        return None
    row_of = {class_id: row for row, class_id in enumerate(known.ids)}
    rows = [row_of[class_id] for class_id in residual["ids"].tolist()]
    ratio = float(residual["margin"]) / start.margin(known.means)
    fading = np.minimum(1, residual["views"] / known.views[rows]) * min(1, _MARGIN_SLACK * ratio)
    correction = np.zeros_like(start.rows)
    correction[rows] = residual["correction"] * fading[:, None]
    correction[:, :-1] -= np.outer(correction[:, -1], start.centre)
    return correction


def _residual(job: Job, correction: Floats, start: Linear) -> Residual | None:
    """Return the residual to store, or None if the correction is all zeros.

    It holds the correction [C, D + 1] about the origin, and the state of the fleet that it suited.
    """
    if not correction.any():
        return None
    known, about_origin = job.statistics, correction.astype(np.float32)
    about_origin[:, :-1] += np.outer(correction[:, -1], start.centre)
    return {
        "ids": np.array(known.ids),
        "views": known.views,
        "margin": np.array(start.margin(known.means)),
        "correction": about_origin,
    }
