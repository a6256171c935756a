"""The one fit that makes a device's own head: a discriminant, with another head as its prior.

That head is taken for the discriminant of its prototypes under a simple covariance. The device's
views move those prototypes or add new ones, and their scatter is added to the covariance. So the
head learns to ignore whatever varies here within a class, such as the light or the camera. With
nothing to add, solving again gives the same head.

The numbers here were set on validation images, by benchmarks/teaching.py and real.py.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fcil_learning.heads.linalg import Symmetric
from fcil_learning.predicting.classifier import Classifier
from fcil_learning.predicting.taught import ViewsTotal, add_totals
from fcil_proto.arrays import Floats

_PRIOR_ROWS = 0.6
"""The prior's covariance counts for this many of the device's rows, for each feature."""
_BETWEEN_WEIGHT = 3.0
"""Views vary most along the ways in which classes differ. This weighs those in the covariance."""
_SITE_WEIGHT = 6.0
"""How far a class lies from its prototype here counts for this much more than other scatter."""
_MIX_RIDGE = 0.12
"""The ridge, as a share of a view's spread, in writing a new prototype as a mix of known ones."""
_HALF_BELIEVED_FRAMES = 10.0
"""The frames with which what the mix of prototypes leaves over is half believed.

The rest may be noise.
"""
_NOISE_SHARE = 0.68
"""A prototype scores its own noise. A new class's bias makes up for this share of that."""
_MOST_ANCHORS = 256
"""Only so many of the prior's classes shape the covariance, which bounds the cost."""


