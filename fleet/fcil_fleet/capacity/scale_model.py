"""Made-up features for a fleet of any size, kept small enough to learn in a moment."""

import math
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np

from fcil_edge.device import FLOOR
from fcil_learning.heads.statistics import statistics_of
from fcil_learning.methods.base import Examples, Job, Method
from fcil_learning.methods.prototypes import MOST_TRAINED_CLASSES
from fcil_proto.arrays import Array, Floats
from fcil_proto.codec import encode
from fcil_proto.head import transform
from fcil_proto.messages import Contribute, Message

SPACE = "0" * 32
_FEATURES = 256
_LEAST_WEIGHTS = 20_000
"""The fewest weights in the model's head.

Smaller heads are sent more finely, so one would not stand for a large one.
"""
_GROUP_VIEWS = 5
_MOST_GROUPS = 4096
# Variance falls off so along the features' principal axes, within classes and between them. With
# these, heads and means compress about as the default extractor's do on CIFAR-100.
_WITHIN_DECAY, _BETWEEN_DECAY, _BETWEEN_SHARE = 1.2, 2.2, 0.4


class ScaleModel:
    """A small stand-in for `classes` of `features`, each with `views` in so many `groups`.

    It has no more classes than a method's rules tell apart, and as many groups for each feature.
    """

    def __init__(
        self, method: Method, classes: int, features: int, views: int, groups: float
    ) -> None:
        self._method, self._real, self._class_views = method, (classes, features), views
        self.classes = min(classes, MOST_TRAINED_CLASSES + 1)
        self.features = min(features, max(_FEATURES, _LEAST_WEIGHTS // self.classes))
        self._degrees = max(groups - 1, 0) * classes / self.classes * self.features / features
        self._rng = np.random.default_rng(0)
        self._axes = np.linalg.qr(self._rng.normal(size=(self.features, self.features))).Q
        self._centres = 1 + math.sqrt(_BETWEEN_SHARE) * self._noise(self.classes, _BETWEEN_DECAY)
        count = int(np.clip(round(self._degrees) + 1, 2, max(2, _MOST_GROUPS // self.classes)))
        self._groups = [self.means(row, count) for row in range(self.classes)]

    def _noise(self, count: int, decay: float) -> Floats:
        """Draw rows [count, features] whose values have a variance of a quarter, on average."""
        variances = np.arange(2, self.features + 2.0) ** -decay
        scales = np.sqrt(variances / variances.mean() / 4)
        noise: Floats = self._rng.normal(size=(count, self.features)) * scales @ self._axes
        return noise

    def _views(self, row: int, count: int) -> Floats:
        raw = (self._centres[row] + self._noise(count, _WITHIN_DECAY)).astype(np.float32)
        return transform(raw * np.abs(raw), self._method.transform)

    def means(self, row: int, count: int) -> Floats:
        """Draw `count` new group means of one class."""
        means: Floats = (
            self._views(row, count * _GROUP_VIEWS).reshape(count, _GROUP_VIEWS, -1).mean(1)
        )
        return means

    def job(self, share: float) -> Job:
        """Return a job for this share of the classes."""
        count = max(1, round(share * self.classes))
        sizes = np.full(len(self._groups[0]), _GROUP_VIEWS, np.float32)
        known = statistics_of(
            {f"class {row:06}": (self._groups[row], sizes) for row in range(count)}
        )
        known = replace(
            known,
            views=np.maximum(known.views, self._class_views, dtype=np.float32),
            scatter=known.scatter.times(self._degrees * count / known.degrees_of_freedom),
            degrees_of_freedom=self._degrees * count,
        )
        return Job(known, SPACE, self._method.transform)

    def examples(self, views: int, classes: int) -> Examples:
        """Draw a device's views of so many of the newest classes."""
        rows = np.arange(self.classes - min(classes, self.classes, views), self.classes)
        each = -(-views // len(rows))
        sizes = [len(group) for group in np.array_split(range(each), max(1, each // FLOOR))]
        pages = [self._views(row, each) for row in rows.tolist()]
        return Examples(pages, np.repeat(rows, each), np.tile(sizes, len(rows)))

    def length(self, message: Message) -> int:
        """Return the bytes that a message about this model's heads would take at the real size."""
        classes, features = self._real
        rows = [array for array in _arrays(message) if array.shape[-1] == self.features]
        if not rows:
            return len(encode(message))
        more = sum(len(array.data) for array in rows) * (features / self.features - 1)
        more_classes = 1 if isinstance(message, Contribute) else classes / self.classes
        return round((len(encode(message)) + more) * more_classes)


def _arrays(item: object) -> Iterator[Array]:
    if isinstance(item, Array):
        yield item
    elif isinstance(item, msgspec.Struct | tuple | dict):
        parts = msgspec.structs.astuple(item) if isinstance(item, msgspec.Struct) else item
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _arrays(part)
