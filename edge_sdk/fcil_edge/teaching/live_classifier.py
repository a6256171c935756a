"""Keeping the device's own head in step with its store."""

import contextlib
import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fcil_edge.storage import classes, counts, groups, parts
from fcil_edge.storage.counts import Count, Counted
from fcil_edge.storage.parts import ViewPart
from fcil_edge.storage.queries import scalar
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import own_rows
from fcil_edge.teaching.view_finding import NewFrame
from fcil_learning.heads.scaling import Scaling
from fcil_learning.predicting.classifier import Classifier
from fcil_learning.predicting.own_head import OwnHead
from fcil_learning.predicting.taught import TaughtRows
from fcil_proto.arrays import Floats
from fcil_proto.head import Head, transform
from fcil_proto.names import name_key
from fcil_proto.vectors import is_standardised

_MOST_CAUGHT_UP = 1024
"""A reader that is more parts behind than this solves its head again, which bounds its memory."""


class _Added(NamedTuple):
    """New rows [N, D] of a class, the frames [N] in each, and the views that they have added."""

    key: str
    rows: Floats
    frames: Floats
    views: int


class _ReadSoFar(NamedTuple):
    """How long the record was, and how many views each class had, when it was last read."""

    last_part: int
    views: defaultdict[str, Count]

    @classmethod
    def now(cls, db: sqlite3.Connection) -> "_ReadSoFar":
        return cls(parts.last_id(db), counts.by_class(db, Counted.VIEWS, 0))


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
    """Return the head with the extractor's scale and any calibration, to tell unknown images."""
    fleet, space = store.fleet, store.fleet.space or ""
    scale = fleet.scales.get(space, math.inf) if head.transform == "sqrt-l2" else math.inf
    spread = replace(head.spread, scale=scale, calibration=fleet.calibrations.get(space))
    return replace(head, spread=spread)


class LiveClassifier:
    """The device's own head. It is solved at first use, so a device that only learns never pays."""

    def __init__(self, store: DeviceStore) -> None:
        self._store = store
        self._solved: _Solved | None = None
        self._read = _ReadSoFar(0, defaultdict(Count))

    def current(self) -> tuple[str, Classifier]:
        """Return the device's feature space, and its own head, which may have no classes."""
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

    def add_on_commit(self, frames: Sequence[NewFrame], last_part: int) -> None:
        """Update the head at the commit of a transaction that only added frames after `last_part`.

        Such a transaction calls this in place of `invalidate_on_commit`.
        """
        store, solved = self._store, self._solved
        with store.transaction() as db:
            space = frames[0].frame.space
            in_new_parts = scalar(db, "SELECT sum(frames) FROM parts WHERE id > ?", last_part)
            # `catch_up` finds no frame that was averaged into an earlier part, or of another space.
            if in_new_parts != len(frames) or space != store.fleet.space:
                store.mark_predictions_changed()
            if solved is None or solved.space != space:
                store.after_commit(self.invalidate)
                return
            by_class: defaultdict[str, list[NewFrame]] = defaultdict(list)
            for new in frames:
                by_class[new.key].append(new)
            added = [
                _Added(
                    key,
                    transform(np.array([new.frame.vector for new in own]), store.fleet.transform),
                    np.ones(len(own), np.float32),
                    sum(new.is_counted for new in own),
                )
                for key, own in by_class.items()
            ]
            grown = self._grown(db, solved, added)
            store.after_commit(lambda: setattr(self, "_solved", grown))

    def catch_up(self) -> None:
        """Take in the parts that `learn` has added since, in another process than the owner's."""
        solved = self._solved
        with self._store.transaction() as db:
            if solved and parts.last_id(db) != self._read.last_part:
                now = _ReadSoFar.now(db)
                added = self._added_between(db, self._read, now)
                self._solved = None if added is None else self._grown(db, solved, added)
                self._read = now

    def _added_between(
        self, db: sqlite3.Connection, earlier: _ReadSoFar, now: _ReadSoFar
    ) -> list[_Added] | None:
        """Return what was added between two readings, or None if the head is to be solved again."""
        if now.last_part - earlier.last_part > _MOST_CAUGHT_UP:
            return None
        by_class: defaultdict[str, list[ViewPart]] = defaultdict(list)
        for part in parts.where(db, "id > ?", earlier.last_part):
            by_class[part.key or ""].append(part)
        added = []
        for key, own in by_class.items():
            if (rows := own_rows.later_rows(self._store, db, own)) is None:
                return None
            after, before = now.views[key], earlier.views[key]
            is_open = self._store.is_open_class(classes.sharing_of(db, key))
            views = after.views - before.views if is_open else after.scenes - before.scenes
            frames = np.array([part.frames for part in own], np.float32)
            added.append(_Added(key, rows, frames, max(views, 0)))
        return added

    def _grown(
        self, db: sqlite3.Connection, solved: _Solved, added: list[_Added]
    ) -> _Solved | None:
        """Return the head with `added` taken in, or None if it is to be solved again."""
        if any(self._store.is_blocked(own.key) for own in added):
            return None
        taught = []
        for key, rows, frames, views in added:
            name = self._store.current_name(classes.name_of(db, key))
            name = solved.spelling.get(name_key(name), name)
            taught.append(TaughtRows(name, rows, frames * (views / frames.sum()), frames))
        head = solved.head.plus(taught)
        return None if head.needs_solving else replace(solved, head=head)

    def _solve(self, db: sqlite3.Connection) -> _Solved:
        store, self._read = self._store, _ReadSoFar.now(db)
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
        """Return the fleet's head, less classes that only this device taught and has taken back."""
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
