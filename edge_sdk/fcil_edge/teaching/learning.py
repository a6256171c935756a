"""One call of `learn`: each image counts once, and a bad one does not stop the others."""

import enum
import sqlite3
import time
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from fcil_edge.storage import images
from fcil_edge.storage.images import KnownImage
from fcil_edge.storage.records import Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import spaces, withdrawal
from fcil_edge.teaching.frames import Frame, FrameSource, Item, in_batches
from fcil_edge.teaching.live_classifier import LiveClassifier
from fcil_edge.teaching.placement import NewFrame, Placement
from fcil_edge.teaching.results import Doubt, Learned, LearnError
from fcil_learning.classifier import Classifier
from fcil_proto.head import Head
from fcil_proto.names import name_key

_SHARE_FRAMES = 4096
_SHARE_SECONDS = 10.0
"""A long call lets its frames be shared after this many, and a stream also after this long."""


class _Verdict(enum.Enum):
    NEW = enum.auto()
    DUPLICATE = enum.auto()
    MOVED = enum.auto()
    """A held image that is now private, or now has a subject."""
    PAIRED = enum.auto()
    """A shared image whose new features an upgrade can use."""
    OTHER_CLASS = enum.auto()
    NOT_PRIVATE = enum.auto()


_NEED_FEATURES = _Verdict.NEW, _Verdict.MOVED, _Verdict.PAIRED


class LearnCall:
    """`release` is called whenever what has been stored so far may be grouped and shared."""

    def __init__(
        self,
        store: DeviceStore,
        classifier: LiveClassifier,
        release: Callable[[], None],
        subject: str | None,
        private: bool,
    ) -> None:
        self._store, self._classifier, self._release = store, classifier, release
        self._subject, self._private = subject, private
        self._result = Learned()
        self._unreleased, self._released_at = 0, time.monotonic()
        with store.transaction() as db:
            self._earlier_classes = images.class_names(db).keys()

    def run(self, source: FrameSource) -> Learned:
        """Raises LearnError at the end, if any image could not be learned."""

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
        if self._result.failed:
            raise LearnError(self._result)
        return self._result

    def _key(self, item: Item) -> str:
        return name_key(self._store.current_name(item.name))

    def _is_wanted(self, item: Item) -> bool:
        with self._store.transaction() as db:
            known = images.find(db, [item.hash]).get(item.hash)
            verdict = self._judge(db, known, self._key(item))
        if verdict not in _NEED_FEATURES:
            self._report(item, verdict, known and known.key)
        return verdict in _NEED_FEATURES

    def _judge(self, db: sqlite3.Connection, known: KnownImage | None, key: str) -> _Verdict:
        fleet = self._store.fleet
        if known is None or known.key is None:
            return _Verdict.NEW
        usable = (fleet.space, *(fleet.plan.spaces if fleet.plan else ()))
        if known.has_own_features and known.space not in usable:
            return _Verdict.NEW  # It was learned with an extractor that is not the fleet's.
        if known.is_withdrawn and (known.key != key or not known.has_own_features):
            return _Verdict.NEW
        if known.key != key:
            return _Verdict.OTHER_CLASS
        if self._private and known.is_shared:
            return _Verdict.NOT_PRIVATE
        has_new_subject = known.use == Use.HELD and self._subject not in (None, known.subject)
        if has_new_subject or (self._private and known.use != Use.PRIVATE):
            return _Verdict.MOVED
        if spaces.needs_pairing(db, known, fleet.plan):
            return _Verdict.PAIRED
        return _Verdict.DUPLICATE

    def _report(self, item: Item, verdict: _Verdict, earlier_key: str | None) -> None:
        if verdict is _Verdict.NEW:
            self._result.learned += 1
        elif verdict is _Verdict.OTHER_CLASS:
            self._result.failed.append(
                f"{item.description} was learned before as {earlier_key!r}, and an image has one "
                "class. To change it, use `correct`."
            )
        elif verdict is _Verdict.NOT_PRIVATE:
            self._result.failed.append(
                f"{item.description} has been shared already, so it cannot be private. To withdraw "
                "it, use `unlearn`."
            )
        else:
            self._result.duplicates += 1

    def _store_batch(self, batch: list[Frame]) -> None:
        store = self._store
        store.keep_reserve()
        reports: list[tuple[Item, _Verdict, str | None]] = []
        placed: list[NewFrame] = []
        fresh: list[NewFrame] = []
        paired: list[tuple[KnownImage, Frame]] = []
        with store.transaction() as db:
            found = images.find(db, (frame.item.hash for frame in batch))
            seen: dict[bytes, str] = {}
            for frame in batch:
                item, key = frame.item, self._key(frame.item)
                known, earlier = found.get(item.hash), seen.get(item.hash)
                if earlier is None:
                    verdict, earlier = self._judge(db, known, key), known and known.key
                else:
                    verdict = _Verdict.DUPLICATE if earlier == key else _Verdict.OTHER_CLASS
                reports.append((item, verdict, earlier))
                if verdict in _NEED_FEATURES:
                    seen[item.hash] = key
                if verdict is _Verdict.PAIRED and known:
                    paired.append((known, frame))
                elif verdict in _NEED_FEATURES:
                    placed.append(self._new_frame(frame, key, known))
                    if verdict is _Verdict.NEW:
                        fresh.append(placed[-1])
            if paired and store.fleet.plan:
                spaces.pair(db, paired, store.fleet.plan)
            doubts = self._doubts(fresh)
            put_in_classes(store, self._classifier, placed)
        # Only now, since a batch that could not be written has not been learned.
        for report in reports:
            self._report(*report)
        self._result.doubted += doubts
        self._result.similar += sum(not new.begins_view for new in fresh)

    def _new_frame(self, frame: Frame, key: str, known: KnownImage | None) -> NewFrame:
        subject = self._subject or (known.subject if known else None)
        was_private = known is not None and known.use == Use.PRIVATE
        return NewFrame(frame, key, subject, self._private or was_private, known)

    @cached_property
    def _own_head(self) -> tuple[str, Classifier]:
        """It is taken once, so that a long call does not solve it again and again."""
        return self._classifier.current()

    def _doubts(self, frames: list[NewFrame]) -> list[Doubt]:
        """By the fleet's head or, if there is none, by the device's own."""
        if head := self._store.usable_head:
            if not _has_any_class(head, frames):
                return []
            space, classifier = head.space, Classifier.of(head)
        elif any(new.key in self._earlier_classes for new in frames):
            space, classifier = self._own_head
        else:
            return []
        judged = [new for new in frames if new.frame.space == space and new.key in classifier.rows]
        if not judged:
            return []
        rows = np.array([new.frame.vector for new in judged])
        others = classifier.doubted(rows, [new.key for new in judged])
        return [
            Doubt(new.frame.item.position, new.frame.item.name, other)
            for new, other in zip(judged, others, strict=True)
            if other
        ]


