"""Finding a device's class that looks like another class to the rest of the fleet.

Each device has one vote, however much it has taught, and groups that are set aside vote too. So
the verdicts follow from the ledger alone, and are lifted when later evidence goes the other way.
The numbers here were set on validation images by benchmarks/quality.py.
"""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fcil_learning.outliers import likeness
from fcil_learning.outliers.defence import numbered
from fcil_learning.outliers.likeness import Batch, Mean, Noise
from fcil_proto.arrays import Floats, Ints
from fcil_proto.names import name_key

_VOTERS = 64
_MOST_SUSPECTS = 128
_CATCH_ALL_FACTOR, _CATCH_ALL_MARGIN = 2.0, 0.04
"""Devices that disagree about a class this much more than about others mean different things."""
_MOST_SITE_SHARE = 0.15
"""Of a view's spread: differences between sites are allowed for up to this."""
_SURE = 0.04
"""Of a view's spread: if chance could hide more than this, only a similar name says "one thing"."""
_TYPO_LETTERS = 2
_PAGE = 512


class ClassGroups(NamedTuple):
    """Some groups of one class: means [G, D], views [G], and each one's device and task."""

    means: Floats
    views: Floats
    devices: Sequence[str]
    tasks: Ints

    def rows(self, rows: list[int]) -> "ClassGroups":
        devices = [self.devices[row] for row in rows]
        return ClassGroups(self.means[rows], self.views[rows], devices, self.tasks[rows])

    def only(self, wanted: list[bool]) -> "ClassGroups":
        return self if all(wanted) else self.rows(np.flatnonzero(wanted).tolist())

    def batches(self) -> list[Batch]:
        """One for each device and task."""
        keys = list(zip(self.devices, self.tasks.tolist(), strict=True))
        means, views = likeness.means_by_owner(self.means, self.views, numbered(keys))
        return [
            Batch(device, (task,), Mean(mean, float(count)))
            for (device, task), mean, count in zip(dict.fromkeys(keys), means, views, strict=True)
        ]


@dataclass(frozen=True)
class Evidence:
    """What most of a class's devices say it looks like, and the batches that stand apart."""

    centre: Mean
    majority: frozenset[str]
    devices: int
    disagreement: float
    """The usual squared distance of a device in the majority from the centre, beyond chance."""
    noise: Noise | None
    suspects: list[tuple[Batch, Mean | None]]
    """Each with what the other devices say of the class, if there are any."""


class Dispute(NamedTuple):
    class_id: int
    device: str
    task: int


