"""Group means as offsets from the centre of a head that both sides have, at about 4 bits."""

import math

import numpy as np
from msgspec.structs import replace

from fcil_proto.arrays import Array, Floats
from fcil_proto.head import Head
from fcil_proto.messages import Contribute, Groups

_STEP = 0.3
"""The rounding step, as a share of a mean's own standard error.

Set by the `steps` section of benchmarks/accuracy.py.
"""
_MOST_VIEWS = 64
"""The mean of a group with more views than this is sent no more finely."""


def about_centre(message: Contribute, head: Head) -> Contribute:
    """Return the contribution with its means as offsets from the centre of `head`.

    If that saves no bytes, it is returned as it is.
    """
    if message.space != head.space or message.paired_space or not head.model.spread:
        return message
    step = _STEP * math.sqrt(head.model.spread / float(np.sum(head.columns**-2)))

    def rounded(item: Groups) -> Array:
        offsets = (item.means.values() - head.centre) * _units(item, head)
        return Array.in_steps(offsets, min(step, _own_error(item, head)))

    classes = tuple(replace(item, means=rounded(item)) for item in message.classes)
    smaller = replace(message, classes=classes, basis=head.name)
    return smaller if _length(smaller) < _length(message) else message


def without_basis(message: Contribute, head: Head) -> Contribute:
    """Undo `about_centre`. Raises ProtocolError for means that do not fit `head`."""

    def means(item: Groups) -> Array:
        offsets = item.means.values(len(item.views), head.dim) / _units(item, head)
        return Array.of(head.centre + offsets, 8)

    classes = tuple(replace(item, means=means(item)) for item in message.classes)
    return replace(message, classes=classes, basis=b"")


def _units(item: Groups, head: Head) -> Floats:
    """Return the factors [G, D] that make the standard errors of all the means' values alike."""
    units: Floats = (
        np.sqrt(np.minimum(item.views, _MOST_VIEWS), dtype=np.float32)[:, None] * head.columns
    )
    return units


def _own_error(item: Groups, head: Head) -> float:
    """Estimate the standard error of these means' values, in `_units`, from their own scatter.

    With a larger step, a class that varies little would have every mean rounded the same way.
    """
    if len(item.views) < 2:
        return math.inf
    means = item.means.values()
    errors = (means - means.mean(axis=0)) * _units(item, head)
    return math.sqrt(float(np.vdot(errors, errors)) / (errors.size - errors.shape[1]))


def _length(message: Contribute) -> int:
    return sum(len(item.means.data) + len(item.means.ranges) for item in message.classes)
