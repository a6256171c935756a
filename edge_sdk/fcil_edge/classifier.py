"""Naming a feature: the fleet's head, with local prototypes beside it for classes it lacks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fcil_proto.arrays import Floats
from fcil_proto.head import Head, softmax, transform
from fcil_proto.messages import Transform

UNKNOWN_ABOVE = 1.5
_USUAL_SPREAD = 0.25
"""The squared distance of a unit-length feature from its prototype, for want of better."""
_SHARPNESS = 20.0
_NOISE_ALLOWANCE = 0.6
"""A prototype of n images is off by spread / n. Allowing for all of that lets it swamp the rest."""


@dataclass(frozen=True)
class Prediction:
    """`score` is the probability of `label`, given that the image is of some known class.

    `novelty` is about how many standard deviations the image is from a typical member of that
    class. `top` has the best labels with their scores.
    """

    label: str
    score: float
    novelty: float
    top: list[tuple[str, float]] = field(repr=False)

    @property
    def unknown(self) -> bool:
        """Whether the image is probably of no class that has been learned."""
        return self.novelty > UNKNOWN_ABOVE


@dataclass(frozen=True)
class Local:
    """A class that this device has learned: the sum of its transformed features."""

    name: str
    total: Floats
    count: int


class Classifier:
    """Never changes, so it can be swapped for another while it is in use."""

    def __init__(
        self, space: str, kind: Transform, head: Head | None, local: Sequence[Local]
    ) -> None:
        self.space, self.transform = space, kind
        self._head = head if head and head.names else None
        self._fleet = len(head.names) if head else 0
        self.names = (head.names if head else []) + [item.name for item in local]
        prototypes = [item.total / np.float32(item.count) for item in local]
        counts = np.array([item.count for item in local], np.float32)
        self._spread = head.model.spread if head else 0.0
        if self._head:
            prototypes = [*self._head.prototypes, *prototypes]
            counts = np.concatenate([self._head.samples, counts])
            head = self._head
            centre = head.weights.mean(axis=0)
            own = np.vecdot(head.prototypes, head.weights - centre) + head.bias - head.bias.mean()
            # A head flatters the images that it was made from, the more so the fewer they are.
            self._margins = np.maximum(own * head.samples / (head.samples + 7), 1e-6)
        self._prototypes = np.array(prototypes, np.float32)
        self._squares = np.vecdot(self._prototypes, self._prototypes) if self.names else counts
        self._counts = counts
        self.dim = self._prototypes.shape[-1]
        if not self._spread and kind != "none" and self.names:
            spreads = (1 - self._squares) * counts
            self._spread = float(spreads.sum() + _USUAL_SPREAD) / float((counts - 1).sum() + 1)

    def predict(self, feature: Floats, top: int) -> Prediction:
        """For one raw feature [D]. `vecdot` keeps the work off BLAS's threads."""
        x, fleet = transform(feature, self.transform), self._fleet
        logits = np.vecdot(self._head.weights, x) + self._head.bias if self._head else x[:0]
        if len(self.names) > fleet:
            distances = self._distances(x, slice(None))
            distances -= _NOISE_ALLOWANCE * self._spread / self._counts
            nearest = distances[: fleet or None].min()
            unit = self._spread or max(float(nearest), 1e-12)
            local = (nearest - distances[fleet:]) * (_SHARPNESS / unit)
            logits = np.concatenate([logits, local + (logits.max() if fleet else 0)])
        scores = softmax(logits)
        order = (-logits).argsort()[:top].tolist()
        ranked = [(self.names[row], float(scores[row])) for row in order]
        return Prediction(*ranked[0], self._novelty(x, logits[:fleet], order[0]), ranked)

    def _distances(self, x: Floats, rows: slice | int) -> Floats:
        squares: Floats = self._squares[rows] - 2 * np.vecdot(self._prototypes[rows], x) + x @ x
        return squares

    def _novelty(self, x: Floats, logits: Floats, row: int) -> float:
        """Two signs, each in units of its usual scatter: a short margin, and a long distance.

        The fewer classes a head has, the less its margin says.
        """
        signs = []
        if row < self._fleet > 1:
            signs.append(
                (1 - float((logits[row] - logits.sum() / len(logits)) / self._margins[row]), 0.35)
            )
        if self._spread:
            expected = self._spread * (1 + 1 / float(self._counts[row]))
            excess = math.log(max(float(self._distances(x, row)), 1e-9) / expected)
            weight = 0.5 + 6 / max(self._fleet, 1)
            signs.append((weight * excess, weight * 0.2))
        if not signs:
            return 0.0
        return sum(sign for sign, _ in signs) / math.hypot(*(scatter for _, scatter in signs))
