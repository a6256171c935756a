"""Keeping the device's own head in step with its store."""

import contextlib
import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby

import numpy as np

from fcil_edge.storage import classes, groups
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import own_rows
from fcil_edge.teaching.view_finding import NewFrame
from fcil_learning.heads.scaling import Scaling
from fcil_learning.predicting.classifier import Classifier
from fcil_learning.predicting.own_head import OwnHead
from fcil_learning.predicting.taught import Taught
from fcil_proto.arrays import Floats
from fcil_proto.head import Head, transform
from fcil_proto.names import name_key
from fcil_proto.vectors import is_standardised


@dataclass(frozen=True)
class _Solved:
    store: DeviceStore
    space: str
    head: OwnHead
    spelling: dict[str, str]
    """The fleet's head's name for each key. The head may be older than a rename."""

    @cached_property
    def classifier(self) -> Classifier:
        return at_this_site(self.store, self.head.classifier)


def at_this_site(store: DeviceStore, head: Classifier) -> Classifier:
    """With the scale of the device's extractor, and any calibration, for telling unknown images."""
    fleet, space = store.fleet, store.fleet.space or ""
    scale = fleet.scales.get(space, math.inf) if head.transform == "sqrt-l2" else math.inf
    spread = replace(head.spread, scale=scale, calibration=fleet.calibrations.get(space))
    return replace(head, spread=spread)


class LiveClassifier:
    """It is solved at first use, so a device that only learns never pays for it."""

    def __init__(self, store: DeviceStore) -> None:
        self._store = store
        self._solved: _Solved | None = None

    def current(self) -> tuple[str, Classifier]:
        """The device's feature space, and its own head, which may have no classes."""
        solved = self._solved
        if solved is None and not self._store.is_open:
            # A device that was closed, or was inherited by a fork, can still predict.
            with contextlib.closing(DeviceStore(self._store.folder, read_only=True)) as reader:
                copy = LiveClassifier(reader)
                copy.current()
                solved = self._solved = copy._solved
        if solved is None:
            with self._store.transaction() as db:
                solved = self._solved = self._solved or self._solve(db)
        return solved.space, solved.classifier

    def invalidate(self) -> None:
        self._solved = None

    def invalidate_on_commit(self) -> None:
        """Call this in any transaction that changes what the head is solved from."""
        with self._store.changing_predictions():
            self._store.after_commit(self.invalidate)

    def add_on_commit(self, frames: Sequence[NewFrame]) -> None:
        """As `invalidate_on_commit`, for a transaction that only adds these frames."""
        with self._store.changing_predictions() as db:
            solved = self._solved
            any_blocked = any(self._store.is_blocked(new.key) for new in frames)
            if solved is None or solved.space != frames[0].frame.space or any_blocked:
                self._store.after_commit(self.invalidate)
                return
            by_class: defaultdict[str, list[tuple[Floats, bool]]] = defaultdict(list)
            for new in frames:
                by_class[new.key].append((new.frame.vector, new.is_counted))
            taught = []
            for key, own in by_class.items():
                rows, counts = (np.array(part, np.float32) for part in zip(*own, strict=True))
                name = self._store.current_name(classes.name_of(db, key))
                name = solved.spelling.get(name_key(name), name)
                rows = transform(rows, self._store.fleet.transform)
                shares = np.full_like(counts, counts.mean())
                taught.append(Taught(name, rows, shares, np.ones_like(counts)))
            head = solved.head.plus(taught)
            grown = None if head.needs_solving else replace(solved, head=head)
            self._store.after_commit(lambda: setattr(self, "_solved", grown))

    def _solve(self, db: sqlite3.Connection) -> _Solved:
        store = self._store
        space, fleet = store.fleet.space or "", self._fleet_head(db)
        names = fleet.names if fleet else []
        spelling = {store.current_key(name): name for name in names}
        taught = partial(own_rows.taught, store, db, spelling)
        kind, scaling = store.fleet.transform, Scaling.of(fleet)
        if fleet is None and is_standardised(space, kind):
            first_pages = (next(own) for _, own in groupby(taught(), lambda page: page.name))
            scaling = Scaling.measure((page.means, page.views.clip(1)) for page in first_pages)
        return _Solved(store, space, OwnHead.solve(kind, fleet, taught, scaling), spelling)

    def _fleet_head(self, db: sqlite3.Connection) -> Head | None:
        """Without the classes that only this device taught, if it has taken all of that back."""
        store, head = self._store, self._store.usable_head
        if head is None:
            return None
        gone: Counter[str] = Counter()
        for key, views in groups.views_taken_back(db).items():
            gone[store.current_key(key)] += views
        kept = {
            entry.id: entry.name
            for entry in head.classes
            if entry.views > gone[store.current_key(entry.name)]
        }
        if len(kept) == len(head.classes):
            return head
        return head.with_classes(kept) if kept else None
