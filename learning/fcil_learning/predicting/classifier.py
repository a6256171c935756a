"""Naming features with a linear head: the fleet's, or a device's own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fcil_learning.heads.scaling import Scaling, standardised
from fcil_learning.predicting.unknown import UNKNOWN_ABOVE, NoveltyLimits, Spread
from fcil_proto.arrays import Floats, Ints
from fcil_proto.errors import InputError
from fcil_proto.head import Head, softmax, transform
from fcil_proto.messages import Transform
from fcil_proto.names import clean_name, name_key

_DOUBTED_ODDS, _DOUBTED_ODDS_EACH = 10, 5
"""A label is doubted if another class is this many times as likely, and this many more for each
class that might be so by chance. On validation splits that doubts 1% to 2% of right labels."""
_PAGE = 256
_FEW_FEATURES = 8
"""Up to this many features are multiplied without BLAS, whose threads cost more than they save."""


@dataclass(frozen=True)
class Prediction:
    """The answer for one image.

    Attributes:
        label: The class that scores highest.
        score: The probability of `label`, given that the image is of some known class.
        novelty: About how many standard deviations the image is from a typical member of `label`.
        top: The best labels with their scores, best first.
    """

    label: str
    score: float
    novelty: float
    top: list[tuple[str, float]] = field(repr=False)

    @property
    def unknown(self) -> bool:
        """Whether the image is probably of no class that has been learned."""
        return self.novelty > UNKNOWN_ABOVE


@dataclass(frozen=True, eq=False)
class Classifier:
    """A linear head.

    Its probabilities are softmax(transform(features) @ weights.T + bias), over `names`.

    It never changes, so it can be swapped for another while it is in use. Every method takes raw
    features [N, D], and needs at least one class.
    """

    transform: Transform
    names: list[str]
    weights: Floats
    """The weights [C, D]."""
    bias: Floats
    """The bias [C]."""
    prototypes: Floats
    """The prototypes [C, D]."""
    views: Floats
    """The views [C] behind each prototype."""
    spread: Spread
    columns: Floats
    """About 1 / each feature's deviation [D], up to a common factor."""
    scaling: Scaling | None = None
    """The scaling of plain vectors, which standardises them after the transform."""

    @classmethod
    def empty(cls, transform: Transform) -> "Classifier":
        """Return a classifier with no classes."""
        rows, values = np.zeros((0, 0), np.float32), np.zeros(0, np.float32)
        return cls(transform, [], rows, values, rows, values, Spread(), values)

    @classmethod
    def of(cls, head: Head) -> "Classifier":
        """Return the fleet's head as it is."""
        spread = Spread(head.model.spread, head.model.variation)
        parts = head.weights, head.bias, head.prototypes, head.views, spread
        return cls(head.transform, head.names, *parts, head.columns, Scaling.of(head))

    @property
    def dim(self) -> int:
        return int(self.weights.shape[1])

    def predict(
        self, features: Floats, top: int = 5, classes: Iterable[str] | None = None
    ) -> list[Prediction]:
        """Return each feature's prediction, with its `top` best labels, among `classes` if given.

        Raises InputError if `classes` is empty or names a class that is not known.
        """
        allowed = np.arange(len(self.names)) if classes is None else self._chosen(classes)
        predictions = []
        for start in range(0, len(features), _PAGE):
            page = self._transformed(features[start : start + _PAGE])
            logits = self.logits(page)
            among = logits[:, allowed]
            order = np.argsort(-among, axis=1, kind="stable")[:, :top]
            scores, rows = np.take_along_axis(softmax(among), order, axis=1), allowed[order]
            novelties = self.limits.novelties(page, rows[:, 0])
            for best, odds, novelty in zip(rows.tolist(), scores.tolist(), novelties, strict=True):
                ranked = [(self.names[row], score) for row, score in zip(best, odds, strict=True)]
                predictions.append(Prediction(*ranked[0], float(novelty), ranked))
        return predictions

    def best(self, features: Floats) -> tuple[Ints, Floats]:
        """Return each feature's label as a place in `names` [N], and its score [N]."""
        probabilities = softmax(self.logits(self._transformed(features)))
        return probabilities.argmax(axis=1), probabilities.max(axis=1)

    def doubted(self, features: Floats, labels: Sequence[str]) -> list[str | None]:
        """Return for each feature the class that it is far more like than its label's, or None.

        Ask before learning the features. A label that is not in `names` is never doubted.
        """
        rows = [self.rows.get(name_key(label)) for label in labels]
        if all(row is None for row in rows):
            return [None] * len(rows)
        logits = self.logits(self._transformed(features))
        odds = _DOUBTED_ODDS + _DOUBTED_ODDS_EACH * len(self.names)
        is_unlikely = logits < logits.max(axis=1, keepdims=True) - np.log(odds)
        return [
            self.names[best] if row is not None and unlikely[row] else None
            for row, best, unlikely in zip(rows, logits.argmax(axis=1), is_unlikely, strict=True)
        ]

    def _transformed(self, features: Floats) -> Floats:
        return standardised(transform(features, self.transform), self.scaling)

    def logits(self, transformed: Floats) -> Floats:
        """Return the logits [N, C] of transformed features [N, D]."""
        if len(transformed) <= _FEW_FEATURES:
            logits: Floats = np.vecdot(transformed[:, None], self.weights) + self.bias
            return logits
        return transformed @ self.weights.T + self.bias

    @cached_property
    def rows(self) -> dict[str, int]:
        """Each class's place in `names`, by its `name_key`."""
        return {name_key(name): row for row, name in enumerate(self.names)}

    @cached_property
    def limits(self) -> NoveltyLimits:
        """The limits on the novelty of what is taken for each class."""
        is_unit = self.transform == "sqrt-l2"
        return NoveltyLimits(
            self.prototypes, self.views, self.columns, self.spread, is_unit=is_unit
        )

    def distances(self, features: Floats) -> tuple[Floats, Floats]:
        """Return each feature's squared distance from its predicted class, and the limits."""
        transformed = self._transformed(features)
        rows = self.logits(transformed).argmax(axis=1)
        return self.limits.distances(transformed, rows), self.limits.limits[rows]

    def _chosen(self, classes: Iterable[str]) -> Ints:
        names = [clean_name(name) for name in ([classes] if isinstance(classes, str) else classes)]
        if not names:
            raise InputError("`classes` is empty. Name at least one class, or leave it out.")
        if lacking := [name for name in names if name_key(name) not in self.rows]:
            raise InputError(f"`classes` names {lacking[0]!r}, which has not been learned.")
        return np.unique([self.rows[name_key(name)] for name in names])
