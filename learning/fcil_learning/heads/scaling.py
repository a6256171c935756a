"""Standardising plain vectors, whose columns may have any offset and any unit.

Devices send raw means. The aggregator standardises them as it reads them, and each head carries the
scaling that it was built with. So methods, the defence, disputes and novelty all see columns of
like size.

The aggregator keeps a scaling until it has drifted far, since a new one has every class read again.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np
from msgspec.structs import replace

from fcil_proto import limits
from fcil_proto.arrays import Array, Floats
from fcil_proto.head import Head, class_entry, digest
from fcil_proto.messages import Weights

_SAMPLE_CLASSES, SAMPLE_GROUPS = 64, 32
"""A scaling is measured on this many classes, and this many groups of each."""
_REACH = 50.0
"""Standardised values are clipped at this many deviations, which bounds the harm of a wild one."""
_TYPICAL_QUANTILE, _MOST_TYPICALS = 0.75, 10
"""In a scale, a deviation counts for at most this many times the one at this quantile."""
_ROUNDING = 1e-6
"""A deviation below this share of its value is float32's own."""
_LEAST_SCALE = 1e-20
_SCALE_DRIFT, _CENTRE_DRIFT = 3.0, 3.0
"""A scaling is kept until a scale is off by this factor, or a centre by this many scales."""


@dataclass(frozen=True, eq=False)
class Scaling:
    """A `centre` [D] and a `scale` [D], which standardise features as (raw - centre) / scale."""

    centre: Floats
    scale: Floats

    @classmethod
    def of(cls, head: Head | None) -> "Scaling | None":
        """Return the scaling that `head` carries, or None if it has none."""
        return cls(*head.model.scaling.values()) if head and head.model.scaling else None

    @classmethod
    def measure(cls, classes: Iterable[tuple[Floats, Floats]]) -> "Scaling | None":
        """Measure a scaling from each class's raw group means [G, D] and their views [G].

        A scale is the deviation of single views, within and between classes. A few wild groups
        count for little in it. The result is None if there are no classes.
        """
        centres, residuals = [], []
        for all_means, all_views in islice(classes, _SAMPLE_CLASSES):
            means, views = all_means[:SAMPLE_GROUPS], all_views[:SAMPLE_GROUPS]
            centres.append(np.median(means, axis=0))
            residuals.append(_deviations(means, centres[-1]) * np.sqrt(views[:, None]))
        if not centres:
            return None
        centre = np.median(centres, axis=0)
        between = _deviations(np.array(centres), centre)
        scale = np.hypot(_robust_size(between), _robust_size(np.vstack(residuals)))
        # A column that has never varied has no scale of its own yet.
        usual = np.median(scale[scale > 0]) if scale.any() else 1
        scale = np.where(scale > 0, scale, np.maximum(np.abs(centre), usual))
        scale = scale.clip(_LEAST_SCALE, limits.MAGNITUDE)
        return cls(centre.astype(np.float32), scale.astype(np.float32))

    def apply(self, features: Floats) -> Floats:
        """Standardise raw features [..., D], and clip the wild values."""
        standardised: Floats = ((features - self.centre) / self.scale).clip(-_REACH, _REACH)
        return standardised

    def stands_for(self, measured: "Scaling") -> bool:
        """Return whether this scaling is near enough to `measured` to be kept.

        A new scaling has every class read again.
        """
        is_scaled_alike = np.abs(np.log(self.scale / measured.scale)) <= np.log(_SCALE_DRIFT)
        is_centred_alike = np.abs(self.centre - measured.centre) <= _CENTRE_DRIFT * self.scale
        return bool(is_scaled_alike.all() and is_centred_alike.all())

    def packed(self) -> Array:
        """Return the centre and the scale as one array [2, D], as a head carries them."""
        return Array.of(np.array([self.centre, self.scale]))

    def attach(self, head: Head) -> Head:
        """Return `head` with this scaling, which must have standardised what it was built from."""
        return Head(replace(head.model, scaling=self.packed()))

    def convert(self, head: Head) -> Head:
        """Convert a head of another scaling to one that gives the same logits under this one."""
        old = Scaling.of(head)
        if old is None or head.model.scaling == self.packed():
            return head
        bias = head.bias + head.weights @ ((self.centre - old.centre) / old.scale)
        weights = Weights(_bounded(head.weights * (self.scale / old.scale)))
        prototypes = self.apply(head.prototypes * old.scale + old.centre)
        classes = tuple(
            class_entry(entry.id, entry.name, entry.views, Array.of(prototype))
            for entry, prototype in zip(head.classes, prototypes, strict=True)
        )
        model = replace(head.model, classes=classes, weights=weights, digest=digest(weights))
        return Head(replace(model, bias=_bounded(bias), scale=1.0, scaling=self.packed()))


def standardised(features: Floats, scaling: Scaling | None) -> Floats:
    """Return `features` standardised by `scaling`, or as they are if there is none."""
    return scaling.apply(features) if scaling else features


def _deviations(rows: Floats, centre: Floats) -> Floats:
    sizes = np.abs(rows - centre)
    return np.where(sizes > _ROUNDING * np.abs(centre), sizes, 0)


def _robust_size(deviations: Floats) -> Floats:
    """Return the root of the mean square, [N, D] -> [D], which a few wild rows cannot raise far.

    Zeros say nothing of what is typical, since a sparse column has little else.
    """
    ordered, last = np.sort(deviations, axis=0), len(deviations) - 1
    zeros = np.minimum(np.count_nonzero(deviations == 0, axis=0), last)
    places = zeros + (_TYPICAL_QUANTILE * (last - zeros)).astype(int)
    most = _MOST_TYPICALS * np.take_along_axis(ordered, places[None], axis=0)
    sizes: Floats = np.sqrt(np.square(np.minimum(deviations, most), dtype=np.float64).mean(axis=0))
    return sizes


def _bounded(values: Floats) -> Array:
    return Array.of(values.clip(-limits.MAGNITUDE, limits.MAGNITUDE))
