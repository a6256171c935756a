"""What was taught on a device, summed up in one pass and in bounded memory."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fcil_learning.heads.linalg import Symmetric, add_products, is_low_rank
from fcil_learning.heads.statistics import GroupSample, Statistics
from fcil_proto.arrays import Floats
from fcil_proto.names import name_key

PAGE_ROWS = 256
"""A `TaughtRows` has at most about this many rows, and a fit reads so many. That bounds memory."""
_SAMPLE_VIEWS = 768
"""About this many views, shared evenly among the classes, become pseudo features."""


class ViewsTotal(NamedTuple):
    """The mean [D] of some views of a class. It may have only frames of views counted elsewhere."""

    name: str
    mean: Floats
    views: float
    frames: float
    unread: float = 0.0
    """How many of the views are not in the mean, because a sample stands for them."""

    @property
    def read(self) -> float:
        """The views that the mean was measured on, which set its noise."""
        return self.views - self.unread

    def plus(self, other: "ViewsTotal") -> "ViewsTotal":
        views, frames = self.views + other.views, self.frames + other.frames
        share = other.views / views if other.views else other.frames / frames * (views <= 1)
        mean = self.mean + (other.mean - self.mean) * share
        return ViewsTotal(self.name, mean, views, frames, self.unread + other.unread)


@dataclass(frozen=True)
class TaughtRows:
    """Some of what a device keeps of one class, as G means of transformed features.

    | A row that is | `views` | `frames` |
    |---|---|---|
    | the mean of a group, shared or withdrawn | its views | its images |
    | a held or private view of one frame | 1 | 1 |
    | one of a held or private view's sums | its share of the view's frames | its frames |
    | frames that joined a view already counted in another row | 0 | their count |

    Each frame is in one row only: leave out the single features of open tasks, since their groups
    stand for them. Leave out what the operator removed or dropped. Keep a view's sums together.
    """

    name: str
    """The fleet's present name for the class, after any rename or merge."""
    means: Floats
    """The rows' means [G, D]."""
    views: Floats
    """The views [G] in each row."""
    frames: Floats
    """The frames [G] in each row."""
    in_head: bool = False
    """Whether the fleet's head was built with these rows."""
    stands_for: float = 1.0
    """If the rows are a sample, how many rows like it each one stands for."""

    def total(self) -> ViewsTotal:
        weights = self.views if self.views.any() else self.frames
        mean = (weights / weights.sum()).astype(np.float32) @ self.means
        views, frames = (self.stands_for * float(own.sum()) for own in (self.views, self.frames))
        return ViewsTotal(self.name, mean, views, frames, views - views / self.stands_for)

    def by_view(self) -> tuple[Floats, Floats]:
        """Return the means [V, D] and views [V], with the sums of each view put together."""
        means, views = (
            part[self.views > 0].astype(np.float32, copy=False) for part in (self.means, self.views)
        )
        view_numbers = np.ceil(np.cumsum(views, dtype=np.float64).round(3))
        starts = np.unique(view_numbers, return_index=True)[1]
        if len(starts) == len(views):
            return means, views
        sizes = np.add.reduceat(views, starts)
        return np.add.reduceat(means * views[:, None], starts) / sizes[:, None], sizes


def add_totals(totals: dict[str, ViewsTotal], more: Iterable[ViewsTotal]) -> dict[str, ViewsTotal]:
    """Add to `totals`, which are by `name_key`, and return them."""
    for total in more:
        key = name_key(total.name)
        totals[key] = totals[key].plus(total) if key in totals else total
    return totals


