"""`Predictor`: naming images from a state folder that another process owns."""

import os
import threading
from collections.abc import Sequence

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.providers import Provider
from fcil_edge.predicting import Predicting
from fcil_edge.storage.extractor_cache import ExtractorCache, ExtractorSource
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import arguments
from fcil_edge.teaching.live_classifier import LiveClassifier
from fcil_learning.predicting.classifier import Classifier
from fcil_proto.errors import StateError


class Predictor(Predicting):
    """A reader that predicts as the device in the folder `state` does, and follows its changes.

    It writes nothing and opens no link. Any number of processes and threads may have one, whether
    or not the `Device` is open, and it survives a fork. It has the device's `predict`,
    `predict_all`, `predict_features`, `watch` and `classes`.

    Args:
        state: A device's state folder.
        extractor: The extractor to use. It is needed only if the device was given a loaded
            `Extractor`, which is not copied.
        threads: The number of threads for inference.
        provider: What runs the extractor, as for `Device`.

    Raises:
        StateError: The folder holds no device, or is damaged.
        InputError: An argument cannot be used.
    """

    def __init__(
        self,
        state: str | os.PathLike[str],
        *,
        extractor: ExtractorSource | Sequence[ExtractorSource] | None = None,
        threads: int = 1,
        provider: Provider = "cpu",
    ) -> None:
        self._folder = arguments.path("state", state).absolute()
        self._sources = arguments.extractor_sources(extractor)
        self._runtime = arguments.runtime(threads, provider)
        self._lock = threading.Lock()
        self._open()

    def _open(self) -> None:
        store = DeviceStore(self._folder, read_only=True)
        try:
            self._extractors = ExtractorCache(store, *self._runtime)
            for source in self._sources:
                self._extractors.provision(source, copy=False)
            self._changes: int | None = store.outside_changes() if store.is_copy else None
        except BaseException:
            store.close()
            raise
        self._stamp: bytes | None = None
        self._store, self._classifier = store, LiveClassifier(store)

    def _own_head(self) -> tuple[str, Classifier]:
        if self._is_closed:
            raise StateError("This Predictor is closed.")
        if self._store.is_forked:
            self._lock = threading.Lock()  # Another thread may have held it at the fork.
            self._open()
        with self._lock:
            changes = self._store.outside_changes()
            if changes != self._changes:
                self._follow(changes)
            return self._classifier.current()

    def _follow(self, changes: int) -> None:
        if self._store.is_copy:
            self._store.close()
            self._open()
            return
        with self._store.transaction():
            stamp = self._store.predictions_stamp()
            if stamp != self._stamp or self._changes is None:
                self._store.reread()
                self._classifier.invalidate()
            self._classifier.catch_up()
            self._classifier.current()
        self._changes, self._stamp = changes, stamp

    def _extractor_of(self, space: str) -> Extractor:
        return self._extractors.load(space)

    def close(self) -> None:
        """Close the state folder, and end any `watch`. Later predictions raise `StateError`.

        Leaving a `with` block calls this method.
        """
        self._is_closed = True
        self._store.close()
