"""How much of a long record the device's own head reads, so that solving it has a bounded cost.

A class's scenes and groups are chosen by a hash of their numbers. So the old are as likely to be
read as the new, and the same record always gives the same head.
"""

import sqlite3
from collections import Counter
from typing import NamedTuple

from fcil_edge.storage import counts
from fcil_edge.storage.counts import Counted
from fcil_edge.storage.queries import HASHES, scalar
from fcil_edge.storage.records import Use
from fcil_learning.predicting.taught import even_share

_SCENES, _SCENES_EACH_FEATURE = 10_000, 32
"""The scenes that are read in all.

More are read of long features, whose covariance takes more to measure. benchmarks/long_record.py
shows what that loses.
"""
_LEAST_SCENES = 256
"""The fewest scenes that a sample leaves to each class.

The mean of so many is off by 1/256 of a view's usual squared distance.
"""


class HashSample(NamedTuple):
    """A sample of one in `stands_for`: the items whose number has a hash under `bound`."""

    stands_for: float

    @property
    def bound(self) -> int:
        return round(HASHES / self.stands_for)


class Sampling:
    """The choice of samples for the record as it is now.

    The largest classes give up scenes first.
    """

    def __init__(self, db: sqlite3.Connection, space: str) -> None:
        by_class = counts.by_class(db, Counted.VIEWS, 0)
        self._scenes = Counter[str | None]({key: own.scenes for key, own in by_class.items()})
        self._ungrouped: Counter[str] = Counter()
        for use in Use:
            for key, count in counts.by_class(db, Counted.USE, use).items():
                self._ungrouped[key] += count.images
        length = scalar(db, "SELECT length(vector) / 4 FROM vectors WHERE space = ? LIMIT 1", space)
        room = max(_SCENES, _SCENES_EACH_FEATURE * (length or 0))
        self._most = max(even_share(list(self._scenes.values()), room), _LEAST_SCENES)

    def of_groups(self, wanted: str | None) -> HashSample:
        """Return a sample of the groups that the fleet should have in the class `wanted`.

        With None, the sample is of all groups that the fleet should not have.
        """
        return HashSample(max(self._scenes[wanted] / self._most, 1))

    def of_parts(self, key: str) -> HashSample:
        """Return a sample of a class's scenes that are in no group.

        They are often few enough to read whole.
        """
        return HashSample(max(min(self._scenes[key], self._ungrouped[key]) / self._most, 1))
