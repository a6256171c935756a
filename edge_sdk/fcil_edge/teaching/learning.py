"""One call of `learn`: each image counts once, and a bad one does not stop the others."""

import enum
import sqlite3
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fcil_edge.storage import additions, classes, counts, images, parts, views
from fcil_edge.storage.counts import Counted
from fcil_edge.storage.images import KnownImage
from fcil_edge.storage.records import Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import moving, placement, removal, spaces, wanted
from fcil_edge.teaching.frames import FeatureFrames, Frame, FrameSource, Item, in_batches
from fcil_edge.teaching.live_classifier import LiveClassifier
from fcil_edge.teaching.results import Doubt, Learned, LearnError
from fcil_edge.teaching.view_finding import NewFrame
from fcil_learning.predicting.classifier import Classifier
from fcil_proto.head import Head
from fcil_proto.names import name_key

_SHARE_FRAMES = 4096
_SHARE_SECONDS = 10.0
"""The seconds after which a stream's frames may be shared, even if under `_SHARE_FRAMES`."""


class _ViewKind(enum.Enum):
    NEW = enum.auto()
    DUPLICATE = enum.auto()
    MOVED = enum.auto()
    """An image that is now private, now has a subject, or now has features in a new space."""
    PAIRED = enum.auto()
    """An image in a group, which has features in a space that its pool lacks."""
    OTHER_CLASS = enum.auto()
    NOT_PRIVATE = enum.auto()


_NEED_FEATURES = _ViewKind.NEW, _ViewKind.MOVED, _ViewKind.PAIRED


class LearnOptions(NamedTuple):
    subject: str | None
    private: bool
    addition: int | None


