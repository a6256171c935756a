"""Turning group means into what a head is built from: prototypes, their scatter, and a sample.

The result depends on the groups alone, never on the order or the steps in which they came.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from fcil_learning.heads.linalg import Symmetric, is_low_rank
from fcil_learning.outliers.class_model import ClassGroups, believed_views
from fcil_learning.outliers.noise import borne_out, median
from fcil_proto.arrays import Floats, Ints

CLASS_SAMPLE = 1024
"""The most groups of one class that a head reads. Running sums stand for the rest."""
_SCATTER_GROUPS = 16_384
"""About this many groups, shared evenly among the classes, estimate the covariance."""
_TRAINING_GROUPS = 8192
"""About this many groups become pseudo features."""
_CLASS_TRAINING_GROUPS = 128
_LEAST_CLASS_GROUPS = 8
_SQUARED_LENGTH_BITS = 30
"""Residuals are rounded to whole numbers whose squared length has about this many bits.

Then 2**23 of them sum exactly in float64.
"""
_PRODUCT_ROWS = 1024


@dataclass(frozen=True)
class GroupSample:
    """Some group means [G, D], with their sizes [G] and class rows [G], sorted by row."""

    means: Floats
    sizes: Floats
    rows: Ints


@dataclass(frozen=True)
class Statistics:
    """A summary of the fleet's group means, for C classes of D features.

    A method gets it as `Job.statistics`. Features are already transformed or, if they are plain
    vectors, standardised. Groups that are disputed, otherwise set aside or dropped are left out.
    Classes are in the order of their names, and a class's position is its row in every array.
    """

    ids: list[int]
    """The id of each class. `Head.rows` finds the same class in an earlier head by it."""
    names: list[str]
    """The name of each class."""
    means: Floats
    """The prototypes [C, D]: each class's mean feature."""
    views: Floats
    """The number of views [C] that each prototype is trusted to hold."""
    map_uncertainty: Floats
    """How uncertain each class [C] is, if it was translated from an earlier extractor.

    It is 0 for a class that was measured with this extractor, and at most 1.
    """
    scatter: Symmetric
    """The within-class scatter, which `scatter.matrix()` gives as an array [D, D].

    It is the sum over groups of size * (mean - prototype)(mean - prototype)'. Divided by
    `degrees_of_freedom`, it estimates the covariance that the classes share.
    """
    degrees_of_freedom: float
    """The degrees of freedom of `scatter`: its groups, less one for each class."""
    sample: GroupSample
    """A sample of the groups: their `means` [G, D], `sizes` [G] in views, and class `rows` [G]."""
    spread: float = 0.0
    """A view's usual squared distance from its prototype, in a typical class.

    It is 0 if no class has two groups.
    """


class ClassTotal(NamedTuple):
    """The mean [D] of all of a class's groups, and their views."""

    mean: Floats
    views: float


@dataclass(frozen=True)
class ClassSummary:
    """A summary of one class.

    Its first groups are kept as offsets from the prototype, in 16 bits.
    """

    mean: Floats
    views: float
    devices: int
    spread: float
    """A view's usual squared distance from the prototype."""
    codes: Ints
    step: float
    sizes: Floats
    is_cut: bool
    """Whether more groups were given than are kept."""
    map_uncertainty: float = 0.0

    def offsets(self, groups: int) -> Floats:
        return self.codes[:groups] * np.float32(self.step)

    def residuals(self, groups: int) -> Floats:
        """Return the offsets of the first `groups`, scaled to scatter as single views do."""
        scales = np.sqrt(self.sizes[:groups, None]) * np.float32(self.step)
        residuals: Floats = self.codes[:groups] * scales
        return residuals


