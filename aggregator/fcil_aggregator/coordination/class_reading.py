"""A bounded sample of one class's groups, in the fleet's feature space."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from fcil_aggregator.store import fleet, groups, maps, sums
from fcil_aggregator.store.groups import (
    JUDGED,
    SET_ASIDE,
    ClassReader,
    LedgerGroup,
    LedgerState,
    Spaces,
)
from fcil_learning.heads.scaling import Scaling, standardised
from fcil_learning.heads.statistics import CLASS_SAMPLE, ClassTotal
from fcil_learning.outliers.class_model import ClassGroups
from fcil_proto.arrays import Floats
from fcil_proto.messages import ExtractorFile

_SET_ASIDE_SAMPLE = 256
_NEWEST_SAMPLE = 256
_OLDEST_SAMPLE = 32
"""The oldest groups that are read of a class.

Where devices are too few to vote, a class is what its first tasks say.
"""
_OTHER_DEVICES, _OTHER_DEVICE_GROUPS = 32, 8
"""The devices, and groups of each, that are read too if one device has most of a sample.

So the others still have their say.
"""


class ClassSample(NamedTuple):
    """A sample of a class's kept and set-aside groups.

    The first `for_head` are kept ones, which a head reads.
    """

    groups: list[LedgerGroup]
    for_head: int
    is_whole: bool


def sample_class(reader: ClassReader) -> ClassSample:
    newest = reader.newest(CLASS_SAMPLE + 1)
    if len(newest) <= CLASS_SAMPLE:
        kept = _by_rank(group for group in newest if group.state == LedgerState.KEPT)
        aside = _by_rank(group for group in newest if group.state in SET_ASIDE)
        return ClassSample(kept + aside, len(kept), is_whole=True)
    kept = _by_rank(reader.lowest(LedgerState.KEPT, CLASS_SAMPLE))
    more = [group for state in SET_ASIDE for group in reader.lowest(state, _SET_ASIDE_SAMPLE)]
    more += newest[:_NEWEST_SAMPLE] + reader.oldest(_OLDEST_SAMPLE)
    devices = Counter(group.device for group in kept)
    if 2 * max(devices.values(), default=0) > len(kept):
        others = reader.of_each_device(_OTHER_DEVICES, _OTHER_DEVICE_GROUPS)
        kept += _by_rank(
            g for g in others if g.state == LedgerState.KEPT and g.device not in devices
        )
        more += others
    read = {group.seq for group in kept}
    rest = {g.seq: g for g in more if g.seq not in read and g.state in JUDGED}
    return ClassSample(kept + _by_rank(rest.values()), len(kept), is_whole=False)


def _by_rank(some: Iterable[LedgerGroup]) -> list[LedgerGroup]:
    """Sort groups in an order that does not depend on which device was first."""
    return sorted(some, key=lambda group: (group.rank, group.mean, group.views))


class FleetSpace:
    """A translator of means into the space of the fleet's extractor.

    It takes them as they are, by a pair, or by a map.

    Plain vectors are standardised by `scaling`.
    """

    def __init__(self, db: sa.Connection, file: ExtractorFile, scaling: Scaling | None) -> None:
        self._db, self._file, self._scaling = db, file, scaling
        self._routes: dict[str, maps.Route] = {}
        self._dims = {known.space: known.dim for known in fleet.extractors(db).values()}
        self._steps = {space: len(way) for space, way in maps.routes(db, file.space).items()}

    def table(self, some: Sequence[LedgerGroup]) -> ClassGroups:
        rows_by_source = defaultdict(list)
        for row, group in enumerate(some):
            rows_by_source[self._source(group.spaces)].append(row)
        means = np.empty((len(some), self._file.dim), np.float32)
        for source, rows in rows_by_source.items():
            packed = [some[row].means[source] for row in rows]
            means[rows] = self._translated(source, groups.unpack_means(packed))[0]
        views = np.array([group.views for group in some], np.float32)
        return ClassGroups(
            means, views, [group.device for group in some], np.array([g.task for g in some])
        )

    def total(self, totals: list[sums.KindTotal]) -> tuple[ClassTotal, float]:
        """Return the total of a class's kept groups, and the mean uncertainty of their maps."""
        sources = ((self._source(item.spaces), item) for item in totals)
        translated = (self._translated(source, item.means[source]) for source, item in sources)
        means, uncertainties = zip(*translated, strict=True)
        views = [item.views for item in totals]
        mean = np.average(means, axis=0, weights=views)
        return ClassTotal(mean, sum(views)), float(np.average(uncertainties, weights=views))

    def _source(self, spaces: Spaces) -> str:
        """Return the space of the mean to read: the one that takes the fewest maps, or none."""
        usable = (space for space, dim in spaces if self._dims.get(space) == dim)
        return min(usable, key=lambda space: self._steps.get(space, math.inf), default=spaces[0][0])

    def _translated(self, source: str, means: Floats) -> tuple[Floats, float]:
        if source == self._file.space:
            return standardised(means, self._scaling), 0.0
        if source not in self._routes:
            self._routes[source] = maps.route(self._db, source, self._file.space)
        route = self._routes[source]
        return route.apply(means), route.uncertainty
