"""The methods that `Device` and `Predictor` share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Self

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.images import ImageSource, as_image, as_images
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import arguments, vector_space
from fcil_learning.predicting.classifier import Classifier, Prediction
from fcil_proto.arrays import Floats
from fcil_proto.errors import ImageError, NoClassesError
from fcil_proto.vectors import vector_name


class Predicting(ABC):
    """Naming images with a device's own head: the fleet's, with all that was taught there."""

    _store: DeviceStore

    @abstractmethod
    def _own_head(self) -> tuple[str, Classifier]:
        """The feature space, and the head for it."""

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
        bgr: bool = False,
    ) -> Prediction:
        """Name one image. This never waits for a sync or for a round.

        Args:
            image: A path, a file's bytes, an open file, a PIL image or a uint8 array.
            top: How many labels `Prediction.top` has at most.
            classes: Choose among these only.
            bgr: An array is in OpenCV's BGR order, not RGB.

        Raises:
            NoClassesError: No class is known yet.
            ImageError: The image cannot be read.
            InputError: An argument cannot be used, or `classes` names one that is not known.
        """
        source = as_image(image, bgr=arguments.flag("bgr", bgr))
        choice = _choice(top, classes)
        space, head = self._head_with_classes()
        return head.predict(self._extractor_of(space).embed([source]), *choice)[0]

    def predict_all(
        self,
        images: Iterable[ImageSource],
        top: int = 5,
        *,
        classes: Iterable[str] | None = None,
        bgr: bool = False,
    ) -> Iterator[Prediction | ImageError]:
        """As `predict`, lazily: for each image in order, its prediction or the error it caused."""
        sources = as_images(images, bgr=arguments.flag("bgr", bgr))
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
        """As `predict`, for rows [N, dim] that the fleet's extractor made, or plain vectors."""
        choice = _choice(top, classes)
        space, head = self._head_with_classes()
        return head.predict(self._checked_rows(features, space, head), *choice)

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