def summarise(
    means: Floats,
    sizes: Floats,
    devices: Sequence[str],
    *,
    defend: bool,
    tasks: Ints | None = None,
    keep: int = CLASS_SAMPLE,
    total: ClassTotal | None = None,
    map_uncertainty: float = 0.0,
) -> ClassSummary:
    """Summarise one class from its groups' `means` [G, D] and `sizes` [G].

    `devices` has the device that sent each group, and `tasks` its task, if they differ. The groups
    come in a fixed shuffle, so that the first `keep` are a fair sample. `total` is given if they
    are themselves only a sample of the class. With `defend`, a group counts for no more views than
    its distance from the class bears out.
    """
    claimed = float(sizes.sum())
    if defend:
        tasks = np.zeros(len(sizes), int) if tasks is None else tasks
        sizes = believed_views(ClassGroups(means, sizes, devices, tasks))
    views = float(sizes.sum())
    mean = (sizes / np.float32(views)) @ means
    offsets = means - mean
    spread = float(np.vecdot(offsets, offsets) @ sizes) / max(len(sizes) - 1, 1)
    if total is not None:
        shift = total.mean.astype(np.float32) - mean
        if defend:  # The sums hold whatever was sent, so the sample must bear them out.
            shift *= math.sqrt(min(1.0, float(borne_out(spread, shift @ shift)) / views))
        mean, offsets, views = mean + shift, offsets - shift, total.views * views / claimed
    kept = slice(keep if len(sizes) > 1 else 0)
    step = max(float(np.abs(offsets).max()), 1e-30) / np.iinfo(np.int16).max
    return ClassSummary(
        mean,
        views,
        len(set(devices)),
        spread,
        np.rint(offsets[kept] / np.float32(step)).astype(np.int16),
        step,
        sizes[kept].copy(),
        len(sizes) > keep,
        map_uncertainty,
    )


def groups_to_keep(classes: int) -> int:
    """Return how many groups of each class go into the scatter.

    It is a power of two, so that it seldom changes.
    """
    share = 2 ** round(math.log2(_SCATTER_GROUPS / max(classes, 1)))
    return int(np.clip(share, _LEAST_CLASS_GROUPS, CLASS_SAMPLE))


class _Term(NamedTuple):
    """A class's part in the scatter: the residuals of its first `groups`, times `factor`."""

    summary: ClassSummary
    groups: int
    factor: float

    def rows(self) -> Floats:
        whole: Floats = np.rint(self.summary.residuals(self.groups) * np.float32(self.factor))
        return whole

    def is_same(self, other: "_Term | None") -> bool:
        return other is not None and self.summary is other.summary and self[1:] == other[1:]


