"""An app's images or features as frames: each with its hash, its label and its features."""

import hashlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.images import ImageSource, fingerprint
from fcil_edge.inference.region import Region, in_region
from fcil_edge.inference.video import sources
from fcil_proto.arrays import Floats
from fcil_proto.errors import ImageError

_BATCH = 128
"""The most frames in one transaction.

Twice as many raise the peak of memory by a megabyte or two.
"""
_STREAM_SECONDS = 2.0
"""The longest time between stores of frames from a source of unknown length, such as a camera."""
_VIDEO_SECONDS = 0.1
"""The time between the frames that a video file gives.

Those between are too like their neighbours to teach.
"""


class Item(NamedTuple):
    """One image of a call, before its features are known. `name` is its label.

    The frames of a video file have its position, and a `subject` that follows from its content.
    """

    position: int
    description: str
    hash: bytes
    name: str
    subject: str | None = None


class Frame(NamedTuple):
    """One image with its features.

    `vectors` are its raw features by space: the device's own and, in an upgrade, the other.
    """

    item: Item
    vectors: Mapping[str, Floats]

    @property
    def space(self) -> str:
        return next(iter(self.vectors))

    @property
    def vector(self) -> Floats:
        return self.vectors[self.space]


class FrameSource(Protocol):
    is_stream: bool
    """Whether the source may go on without end."""

    def frames(self, is_wanted: Callable[[Item], bool], failed: list[str]) -> Iterator[Frame]:
        """Yield the frames.

        To save work, a source may leave out an item for which `is_wanted` is false.
        """


class ImageFrames:
    def __init__(
        self,
        images: Iterator[ImageSource],
        names: Iterator[str],
        extractors: tuple[Extractor, Extractor | None],
        region: Region | None,
        *,
        is_stream: bool,
    ) -> None:
        self._images, self._names, self.is_stream = images, names, is_stream
        self._extractor, self._other = extractors
        self._region = region

    def frames(self, is_wanted: Callable[[Item], bool], failed: list[str]) -> Iterator[Frame]:
        waiting: deque[tuple[Item, dict[str, Floats]]] = deque()
        stopped: list[Exception] = []

        def wanted_images() -> Iterator[ImageSource]:
            try:
                for position, (source, name) in enumerate(zip(self._images, self._names)):  # noqa: B905
                    try:
                        for item, image in self._items(position, source, name):
                            if is_wanted(item):
                                waiting.append((item, self._in_other_space(image)))
                                yield image
                    except ImageError as error:
                        failed.append(str(error))
            except Exception as error:  # The app's generator failed. What it gave is still used.
                stopped.append(error)

        space = self._extractor.info.space
        for vector in self._extractor.stream(wanted_images()):
            item, other = waiting.popleft()
            if isinstance(vector, ImageError):
                failed.append(str(vector))
            else:
                yield Frame(item, {space: vector} | other)
        if stopped:
            raise stopped[0]

    def _items(
        self, position: int, source: ImageSource, name: str
    ) -> Iterator[tuple[Item, ImageSource]]:
        subject, wholes = _recording(source) if sources.is_video(source) else (None, [source])
        for whole in wholes:
            image = in_region(whole, self._region)
            yield (
                Item(position, _describe(source, position), fingerprint(image), name, subject),
                image,
            )

    def _in_other_space(self, image: ImageSource) -> dict[str, Floats]:
        return {self._other.info.space: self._other.embed([image])[0]} if self._other else {}


class FeatureFrames:
    """A source of frames whose features the app gave.

    `rows` has the same images' features by space. Equal rows in the first are one image.
    """

    is_stream = False

    def __init__(self, rows: Mapping[str, Floats], names: Iterator[str]) -> None:
        self._rows, self._names = rows, names
        self.first = next(iter(rows.values()))

    def frames(self, is_wanted: Callable[[Item], bool], failed: list[str]) -> Iterator[Frame]:
        for position, (row, name) in enumerate(zip(self.first, self._names)):  # noqa: B905
            digest = hashlib.sha256(row.data).digest()[:16]
            by_space = {space: rows[position] for space, rows in self._rows.items()}
            yield Frame(Item(position, f"Feature {position}", digest, name), by_space)


def in_batches(
    frames: Iterable[Frame], store: Callable[[list[Frame]], None], *, is_stream: bool
) -> None:
    """Pass all frames to `store`, a batch at a time, even those that came before an error."""
    batch: list[Frame] = []
    began = time.monotonic()
    try:
        for frame in frames:
            batch.append(frame)
            if len(batch) == _BATCH or (is_stream and time.monotonic() - began > _STREAM_SECONDS):
                full, batch = batch, []
                store(full)
                began = time.monotonic()
    finally:
        if batch:
            store(batch)


def _recording(source: ImageSource) -> tuple[str, Iterable[ImageSource]]:
    """Return a video file's subject and frames. A file that is cut short gives none."""
    sources.check_extra()
    from fcil_edge.inference.video.files import VideoFile

    video = VideoFile(source)
    video.check_whole()
    return f"video {video.digest()}", (pixels for _, pixels in video.frames(_VIDEO_SECONDS))


def _describe(image: ImageSource, position: int) -> str:
    return str(image) if isinstance(image, str | os.PathLike) else f"Image {position}"
