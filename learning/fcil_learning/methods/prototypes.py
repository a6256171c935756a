"""`prototypes`: a discriminant from group means, trained further on pseudo features of its own.

The discriminant is solved from the covariance of the group means, and calibrated on held-out
groups. It is then trained on pseudo features, given a fair bias for thin and translated classes,
and rounded for the wire.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np

from fcil_learning.heads import discriminant, thin_classes
from fcil_learning.heads.discriminant import Linear
from fcil_learning.heads.packing import Packer
from fcil_learning.heads.surrogate import Surrogate
from fcil_learning.methods.base import Building, Job, Method, Outcome
from fcil_proto import limits
from fcil_proto.arrays import Array, Bits, Floats
from fcil_proto.head import Head

MOST_TRAINED_CLASSES = 1024
"""The most classes for which the discriminant is trained further, or any round is run.

The cost of training grows with the square of the classes.
"""
_FEW_PROTOTYPE_VALUES = 16_384
"""Prototypes go at 8 bits if they have up to this many values in all, and otherwise at 4.

That costs little, and a device's own head is solved from them.
"""
_TRANSLATED_BIAS = 0.55
"""The raise in bias of a wholly uncertain class among measured ones, in typical margins.

Set by the `upgrade` section of benchmarks/accuracy.py.
"""
_TOLERATED_ERRORS = 0.02
"""A trained head may get this share more of the pseudo features wrong than the discriminant."""


class Prototypes(Method):
    """`prototypes`: the method that makes a head from group means alone, with no rounds."""

    def build(self, job: Job) -> Building:
        prototype_bits: Bits = 8 if job.statistics.means.size <= _FEW_PROTOTYPE_VALUES else 4
        return Outcome(HeadTraining(job, prototype_bits).without_rounds())
        yield  # It asks for no round, but a build is a generator all the same.


@dataclass(frozen=True)
class Candidate:
    """A trained head, and the correction [C, D + 1] to the surrogate's gradient that led to it."""

    correction: Floats
    head: Head
    linear: Linear


class HeadTraining:
    """The discriminant of one job, and heads that are trained from it.

    Their weights are rounded for the wire, unless they are to be `exact`.
    """

    def __init__(self, job: Job, prototype_bits: Bits, *, exact: bool = False) -> None:
        self._known = known = job.statistics
        self._is_exact = exact
        self._is_unit = unit = job.transform == "sqrt-l2"
        self._covariance = discriminant.covariance(known, unit=unit)
        self.start = discriminant.calibrated(known, self._covariance, unit=unit)
        """The calibrated discriminant."""
        spread = discriminant.unit_spread(known) if unit else self._covariance.variances.sum()
        self._packer = Packer(
            known, job.space, job.transform, prototype_bits, float(spread), job.previous
        )
        self.is_worthwhile = job.options.training and 2 <= len(known.ids) <= MOST_TRAINED_CLASSES

    def without_rounds(self) -> Head:
        """Return the head to publish, trained on pseudo features alone if that is worthwhile."""
        if self.is_worthwhile:
            return self.finished(self.first_candidate())
        return self._with_fair_bias(self._pack(self.start))

    @cached_property
    def surrogate(self) -> Surrogate:
        return Surrogate(self._known, self._covariance, self.start)

    def first_candidate(self, correction: Floats | None = None) -> Candidate:
        """Train a head with `correction` if that does no harm, else without, else not at all."""
        nothing = np.zeros_like(self.start.rows)
        return (
            (self.candidate(correction) if correction is not None else None)
            or self.candidate(nothing)
            or Candidate(nothing, self._pack(self.start), self.start)
        )

    def candidate(self, correction: Floats) -> Candidate | None:
        """Train a head with `correction`.

        Return None if the aggregator's own pseudo features speak against it.
        """
        surrogate = self.surrogate
        correction = correction * min(1, surrogate.reach / (surrogate.length(correction) + 1e-30))
        rows, accuracy = surrogate.minimise(correction)
        if not np.isfinite(rows).all() or accuracy < surrogate.start_accuracy - _TOLERATED_ERRORS:
            return None
        linear = replace(self.start, rows=rows)
        return Candidate(correction, self._pack(linear), linear)

    def finished(self, best: Candidate) -> Head:
        """Return the head to publish: the weights of `best`, at the discriminant's temperature."""
        means = self._known.means
        scale = self.start.margin(means) / best.linear.margin(means)
        return self._with_fair_bias(best.head.rescaled(scale))

    def _pack(self, linear: Linear) -> Head:
        deviations = np.sqrt(self._covariance.variances)
        pack = self._packer.exact if self._is_exact else self._packer.quantised
        return pack(linear.weights, linear.bias, deviations)

    def _with_fair_bias(self, head: Head) -> Head:
        """Raise the bias of thin classes and of translated ones, whose prototypes are inexact.

        They would otherwise lose images to the classes that were measured well.
        """
        known, uncertainty = self._known, self._known.map_uncertainty
        raised = thin_classes.raised_bias(
            known, self._covariance, head.weights, head.bias, unit=self._is_unit
        )
        if uncertainty.any():
            margin, measured = self.start.margin(known.means), np.mean(uncertainty == 0)
            raised = raised + _TRANSLATED_BIAS * margin * measured * uncertainty
        if not raised.any():
            return head
        bias = head.model.bias.values() + raised / head.model.scale
        packed = Array.of(bias.clip(-limits.MAGNITUDE, limits.MAGNITUDE))
        return Head(msgspec.structs.replace(head.model, bias=packed))