class StatisticsPool:
    """A maker of `Statistics`, whose cost follows the classes that changed since its last call.

    The scatter is kept as whole numbers, so taking a class out leaves no trace of it, and a new
    `StatisticsPool` gives the same result to the last bit. That result is good until the next call.
    """

    def __init__(self, features: int, *, defend: bool) -> None:
        self._features, self._defend = features, defend
        self._terms: dict[int, _Term] = {}
        self._sum: Floats | None = None

    def statistics(
        self, classes: Mapping[int, ClassSummary], names: Mapping[int, str]
    ) -> Statistics:
        """Pool `classes` into statistics. Both arguments are by class id.

        Pass the same summary again for a class that has not changed.
        """
        # By name, so that nothing depends on which device was first.
        ids = sorted(classes, key=names.__getitem__)
        ordered, keep = [classes[class_id] for class_id in ids], groups_to_keep(len(ids))
        trusts = self._trusts(ordered)
        widest = max((item.spread * t for item, t in zip(ordered, trusts, strict=True)), default=0)
        # A power of four, so that it seldom changes.
        unit = 4.0 ** math.ceil((math.log2(widest or 1) - _SQUARED_LENGTH_BITS) / 4)
        terms = {
            class_id: _Term(item, min(keep, len(item.sizes)), math.sqrt(trust) / unit)
            for class_id, item, trust in zip(ids, ordered, trusts, strict=True)
            if len(item.sizes)
        }
        return Statistics(
            ids,
            [names[class_id] for class_id in ids],
            self._stacked([item.mean for item in ordered]),
            np.array([item.views for item in ordered], np.float32),
            np.array([item.map_uncertainty for item in ordered], np.float32),
            self._scatter(terms).times(unit**2),
            sum(term.groups - 1 for term in terms.values()),
            self._sample(ordered, trusts),
            float(np.median([item.spread for item in ordered if item.spread > 0] or [0])),
        )

    def _trusts(self, classes: list[ClassSummary]) -> list[float]:
        """Return each class's weight in the covariance, from 0 to 1.

        A class counts only as far as the usual spread bears its own out. So one with over
        `LATITUDE` times the usual spread counts less, and a wild one hardly at all.
        """
        spreads = np.array([(item.spread, item.devices) for item in classes if item.spread > 0])
        if not self._defend or not len(spreads):
            return [1.0] * len(classes)
        own = np.array([item.spread for item in classes])
        trusts: list[float] = (np.minimum(borne_out(median(*spreads.T), own), 1) ** 2).tolist()
        return trusts

    def _scatter(self, terms: dict[int, _Term]) -> Symmetric:
        if is_low_rank(sum(term.groups for term in terms.values()), self._features):
            self._terms, self._sum = {}, None
            return Symmetric.of_rows(self._stacked([term.rows() for term in terms.values()]))
        gone = [term for key, term in self._terms.items() if not term.is_same(terms.get(key))]
        if self._sum is None or 2 * len(gone) > len(self._terms):
            self._terms, self._sum, gone = {}, np.zeros((self._features, self._features)), []
        new = [term for key, term in terms.items() if not term.is_same(self._terms.get(key))]
        for rows in _batches(gone):
            self._sum -= rows.T @ rows
        for rows in _batches(new):
            self._sum += rows.T @ rows
        self._terms = terms
        return Symmetric.of_dense(self._sum)

    def _sample(self, classes: list[ClassSummary], trusts: list[float]) -> GroupSample:
        share = _TRAINING_GROUPS // max(len(classes), 1)
        most = int(np.clip(share, _LEAST_CLASS_GROUPS, _CLASS_TRAINING_GROUPS))
        counts = [
            min(most, len(item.sizes)) if trust == 1 else 0
            for item, trust in zip(classes, trusts, strict=True)
        ]
        rows = np.repeat(np.arange(len(classes)), counts)
        means = np.empty((len(rows), self._features), np.float32)
        sizes = np.empty(len(rows), np.float32)
        for item, groups, end in zip(classes, counts, np.cumsum(counts), strict=True):
            own = slice(end - groups, end)
            means[own], sizes[own] = item.mean + item.offsets(groups), item.sizes[:groups]
        return GroupSample(means, sizes, rows)

    def _stacked(self, rows: list[Floats]) -> Floats:
        return np.vstack([np.zeros((0, self._features), np.float32), *rows])


def _batches(terms: list[_Term]) -> Iterator[Floats]:
    """Yield the terms' rows in float64, enough at a time for a product to be efficient."""
    waiting: list[Floats] = []
    for term in terms:
        waiting.append(term.rows())
        if sum(map(len, waiting)) >= _PRODUCT_ROWS:
            yield np.vstack(waiting, dtype=np.float64)
            waiting = []
    if waiting:
        yield np.vstack(waiting, dtype=np.float64)


def statistics_of(groups: Mapping[str, tuple[Floats, Floats]]) -> Statistics:
    """Return the statistics of one owner's groups: means [G, D] and sizes [G], by class name."""
    keep = groups_to_keep(len(groups))
    classes = {
        class_id: summarise(means, sizes, [""] * len(sizes), defend=False, keep=keep)
        for class_id, (means, sizes) in enumerate(groups.values())
    }
    pool = StatisticsPool(len(classes[0].mean), defend=False)
    return pool.statistics(classes, dict(zip(count(), groups)))
