"""Turning a stream's frames into events, with as few runs of the extractor as will do."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.images import ImageSource, Pixels, upright_pixels
from fcil_edge.inference.region import Region, in_region
from fcil_edge.watching import changes
from fcil_edge.watching.looks import Looks
from fcil_edge.watching.steady import SteadyAnswer, WatchEvent
from fcil_learning.predicting.classifier import Classifier, Prediction
from fcil_proto.arrays import Floats
from fcil_proto.errors import NoClassesError
from fcil_proto.extractor import Preprocessing

REFRESH_SECONDS = 2.0
"""The extractor runs at least this often, for changes too small or too faint to be noticed."""


class _Extracted(NamedTuple):
    """The last frame that the extractor ran on."""

    time: float
    space: str
    thumbnail: changes.Thumbnail
    features: Floats


class Watcher:
    """The watcher of one stream.

    `own_head` gives the space and the head in force, and raises NoClassesError without one.
    """

    def __init__(
        self,
        own_head: Callable[[], tuple[str, Classifier]],
        extractor_of: Callable[[str], Extractor],
        region: Region | None,
    ) -> None:
        self._own_head, self._extractor_of, self._region = own_head, extractor_of, region
        self._last: _Extracted | None = None
        self._named: tuple[Classifier, Prediction] | None = None
        """What a head made of the last features."""

    def events(
        self, looks: Looks, steady: SteadyAnswer, is_stopped: Callable[[], bool]
    ) -> Generator[WatchEvent, None, None]:
        """Yield an event for each new steady answer.

        Frames pass unnamed while no class is known, which is an error only if all of them do.
        """
        no_classes = None
        with closing(looks):
            for time, image in looks:
                if is_stopped():
                    return
                try:
                    prediction = self._predict(time, image)
                except NoClassesError as error:
                    no_classes = str(error)
                    continue
                if event := steady.add(time, prediction):
                    yield event
        if no_classes and self._last is None and not is_stopped():
            raise NoClassesError(no_classes)

    def _predict(self, time: float, image: ImageSource) -> Prediction:
        space, head = self._own_head()
        extractor, region, last = self._extractor_of(space), self._region, self._last
        size, preprocessing = extractor.info.size, extractor.info.preprocessing
        pixels = upright_pixels(image, region.whole_size(size) if region else size, preprocessing)
        thumbnail = changes.thumbnail(_seen_part(pixels, region, preprocessing))
        if (
            last is None
            or last.space != space
            or time - last.time >= REFRESH_SECONDS
            or changes.has_changed(last.thumbnail, thumbnail)
        ):
            features = extractor.embed([in_region(pixels, region)])
            last = self._last = _Extracted(time, space, thumbnail, features)
            self._named = None
        if self._named is None or self._named[0] is not head:
            self._named = head, head.predict(last.features, 1)[0]
        return self._named[1]


def _seen_part(pixels: Pixels, region: Region | None, preprocessing: Preprocessing) -> Pixels:
    """Return the part of a frame that the extractor sees.

    Movement that the extractor would not see is no reason to run it.
    """
    if region is None and preprocessing.fit == "crop":
        height, width = pixels.shape[:2]
        across, down = max(1 - height / width, 0) / 2, max(1 - width / height, 0) / 2
        region = Region(across, down, 1 - across, 1 - down)
    return region.cut(pixels) if region else pixels
