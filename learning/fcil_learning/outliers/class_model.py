"""One class under the model: its centre, how its sites differ, and what stands apart from it."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from fcil_learning.outliers import noise as noises
from fcil_learning.outliers.noise import LATITUDE, Mean, Noise, borne_out, mean_of
from fcil_proto.arrays import Floats, Ints

LEAST_VOTERS = 3
"""The fewest devices of a class among which one can be outvoted."""
_MOST_COMPARED = 128
"""The most devices of a class, and of its batches that stand apart, that are compared.

It bounds the cost of a task.
"""


class ClassGroups(NamedTuple):
    """Some groups of one class: means [G, D], views [G], and each one's device and task."""

    means: Floats
    views: Floats
    devices: Sequence[str]
    tasks: Ints

    def rows(self, rows: Sequence[int]) -> "ClassGroups":
        devices = [self.devices[row] for row in rows]
        return ClassGroups(self.means[rows], self.views[rows], devices, self.tasks[rows])


class DeviceViews(NamedTuple):
    """What one device taught of a class, in one task or in several. It is not a masked batch."""

    device: str
    tasks: tuple[int, ...]
    mean: Mean


class SiteOffset(NamedTuple):
    """A device's squared distance from the centre, beyond chance, and the views behind that."""

    distance: float
    views: float


@dataclass(frozen=True)
class ClassModel:
    """All that is needed to compare a class with the others. Its size is bounded."""

    centre: Mean
    noise: Noise | None
    tasks: list[int]
    """The tasks in which the class was taught, oldest first."""
    sites: dict[str, SiteOffset]
    """Each device's distance from the centre, by the device's id."""
    suspects: list[DeviceViews]
    """The batches further from the centre than chance, but for changes that devices agree on."""


def fit(groups: ClassGroups, vouched: Container[tuple[str, int]] = ()) -> ClassModel:
    """Fit the model to one class's groups.

    The centre is the mean of the closest majority of the class's devices. With fewer than
    `LEAST_VOTERS` devices, it is what the first task says, with every later batch that fits in.

    `vouched` has the devices and tasks that the operator has accepted. What such a device teaches
    that is like those is no suspect either.
    """
    layout = _ClassLayout(groups)
    centre, noise, batches = layout.centre, layout.noise, layout.batches
    taught = np.unique(groups.tasks).tolist()
    if noise is None:
        return ClassModel(
            centre, None, taught, {groups.devices[0]: SiteOffset(0, centre.views)}, []
        )

    def is_nearer(batch: DeviceViews, other: DeviceViews) -> bool:
        return noise.distance(batch.mean, other.mean) < noise.distance(batch.mean, centre)

    changes = layout.changes()
    apart = [batches[index] for index in layout.apart if index not in changes]
    changed = {(batches[index].device, *batches[index].tasks) for index in changes}
    suspects = apart[:]
    # Small batches may show together what none of them shows alone.
    for device, own in layout.accounts.items():
        if len(own.tasks) > 1 and noise.tells_apart(own.mean, centre):
            leaning = {b.tasks[0] for b in layout.by_device[device] if is_nearer(b, own)}
            if tasks := [t for t in own.tasks if t in leaning and (device, t) not in changed]:
                suspects.append(own._replace(tasks=tuple(tasks)))
    accepted = [batch for batch in apart if (batch.device, batch.tasks[0]) in vouched]
    for sure in accepted[:_MOST_COMPARED]:
        suspects = [b for b in suspects if b.device != sure.device or not is_nearer(b, sure)]
    suspects.sort(key=lambda batch: -batch.mean.views)
    sites = {
        device: SiteOffset(noise.distance(own.mean, centre), own.mean.views)
        for device, own in layout.accounts.items()
    }
    return ClassModel(centre, noise, taught, sites, suspects[:_MOST_COMPARED])


def believed_views(groups: ClassGroups) -> Floats:
    """Return the views [G] that each group counts for in the prototype and in the covariance.

    A group, and then all of a device's groups together, count for no more than their distance from
    the class bears out. So an honest device whose images are nothing like the others' is discounted
    too. Where no device can be outvoted, every claim stands.
    """
    if len(set(groups.devices)) < LEAST_VOTERS:
        return groups.views
    layout = _ClassLayout(groups)
    offsets = groups.means - layout.centre.vector
    for index, place in layout.changes().items():
        rows = layout.batch_of == index
        offsets[rows] = groups.means[rows] - place
    owners, squares = layout.owners, np.vecdot(offsets, offsets)
    # About the centre, so that it has the sites' usual offset in it as well as the noise.
    spread = noises.median(squares * groups.views, noises.votes(owners))
    if not spread:  # Most groups are equal, so there is no scale to judge the others by.
        return groups.views
    borne = borne_out(spread, squares)
    # A group that bears out less than a usual one fades, or it would still widen the covariance.
    fading = np.minimum(borne / noises.median(groups.views, noises.votes(owners)), 1)
    views = np.maximum(np.minimum(groups.views, borne) * fading, 1e-9)
    vectors, claims = noises.stacked(_means_by(owners, offsets, views))
    believed = np.minimum(claims, borne_out(spread, np.vecdot(vectors, vectors)))
    # The centre came from half of the devices. Once more, from all that it bears out.
    vectors -= (believed / believed.sum()) @ vectors
    believed = np.minimum(claims, borne_out(spread, np.vecdot(vectors, vectors)))
    return np.asarray(views * (believed / claims)[owners], np.float32)


