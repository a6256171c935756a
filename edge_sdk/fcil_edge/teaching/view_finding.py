"""Giving each new frame its view and its scene. Only the record decides that."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fcil_edge.storage import images, views
from fcil_edge.storage.images import KnownImage
from fcil_edge.storage.store import DeviceStore
from fcil_edge.storage.views import ViewRow
from fcil_edge.teaching.frames import Frame
from fcil_learning.views.assignment import ClassViews, View, repeats, signatures_of
from fcil_proto.vectors import vector_name

SCENE_VIEWS = 256
"""The most views of a subject.

Later frames join its last view, so that it holds a bounded amount.
"""


@dataclass(slots=True)
class NewFrame:
    """A frame to put in the class `key`. `known` is what the store had of it, if anything."""

    frame: Frame
    key: str
    subject: str | None
    is_private: bool
    addition: int
    known: KnownImage | None = None
    was_spent: bool = False
    """Whether the frame, or a frame of its earlier scene, has been in a group."""
    guess: str | None = None
    """What the fleet's head took the frame for."""
    # Placing it sets the rest.
    view: int = 0
    scene: int = 0
    begins_view: bool = False
    begins_subject: bool = False
    is_counted: bool = False
    """Whether the frame's class has one more view for it.

    Only in an open class does a subject get more.
    """


def candidates(db: sqlite3.Connection, key: str, space: str, signatures: list[bytes]) -> list[View]:
    """Return the class's views that frames are compared with.

    Plain vectors need their `signatures`.
    """
    return (
        views.equal_to(db, key, signatures) if vector_name(space) else views.latest(db, key, space)
    )


class ViewFinder:
    """A finder of views for frames that have the same spaces, in the caller's transaction."""

    def __init__(self, store: DeviceStore, db: sqlite3.Connection) -> None:
        self._store, self._db = store, db
        self._next_view = views.next_id(db)
        self._unsaved: list[ViewRow] = []
        self._signed: set[tuple[int, str]] = set()
        self.spent_views: set[int] = set()
        self.alike: list[tuple[int, int]] = []
        """Pairs of views whose scenes are one, though only a second extractor shows it."""

    def assign(self, key: str, frames: Sequence[NewFrame], *, is_open: bool) -> None:
        """Give frames of one class their views and scenes.

        A new subject joins a view that its first frame looks like.
        """
        by_subject: defaultdict[str | None, list[NewFrame]] = defaultdict(list)
        for new in frames:
            by_subject[new.subject].append(new)
        for subject, own in by_subject.items():
            if subject is None:
                self._match(own, None, is_open)
                continue
            self.save()
            scene, _ = images.place_of_subject(self._db, key, subject)
            if scene is None:
                first, *own = own
                self._match([first], None, is_open)
                self.save()
                scene, first.begins_subject = first.scene, True
            if own:
                self._match(own, scene, is_open)
            self.save()
        for space in list(frames[0].frame.vectors)[1:]:
            self._sign_in(space, frames)

    def save(self) -> None:
        views.add(self._db, self._unsaved)
        self._unsaved = []

    def _match(self, frames: Sequence[NewFrame], scene: int | None, is_open: bool) -> None:
        """Match frames to views, or begin new ones.

        With `scene`, the frames are of its subject, and are compared only with its views.
        """
        db, key, space = self._db, frames[0].key, frames[0].frame.space
        signatures, radius = _signatures(frames, space), self._store.view_radius(space)
        if scene is None or vector_name(space):
            stored = candidates(db, key, space, signatures)
        else:
            stored = views.of_scene(db, scene, space)
        first_new = self._next_view
        known = ClassViews(stored, first_new, radius)
        numbers = known.assign(signatures)
        self._next_view = known.next_number
        if scene is not None and not is_open:
            numbers = self._within_limit(numbers, scene, first_new)
        scenes = self._scenes_of({number for number in numbers if number < first_new})
        short = views.short_signatures(db, key, space)
        for new, view, signature in zip(frames, numbers, signatures, strict=True):
            new.view, new.begins_view = view, view not in scenes
            new.scene = scenes.setdefault(view, scene or view)
            new.is_counted = new.begins_view and (is_open or scene is None)
            if new.begins_view:
                if short and repeats(signature, short, radius):
                    self.spent_views.add(view)
                self._add(new, space, signature)

    def _within_limit(self, numbers: list[int], scene: int, first_new: int) -> list[int]:
        stored = views.ids_in_scene(self._db, scene, SCENE_VIEWS)
        room = SCENE_VIEWS - len(stored)
        last = first_new + room - 1 if room else max(stored)
        return [number if number < first_new + room else last for number in numbers]

    def _scenes_of(self, ids: set[int]) -> dict[int, int]:
        rows = views.numbered(self._db, ids)
        self._signed.update((row.id, row.space) for row in rows)
        self.spent_views.update(row.id for row in rows if row.is_spent)
        return {row.id: row.scene or row.id for row in rows}

    def _add(self, new: NewFrame, space: str, signature: bytes) -> None:
        is_spent = new.view in self.spent_views
        guess = new.guess if new.begins_view else None
        self._unsaved.append(
            ViewRow(new.view, space, new.key, new.scene, is_spent, guess, signature)
        )
        self._signed.add((new.view, space))

    def _sign_in(self, space: str, frames: Sequence[NewFrame]) -> None:
        """Give the frames' views a signature in a second space.

        A group may be made in either space of an upgrade, so its scenes must differ in both.
        """
        firsts = {
            new.view: new for new in reversed(frames) if (new.view, space) not in self._signed
        }
        if not firsts:
            return
        unsigned = sorted(firsts.values(), key=lambda new: new.view)
        stored, signatures = (
            views.latest(self._db, frames[0].key, space),
            _signatures(unsigned, space),
        )
        known = ClassViews(stored, self._next_view, self._store.view_radius(space))
        numbers, begun = known.assign(signatures), dict[int, int]()
        for new, number, signature in zip(unsigned, numbers, signatures, strict=True):
            self._add(new, space, signature)
            like = number if number < self._next_view else begun.setdefault(number, new.view)
            if like != new.view and new.view == new.scene:
                self.alike.append((like, new.view))


def _signatures(frames: Sequence[NewFrame], space: str) -> list[bytes]:
    rows = np.array([new.frame.vectors[space] for new in frames])
    return signatures_of(rows, exact=bool(vector_name(space)))
