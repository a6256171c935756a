"""One call of `correct` or `unlearn`, and the count of what leaves the fleet with any change."""

import sqlite3
from collections import Counter
from collections.abc import Iterable

from fcil_edge.storage import groups, images, verdicts
from fcil_edge.storage.images import KnownImage
from fcil_edge.storage.parts import ViewPart
from fcil_edge.storage.records import Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import removal
from fcil_edge.teaching.frames import Frame, FrameSource, Item, in_batches
from fcil_edge.teaching.learning import again, put_in_classes
from fcil_edge.teaching.live_classifier import LiveClassifier
from fcil_edge.teaching.results import Changed, ChangeError
from fcil_proto.names import name_key


def frames_by_group(some: Iterable[ViewPart]) -> Counter[int]:
    """Return how many frames these parts have in each group that stands."""
    named: Counter[int] = Counter()
    for part in some:
        if part.group and part.use == Use.GROUPED:
            named[part.group] += part.frames
    return named


def count_others(db: sqlite3.Connection, result: Changed, named: Counter[int]) -> None:
    """Note in `result` what left the fleet with the images that were `named` in each group."""
    gone = [group for group in groups.numbered(db, list(named)) if group.wanted is None]
    result.others_withdrawn = sum(max(group.images - named[group.number], 0) for group in gone)
    result.other_views_withdrawn = verdicts.other_views(db, named)


class ChangeCall:
    """One call of `correct` or `unlearn`.

    With `relabel`, images take their items' names. Without, they are unlearned.
    """

    def __init__(self, store: DeviceStore, classifier: LiveClassifier, *, relabel: bool) -> None:
        self._store, self._classifier, self._relabel = store, classifier, relabel
        self._result = Changed()
        self._named: Counter[int] = Counter()
        """How many images of each group that stood have been changed."""

    def run(self, source: FrameSource) -> Changed:
        """Change the source's images.

        Raises ChangeError at the end, if any could not be changed.
        """
        frames = source.frames(self._is_wanted, self._result.failed)
        in_batches(frames, self._change_batch, is_stream=source.is_stream)
        with self._store.transaction() as db:
            count_others(db, self._result, self._named)
        if self._result.failed:
            raise ChangeError(self._result)
        return self._result

    def _is_wanted(self, item: Item) -> bool:
        with self._store.transaction() as db:
            return self._needs_change(item, images.find(db, [item.hash]).get(item.hash))

    def _needs_change(self, item: Item, known: KnownImage | None) -> bool:
        """Return whether an image needs changing. If not, note why in the call's result."""
        if known is None or known.key is None:
            self._result.unknown += 1
            return False
        # Naming an image of a withdrawn group counts towards bringing that group back.
        if self._relabel and known.key == name_key(item.name) and not known.is_awaited:
            self._result.unchanged += 1
            return False
        if known.is_untraced:
            self._result.failed.append(
                f"{item.description} was shared by an earlier fcil, which did not record its "
                f"group. Change its whole class, {known.key!r}, with `rename_class` or "
                "`unlearn_class`."
            )
            return False
        return True

    def _change_batch(self, batch: list[Frame]) -> None:
        store = self._store
        distinct = {frame.item.hash: frame for frame in batch}
        with store.transaction() as db:
            found = images.find(db, distinct)
            named = [
                (found[image], frame)
                for image, frame in distinct.items()
                if self._needs_change(frame.item, found.get(image))
            ]
            if self._relabel:
                put_in_classes(store, self._classifier, [again(frame, k) for k, frame in named])
            elif named:
                removal.unlearn(store, named)
                self._classifier.invalidate_on_commit()
        self._result.changed += len(named)
        self._result.unchanged += len(batch) - len(distinct)
        self._named.update(
            part.group
            for part in (known.part for known, _ in named)
            if part.group and (part.use == Use.GROUPED or part.group in self._named)
        )
