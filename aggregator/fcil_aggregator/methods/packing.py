"""Turning a method's weights into the head that devices get."""

import numpy as np

from fcil_aggregator.methods.base import Job
from fcil_proto import limits
from fcil_proto.arrays import Array, Bits, Floats
from fcil_proto.head import Head, class_entry, digest
from fcil_proto.messages import Model, Notice, Weights

_SMALL_HEAD = 16_384
"""A head of up to this many weights costs too little to be worth 4 bits."""


def head_bits(classes: int, features: int) -> Bits:
    return 8 if classes * features <= _SMALL_HEAD else 4


class Packer:
    """Makes the heads of one task, which share their classes."""

    def __init__(self, job: Job, prototype_bits: Bits, spread: float = 0.0) -> None:
        self._job, self._spread = job, min(spread, limits.MAGNITUDE)
        known = job.statistics
        self._classes = tuple(
            class_entry(class_id, name, max(1, round(samples)), Array.of(mean, prototype_bits))
            for class_id, name, samples, mean in zip(
                known.ids, known.names, known.samples.tolist(), known.means, strict=True
            )
        )

    def exact(self, weights: Floats, bias: Floats) -> Head:
        """In float32."""
        bound = limits.MAGNITUDE
        return self._head(
            Weights(Array.of(weights.clip(-bound, bound))), bias.clip(-bound, bound), 1
        )

    def quantised(self, weights: Floats, bias: Floats, deviations: Floats) -> Head:
        """A feature that varies little has large weights, so each is scaled by its deviation."""
        columns = Array.of(-np.log(deviations / deviations.mean()), 8)
        scale = max(1.0, *(2 * float(np.abs(a).max()) / limits.MAGNITUDE for a in (weights, bias)))
        scale = min(scale, limits.MAGNITUDE)
        scaled = weights / scale / np.exp(columns.values())
        packed = Weights(Array.of(scaled, head_bits(*weights.shape)), columns)
        # Rounding leaves each class's score for its own prototype as it was.
        shift = np.vecdot(weights / scale - packed.values(), self._job.statistics.means)
        return self._head(packed, bias / scale + shift, scale)

    def _head(self, weights: Weights, bias: Floats, scale: float) -> Head:
        return Head(
            Model(
                Notice(),
                self._job.space,
                self._job.transform,
                self._classes,
                digest(weights),
                weights,
                Array.of(bias),
                scale,
                self._spread,
            )
        )
