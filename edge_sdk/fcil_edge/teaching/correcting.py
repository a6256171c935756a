"""One call of `correct` or `unlearn`."""

from collections import Counter

from fcil_edge.storage import groups, images, pieces
from fcil_edge.storage.images import KnownImage
from fcil_edge.storage.records import Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import withdrawal
from fcil_edge.teaching.frames import Frame, FrameSource, Item, in_batches
from fcil_edge.teaching.learning import put_in_classes
from fcil_edge.teaching.live_classifier import LiveClassifier
from fcil_edge.teaching.placement import NewFrame
from fcil_edge.teaching.results import Changed, ChangeError
from fcil_proto.names import name_key


class ChangeCall:
    """With `relabel`, images take their items' names. Without, they are unlearned."""

    def __init__(self, store: DeviceStore, classifier: LiveClassifier, *, relabel: bool) -> None:
        self._store, self._classifier, self._relabel = store, classifier, relabel
        self._result = Changed()
        self._named: Counter[int] = Counter()
        """How many images of each group that stood have been changed."""

    def run(self, source: FrameSource) -> Changed:
        """Raises ChangeError at the end, if any image could not be changed."""
        frames = source.frames(self._is_wanted, self._result.failed)
        try:
            in_batches(frames, self._change_batch, is_stream=source.is_stream)
        finally:
            self._settle_groups()
        if self._result.failed:
            raise ChangeError(self._result)
        return self._result

    def _key(self, item: Item) -> str:
        return name_key(self._store.current_name(item.name))

    def _is_wanted(self, item: Item) -> bool:
        with self._store.transaction() as db:
            return self._needs_change(item, images.find(db, [item.hash]).get(item.hash))

    def _needs_change(self, item: Item, known: KnownImage | None) -> bool:
        """If not, the result says why."""
        if known is None or known.key is None:
            self._result.unknown += 1
            return False
        # Naming an image of a withdrawn group counts towards bringing that group back.
        is_awaited = known.is_withdrawn and not known.has_own_features
        if self._relabel and known.key == self._key(item) and not is_awaited:
            self._result.unchanged += 1
            return False
        if known.is_untraced:
            self._result.failed.append(
                f"{item.description} was shared by an earlier fcil, which did not record its "
                f"group. Take back its whole class with `unlearn_class({known.key!r})`."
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
                moved = [
                    NewFrame(frame, self._key(frame.item), k.subject, k.use == Use.PRIVATE, k)
                    for k, frame in named
                ]
                put_in_classes(store, self._classifier, moved)
            elif named:
                withdrawal.take_out(store, named)
                for known, _ in named:
                    images.forget(db, known)
                images.drop_unused_names(db)
                self._classifier.invalidate_on_commit()
        self._result.changed += len(named)
        self._result.unchanged += len(batch) - len(distinct)
        self._named.update(
            known.group
            for known, _ in named
            if known.group and (not known.is_withdrawn or known.group in self._named)
        )

    def _settle_groups(self) -> None:
        """A group that all of its images have followed to one label stands. The rest are gone."""
        with self._store.transaction() as db:
            gone = [item for item in groups.numbered(db, list(self._named)) if item.is_withdrawn]
            groups.delete_features(db, [group.number for group in gone])
            self._result.other_views_withdrawn = pieces.other_views(db, self._named)
        self._result.others_withdrawn = sum(
            max(group.images - self._named[group.number], 0) for group in gone
        )