def put_in_classes(
    store: DeviceStore, classifier: LiveClassifier, frames: Sequence[NewFrame]
) -> None:
    """Store frames, each in place of what was known of it."""
    if not frames:
        return
    replaced = [(new.known, new.frame) for new in frames if new.known]
    with store.transaction() as db:
        withdrawal.take_out(store, replaced)
        for key, name in {new.key: new.frame.item.name for new in reversed(frames)}.items():
            images.name_class(db, key, store.current_name(name))
        _note_guesses(store.usable_head, frames)
        Placement(db).place(frames)
        if replaced:
            withdrawal.bring_back_whole(db, {known.group for known, _ in replaced if known.group})
            images.drop_unused_names(db)
            classifier.invalidate_on_commit()
        else:
            classifier.add_on_commit(frames)


def _has_any_class(head: Head, frames: Sequence[NewFrame]) -> bool:
    """If not, the head has nothing to say of them, and need not be decoded."""
    return not {new.key for new in frames}.isdisjoint(map(name_key, head.names))


def _note_guesses(head: Head | None, frames: Sequence[NewFrame]) -> None:
    """Score frames with the fleet's head, which has not seen them, unless it lacks their class."""
    if head is None or head.space != frames[0].frame.space or not _has_any_class(head, frames):
        return
    classifier = Classifier.of(head)
    scored = [new for new in frames if new.key in classifier.rows and not new.is_private]
    if scored:
        rows, _ = classifier.best(np.array([new.frame.vector for new in scored]))
        for new, row in zip(scored, rows.tolist(), strict=True):
            new.guess = head.names[row]
