"""The calls that change what a device was taught, from an app's own arguments."""

from collections.abc import Callable, Sized
from typing import Any, Concatenate, ParamSpec, TypeVar

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.images import as_images
from fcil_edge.storage import parts
from fcil_edge.storage.extractor_cache import ExtractorCache
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import arguments, class_changes, piece_maker, vector_space
from fcil_edge.teaching.correcting import ChangeCall
from fcil_edge.teaching.frames import FeatureFrames, FrameSource, ImageFrames
from fcil_edge.teaching.learning import LearnCall, LearnOptions
from fcil_edge.teaching.live_classifier import LiveClassifier
from fcil_edge.teaching.results import Changed, Learned
from fcil_proto.errors import InputError

_P = ParamSpec("_P")
_T = TypeVar("_T")
NO_LABEL = "no label"
"""A stand-in for the labels of images that are to be unlearned."""


class Teacher:
    """The maker of changes to what a device was taught, which any thread may call.

    `on_taught` is called whenever there may be something to send.
    """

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
            self._released = parts.last_id(db)

    def released(self) -> int:
        """Return the last part that may be shared unasked.

        Later ones wait, so that groups are full.
        """
        return self._released

    def _release(self) -> None:
        with self._store.transaction() as db:
            self._released = parts.last_id(db)
        self._on_taught()

    def images(
        self, extractor: Extractor, images: Any, labels: Any, bgr: object, region: object
    ) -> FrameSource:
        part = arguments.region(region)
        sources, count = (
            as_images(images, bgr=arguments.flag("bgr", bgr)),
            arguments.count_of(images),
        )
        names = arguments.label_names(labels, images, count)
        extractors = extractor, self._other_extractor(extractor)
        self._note_scales(*extractors)
        # A list of labels shows that the images come to an end, even if they are a generator.
        has_end = count is not None or (isinstance(labels, Sized) and not isinstance(labels, str))
        return ImageFrames(sources, names, extractors, part, is_stream=not has_end)

    def features(
        self, extractor: Extractor, features: Any, labels: Any, paired: Any = None
    ) -> FrameSource:
        rows = arguments.features(features, extractor.info.dim)
        names = arguments.label_names(labels, rows, len(rows))
        other = None if paired is None else self._other_extractor(extractor)
        self._note_scales(extractor, other)
        if other is None:
            return FeatureFrames({extractor.info.space: rows}, names)
        others = arguments.features(paired, other.info.dim)
        if len(others) != len(rows):
            raise InputError(f"There are {len(rows)} features but {len(others)} paired ones.")
        return FeatureFrames({extractor.info.space: rows, other.info.space: others}, names)

    def vectors(self, vectors: Any, labels: Any) -> FrameSource:
        store = self._store
        table = vector_space.read_rows(store.fleet, vectors, store.fleet.vector_length)
        names = arguments.label_names(labels, table.values, len(table.values))
        rows = vector_space.settle_shape(store, table)
        return FeatureFrames({store.fleet.space or "": rows}, names)

    def _note_scales(self, *extractors: Extractor | None) -> None:
        for extractor in filter(None, extractors):
            self._extractors.note_scale(extractor)

    def _other_extractor(self, current: Extractor) -> Extractor | None:
        """Return an upgrade's extractor that is not in use, if the device has it."""
        plan = self._store.fleet.plan
        space = plan.upgrade.space if plan and plan.upgrade else None
        return None if space == current.info.space else self._extractors.find(space)

    def learn(
        self, source: FrameSource, subject: object, private: object, addition: object, more: object
    ) -> Learned:
        options = LearnOptions(
            arguments.subject(subject),
            arguments.flag("private", private),
            None if addition is None else arguments.addition(addition),
        )
        if isinstance(source, FeatureFrames) and not options.private:
            piece_maker.check_resolution(self._store, source.first)
        if options.addition:
            with self._store.transaction() as db:
                class_changes.check_continuable(db, options.addition)
        release = (lambda: None) if arguments.flag("more", more) else self._release
        return LearnCall(self._store, self._classifier, release, options).run(source)

    def change(self, source: FrameSource, *, relabel: bool) -> Changed:
        try:
            return ChangeCall(self._store, self._classifier, relabel=relabel).run(source)
        finally:
            self._release()

    def apply(
        self,
        change: Callable[Concatenate[DeviceStore, _P], _T],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _T:
        """Make one of the changes of `class_changes`, all or nothing."""
        space = self._store.fleet.space
        if space not in self._store.fleet.scales:  # Views that change class are compared anew.
            self._note_scales(self._extractors.find(space))
        with self._store.transaction():
            result = change(self._store, *args, **kwargs)
            self._classifier.invalidate_on_commit()
        self._release()
        return result
