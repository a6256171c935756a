"""Changing a head for more views or new classes, with no covariance at hand.

A head is about (prototypes - centre) Σ⁻¹, so it holds Σ⁻¹ on the span of its prototypes. A vector
is written as a ridge mix of the prototypes, and gets the same mix of their rows. For what is left
over, each feature's own deviation stands in for Σ.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from fcil_learning.heads.thin_classes import excess_noise
from fcil_learning.predicting.classifier import Classifier
from fcil_learning.predicting.taught import Total
from fcil_proto.arrays import Floats

_MOST_MIXED_CLASSES = 256
# These were set on validation splits, for `local` in benchmarks/teaching.py.
_RIDGE = 0.25
"""Of the mix, as a share of a view's squared distance from its prototype."""
_LEAST_GAIN, _MOST_GAIN = 0.5, 1.8
"""Σ⁻¹ off the prototypes' span, as a multiple of what it is along them: for a class of no views,
whose leftover is all noise, and for one of very many."""
_GAIN_VIEWS = 12.0
"""With this many views, the gain is halfway between the two."""
_NOISE_ALLOWANCE = 1.24
"""A prototype's bias makes up for this many times the noise off the span: there is more on it."""
_CAUTION_VIEWS = 0.3
"""It does so as if there were this many more views, or a class of one would take too much."""
_EVENING_CLASSES = 8
"""A new prototype is brought to the usual distance from the centre: halfway if the head has this
many classes to show what is usual."""
_MOST_EVENING = 1.3
"""But it is never moved by more than this factor."""


class Metric:
    """Σ⁻¹ as far as a head reveals it, at that head's temperature."""

    def __init__(self, head: Classifier) -> None:
        self.centre: Floats = head.prototypes.mean(axis=0)
        self.classes, self._columns = len(head.names), head.columns
        chosen = slice(None, None, -(-len(head.names) // _MOST_MIXED_CLASSES))
        self._prototypes = (head.prototypes[chosen] - self.centre) * head.columns
        self.mean_row: Floats = head.weights.mean(axis=0)
        self._rows = head.weights[chosen] - self.mean_row
        products = self._prototypes @ self._prototypes.T
        between = float(products.trace()) / len(products)
        self.spread = head.spread / float(np.mean(head.columns**-2)) or between or 1.0
        """A view's squared distance from its prototype, once multiplied by the columns."""
        ridge = _RIDGE * self.spread * np.eye(len(products), dtype=np.float32)
        self._mixer = np.linalg.inv(products + ridge) @ self._prototypes
        own = np.vecdot(self._rows, head.prototypes[chosen] - self.centre)
        self.own_score = max(float(own.mean()), 1e-6)
        """What a typical prototype's offset scores under its row."""
        self._precision = self.own_score / (between or 1)

    def rows(self, offsets: Floats, views: Floats) -> Floats:
        """offsets Σ⁻¹ [N, D], for offsets [N, D] of prototypes that have `views` [N]."""
        mix, leftover = self._split(offsets)
        rows: Floats = mix @ self._rows + self._gains(views)[:, None] * leftover
        return rows

    def noise(self, views: Floats) -> Floats:
        """[N]: how much of what such prototypes score under their own rows is their noise."""
        return self._gains(views) * self.spread / views

    def directions(self, offsets: Floats) -> Floats:
        """For each of `offsets` [N, D], a row that scores it about 1 and other classes little."""
        return self._split(offsets)[1] / np.float32(self.spread)

    def _gains(self, views: Floats) -> Floats:
        known = views / (views + _GAIN_VIEWS)
        gains: Floats = self._precision * (_LEAST_GAIN + (_MOST_GAIN - _LEAST_GAIN) * known)
        return gains

    def _split(self, offsets: Floats) -> tuple[Floats, Floats]:
        scaled = offsets * self._columns
        mix = scaled @ self._mixer.T
        return mix, (scaled - mix @ self._prototypes) * self._columns


def with_views(head: Classifier, metric: Metric, totals: Mapping[str, Total]) -> Classifier:
    """The head as if it had also been built from these views, which are by `name_key`."""
    known = {head.rows[key]: total for key, total in totals.items() if key in head.rows}
    new = [total for key, total in totals.items() if key not in head.rows]
    if known:
        head = _with_moved_prototypes(head, metric, known)
    return _with_new_classes(head, metric, new) if new else head


def _with_moved_prototypes(
    head: Classifier, metric: Metric, totals: dict[int, Total]
) -> Classifier:
    rows, (means, added) = list(totals), _stacked(totals.values())
    before, after = head.views[rows], head.views[rows] + added
    moves = (means - head.prototypes[rows]) * (added / after)[:, None]
    weights, bias = head.weights.copy(), head.bias.copy()
    prototypes, views = head.prototypes.copy(), head.views.copy()
    weights[rows] += metric.rows(moves, before)
    prototypes[rows] += moves
    views[rows] = after
    moved = replace(head, weights=weights, bias=bias, prototypes=prototypes, views=views)
    bias += _half_scores(head, metric) - _half_scores(moved, metric)
    bias += _allowances(metric, views, views.max()) - _allowances(
        metric, head.views, head.views.max()
    )
    return moved


def _with_new_classes(head: Classifier, metric: Metric, totals: list[Total]) -> Classifier:
    means, views = _stacked(totals)
    views, classes = np.maximum(views, 1), metric.classes
    offsets = means - metric.centre
    rows = metric.rows(offsets, views)
    scores = np.maximum(np.vecdot(rows, offsets), 1e-9)
    # A prototype of few views may lie near the centre by chance, and would take many images.
    usual = metric.own_score * (classes + 1) / max(classes - 1, 1) + metric.noise(views)
    lengths = (usual / scores) ** (classes / (classes + _EVENING_CLASSES) / 2)
    lengths = lengths.clip(1 / _MOST_EVENING, _MOST_EVENING)
    rows *= lengths[:, None]
    most = max(head.views.max(), views.max())
    levels = head.bias + _half_scores(head, metric) - _allowances(metric, head.views, most)
    bias = levels.mean() - rows @ metric.centre - scores * lengths**2 / 2
    return replace(
        head,
        names=[*head.names, *(total.name for total in totals)],
        weights=np.vstack([head.weights, rows + metric.mean_row]),
        bias=np.concatenate([head.bias, bias + _allowances(metric, views, most)]),
        prototypes=np.vstack([head.prototypes, means]),
        views=np.concatenate([head.views, views]),
    )


def _stacked(totals: Collection[Total]) -> tuple[Floats, Floats]:
    means = np.array([total.mean for total in totals], np.float32)
    return means, np.array([total.views for total in totals], np.float32)


def _half_scores(head: Classifier, metric: Metric) -> Floats:
    """[C]: a discriminant's biases are minus these, up to a constant."""
    scores: Floats = np.vecdot(head.weights - metric.mean_row, head.prototypes + metric.centre) / 2
    return scores


def _allowances(metric: Metric, views: Floats, most: float) -> Floats:
    """[N]: the part of the biases that makes up for noise, beside a class of `most` views."""
    excess = excess_noise(views + _CAUTION_VIEWS, most)
    # Each class of a small head loses more to a newcomer, so that gets less.
    share = _NOISE_ALLOWANCE * metric.classes / (metric.classes + 1)
    return share / 2 * metric.noise(views) * views * excess
