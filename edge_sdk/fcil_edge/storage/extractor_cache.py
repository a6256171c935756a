"""The extractor files in a state folder: provisioned, downloaded and loaded."""

import os
import re
import threading
from collections.abc import Collection
from pathlib import Path
from typing import TypeAlias

from msgspec.structs import replace

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.providers import Provider
from fcil_edge.storage.damage import blaming
from fcil_edge.storage.store import DeviceStore
from fcil_proto.errors import ExtractorError
from fcil_proto.files import file_sha256, write_atomically
from fcil_proto.messages import ExtractorFile
from fcil_proto.vectors import vector_name

ExtractorSource: TypeAlias = str | os.PathLike[str] | Extractor
_OURS = re.compile(r"extractor-[0-9a-f]{64}\.(onnx|part)")


def extractor_path(folder: Path, space: str) -> Path:
    # The name comes from the network, so it goes into the path as hexadecimal.
    return folder / f"extractor-{space.encode().hex()}.onnx"


def read_extractor(store: DeviceStore, space: str) -> bytes:
    """Return the content of the folder's file for `space`.

    Raises ExtractorError if it is not whole.
    """
    if name := vector_name(space):
        raise ExtractorError(
            f"This device is for plain vectors of the space {name!r}, so it has no extractor and "
            "takes no images. Use learn_features, correct_features and predict_features."
        )
    path = extractor_path(store.folder, space)
    with blaming(store.folder):
        if not path.exists():
            raise ExtractorError(
                f"{store.folder} holds no extractor file. Sync the device, or give it the file."
            )
        expected = store.fleet.extractor_hashes.get(space)
        if expected and file_sha256(path) != expected:
            raise ExtractorError(
                f"{path} is damaged. Sync the device to fetch it again, or give it the file."
            )
        return path.read_bytes()


class ExtractorCache:
    """One extractor for each feature space that the device needs."""

    def __init__(self, store: DeviceStore, threads: int, provider: Provider) -> None:
        self._store, self._threads, self._provider = store, threads, provider
        self._loaded: dict[str, Extractor] = {}
        self._lock = threading.Lock()
        self.provisioned: set[str] = set()
        """The spaces of the extractors that the app gave."""

    def provision(self, source: ExtractorSource, *, copy: bool = True) -> str:
        """Take an extractor from the app, and return its space. A file is copied if `copy`."""
        if isinstance(source, Extractor):
            extractor = source
        else:
            extractor = Extractor(source, self._threads, self._provider, frugal=True)
            if copy:
                self._copy(Path(source), extractor)
        self._loaded[extractor.info.space] = extractor
        self.provisioned.add(extractor.info.space)
        return extractor.info.space

    def _copy(self, source: Path, extractor: Extractor) -> None:
        space = extractor.info.space
        with blaming(self._store.folder):
            if not self.has_exactly(space, extractor.sha256):
                write_atomically(extractor_path(self._store.folder, space), source.read_bytes())
        self._record(space, extractor.sha256)

    def _record(self, space: str, sha256: str) -> None:
        with self._store.transaction():
            fleet = self._store.fleet
            hashes = fleet.extractor_hashes | {space: sha256}
            self._store.save_fleet(replace(fleet, extractor_hashes=hashes))

    def note_scale(self, extractor: Extractor) -> None:
        """Store an extractor's scale, for the calls that load no extractor."""
        store, space = self._store, extractor.info.space
        if space not in store.fleet.scales or extractor.info.scale is not None:
            scale = extractor.scale
            if scale != store.fleet.scales.get(space):
                with store.changing_predictions():
                    scales = store.fleet.scales | {space: scale}
                    store.save_fleet(replace(store.fleet, scales=scales))

    def has_exactly(self, space: str, sha256: str) -> bool:
        path = extractor_path(self._store.folder, space)
        with blaming(self._store.folder):
            return path.exists() and file_sha256(path) == sha256

    def load(self, space: str) -> Extractor:
        """Return the extractor of `space`, loading it if need be.

        Raises ExtractorError if the file is missing or damaged, or fails on this processor.
        """
        if extractor := self._loaded.get(space):
            return extractor
        self._store.check_open()
        with self._lock:
            if space not in self._loaded:
                content = read_extractor(self._store, space)
                # The file may be the aggregator's, which is not trusted to keep images apart.
                self._loaded[space] = Extractor(content, self._threads, self._provider, singly=True)
            return self._loaded[space]

    def find(self, space: str | None) -> Extractor | None:
        """Return the extractor of `space`, if the device has one that works."""
        try:
            return self.load(space) if space else None
        except ExtractorError:
            return None

    def downloaded(self, file: ExtractorFile) -> int:
        """Return how much of `file` is here from earlier tries."""
        partial = self._partial(file)
        with blaming(self._store.folder):
            return partial.stat().st_size if partial.exists() else 0

    def append(self, file: ExtractorFile, data: bytes) -> None:
        with blaming(self._store.folder), self._partial(file).open("ab") as partial:
            partial.write(data)

    def complete(self, file: ExtractorFile) -> bool:
        """Put a finished download in place. One that fails its hash is thrown away."""
        partial = self._partial(file)
        with blaming(self._store.folder):
            if file_sha256(partial) != file.sha256:
                partial.unlink()
                return False
            with partial.open("ab") as opened:
                os.fsync(opened.fileno())
            self._record(file.space, file.sha256)
            partial.replace(extractor_path(self._store.folder, file.space))
        return True

    def keep_only(self, spaces: Collection[str]) -> None:
        """Free the memory and disk of extractors that are neither of `spaces` nor provisioned."""
        folder = self._store.folder
        with self._lock, blaming(folder):
            wanted = {*spaces, *self.provisioned}
            self._loaded = {space: item for space, item in self._loaded.items() if space in wanted}
            kept = {extractor_path(folder, space) for space in wanted}
            for file in set(folder.iterdir()) - kept:
                if _OURS.fullmatch(file.name):
                    file.unlink()

    def _partial(self, file: ExtractorFile) -> Path:
        return self._store.folder / f"extractor-{file.sha256}.part"
