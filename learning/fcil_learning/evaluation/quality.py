"""Accuracy with no test set, from what the head took each view for before it was learned.

A score says how good the head was that made it, and so belongs to that head's last task, not to
the task that brought the view.

A device scores each labelled view with the fleet's head before it learns it, so the view is a true
test image. Figures come from the newest whole tasks that have enough views between them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

import msgspec

_K = TypeVar("_K", bound=Hashable)

LEAST_VIEWS = 20
"""An accuracy over fewer scored views than this counts as not measured yet."""
_RECENT_VIEWS = 400
"""The views that give the fleet's accuracy, and within which a trend is looked for."""
_RECENT_PART_VIEWS = 100
"""The views that give the accuracy of one class, one device or one point of the trend."""
_TREND_POINTS = 40
_Z = 1.96
"""The half-width of a 95% interval, in standard deviations."""
_TREND_Z = 2.58
"""The half-width of a 99% interval.

A trend is the largest of several differences, so it needs a wider one.
"""
_ONE_SIDED = 5
"""Wrong labels are taken for one other class this many times as often as for their own."""
_CONFUSIONS = 20
_LEAST_CONFUSED_VIEWS = 3
"""A confusion is reported once this many of a class's recent views were taken for the other."""


class Scored(NamedTuple):
    """How many of a group's views the head took for each class.

    The group came in `task`, and the head was made from the tasks up to `head_task`.
    """

    task: int
    head_task: int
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
    """A class that is `taken_for` another in `views` of its recent views, or `share` percent."""

    label: str = msgspec.field(name="class")
    taken_for: str
    views: int
    share: float


class TrendPoint(msgspec.Struct, frozen=True):
    """The accuracy of the head of `task`, with any heads before it that have few scores."""

    task: int
    estimate: Estimate


class Trend(NamedTuple):
    """A direction (`rising`, `falling` or `steady`), and the tasks whose heads brought a change."""

    direction: str
    tasks: range = range(0)


def wilson(share: float, views: int, effective_views: float | None = None) -> Estimate:
    """Return the accuracy `share` with Wilson's 95% score interval, if there are enough views."""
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
    """Return the groups of the newest whole tasks that have `views` between them."""
    for index, group in enumerate(groups):
        if views <= 0 and group.task != groups[index - 1].task:
            return groups[:index]
        views -= group.views
    return groups


def without_wrong_labels(groups: Sequence[Scored]) -> list[Scored]:
    """Leave out a device's class that is mostly taken for one other, while most devices' is not.

    Such labels are probably wrong, so they should count against that device alone.
    """
    doubted = set()
    for label, members in _split(groups, lambda group: group.label).items():
        counts = {
            device: _guesses(_recent(own, _RECENT_PART_VIEWS))
            for device, own in _split(members, lambda group: group.device).items()
        }
        usual = {device: _majority(count) for device, count in counts.items()}
        if 2 * Counter(usual.values())[label] >= len(counts):
            doubted |= {
                (device, label)
                for device, count in counts.items()
                if usual[device] not in (label, None)
                and count.total() >= LEAST_VIEWS / 2
                and _ONE_SIDED * count[label] < max(count.values())
            }
    return [group for group in groups if (group.device, group.label) not in doubted]


def _majority(guesses: Counter[str]) -> str | None:
    ((name, views),) = guesses.most_common(1)
    return name if 2 * views > guesses.total() else None


def _guesses(groups: Iterable[Scored]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for group in groups:
        counts.update(group.guesses)
    return counts


def of_fleet(groups: Sequence[Scored]) -> Estimate:
    """Return the fleet's recent accuracy, from groups that are given newest first.

    Classes weigh alike, however often each is taught.
    """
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
    """Return the recent accuracy of each class or each device, from groups given newest first."""
    parts = _split(groups, key)
    return {name: _plain(_recent(part, _RECENT_PART_VIEWS)) for name, part in parts.items()}


def confusions(groups: Sequence[Scored]) -> list[Confusion]:
    """Return what each class's recent views were wrongly taken for, the worst confusion first."""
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


class _HeadScore(NamedTuple):
    task: int
    right: int
    views: int


def _by_head(groups: Sequence[Scored]) -> list[_HeadScore]:
    """Total the scores by head, newest first. A head that is put in force again comes again."""
    runs = ((task, list(run)) for task, run in groupby(groups, lambda group: group.head_task))
    return [
        _HeadScore(task, sum(group.right for group in run), sum(group.views for group in run))
        for task, run in runs
    ]


def _pooled(heads: Iterable[_HeadScore], enough: float = math.inf) -> tuple[int, int]:
    """Count the right views and all views of the first heads that have `enough` between them."""
    right = views = 0
    for head in heads:
        if views >= enough:
            break
        right, views = right + head.right, views + head.views
    return right, views


def history(groups: Sequence[Scored]) -> list[TrendPoint]:
    """Return the accuracy over time, oldest point first, from groups given newest first.

    Each point is a run of heads, and is named by the task of its last head.
    """
    least = max(_RECENT_PART_VIEWS, sum(group.views for group in groups) / _TREND_POINTS)
    heads, points, start = _by_head(groups), [], 0
    right = views = 0
    for end, head in enumerate(heads, 1):
        right, views = right + head.right, views + head.views
        if views >= (least if end < len(heads) else LEAST_VIEWS):
            points.append(TrendPoint(heads[start].task, wilson(right / views, views)))
            start, right, views = end, 0, 0
    return points[::-1]


def trend(groups: Sequence[Scored]) -> Trend | None:
    """Find the clearest step in accuracy between one recent head and the one before.

    `groups` are given newest first. The heads since a step are compared with those before it, and
    the trend is steady unless they differ by more than chance (99%). The result is None if no step
    has `LEAST_VIEWS` on each side.
    """
    heads, steps = _by_head(groups), []
    for place in range(1, len(heads)):
        right, views = _pooled(heads[:place])
        old_right, old_views = _pooled(heads[place:], _RECENT_VIEWS)
        if min(views, old_views) >= LEAST_VIEWS:
            share = (right + old_right) / (views + old_views)
            deviation = math.sqrt(share * (1 - share) * (1 / views + 1 / old_views))
            steps.append(((right / views - old_right / old_views) / (deviation or 1), place))
        if views >= _RECENT_VIEWS:
            break
    if not steps:
        return None
    size, place = max(steps, key=lambda step: abs(step[0]))
    if abs(size) <= _TREND_Z:
        return Trend("steady")
    tasks = range(heads[place].task + 1, heads[place - 1].task + 1)
    return Trend("rising" if size > 0 else "falling", tasks)