def evidence_of(groups: ClassGroups) -> Evidence:
    owners, names = numbered(groups.devices), list(dict.fromkeys(groups.devices))
    vectors, views = likeness.means_by_owner(groups.means, groups.views, owners)
    own = [Mean(vector, float(count)) for vector, count in zip(vectors, views, strict=True)]
    noise = likeness.noise_within(groups.means, groups.views, owners)
    if noise is None and len(own) > 2:  # Each device has one group, so they stand for one another.
        noise = likeness.noise_within(groups.means, groups.views, np.zeros_like(owners))
    apart = likeness.distances(own[:_VOTERS], own[:_VOTERS], noise.spread if noise else 0.0)
    np.fill_diagonal(apart, -np.inf)
    nearest = np.argsort(apart, axis=1, kind="stable")[:, : len(apart) // 2 + 1]
    reach = np.take_along_axis(apart, nearest[:, -1:], axis=1)
    majority = nearest[reach.argmin()]
    among = apart[np.ix_(majority, majority)][np.triu_indices(len(majority), 1)]
    centre = likeness.mean_of(vectors[majority], views[majority])
    suspects: list[tuple[Batch, Mean | None]] = []
    batches: dict[str, list[Batch]] = {name: [] for name in names}
    for batch in groups.batches():
        batches[batch.device].append(batch)
    for index, (name, whole) in enumerate(zip(names, own, strict=True)):
        others = centre if len(own) > 2 else own[1 - index] if len(own) == 2 else None
        suspects += [(batch, others) for batch in _apart(batches[name], whole, others, noise)]
    suspects.sort(key=lambda suspect: -suspect[0].mean.views)
    return Evidence(
        centre,
        frozenset(names[index] for index in majority),
        len(own),
        max(float(np.median(among)) / 2, 0.0) if len(among) else 0.0,
        noise,
        [(_detached(batch), others) for batch, others in suspects[:_MOST_SUSPECTS]],
    )


def _apart(
    batches: list[Batch], whole: Mean, others: Mean | None, noise: Noise | None
) -> Iterator[Batch]:
    """One device's class, whole and task by task, if it is further from the others than chance."""
    device = batches[0].device
    if others is None:
        yield Batch(device, tuple(batch.tasks[0] for batch in batches), whole)
        return

    def is_far(mean: Mean) -> bool:
        return noise is None or (
            likeness.distance(mean, others, noise.spread) > likeness.leeway(mean, others, noise) / 2
        )

    yield from (batch for batch in batches if is_far(batch.mean))
    if len(batches) > 1 and is_far(whole):
        # A task that was taught rightly is spared.
        axis = whole.vector - others.vector
        leaning = [b for b in batches if (b.mean.vector - others.vector) @ axis > axis @ axis / 2]
        yield Batch(device, tuple(batch.tasks[0] for batch in leaning), whole)


def _detached(batch: Batch) -> Batch:
    """With a vector of its own, so that the table that it came from can be freed."""
    return batch._replace(mean=batch.mean._replace(vector=batch.mean.vector.copy()))


class Jury:
    """Judges all classes together. Both arguments are by class id."""

    def __init__(self, classes: Mapping[int, Evidence], names: Mapping[int, str]) -> None:
        self._ids = sorted(classes, key=names.__getitem__)
        self._classes, self._names = classes, names
        noises = [item.noise for item in classes.values() if item.noise]
        self._usual = likeness.pooled(noises) if noises and len(classes) > 1 else None
        shared = [item.disagreement for item in classes.values() if len(item.majority) > 1]
        self._site_share = 0.0
        """What a site's camera and light add to a mean's error, as a share of a view's spread."""
        if self._usual and shared:
            usual = float(np.quantile(shared, 0.5, method="lower")) / self._usual.spread
            self._site_share = min(usual, _MOST_SITE_SHARE)

    def disputes(self) -> dict[Dispute, int]:
        """What to set aside, each with the id of the class that it looks like."""
        suspects = [
            (class_id, batch, others)
            for class_id in self._ids
            for batch, others in self._classes[class_id].suspects
        ]
        rivals = self._nearest([(class_id, batch.mean) for class_id, batch, _ in suspects])
        return {
            Dispute(class_id, batch.device, task): rival
            for (class_id, batch, others), rival in zip(suspects, rivals, strict=False)
            if self._is_disputed(class_id, batch, others, rival)
            for task in batch.tasks
        }

    def merges(self) -> dict[int, int]:
        """For each class that seems to be a better known one under another name, that one."""
        centres = [(class_id, self._centre(class_id)) for class_id in self._ids]
        found = {}
        for (class_id, centre), rival in zip(centres, self._nearest(centres), strict=False):
            if self._is_one_thing(class_id) and self._is_same(class_id, centre, rival):
                lesser, greater = sorted((class_id, rival), key=self._standing)
                found[lesser] = greater
        return found

    def _centre(self, class_id: int) -> Mean:
        item = self._classes[class_id]
        return item.centre.blurred(self._site_share / len(item.majority))

    def _is_one_thing(self, class_id: int) -> bool:
        """False for a class that is something else at each site, whose centre is a mixture."""
        share = self._classes[class_id].disagreement / self._noise(class_id).spread
        return share < _CATCH_ALL_FACTOR * self._site_share + _CATCH_ALL_MARGIN

    def _standing(self, class_id: int) -> tuple[int, float, int]:
        item = self._classes[class_id]
        return item.devices, item.centre.views, -class_id

    def _nearest(self, means: list[tuple[int, Mean]]) -> list[int]:
        """For each mean of a class, the nearest other class. Empty if nothing can be judged."""
        if self._usual is None:
            return []
        column = {class_id: index for index, class_id in enumerate(self._ids)}
        centres, found = [self._classes[class_id].centre for class_id in self._ids], []
        for start in range(0, len(means), _PAGE):
            own, page = zip(*means[start : start + _PAGE], strict=True)
            apart = likeness.distances(list(page), centres, self._usual.spread)
            apart[np.arange(len(own)), [column[class_id] for class_id in own]] = np.inf
            found += [self._ids[index] for index in apart.argmin(axis=1)]
        return found

    def _noise(self, class_id: int) -> Noise:
        noise = self._classes[class_id].noise or self._usual
        assert noise is not None
        return noise

    def _is_disputed(self, class_id: int, batch: Batch, others: Mean | None, rival_id: int) -> bool:
        own, rival, noise = self._classes[class_id], self._centre(rival_id), self._noise(rival_id)
        if len(self._classes[rival_id].majority - {batch.device}) < 2:
            return False  # It is one device's word against another's.
        mean = batch.mean.blurred(self._site_share)
        if others is None:
            return self._is_same(class_id, mean, rival_id)
        if own.devices > 2 and self._is_one_thing(class_id) and self._is_one_thing(rival_id):
            return likeness.is_mislabelled(mean, self._centre(class_id), rival, noise)
        # The others do not settle what the class is, so merely being nearer a rival is no sign.
        return self._is_same(class_id, mean, rival_id) and likeness.is_on_wrong_side(
            mean, others.blurred(self._site_share), rival, noise
        )

    def _is_same(self, class_id: int, mean: Mean, rival_id: int) -> bool:
        rival, noise = self._centre(rival_id), self._noise(rival_id)
        apart = max(likeness.distance(mean, rival, noise.spread), 0)
        leeway = likeness.leeway(mean, rival, noise)
        if apart > leeway or not self._is_one_thing(rival_id):
            return False
        is_sure = apart + leeway < _SURE * noise.spread
        return is_sure or _are_similar(self._names[class_id], self._names[rival_id])


def _are_similar(first: str, second: str) -> bool:
    """As a typing mistake would make them. Names in a numbered series are not."""
    first, second = name_key(first), name_key(second)
    if re.findall(r"\d+", first) != re.findall(r"\d+", second):
        return False
    common = difflib.SequenceMatcher(None, first, second).get_matching_blocks()
    return len(first) + len(second) - 2 * sum(block.size for block in common) <= _TYPO_LETTERS
