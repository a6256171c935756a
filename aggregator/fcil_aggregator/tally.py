"""The ledger's statistics, kept up to date by reading only the classes that have changed."""

import zlib
from dataclasses import dataclass

import numpy as np
import sqlalchemy as sa

from fcil_aggregator.methods import defence
from fcil_aggregator.methods.base import GroupSample, Statistics
from fcil_aggregator.store import ledger, maps
from fcil_proto.arrays import Floats
from fcil_proto.messages import ExtractorFile, Translation

_SAMPLE_GROUPS = 8192
"""About this many group means stay in memory, shared evenly among the classes."""
_CLASS_SAMPLE = (8, 128)
_CLASS_SCATTER_GROUPS = 1024
_BATCH_GROUPS = 4096


@dataclass
class Summary:
    """One class. `groups` and `sizes` are its groups in a fixed shuffle, so any start is fair."""

    mean: Floats
    samples: float
    devices: int
    spread: float
    groups: Floats
    sizes: Floats
    trust: float = 1.0
    """How much the class counts in the scatter."""
    doubt: float = 0.0

    def residuals(self) -> Floats:
        scales: Floats = np.sqrt(self.trust * self.sizes)
        return (self.groups - self.mean) * scales[:, None]


def summarise(means: Floats, sizes: Floats, devices: list[str], *, defend: bool) -> Summary:
    """means [G, D] and sizes [G], with the device that sent each. Their order does not matter."""
    order = np.lexsort([sizes, np.array([zlib.crc32(row) for row in means])])
    means, sizes = means[order], sizes[order]
    owners = defence.numbered([devices[row] for row in order])
    if defend:
        sizes = defence.trusted_sizes(means, sizes, owners)
        means, sizes = means[sizes > 0], sizes[sizes > 0]
    mean = (sizes / sizes.sum()) @ means
    distances = np.vecdot(means - mean, means - mean) * sizes
    spread = float(distances.sum()) / max(len(sizes) - 1, 1)
    kept = slice(_CLASS_SCATTER_GROUPS if len(sizes) > 1 else 0)
    return Summary(
        mean, float(sizes.sum()), int(owners.max()) + 1, spread, means[kept], sizes[kept]
    )


class Tally:
    def __init__(self, epoch: int, file: ExtractorFile, *, scatter: bool, defend: bool) -> None:
        self.epoch, self._file = epoch, file
        self._wants_scatter, self._defend = scatter, defend
        self._before = 0
        self._classes: dict[int, Summary] = {}
        self._scatter = np.zeros((file.dim, file.dim) if scatter else (0, 0))
        self._freedom = 0.0
        self._carriers: dict[str, tuple[Translation, float]] = {}

    def advance(self, db: sa.Connection, since: int, before: int) -> Statistics:
        """Take in every task up to `before`. Those from `since` on count as fresh."""
        batch: list[tuple[Summary, Summary | None]] = []
        names = ledger.class_names(db)
        keep = int(np.clip(_SAMPLE_GROUPS // max(len(names), 1), *_CLASS_SAMPLE))
        for class_id in sorted(
            ledger.changed_classes(db, self._before, before), key=names.__getitem__
        ):
            entries = ledger.class_entries(db, class_id, before)
            old = None
            if (last := self._classes.get(class_id)) and self._wants_scatter:
                old = self._summarise(db, [e for e in entries if e.task < self._before])
                old.trust = last.trust
            self._classes[class_id] = self._summarise(db, entries)
            batch.append((self._classes[class_id], old))
            if sum(len(new.sizes) for new, _ in batch) >= _BATCH_GROUPS:
                self._absorb(batch, keep)
        self._absorb(batch, keep)
        self._before = before
        # By name, so that nothing depends on which device was first.
        ids = sorted(self._classes, key=names.__getitem__)
        classes = [self._classes[class_id] for class_id in ids]
        for item in classes:
            _trim(item, keep)
        sampled = [(row, item) for row, item in enumerate(classes) if item.trust == 1]
        none = np.zeros((0, self._file.dim), np.float32)
        return Statistics(
            ids,
            [names[class_id] for class_id in ids],
            np.vstack([none, *(item.mean for item in classes)]),
            np.array([item.samples for item in classes], np.float32),
            np.array([item.doubt for item in classes], np.float32),
            self._scatter,
            self._freedom,
            GroupSample(
                np.vstack([none, *(item.groups for _, item in sampled)]),
                np.concatenate([none[:, 0], *(item.sizes for _, item in sampled)]),
                np.array([row for row, item in sampled for _ in item.sizes], int),
            ),
            ledger.share_since(db, since, before),
        )

    def _summarise(self, db: sa.Connection, entries: list[ledger.Entry]) -> Summary:
        means, doubts = zip(*(self._in_space(db, entry) for entry in entries), strict=True)
        sizes = np.array([size for entry in entries for size in entry.groups.counts], np.float32)
        devices = [entry.device for entry in entries for _ in entry.groups.counts]
        summary = summarise(np.vstack(means), sizes, devices, defend=self._defend)
        summary.doubt = float(np.average(doubts, weights=[sum(e.groups.counts) for e in entries]))
        return summary

    def _in_space(self, db: sa.Connection, entry: ledger.Entry) -> tuple[Floats, float]:
        """The means in the fleet's feature space, and the doubt of any map that took them there."""
        space = self._file.space
        if entry.space == space:
            return entry.groups.means.values(), 0
        if entry.paired_space == space and entry.groups.paired:
            return entry.groups.paired.values(), 0
        if entry.space not in self._carriers:
            way = db, entry.space, space
            self._carriers[entry.space] = maps.route(*way), maps.doubt(*way)
        translation, doubt = self._carriers[entry.space]
        return translation.apply(entry.groups.means.values()), doubt

    def _absorb(self, batch: list[tuple[Summary, Summary | None]], keep: int) -> None:
        """Put a batch of classes into the scatter in place of their older selves."""
        if self._wants_scatter and batch:
            if self._defend:
                self._weigh([new for new, _ in batch])
            for sign, items in (1, [new for new, _ in batch]), (-1, [o for _, o in batch if o]):
                if items:
                    residuals = np.vstack([item.residuals() for item in items])
                    self._scatter += sign * (residuals.T @ residuals)
                    self._freedom += sign * sum(max(len(item.sizes) - 1, 0) for item in items)
        for new, _ in batch:
            _trim(new, keep)
        batch.clear()

    def _weigh(self, fresh: list[Summary]) -> None:
        """A class's only owner cannot be checked, but a wild spread does not reach the others."""
        spreads = np.array([(c.spread, c.devices) for c in self._classes.values() if c.spread > 0])
        if len(spreads):
            usual = defence.median(*spreads.T)
            for item in fresh:
                item.trust = min(1.0, 3 * usual / max(item.spread, 1e-30)) ** 2


def _trim(item: Summary, keep: int) -> None:
    if len(item.sizes) > keep:
        item.groups, item.sizes = item.groups[:keep].copy(), item.sizes[:keep]
