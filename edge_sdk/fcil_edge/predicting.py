"""The methods that `Device` and `Predictor` share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Self

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.images import ImageSource, as_image
from fcil_edge.inference.region import in_region
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import arguments, vector_space
from fcil_edge.watching.looks import WatchSource, looks_at
from fcil_edge.watching.steady import STEADY_SECONDS, SteadyAnswer, WatchEvent
from fcil_edge.watching.watcher import Watcher
from fcil_learning.predicting.classifier import Classifier, Prediction
from fcil_proto.arrays import Floats
from fcil_proto.errors import ImageError, NoClassesError, StateError
from fcil_proto.vectors import vector_name


class Predicting(ABC):
    """Naming images with a device's own head: the fleet's, with all that was taught there."""

    _store: DeviceStore
    _is_closed = False

    @abstractmethod
    def _own_head(self) -> tuple[str, Classifier]:
        """Return the feature space, and the head for it."""

    @abstractmethod
    def _extractor_of(self, space: str) -> Extractor: ...

    @abstractmethod
    def close(self) -> None: ...

    def predict(
        self,
        image: ImageSource,
        top: int = 5,
        *,
        classes: Iterable[str] | None = None,
        region: Sequence[float] | None = None,
        bgr: bool = False,
    ) -> Prediction:
        """Name one image, and return the `Prediction`. This never waits for a sync or for a round.

        Args:
            image: A path, a file's bytes, an open file, a PIL image or a uint8 array.
            top: How many labels `Prediction.top` has at most.
            classes: The only classes to choose among. The default is all that are known.
            region: The part to name, as shares of the upright image: left, top, right and bottom.
                The extractor sees all of it. Without one, most extractors see the centre square.
            bgr: Whether an array is in OpenCV's BGR order, not RGB.

        Returns:
            The best label and its score, whether the image is `unknown`, and the `top` best labels.

        Raises:
            NoClassesError: No class is known yet.
            ImageError: The image cannot be read.
            InputError: An argument cannot be used, or `classes` names one that is not known.
        """
        source = in_region(
            as_image(image, bgr=arguments.flag("bgr", bgr)), arguments.region(region)
        )
        choice = _choice(top, classes)
        space, head = self._head_with_classes()
        return head.predict(self._extractor_of(space).embed([source]), *choice)[0]

    def predict_all(
        self,
        images: Iterable[ImageSource],
        top: int = 5,
        *,
        classes: Iterable[str] | None = None,
        region: Sequence[float] | None = None,
        bgr: bool = False,
    ) -> Iterator[Prediction | ImageError]:
        """Name many images, lazily. An image that cannot be read does not stop the others.

        `images` is an iterable of what `predict` takes. `top`, `classes`, `region` and `bgr` are as
        in `predict`, and apply to every image.

        Returns:
            An iterator with each image's `Prediction`, or the `ImageError` that it caused, in
            order.

        Raises:
            NoClassesError: No class is known yet.
            InputError: An argument cannot be used, or `classes` names one that is not known.
        """
        sources = arguments.images(images, region, bgr)
        choice = _choice(top, classes)
        space, head = self._head_with_classes()
        head.predict(head.prototypes[:0], *choice)  # Wrong `classes` are refused now, not later.
        return (
            item if isinstance(item, ImageError) else head.predict(item[None], *choice)[0]
            for item in self._extractor_of(space).stream(sources)
        )

    def predict_features(
        self, features: Any, top: int = 5, *, classes: Iterable[str] | None = None
    ) -> list[Prediction]:
        """Name rows of features, and return a list with a `Prediction` for each row, in order.

        Args:
            features: Rows [N, dim] that the fleet's extractor made, or plain vectors.
            top: How many labels `Prediction.top` has at most.
            classes: The only classes to choose among. The default is all that are known.

        Raises:
            NoClassesError: No class is known yet.
            InputError: An argument cannot be used, or `classes` names one that is not known.
        """
        choice = _choice(top, classes)
        space, head = self._head_with_classes()
        return head.predict(self._checked_rows(features, space, head), *choice)

    def watch(
        self,
        source: WatchSource,
        fps: float = 10,
        *,
        steady: float = STEADY_SECONDS,
        region: Sequence[float] | None = None,
        bgr: bool = False,
    ) -> Generator[WatchEvent, None, None]:
        """Follow a stream, and yield an event whenever its steady answer changes.

        The watch uses each new head at once, and waits while no class is known. Of a camera or an
        address it takes only the newest frame, and it connects again after a cut. It ends with its
        source, when the loop is left, or when any thread calls `close` on this object.

        Args:
            source: An iterable of images, or of pairs of a time in seconds and an image. With the
                `video` extra, also a video file's path, a camera's number, or an RTSP or HTTP
                stream's address.
            fps: How many frames a second there are, for frames that have no times.
            steady: The seconds that an answer must last. Fewer catch quicker things, for more CPU.
            region: The part of each frame to watch, as in `predict`.
            bgr: Whether arrays are in OpenCV's BGR order, not RGB.

        Returns:
            A generator of `WatchEvent`. The first steady answer is an event too.

        Raises:
            InputError: An argument cannot be used, or a live source cannot be opened at first.
            ImageError: A frame cannot be read, or a file has no video or is cut short.
            NoClassesError: The source has ended, and no class was known in all that time.
            MissingExtraError: The source needs PyAV, which is not installed.
            StateError: This object was closed before the call.
        """
        return self._watch(source, fps, steady, region, bgr, lambda: False)

    def _watch(
        self,
        source: object,
        fps: object,
        steady: object,
        region: object,
        bgr: object,
        is_left: Callable[[], bool],
    ) -> Generator[WatchEvent, None, None]:
        def is_stopped() -> bool:
            return self._is_closed or is_left()

        if self._is_closed:
            raise StateError(f"This {type(self).__name__} is closed.")
        watcher = Watcher(self._head_with_classes, self._extractor_of, arguments.region(region))
        answer = SteadyAnswer(arguments.steady_seconds(steady))
        looks = looks_at(source, fps, bgr, answer.interval, is_stopped)
        return watcher.events(looks, answer, is_stopped)

    def _checked_rows(self, features: Any, space: str, head: Classifier) -> Floats:
        if not vector_name(space):
            return arguments.features(features, head.dim)
        return vector_space.read_rows(self._store.fleet, features, head.dim).values

    @property
    def classes(self) -> list[str]:
        """The classes that `predict` can name."""
        return list(self._own_head()[1].names)

    def _head_with_classes(self) -> tuple[str, Classifier]:
        space, head = self._own_head()
        if not head.names:
            raise NoClassesError(
                "No class is known yet. Learn some images, or sync with the fleet."
            )
        return space, head

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _choice(top: object, classes: object) -> tuple[int, list[str] | None]:
    return min(arguments.whole_number("top", top, 1), 2**31), arguments.class_list(classes)