@dataclass(frozen=True)
class LatestRows:
    """The latest transformed features [N, D] of each class, by `name_key`: `PAGE_ROWS` in all."""

    by_class: dict[str, Floats] = field(default_factory=dict)

    def plus(self, key: str, features: Floats) -> "LatestRows":
        if not len(features):
            return self
        by_class = dict(self.by_class)
        by_class[key] = np.vstack([by_class.pop(key, features[:0]), features], dtype=np.float32)
        latest = list(by_class.items())[-PAGE_ROWS // 2 :]  # It takes two rows to show a scatter.
        most = even_share([len(rows) for _, rows in latest], PAGE_ROWS)
        return LatestRows(
            {k: rows[-most:].copy() if len(rows) > most else rows for k, rows in latest}
        )


class RunningStatistics:
    """Statistics of views that come a page at a time. Only a sample of them is kept.

    The aggregator's `StatisticsPool` keeps every class's groups so that it can take them out again,
    for which a device has no room.
    """

    def __init__(self) -> None:
        self.totals: dict[str, ViewsTotal] = {}
        self._samples: dict[str, tuple[Floats, Floats]] = {}
        self._residuals: list[Floats] = []
        self._dense: Floats | None = None
        self._degrees = 0

    def add(self, taught: TaughtRows) -> None:
        means, views = taught.by_view()
        key, page = name_key(taught.name), taught.total()
        if len(views):
            self._add_residuals((means - page.mean) * np.sqrt(views[:, None]))
            self._add_sample(key, means, views)
            self._degrees += len(views) - 1
        earlier = self.totals.get(key)
        if earlier and earlier.views and page.views:  # Pages also scatter about each other.
            weight = earlier.read * page.read / (earlier.read + page.read)
            self._add_residuals((page.mean - earlier.mean)[None] * weight**0.5)
            self._degrees += 1
        add_totals(self.totals, [page])

    def statistics(self, classes: dict[str, ViewsTotal]) -> Statistics:
        """Return statistics with the prototypes of `classes`.

        Those may know more views and more classes.
        """
        means = np.array([total.mean for total in classes.values()], np.float32)
        sampled = [(row, key) for row, key in enumerate(classes) if key in self._samples]
        sampled = [(row, key) for row, key in sampled if len(self._samples[key][1]) > 1]
        moved = [
            self._samples[key][0] + (means[row] - self.totals[key].mean) for row, key in sampled
        ]
        sizes = [self._samples[key][1] for _, key in sampled]
        sample = GroupSample(
            np.vstack([means[:0], *moved]),
            np.concatenate([means[:0, 0], *sizes]),
            np.repeat(np.array([row for row, _ in sampled], int), [len(own) for own in sizes]),
        )
        views = [total.views for total in classes.values()]
        scatter = Symmetric.of_rows(np.vstack([means[:0], *self._residuals]))
        return Statistics(
            list(range(len(classes))),
            [total.name for total in classes.values()],
            means,
            np.maximum(views, 1, dtype=np.float32),
            np.zeros(len(classes), np.float32),
            replace(scatter, dense=self._dense),
            self._degrees,
            sample,
        )

    def _add_residuals(self, rows: Floats) -> None:
        """Add residuals, which wait as rows until a whole matrix is the cheaper form."""
        self._residuals.append(rows)
        dim = rows.shape[1]
        if not is_low_rank(sum(map(len, self._residuals)), dim):
            if self._dense is None:
                self._dense = np.zeros((dim, dim), np.float32)
            add_products(self._dense, np.vstack(self._residuals), 1)
            self._residuals = []

    def _add_sample(self, key: str, means: Floats, views: Floats) -> None:
        kept = self._samples.get(key, (means[:0], views[:0]))
        self._samples[key] = np.vstack([kept[0], means]), np.concatenate([kept[1], views])
        most = max(even_share([len(own) for _, own in self._samples.values()], _SAMPLE_VIEWS), 2)
        for other, (own_means, own_views) in self._samples.items():
            if len(own_views) > most:
                self._samples[other] = own_means[:most].copy(), own_views[:most]


def even_share(counts: list[int], room: int) -> int:
    """Return the most that each may keep, if all that they keep is to fit into `room`."""
    for place, count in enumerate(sorted(counts)):
        share = room // (len(counts) - place)
        if count > share:
            return share
        room -= count
    return max(counts, default=0)
