"""Comparing classes under the model: what to set aside, and which two names are one thing.

A batch that is further from its class's centre than chance is set aside in three cases:

- It lies at another class that two other devices have, and its own class has three devices.
- It lies at another class, only earlier tasks speak against it, and it either cannot be told
  from that class or is half of a swap: two classes of one device, each nearer to the other.
- It is further off than twice the length of any known view, as plain vectors can be.

Any other such batch is an unusual site or another thing, and is kept. The more that sites differ,
the more evidence a verdict takes.

Two classes that cannot be told apart get a suggested merge. With few views, that also takes similar
names. If one device alone uses the lesser name, and two others the greater, its groups are set
aside.

The numbers here were set on validation images by benchmarks/outliers.py.
"""

import difflib
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fcil_learning.outliers.class_model import LEAST_VOTERS, ClassModel, DeviceViews
from fcil_learning.outliers.noise import LATITUDE, SIGNIFICANT, Mean, Noise
from fcil_proto.names import name_key

_NEAR = 0.25
"""A batch looks like another class if its squared distance from that one is at most this share of
that from its own: half as far. For the two halves of a swap it is enough to be nearer."""
_CATCH_ALL_SHARE = 0.2
"""A class has no one meaning if this share of its devices each mean some other thing by it.

Nothing of such a catch-all class is set aside for lying at another class.
"""
_SAME = 0.04
"""Means show one thing if surely nearer, squared, than this share of a view's spread."""
_TYPO_LETTERS = 2
_PAGE = 512


class BatchKey(NamedTuple):
    """The groups of one class, device and task."""

    class_id: int
    device: str
    task: int


class Finding(NamedTuple):
    """Why a batch is set aside."""

    is_outvoted: bool
    """Whether other devices speak against the batch. If not, earlier tasks do."""
    looks_like: int | None
    """The id of the class that the batch lies at, or None if it is far beyond every class."""


class Findings(NamedTuple):
    set_aside: dict[BatchKey, Finding]
    merges: dict[int, int]
    """The suggested merges, by id: from a class to the better known one that it seems to be."""


def judge(
    classes: Mapping[int, ClassModel], names: Mapping[int, str], aside: Container[BatchKey] = ()
) -> Findings:
    """Find the batches to set aside, and the classes that seem to be one.

    `classes` and `names` are by class id. `aside` has what is set aside already.
    """
    noises = [model.noise for model in classes.values() if model.noise]
    if len(classes) < 2 or not noises:
        return Findings({}, {})
    return _AllClasses(classes, names, Noise(*np.median(noises, axis=0).tolist())).findings(aside)


