"""Putting frames into the record: each in a view, and in one of that view's parts."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fcil_edge.storage import additions, classes, entries, images, parts, vectors, views
from fcil_edge.storage.parts import ViewPart
from fcil_edge.storage.records import Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.storage.vectors import BySpace, Owner
from fcil_edge.teaching.view_finding import NewFrame, ViewFinder
from fcil_learning.views.assignment import KEPT_FRAMES

TRACED_FRAMES = 1000
"""The most frames of one view that are shared, and the most repeats whose hashes are kept.

Later ones still go into the view's parts, so a camera left on one scene holds a bounded amount.
Every private frame's hash is kept, or it would not stay private.
"""


def place(store: DeviceStore, frames: Sequence[NewFrame]) -> None:
    """Store frames that have the same spaces, and that the record does not have."""
    by_class: defaultdict[str, list[NewFrame]] = defaultdict(list)
    for new in frames:
        by_class[new.key].append(new)
    with store.transaction() as db:
        finder = ViewFinder(store, db)
        sharings = {key: classes.sharing_of(db, key) for key in by_class}
        is_open = {key: store.is_open_class(sharing) for key, sharing in sharings.items()}
        for key, own in by_class.items():
            finder.assign(key, own, is_open=is_open[key])
        finder.save()
        newly_spent = {new.view for new in frames if new.was_spent}
        views.set_spent(db, newly_spent)
        spent_views = finder.spent_views | newly_spent
        known_scenes = {new.scene for new in frames if new.scene != new.view or not new.begins_view}
        spent_scenes = views.spent_scenes(db, known_scenes)
        filler = _PartFiller(db)
        for new in frames:
            new.is_private |= sharings[new.key] == "private"
            is_in_spent_scene = new.scene in spent_scenes and not is_open[new.key]
            filler.add(new, is_spent=new.view in spent_views or is_in_spent_scene)
        filler.save()
        keys = {new.view: new.key for new in frames}
        for like, view in [*finder.alike, *((view, view) for view in newly_spent)]:
            scene = views.join_scenes(db, [like, view])
            parts.settle_use(db, "scene = ?", scene, is_open=is_open[keys[view]])


class _PartFiller:
    """The filler of views' parts.

    A view's frames have a part each until there are `KEPT_FRAMES`, and then join the nearest.

    No part has frames of two additions that are kept, so each of those can be taken out exactly.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._last_stored = self._last = parts.last_id(db)
        self._of_view: dict[int, dict[int, ViewPart]] = {}
        self._vectors: dict[int, BySpace] = {}
        self._changed: dict[int, ViewPart] = {}
        self._images: list[tuple[bytes, int, int | None, str | None, bool]] = []
        self._origins: dict[int, int | None] = {}

    @cached_property
    def _new_origin(self) -> int:
        return entries.new_origin(self._db)

    def add(self, new: NewFrame, *, is_spent: bool) -> None:
        own, known = self._parts_of(new), new.known
        use = Use.HELD
        if new.is_private:
            use = Use.PRIVATE
        elif is_spent or _traced(own, Use.HELD) >= TRACED_FRAMES:
            use = Use.LOCAL
        is_needed = new.is_private or known is not None or new.begins_subject
        is_traced = is_needed or _traced(own, use) < TRACED_FRAMES
        part = ViewPart(
            self._last + 1, new.key, use, new.addition, new.scene, new.view, 1, is_traced
        )
        self._vectors[part.id] = new.frame.vectors
        if known and known.part.group:
            part = part._replace(group=known.part.group, weight=known.part.weight)
        elif len(alike := _ungrouped(own, use)) >= KEPT_FRAMES:
            part = self._joined(part, [item for item in alike if item.addition == new.addition])
        self._last = max(self._last, part.id)
        own[part.id] = self._changed[part.id] = part
        if is_traced:
            # An image keeps its origin for good. A new one takes that of its view's held frames.
            origin = (known and known.origin) or self._origins.get(new.view) or self._new_origin
            is_spent_elsewhere = bool(known and known.is_spent)
            self._images.append(
                (new.frame.item.hash, part.id, origin, new.subject, is_spent_elsewhere)
            )

    def _parts_of(self, new: NewFrame) -> dict[int, ViewPart]:
        if new.view not in self._of_view:
            stored = [] if new.begins_view else parts.of_view(self._db, new.scene, new.view)
            self._of_view[new.view] = own = {part.id: part for part in stored}
            for held in _ungrouped(own, Use.HELD)[:1]:
                self._origins[new.view] = images.origin_in(self._db, held.id)
        return self._of_view[new.view]

    def _joined(self, part: ViewPart, others: list[ViewPart]) -> ViewPart:
        """Return the nearest of `others` that has the same spaces, with `part` added.

        If none has, return `part` itself.
        """
        unread = [item.id for item in (part, *others) if item.id not in self._vectors]
        self._vectors.update(vectors.read(self._db, Owner.PART, unread))
        own = self._vectors[part.id]
        others = [item for item in others if self._vectors[item.id].keys() == own.keys()]
        if not others:
            return part
        space = next(iter(own))
        means = np.array([self._vectors[item.id][space] for item in others])
        nearest = others[int(np.square(means - own[space]).sum(axis=1).argmin())]
        frames, earlier = nearest.frames + part.frames, self._vectors[nearest.id]
        self._vectors[nearest.id] = {
            space: mean + (own[space] - mean) * (part.frames / frames)
            for space, mean in earlier.items()
        }
        return nearest._replace(frames=frames, traced=nearest.traced + part.traced)

    def save(self) -> None:
        db = self._db
        self._join_expired()
        changed = self._changed.values()
        parts.add(db, (part for part in changed if part.id > self._last_stored))
        parts.update(db, (part for part in changed if part.id <= self._last_stored))
        vectors.save(db, Owner.PART, ((part.id, self._vectors[part.id]) for part in changed))
        images.add(db, self._images)

    def _join_expired(self) -> None:
        """Join the parts of additions that are no longer kept, which need not stay apart."""
        db, oldest = self._db, additions.oldest(self._db)
        crowded = (own for own in self._of_view.values() if len(own) > KEPT_FRAMES)
        for own in crowded:
            for use in Use.HELD, Use.PRIVATE, Use.LOCAL:
                expired = [part.id for part in _ungrouped(own, use) if part.addition < oldest]
                for extra in (own[n] for n in expired[KEPT_FRAMES:] if n not in self._changed):
                    joined = self._joined(extra, [own[n] for n in expired[:KEPT_FRAMES]])
                    if joined.id != extra.id:
                        own[joined.id] = self._changed[joined.id] = joined
                        images.move(db, extra.id, joined.id)
                        parts.delete(db, [extra.id])


def _ungrouped(own: dict[int, ViewPart], use: Use) -> list[ViewPart]:
    return [part for part in own.values() if part.use == use and part.group is None]


def _traced(own: dict[int, ViewPart], use: Use) -> int:
    return sum(part.traced for part in own.values() if part.use == use)