class _ClassLayout:
    """A class's groups by batch and by device, and the centre that follows from those."""

    def __init__(self, groups: ClassGroups) -> None:
        keys = list(zip(groups.devices, groups.tasks.tolist(), strict=True))
        self.owners, self.batch_of = _numbered(groups.devices), _numbered(keys)
        self.noise = noise = noises.measure(groups.means, groups.views, self.owners, self.batch_of)
        means = _means_by(self.batch_of, groups.means, groups.views)
        self.batches = [
            DeviceViews(device, (task,), mean)
            for (device, task), mean in zip(dict.fromkeys(keys), means, strict=True)
        ]
        self.by_device: dict[str, list[DeviceViews]] = defaultdict(list)
        for batch in self.batches:
            self.by_device[batch.device].append(batch)
        self.accounts = {device: _account(own, noise) for device, own in self.by_device.items()}
        if noise and len(self.accounts) >= LEAST_VOTERS:
            self.centre = _majority([own.mean for own in self.accounts.values()], noise)
        else:
            self.centre = _account(self.batches, noise).mean
        apart = [
            n for n, mean in enumerate(means) if noise and noise.tells_apart(mean, self.centre)
        ]
        self.apart = sorted(apart, key=lambda n: -means[n].views)
        """The indices of the batches that are further from the centre than chance."""

    def changes(self) -> dict[int, Floats]:
        """Return the batches in `apart` that most devices agree with, and where they agree.

        Such a batch is change in the class, and counts in full. It takes at least two devices. Two
        batches agree if each is nearer to the other than to the centre.
        """
        voters = list(self.accounts)[:_MOST_COMPARED]
        needed = max(len(voters) // 2 + 1, 2)
        apart = [self.batches[index] for index in self.apart]
        by_voter: dict[str, list[Mean]] = defaultdict(list)
        for batch in apart:
            if batch.device in voters:
                by_voter[batch.device].append(batch.mean)
        if not self.noise or len(by_voter) < needed:
            return {}
        # So that no device can crowd the others out, each has its share of the comparisons.
        shares = [own[: _MOST_COMPARED // len(by_voter)] for own in by_voter.values()]
        means, witnesses = [batch.mean for batch in apart], list(chain.from_iterable(shares))
        between = self.noise.distances(means, witnesses)
        between[between >= self.noise.distances(means, [self.centre])] = np.inf
        between[between >= self.noise.distances([self.centre], witnesses)] = np.inf
        support, start = np.zeros_like(between), 0
        for own in shares:  # Each device supports a batch once, with the nearest of its own.
            nearest = start + between[:, start : start + len(own)].argmin(axis=1)
            pairs = np.arange(len(apart)), nearest
            support[pairs], start = np.isfinite(between[pairs]), start + len(own)
        supporters, places = support.sum(axis=1), support @ noises.stacked(witnesses)[0]
        agreed = np.flatnonzero(supporters >= needed)
        return {self.apart[row]: places[row] / supporters[row] for row in agreed}


def _account(batches: list[DeviceViews], noise: Noise | None) -> DeviceViews:
    """Merge batches into what they say of their class: the first task, and later ones that fit."""
    ordered = sorted(batches, key=lambda batch: batch.tasks)
    taken: list[int] = []
    mean: Mean | None = None
    for tasks, members in groupby(ordered, lambda batch: batch.tasks):
        fitting = [
            batch.mean
            for batch in members
            if not (mean and noise and noise.tells_apart(batch.mean, mean))
        ]
        if fitting:
            taken += tasks
            mean = mean_of([*fitting, mean] if mean else fitting)
    assert mean is not None
    return DeviceViews(batches[0].device, tuple(taken), mean)


def _majority(accounts: list[Mean], noise: Noise) -> Mean:
    """Return the mean of just over half of the devices: those that lie closest together.

    Each device has one vote in choosing them, however much it has taught.
    """
    accounts = accounts[:_MOST_COMPARED]
    between = noise.distances(accounts, accounts)
    np.fill_diagonal(between, -np.inf)
    nearest = np.argsort(between, axis=1, kind="stable")[:, : len(accounts) // 2 + 1]
    reach = np.take_along_axis(between, nearest[:, -1:], axis=1)
    most = LATITUDE * float(np.median([mean.views for mean in accounts]))
    chosen = (accounts[index] for index in nearest[reach.argmin()])
    return mean_of([Mean(mean.vector, min(mean.views, most)) for mean in chosen])


def _means_by(keys: Ints, means: Floats, views: Floats) -> list[Mean]:
    """Return the mean of each key's groups, from keys [G] from 0, means [G, D] and views [G]."""
    order = np.argsort(keys, kind="stable")
    found = []
    for rows in np.split(order, np.cumsum(np.bincount(keys))[:-1]):
        total = views[rows].sum()
        found.append(Mean((views[rows] / total) @ means[rows], float(total)))
    return found


def _numbered(keys: Iterable[Hashable]) -> Ints:
    """Number the keys from 0, in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])