class _AllClasses:
    """All classes, with the noise and the sites' offset that are usual among them."""

    def __init__(
        self, classes: Mapping[int, ClassModel], names: Mapping[int, str], usual: Noise
    ) -> None:
        self._ids = sorted(classes, key=names.__getitem__)
        self._classes, self._names, self._usual = classes, names, usual
        offsets = [
            np.median([site.distance for site in model.sites.values()]) / self._noise(key).spread
            for key, model in classes.items()
            if len(model.sites) >= LEAST_VOTERS
        ]
        self._site = max(float(np.median(offsets)), 0.0) if offsets else 0.0
        """What a site's camera and light add to a mean's error, as a share of a view's spread."""
        self._centres = {
            key: model.centre.at_site(self._site / (len(model.sites) // 2 + 1))
            for key, model in classes.items()
        }
        longest = max(float(np.vecdot(c.vector, c.vector)) for c in self._centres.values())
        self._reach = LATITUDE * (longest + usual.spread)
        """The squared distance that no two views of known classes exceed, as a rule."""

    def findings(self, aside: Container[BatchKey]) -> Findings:
        found = list(self._accusations(aside))
        accused: dict[tuple[int, int | None], set[str]] = defaultdict(set)
        for key, batch, finding in found:
            accused[key, finding.looks_like].add(batch.device)
        set_aside: dict[BatchKey, Finding] = {}
        for key, batch, finding in found:
            alike = accused[key, finding.looks_like] | accused[key, None]
            if finding.looks_like is None or self._strays(key, alike, batch) < _CATCH_ALL_SHARE:
                set_aside |= {BatchKey(key, batch.device, task): finding for task in batch.tasks}
        merges = dict(self._merges(set_aside))
        for lesser, greater in merges.items():
            model, (device, *others) = self._classes[lesser], self._classes[lesser].sites
            if not others and self._is_attested(greater, device):
                keys = (BatchKey(lesser, device, task) for task in model.tasks)
                set_aside |= dict.fromkeys(keys, Finding(True, greater))
        return Findings(set_aside, merges)

    def _noise(self, key: int) -> Noise:
        own = self._classes[key].noise or self._usual
        return Noise(own.spread, self._usual.chance)

    def _nearest(self, means: list[tuple[int, Mean]]) -> Iterator[int]:
        """Yield the nearest other class for each mean, which is given with its own class."""
        column = {key: index for index, key in enumerate(self._ids)}
        centres = [self._classes[key].centre for key in self._ids]
        for start in range(0, len(means), _PAGE):
            own, page = zip(*means[start : start + _PAGE], strict=True)
            apart = self._usual.distances(page, centres)
            apart[np.arange(len(own)), [column[key] for key in own]] = np.inf
            yield from (self._ids[index] for index in apart.argmin(axis=1))

    def _accusations(
        self, aside: Container[BatchKey]
    ) -> Iterator[tuple[int, DeviceViews, Finding]]:
        """Yield the batches that something speaks against, each with its class and the finding."""
        suspects = [(key, batch) for key in self._ids for batch in self._classes[key].suspects]
        nearest = self._nearest([(key, batch.mean) for key, batch in suspects])
        alike = []
        for (key, batch), rival in zip(suspects, nearest, strict=True):
            model = self._classes[key]
            if self._noise(key).distance(batch.mean, model.centre) > self._reach:
                if len(model.sites) >= LEAST_VOTERS or min(batch.tasks) > model.tasks[0]:
                    yield key, batch, Finding(False, None)
            elif self._looks_like(key, batch, rival, near=1):
                alike.append((key, batch, rival))
        pairs = {(batch.device, key, rival) for key, batch, rival in alike}
        for key, batch, rival in alike:
            model, other = self._classes[key], self._classes[rival]
            # One half of a swap stays aside when the other has been dropped or corrected.
            is_swap = (batch.device, rival, key) in pairs
            is_swap |= BatchKey(key, batch.device, batch.tasks[0]) in aside
            if not (is_swap or self._looks_like(key, batch, rival, near=_NEAR)):
                continue
            if len(model.sites) >= LEAST_VOTERS and self._is_attested(rival, batch.device):
                yield key, batch, Finding(True, rival)
            # Earlier tasks are weaker witnesses than other devices, since things do change.
            elif min(batch.tasks) > max(model.tasks[0], other.tasks[0]) and (
                is_swap or not self._noise(rival).tells_apart(batch.mean, other.centre)
            ):
                yield key, batch, Finding(False, rival)

    def _looks_like(self, key: int, batch: DeviceViews, rival_key: int, *, near: float) -> bool:
        """Return whether a batch is near the rival class, and not by chance.

        An unusual site or a new thing is far from both classes.
        """
        own, rival, noise = self._centres[key], self._centres[rival_key], self._noise(key)
        mean = batch.mean.at_site(self._site)
        to_rival = self._noise(rival_key).distance(mean, rival)
        if to_rival > near * noise.distance(mean, own):
            return False
        axis = rival.vector - own.vector
        along = float((mean.vector - own.vector) @ axis) - noise.spread / own.views
        variance = noise.chance * noise.spread * (1 / mean.views + 1 / own.views)
        return along > SIGNIFICANT * math.sqrt(variance * float(axis @ axis))

    def _is_attested(self, key: int, device: str) -> bool:
        """Return whether two devices other than `device` have the class."""
        sites = self._classes[key].sites
        return len(sites) - (device in sites) >= 2

    def _strays(self, key: int, accused: set[str], batch: DeviceViews | None = None) -> float:
        """Return the share of a class's devices that are unusually far off, yet not accused.

        Such a device is much further from the centre than sites are. An offset that is slight
        beside that of `batch` does not count.
        """
        model, noise = self._classes[key], self._noise(key)
        slight = _NEAR**2 * noise.distance(batch.mean, model.centre) if batch else 0.0
        usual = max((LATITUDE * self._site + _SAME) * noise.spread, slight)
        strays = sum(
            site.distance > usual + noise.leeway(site.views, model.centre.views)
            for device, site in model.sites.items()
            if device not in accused
        )
        return strays / len(model.sites)

    def _merges(self, set_aside: Iterable[BatchKey]) -> Iterator[tuple[int, int]]:
        """Yield pairs of classes that cannot be told apart, the less known one first."""
        accused: dict[int, set[str]] = defaultdict(set)
        for key, device, _ in set_aside:
            accused[key].add(device)
        centres = [(key, self._centres[key]) for key in self._ids]
        for (key, centre), rival_key in zip(centres, self._nearest(centres), strict=True):
            rival, noise = self._centres[rival_key], self._noise(rival_key)
            apart, leeway = noise.distance(centre, rival), noise.leeway(centre.views, rival.views)
            if apart > leeway:
                continue
            is_sure = max(apart, 0) + leeway < _SAME * noise.spread
            # The centre of a class that most devices stray from is a mixture.
            if (is_sure or _are_similar(self._names[key], self._names[rival_key])) and all(
                2 * self._strays(each, accused[each]) < 1 for each in (key, rival_key)
            ):
                lesser, greater = sorted((key, rival_key), key=self._standing)
                yield lesser, greater

    def _standing(self, key: int) -> tuple[int, float, int]:
        model = self._classes[key]
        return len(model.sites), model.centre.views, -key


def _are_similar(first: str, second: str) -> bool:
    """Return whether two names differ as by a typing mistake. Names in a numbered series do not."""
    first, second = name_key(first), name_key(second)
    if re.findall(r"\d+", first) != re.findall(r"\d+", second):
        return False
    common = difflib.SequenceMatcher(None, first, second).get_matching_blocks()
    return len(first) + len(second) - 2 * sum(block.size for block in common) <= _TYPO_LETTERS