class Prior:
    """A head of at least two classes, centred, and with each feature scaled by its column."""

    def __init__(self, head: Classifier) -> None:
        self._head, self._anchors = head, slice(None, None, _stride(len(head.names)))
        # The median, since one class may lie very far from the others.
        self._centre = _median(head.prototypes[self._anchors])
        self._means = self._scaled(head.prototypes)
        self._weights = (head.weights - _median(head.weights[self._anchors])) / head.columns
        scores = np.vecdot(self._weights, self._means)
        self._levels = head.bias + head.weights @ self._centre + scores / 2
        """Each class's bias, beyond what puts a boundary halfway between two prototypes."""
        between = float(np.vecdot(self._means, self._means).mean())
        self._spread = head.spread.usual / float(np.mean(head.columns**-2)) or between or 1.0
        # At the head's temperature, the covariance is `_variance` on each feature, plus the
        # scatter of the prototypes times `_between`.
        score = max(float(_median(scores)), 1e-12)
        squares = float(_median(np.vecdot(self._weights, self._weights)))
        self._variance = score / squares if squares else self._spread
        self._between = _BETWEEN_WEIGHT / score

    def _scaled(self, features: Floats) -> Floats:
        scaled: Floats = (features - self._centre) * self._head.columns
        return scaled

    def fitted(
        self,
        lacked: Mapping[str, ViewsTotal],
        known: Mapping[str, ViewsTotal],
        rows: Mapping[str, Floats],
    ) -> Classifier:
        """Return the head fitted to the views that it `lacked`, and those here that it had.

        Both are by `name_key`.

        `rows` are some transformed features [N, D] of each class, which show how its frames vary.
        """
        head, old = self._head, len(self._head.names)
        classes = map(
            ViewsTotal, head.names, head.prototypes, head.views.tolist(), head.views.tolist()
        )
        totals = list(add_totals(add_totals({}, classes), lacked.values()).values())
        prototypes = np.array([total.mean for total in totals], np.float32)
        means = self._scaled(prototypes)

        # A new class starts as a mix of the known ones. Later frames of a recording are like its
        # mean, so each frame makes what is left over more believable. So does its being too long
        # for noise.
        mix = self._mix(means[old:])
        start = np.vstack([self._weights, mix @ self._weights[self._anchors]])
        start_means = np.vstack([self._means, mix @ self._means[self._anchors]])
        frames = np.array([total.frames for total in totals[old:]], np.float32)[:, None]
        moves = means - start_means
        left = np.vecdot(moves[old:], moves[old:])[:, None].clip(1e-30)
        beyond_noise = 1 - self._spread / (frames * left)
        beliefs = np.maximum(frames / (frames + _HALF_BELIEVED_FRAMES), beyond_noise)
        moves[old:] *= beliefs

        offsets, odds = self._site_offsets(lacked, known)
        scatter = np.vstack([offsets, *map(self._residuals, rows.values())], dtype=np.float32)
        growth = sum(len(own) - 1 for own in rows.values()) / (_PRIOR_ROWS * head.dim)
        weights = start + self._change(start, moves + growth * (start_means + moves), scatter)
        bias = self._levels - np.vecdot(weights[:old], means[:old]) / 2
        bias = np.concatenate([bias + odds, self._new_bias(weights, means, bias, beliefs / frames)])
        weights *= head.columns
        return replace(
            head,
            names=[total.name for total in totals],
            weights=weights,
            bias=(bias - weights @ self._centre).astype(np.float32),
            prototypes=prototypes,
            views=np.array([max(total.views, 1) for total in totals], np.float32),
        )

    def _change(self, weights: Floats, moves: Floats, scatter: Floats) -> Floats:
        """Return the change to a discriminant's `weights` [C, D].

        The change is that of its means moving, and of its getting `scatter` [K, D].
        """
        unit = self._variance / self._spread / _PRIOR_ROWS
        covariance = Symmetric.of_rows(self._means[self._anchors]).times(self._between)
        divide = covariance.plus(scatter, unit).divider(np.full_like(moves[0], self._variance))
        return divide(moves - unit * (weights @ scatter.T) @ scatter)

    def _mix(self, means: Floats) -> Floats:
        """Write each of `means` [N, D] as a sum of the known prototypes, giving [N, anchors]."""
        anchors = self._means[self._anchors]
        if not len(means):
            return np.zeros((0, len(anchors)), np.float32)
        gram = (anchors @ anchors.T).astype(np.float64)
        gram[np.diag_indices_from(gram)] += _MIX_RIDGE * self._spread + 1e-6 * gram.max()
        return np.linalg.solve(gram, anchors @ means.T).T.astype(np.float32)

    def _residuals(self, rows: Floats) -> Floats:
        """Return the rows' residuals, all scaled to one length.

        So a still scene's faint changes of light count in full.
        """
        residuals = (rows - rows.mean(axis=0)) * self._head.columns
        lengths = np.maximum(np.vecdot(residuals, residuals), 1e-12 * self._spread)
        scaled: Floats = residuals * np.sqrt(self._spread / lengths)[:, None]
        return scaled

    def _site_offsets(
        self, lacked: Mapping[str, ViewsTotal], known: Mapping[str, ViewsTotal]
    ) -> tuple[Floats, Floats]:
        """Return where classes lie here beside their prototypes, and log odds [C].

        The offsets are rows of scatter.

        A class that looks different here may look like another, and then what was taught wins.
        """
        head, offsets = self._head, [self._means[:0]]
        odds = np.zeros(len(head.names), np.float32)
        for totals in lacked, known:
            shared = [(head.rows[key], total) for key, total in totals.items() if key in head.rows]
            for row, total in shared[:: _stride(len(shared))]:
                offset, views = self._scaled(total.mean) - self._means[row], head.views[row]
                chance = self._spread * (1 / total.read + 1 / views) if total.views else 0
                beyond_chance = max(1 - chance / max(offset @ offset, 1e-30), 0)
                if telling := total.read * (1 if totals is lacked else beyond_chance):
                    weight = _SITE_WEIGHT * telling * views / (total.read + views)
                    offsets.append(offset[None] * np.sqrt(weight))
                if totals is lacked:
                    odds[row] = np.log1p(_SITE_WEIGHT * total.views * beyond_chance / views)
        return np.vstack(offsets), odds

    def _new_bias(self, weights: Floats, means: Floats, bias: Floats, noises: Floats) -> Floats:
        """Return biases for the last N of `weights` and `means`.

        They put the boundary to the nearest classes halfway.

        `noises` [N, 1] are the shares of a view's noise that the new rows have.
        """
        old, anchors = len(bias), self._anchors
        rivals, rows = means[:old][anchors], weights[:old][anchors]
        new, new_rows, rivals_noises = means[old:], weights[old:], 1 / self._head.views[anchors]
        apart = np.vecdot(new, new)[:, None] + np.vecdot(rivals, rivals) - 2 * new @ rivals.T
        apart = apart.clip(1e-6 * self._spread)
        halfway = np.vecdot(rows, rivals) + new @ rows.T - new_rows @ rivals.T
        halfway = bias[anchors] + (halfway - np.vecdot(new_rows, new)[:, None]) / 2
        # Two prototypes cannot have more noise than lies between them.
        noise = _NOISE_SHARE * np.minimum(self._spread, apart / (noises + rivals_noises))
        wanted = halfway + noise * (noises - rivals_noises) / self._variance / 2
        nearness = np.square(apart.min(axis=1, keepdims=True) / apart)
        new_bias: Floats = np.vecdot(wanted, nearness) / nearness.sum(axis=1)
        return new_bias


def _median(rows: Floats) -> Floats:
    """Return the median along the first axis. `np.median` would load a megabyte of modules."""
    ordered = np.sort(rows, axis=0)
    middle: Floats = (ordered[len(rows) // 2] + ordered[(len(rows) - 1) // 2]) / 2
    return middle


def _stride(classes: int) -> int:
    return max(1, -(-classes // _MOST_ANCHORS))
