"""Adapting a head to a site whose camera or light differs from the fleet's.

Darkness, tint and blur move all classes by much the same offset, and bring them closer together.
Only what different classes agree on counts, so neither chance nor one odd class moves the head.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fcil_learning.predicting.classifier import Classifier
from fcil_learning.predicting.taught import Total
from fcil_proto.arrays import Floats

# These were set on validation splits, for `site` in benchmarks/teaching.py.
_DEVIATIONS = 3.0
"""A site differs only if its classes' offsets agree by this many deviations of pure chance."""
_INDEPENDENT_FEATURES = 60
"""Features vary together, so chance agreement is that of at most this many."""
_HALF_BELIEVED_VIEWS = 2.0
"""What this many views show is half believed."""
_LEAST_CONTRAST = 0.6
"""Classes are never taken to be closer together than this share of the fleet's distances."""


def at_site(head: Classifier, totals: Mapping[str, Total]) -> Classifier:
    """The head for a site with these views, by `name_key`: `head` itself if none differs."""
    keys = [key for key in totals if key in head.rows]
    if len(keys) < 2:
        return head
    rows = [head.rows[key] for key in keys]
    means = np.array([totals[key].mean for key in keys], np.float32)
    views = np.array([totals[key].views for key in keys], np.float32)
    shares = _belief(views) / _belief(views).sum()
    if not _agree((means - head.prototypes[rows]) * shares[:, None]):
        return head
    belief, centre = _belief(views.sum()), shares @ head.prototypes[rows]
    offset = belief * (shares @ means - centre)
    weights = head.weights - shares @ head.weights[rows]
    here, there = (
        shares @ np.vecdot(weights[rows], each) for each in (means, head.prototypes[rows])
    )
    contrast = np.clip(here / max(there, 1e-9), _LEAST_CONTRAST, 1)
    moves = offset - belief * (1 - contrast) * (head.prototypes - centre)
    # Each boundary stays halfway between its prototypes.
    bias = head.bias - weights @ offset - np.vecdot(weights, moves - offset) / 2
    return replace(head, bias=bias, prototypes=head.prototypes + moves)


def _belief(views: Floats) -> Floats:
    return views / (views + _HALF_BELIEVED_VIEWS)


def _agree(offsets: Floats) -> bool:
    """Whether offsets [K, D] point more nearly one way than chance would have them."""
    squares, total = np.vecdot(offsets, offsets).astype(np.float64), offsets.sum(axis=0)
    products = float(total @ total - squares.sum())
    variance = 2 * (squares.sum() ** 2 - squares @ squares)
    variance /= min(offsets.shape[1], _INDEPENDENT_FEATURES)
    return bool(variance > 0 and products > _DEVIATIONS * variance**0.5)
