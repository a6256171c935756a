"""The calls that change what a device was taught, from an app's own arguments."""

from collections.abc import Callable, Sized
from typing import Any

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.images import as_images
from fcil_edge.storage import groups, pieces, views
from fcil_edge.storage.extractor_cache import ExtractorCache
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import arguments, vector_space, withdrawal
from fcil_edge.teaching.correcting import ChangeCall
from fcil_edge.teaching.frames import FeatureFrames, FrameSource, ImageFrames
from fcil_edge.teaching.learning import LearnCall
from fcil_edge.teaching.live_classifier import LiveClassifier
from fcil_edge.teaching.results import Changed, Learned
from fcil_proto.errors import InputError
from fcil_proto.names import clean_name, name_key

NO_LABEL = "no label"
"""Stands in for the labels of images that are to be unlearned."""


class Teacher:
    """Any thread may call it. `on_taught` is called whenever there may be something to send."""

    def __init__(
        self,
        store: DeviceStore,
        extractors: ExtractorCache,
        classifier: LiveClassifier,
        on_taught: Callable[[], None],
    ) -> None:
        self._store, self._extractors, self._classifier = store, extractors, classifier
        self._on_taught = on_taught
        with store.transaction() as db:
            self._released = views.last_sum(db)

    def released(self) -> int:
        """The last sum that may be shared unasked. Later ones wait, so that groups are full."""
        return self._released

    def _release(self) -> None:
        with self._store.transaction() as db:
            self._released = views.last_sum(db)
        self._on_taught()

    def images(self, extractor: Extractor, images: Any, labels: Any, bgr: object) -> FrameSource:
        sources, count = (
            as_images(images, bgr=arguments.flag("bgr", bgr)),
            arguments.count_of(images),
        )
        names = arguments.label_names(labels, images, count)
        extractors = extractor, self._other_extractor(extractor)
        # A list of labels shows that the images come to an end, even if they are a generator.
        has_end = count is not None or (isinstance(labels, Sized) and not isinstance(labels, str))
        return ImageFrames(sources, names, extractors, is_stream=not has_end)

    def features(
        self, extractor: Extractor, features: Any, labels: Any, paired: Any = None
    ) -> FrameSource:
        rows = arguments.features(features, extractor.info.dim)
        names = arguments.label_names(labels, rows, len(rows))
        other = None if paired is None else self._other_extractor(extractor)
        if other is None:
            return FeatureFrames(rows, names, extractor.info.space, None)
        others = arguments.features(paired, other.info.dim)
        if len(others) != len(rows):
            raise InputError(f"There are {len(rows)} features but {len(others)} paired ones.")
        return FeatureFrames(rows, names, extractor.info.space, (other.info.space, others))

    def vectors(self, vectors: Any, labels: Any) -> FrameSource:
        store = self._store
        rows = arguments.vectors(vectors, store.fleet.vector_length)
        names = arguments.label_names(labels, rows, len(rows))
        # Another thread may have settled another length since.
        rows = arguments.vectors(rows, vector_space.settle_length(store, rows.shape[1]))
        return FeatureFrames(rows, names, store.fleet.space or "", None)

    def _other_extractor(self, current: Extractor) -> Extractor | None:
        """During an upgrade, the one that is not in use, if the device has it."""
        plan = self._store.fleet.plan
        space = plan.upgrade.space if plan and plan.upgrade else None
        return None if space == current.info.space else self._extractors.find(space)

    def learn(self, source: FrameSource, subject: object, private: object) -> Learned:
        options = arguments.subject(subject), arguments.flag("private", private)
        return LearnCall(self._store, self._classifier, self._release, *options).run(source)

    def change(self, source: FrameSource, *, relabel: bool) -> Changed:
        try:
            return ChangeCall(self._store, self._classifier, relabel=relabel).run(source)
        finally:
            self._release()

    def unlearn_class(self, name: object) -> Changed:
        key = name_key(self._store.current_name(clean_name(name)))
        with self._store.transaction() as db:
            standing = groups.where(db, "class = ? AND NOT is_withdrawn", key)
            others = pieces.other_views(db, {group.number for group in standing})
            count = withdrawal.withdraw_class(self._store, key)
            self._classifier.invalidate_on_commit()
        self._release()
        return Changed(changed=count, other_views_withdrawn=others)