class LearnCall:
    """One call of `learn`.

    `release` is called whenever what has been stored so far may be grouped and shared.
    """

    def __init__(
        self,
        store: DeviceStore,
        classifier: LiveClassifier,
        release: Callable[[], None],
        options: LearnOptions,
    ) -> None:
        self._store, self._classifier, self._release = store, classifier, release
        self._subject, self._private = options.subject, options.private
        self._result = Learned(addition=options.addition)
        self._unreleased, self._released_at = 0, time.monotonic()
        self._clashes: list[tuple[Item, str | None]] = []
        """The items that were learned before, each with the other class that it had."""
        self._last_refused: int | None = None
        """The position of the last item that failed, so that a video file fails only once."""
        with store.transaction() as db:
            self._earlier_classes = counts.by_class(db, Counted.VIEWS, 0).keys()

    def run(self, source: FrameSource) -> Learned:
        """Learn the source's images. Raises LearnError at the end, if any could not be learned."""

        def store(batch: list[Frame]) -> None:
            self._store_batch(batch)
            self._unreleased += len(batch)
            is_late = source.is_stream and time.monotonic() - self._released_at > _SHARE_SECONDS
            if self._unreleased >= _SHARE_FRAMES or is_late:
                self._unreleased, self._released_at = 0, time.monotonic()
                self._release()

        frames = source.frames(self._is_wanted, self._result.failed)
        try:
            in_batches(frames, store, is_stream=source.is_stream)
        finally:
            self._release()
        self._result.doubted = list(dict.fromkeys(self._result.doubted))  # A video's are equal.
        self._result.failed += _clash_messages(self._clashes, source)
        if self._result.failed:
            raise LearnError(self._result)
        return self._result

    def _is_wanted(self, item: Item) -> bool:
        with self._store.transaction() as db:
            known = images.find(db, [item.hash]).get(item.hash)
            verdict = self._judge(db, known, item.name)
        if verdict not in _NEED_FEATURES:
            self._report(item, verdict, known and known.key)
        return verdict in _NEED_FEATURES

    def _is_one_class(self, name: str, other: str) -> bool:
        """Return whether two labels name one class, under the fleet's names too.

        The image then keeps the label that it has.
        """
        return self._store.current_key(name) == self._store.current_key(other)

    def _judge(self, db: sqlite3.Connection, known: KnownImage | None, name: str) -> _ViewKind:
        if known is None or known.key is None:
            return _ViewKind.NEW
        part, is_same = known.part, self._is_one_class(known.key, name)
        if known.is_awaited or (part.group and part.use != Use.GROUPED and not is_same):
            return _ViewKind.NEW  # Naming it counts towards bringing its group back.
        has = set() if known.is_untraced else spaces.of_image(db, known)
        if has and part.pool is None and has.isdisjoint(spaces.usable(self._store.fleet)):
            return _ViewKind.NEW  # It was learned with an extractor that is not the fleet's.
        if not is_same:
            return _ViewKind.OTHER_CLASS
        if self._private and part.use != Use.PRIVATE:
            return _ViewKind.NOT_PRIVATE if part.use == Use.GROUPED else _ViewKind.MOVED
        if part.use == Use.HELD and self._subject not in (None, known.subject):
            return _ViewKind.MOVED
        if not known.is_untraced and spaces.wanted_spaces(self._store.fleet) - has:
            return _ViewKind.MOVED if part.pool is None else _ViewKind.PAIRED
        return _ViewKind.DUPLICATE

    def _report(self, item: Item, verdict: _ViewKind, earlier_key: str | None) -> None:
        if verdict is _ViewKind.NEW:
            self._result.learned += 1
        elif verdict not in (_ViewKind.OTHER_CLASS, _ViewKind.NOT_PRIVATE):
            self._result.duplicates += 1
        elif item.position != self._last_refused:
            self._last_refused = item.position
            self._refuse(item, verdict, earlier_key)

    def _refuse(self, item: Item, verdict: _ViewKind, earlier_key: str | None) -> None:
        if verdict is _ViewKind.OTHER_CLASS:
            self._clashes.append((item, earlier_key))
        else:
            self._result.failed.append(
                f"{item.description} has been shared already, so it cannot be private. To withdraw "
                "it, use `unlearn`."
            )

    def _store_batch(self, batch: list[Frame]) -> None:
        store = self._store
        store.keep_reserve()
        reports: list[tuple[Item, _ViewKind, str | None]] = []
        placed: list[NewFrame] = []
        fresh: list[NewFrame] = []
        paired: list[tuple[KnownImage, Frame]] = []
        with store.transaction() as db:
            found = images.find(db, (frame.item.hash for frame in batch))
            seen: dict[bytes, str] = {}
            for frame in batch:
                item = frame.item
                known, earlier = found.get(item.hash), seen.get(item.hash)
                if earlier is None:
                    verdict, earlier = self._judge(db, known, item.name), known and known.key
                elif self._is_one_class(earlier, item.name):
                    verdict = _ViewKind.DUPLICATE
                else:
                    verdict = _ViewKind.OTHER_CLASS
                reports.append((item, verdict, earlier))
                if verdict in _NEED_FEATURES:
                    seen[item.hash] = name_key(item.name)
                if verdict is _ViewKind.PAIRED and known:
                    paired.append((known, frame))
                elif verdict in _NEED_FEATURES:
                    placed.append(self._new_frame(frame, known))
                    if verdict is _ViewKind.NEW:
                        fresh.append(placed[-1])
            addition = self._give_addition(db, placed)
            if paired:
                spaces.pair(store, paired)
                self._classifier.invalidate_on_commit()
            doubts = self._doubts(fresh)
            put_in_classes(store, self._classifier, placed)
        # Only now, since a batch that could not be written has not been learned.
        for report in reports:
            self._report(*report)
        self._result.addition = addition
        self._result.doubted += doubts
        self._result.similar += sum(not new.is_counted for new in fresh)

    def _new_frame(self, frame: Frame, known: KnownImage | None) -> NewFrame:
        new = again(frame, known)
        if known and known.key and self._is_one_class(known.key, new.key):
            new.key = known.key
        new.subject = self._subject or new.subject or frame.item.subject
        new.is_private |= self._private
        return new

    def _give_addition(self, db: sqlite3.Connection, frames: list[NewFrame]) -> int | None:
        """Give the new frames the call's addition, and return its number.

        An image that the device has already stays in the addition that first brought it.
        """
        addition = self._result.addition
        for new in frames:
            if new.known is None or new.known.key is None:
                new.addition = addition = addition or additions.add(db, time.time())
        return addition

    @cached_property
    def _own_head(self) -> tuple[str, Classifier]:
        """The device's own head, taken once so that a long call does not keep solving it."""
        return self._classifier.current()

    def _doubts(self, frames: list[NewFrame]) -> list[Doubt]:
        """Return the labels that the fleet's head doubts or, if there is none, the device's own."""
        store, keys = self._store, {new.key for new in frames}
        if head := store.usable_head:
            if not _has_any_class(store, head, keys):
                return []
            space, classifier = head.space, Classifier.of(head)
        elif not keys.isdisjoint(self._earlier_classes):
            space, classifier = self._own_head
        else:
            return []
        judged = [new for new in frames if new.frame.space == space]
        if not judged:
            return []
        rows = np.array([new.frame.vector for new in judged])
        others = classifier.doubted(rows, [store.current_name(new.key) for new in judged])
        return [
            Doubt(new.frame.item.position, new.frame.item.name, other)
            for new, other in zip(judged, others, strict=True)
            if other
        ]


