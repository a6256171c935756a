"""Accuracy with no test set, from what the head took each view for before it was learned."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

import msgspec

_K = TypeVar("_K", bound=Hashable)

LEAST_VIEWS = 20
"""With fewer scored views, nothing is measured yet."""
_RECENT_VIEWS = 400
_RECENT_PART_VIEWS = 100
"""For one class, one device or one point of the trend."""
_TREND_POINTS = 40
_Z = 1.96
_WRONG_LABEL_SHARE = 0.5
_CONFUSIONS = 20
_LEAST_CONFUSED_VIEWS = 3


class Scored(NamedTuple):
    """How many of a group's views the head took for each class."""

    task: int
    device: str
    label: str
    guesses: dict[str, int]

    @property
    def views(self) -> int:
        return sum(self.guesses.values())

    @property
    def right(self) -> int:
        return self.guesses.get(self.label, 0)


class Estimate(msgspec.Struct, frozen=True):
    """An accuracy in percent, with its 95% interval. All three are None until it is measured."""

    accuracy: float | None = None
    low: float | None = None
    high: float | None = None
    views: int = 0


class Confusion(msgspec.Struct, frozen=True):
    """`share` percent of the class's recent views, which is `views` of them, were `taken_for`."""

    label: str = msgspec.field(name="class")
    taken_for: str
    views: int
    share: float


class TrendPoint(msgspec.Struct, frozen=True):
    task: int
    estimate: Estimate


def wilson(share: float, views: int, effective_views: float | None = None) -> Estimate:
    """Wilson's score interval."""
    if views < LEAST_VIEWS:
        return Estimate(views=views)
    count = effective_views or views
    middle = (share + _Z**2 / 2 / count) / (1 + _Z**2 / count)
    half = _Z * math.sqrt((share * (1 - share) + _Z**2 / 4 / count) / count) / (1 + _Z**2 / count)
    share, low, high = (round(100 * value, 1) for value in (share, middle - half, middle + half))
    return Estimate(share, abs(low), high, views)


def _plain(groups: Sequence[Scored]) -> Estimate:
    views = sum(group.views for group in groups)
    return wilson(sum(group.right for group in groups) / max(views, 1), views)


def _split(groups: Iterable[Scored], key: Callable[[Scored], _K]) -> dict[_K, list[Scored]]:
    parts = defaultdict(list)
    for group in groups:
        parts[key(group)].append(group)
    return parts


def _recent(groups: Sequence[Scored], views: float) -> Sequence[Scored]:
    """The newest whole tasks that have so many views between them."""
    for index, group in enumerate(groups):
        if views <= 0 and group.task != groups[index - 1].task:
            return groups[:index]
        views -= group.views
    return groups


def without_wrong_labels(groups: Sequence[Scored]) -> list[Scored]:
    """Leave out a device's class that is mostly taken for one other, while others' is not."""
    doubted = set()
    for label, members in _split(groups, lambda group: group.label).items():
        counts = {
            device: _guesses(_recent(own, _RECENT_PART_VIEWS))
            for device, own in _split(members, lambda group: group.device).items()
        }
        agreeing = sum(
            count[label] > _WRONG_LABEL_SHARE * count.total() for count in counts.values()
        )
        for device, count in counts.items() if 2 * agreeing >= len(counts) else ():
            usual, views = count.most_common(1)[0]
            is_one_sided = views > _WRONG_LABEL_SHARE * count.total() and 5 * count[label] < views
            if usual != label and is_one_sided and count.total() >= LEAST_VIEWS / 2:
                doubted.add((device, label))
    return [group for group in groups if (group.device, group.label) not in doubted]


def _guesses(groups: Iterable[Scored]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for group in groups:
        counts.update(group.guesses)
    return counts


def of_fleet(groups: Sequence[Scored]) -> Estimate:
    """From groups newest first. Classes weigh alike, however often each is taught."""
    classes = _split(groups, lambda group: group.label).values()
    share = max(_RECENT_VIEWS / max(len(classes), 1), LEAST_VIEWS / 4)
    right = weights = squares = 0.0
    total = 0
    for members in classes:
        recent = _recent(members, share)
        views = sum(group.views for group in recent)
        weight = min(views, share, LEAST_VIEWS)
        right += weight * sum(group.right for group in recent) / views
        weights, squares, total = weights + weight, squares + weight**2 / views, total + views
    return wilson(right / weights, total, weights**2 / squares) if total else Estimate()


def of_each(groups: Sequence[Scored], key: Callable[[Scored], str]) -> dict[str, Estimate]:
    """From groups newest first: the recent accuracy of each class, or of each device."""
    parts = _split(groups, key)
    return {name: _plain(_recent(part, _RECENT_PART_VIEWS)) for name, part in parts.items()}


def confusions(groups: Sequence[Scored]) -> list[Confusion]:
    """The worst first."""
    found = []
    for label, members in _split(groups, lambda group: group.label).items():
        counts = _guesses(_recent(members, _RECENT_PART_VIEWS))
        total = counts.total()
        found += [
            Confusion(label, other, views, round(100 * views / total, 1))
            for other, views in counts.items()
            if other != label and views >= _LEAST_CONFUSED_VIEWS and total >= LEAST_VIEWS
        ]
    return sorted(found, key=lambda item: (-item.share, item.label, item.taken_for))[:_CONFUSIONS]


def history(groups: Sequence[Scored]) -> list[TrendPoint]:
    """From groups newest first: runs of whole tasks, oldest first, each named by its last task."""
    least = max(_RECENT_PART_VIEWS, sum(group.views for group in groups) / _TREND_POINTS)
    points: list[TrendPoint] = []
    run: list[Scored] = []
    views = 0
    for _, members in groupby(groups, lambda group: group.task):
        for group in members:
            run.append(group)
            views += group.views
        if views >= least:
            points.append(TrendPoint(run[0].task, _plain(run)))
            run, views = [], 0
    if views >= LEAST_VIEWS:
        points.append(TrendPoint(run[0].task, _plain(run)))
    return points[::-1]


def trend(groups: Sequence[Scored]) -> str | None:
    """`rising`, `falling` or `steady`: the newest half, or recent views, against those before."""
    recent = _recent(groups, min(_RECENT_VIEWS, sum(group.views for group in groups) / 2))
    now, before = _plain(recent), _plain(_recent(groups[len(recent) :], _RECENT_VIEWS))
    if now.accuracy is None or before.accuracy is None:
        return None
    variance = sum(
        item.accuracy * (100 - item.accuracy) / item.views
        for item in (now, before)
        if item.accuracy
    )
    if abs(now.accuracy - before.accuracy) <= _Z * math.sqrt(variance):
        return "steady"
    return "rising" if now.accuracy > before.accuracy else "falling"