def _clash_messages(clashes: list[tuple[Item, str | None]], source: FrameSource) -> list[str]:
    """Give a message for each image, or one for all rows, since coarse rows are often equal."""
    if clashes and isinstance(source, FeatureFrames):
        item, key = clashes[0]
        return [
            f"Equal rows count once, and have one class. {len(clashes):,} of these equal a row of "
            f"another class, such as row {item.position}, which was learned before as {key!r}. If "
            "that label was wrong, use `correct_features`. Otherwise the columns cannot tell these "
            "classes apart."
        ]
    return [
        f"{item.description} was learned before as {key!r}, and an image has one class. To change "
        "it, use `correct`."
        for item, key in clashes
    ]


def again(frame: Frame, known: KnownImage | None) -> NewFrame:
    """Return a frame for its item's class, with all else that the record has of it."""
    key = name_key(frame.item.name)
    if known is None:
        return NewFrame(frame, key, None, False, additions.NO_ADDITION)
    is_private = known.part.use == Use.PRIVATE
    return NewFrame(frame, key, known.subject, is_private, known.part.addition, known)


def put_in_classes(
    store: DeviceStore, classifier: LiveClassifier, frames: Sequence[NewFrame]
) -> None:
    """Store frames, each in place of what was known of it."""
    if not frames:
        return
    replaced = [(new.known, new.frame) for new in frames if new.known]
    with store.transaction() as db:
        spent = views.spent_scenes(db, {k.part.scene for k, _ in replaced if k.part.scene})
        for new in frames:
            if known := new.known:
                new.was_spent = (
                    bool(known.part.group or known.is_spent) or known.part.scene in spent
                )
        removal.take_out(store, replaced)
        for key, name in {new.key: new.frame.item.name for new in reversed(frames)}.items():
            classes.add(db, key, name)
        _note_guesses(store, frames)
        last_part = parts.last_id(db)
        placement.place(store, frames)
        if replaced:
            numbers = {known.part.group for known, _ in replaced if known.part.group}
            wanted.refresh(store, numbers)
            if store.fleet.takes_earlier_groups:  # They may have lacked this fleet's space.
                moving.take_along(store, numbers, is_plain=True)
            classes.drop_unused(db)
            classifier.invalidate_on_commit()
        else:
            classifier.add_on_commit(frames, last_part)


def _has_any_class(store: DeviceStore, head: Head, keys: set[str]) -> bool:
    """Return whether the head has any of these classes. If not, it need not be decoded."""
    return not set(map(store.current_key, keys)).isdisjoint(map(name_key, head.names))


def _note_guesses(store: DeviceStore, frames: Sequence[NewFrame]) -> None:
    """Score frames with the fleet's head, which has not seen them, unless it lacks their class."""
    head, keys = store.usable_head, {new.key for new in frames}
    if head is None or head.space != frames[0].frame.space or not _has_any_class(store, head, keys):
        return
    classifier = Classifier.of(head)
    in_head = {key for key in keys if store.current_key(key) in classifier.rows}
    scored = [new for new in frames if new.key in in_head and not new.is_private]
    if scored:
        rows, _ = classifier.best(np.array([new.frame.vector for new in scored]))
        for new, row in zip(scored, rows.tolist(), strict=True):
            new.guess = head.names[row]
