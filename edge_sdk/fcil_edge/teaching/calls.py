"""The methods of `Device` that teach it, and that change or list what it was taught."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.images import ImageSource
from fcil_edge.storage.classes import Sharing
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import arguments, class_changes, progress
from fcil_edge.teaching.frames import FrameSource
from fcil_edge.teaching.results import Addition, Changed, Learned, Progress, SharingSet
from fcil_edge.teaching.teacher import NO_LABEL, Teacher
from fcil_proto.names import clean_name

EXTRACTOR_SECONDS = 600
"""The default wait for the extractor, in a call that needs it."""

Images = Iterable[ImageSource] | ImageSource
Labels = Iterable[str | int] | str | int


class TeachingCalls(ABC):
    """The teaching methods of `Device`. Each change is on disk on return, and needs no link."""

    _store: DeviceStore
    _teacher: Teacher
    _floor: int

    @abstractmethod
    def extractor(self, timeout: float | None = EXTRACTOR_SECONDS) -> Extractor:
        """Return the extractor in use, which is fetched first if need be."""

    @abstractmethod
    def _rows(
        self, features: Any, labels: Labels, timeout: float | None, paired: Any = None
    ) -> FrameSource:
        """Return an app's features or plain vectors, checked against the fleet's space."""

    # Images and features

    def learn(
        self,
        images: Images,
        labels: Labels,
        *,
        subject: str | None = None,
        private: bool = False,
        addition: int | Addition | None = None,
        more: bool = False,
        region: Sequence[float] | None = None,
        bgr: bool = False,
        timeout: float | None = EXTRACTOR_SECONDS,
    ) -> Learned:
        """Learn images. They are recognised here at once, and shared in the background.

        Args:
            images: One image, or any iterable of them, which may be endless. A video file among
                them gives ten frames a second, which are one subject. It needs the `video` extra.
            labels: One label for all the images, or one for each, in order.
            subject: A name for the one thing that these images show. All images with the same
                subject count as one view.
            private: Whether to use the images on this device only. Nothing of them then ever leaves
                it.
            addition: The `addition` of an earlier call's result, to add these images to it.
            more: Whether another call will go on with this addition, so that it is not to be shared
                before then.
            region: The part of each image to learn, as in `predict`.
            bgr: Whether arrays are in OpenCV's BGR order, not RGB.
            timeout: The most seconds to wait for the extractor, if the device has none yet.

        Returns:
            How many images were new, known or similar to others, which labels are doubted, and the
            number of the addition.

        Raises:
            LearnError: Some images were unreadable, or are known as another class. The rest are
                learned.
            InputError: An argument cannot be used.
            StateError: The disk is full. What was learned before is kept.
            MissingExtraError: There is a video file, and PyAV is not installed.
            SyncError: The extractor could not be fetched within `timeout`.
            ExtractorError: The extractor does not work here, or the device is for plain vectors.
        """
        source = self._teacher.images(self.extractor(timeout), images, labels, bgr, region)
        return self._teacher.learn(source, subject, private, addition, more)

    def learn_features(
        self,
        features: Any,
        labels: Labels,
        *,
        paired: Any = None,
        subject: str | None = None,
        private: bool = False,
        addition: int | Addition | None = None,
        more: bool = False,
        timeout: float | None = EXTRACTOR_SECONDS,
    ) -> Learned:
        """Learn rows of features, as `learn` does images. Equal rows count as one image.

        `features` are rows [N, dim] that the fleet's extractor made, or plain vectors. `labels` is
        one label for all the rows, or one for each. During an upgrade, `paired` has the same
        images' features from the other extractor. `subject`, `private`, `addition`, `more` and
        `timeout` are as in `learn`.

        Returns:
            How many rows were new, known or similar to others, which labels are doubted, and the
            number of the addition.

        Raises:
            LearnError: Some rows are known as another class. The rest are learned.
            InputError: An argument cannot be used, such as rows of the wrong length or with NaN.
            StateError: The disk is full. What was learned before is kept.
        """
        source = self._rows(features, labels, timeout, paired)
        return self._teacher.learn(source, subject, private, addition, more)

    def correct(
        self,
        images: Images,
        label: Labels,
        *,
        region: Sequence[float] | None = None,
        bgr: bool = False,
        timeout: float | None = EXTRACTOR_SECONDS,
    ) -> Changed:
        """Give learned images another label, whether they are held or were shared.

        A shared group is relabelled if all its images are named, and otherwise is withdrawn whole.

        Args:
            images: The images, as they were given to `learn`. Any that were never learned are left
                alone.
            label: One new label for all the images, or one for each.
            region: The region, as it was given to `learn`, since each region is an image of its
                own.
            bgr: Whether arrays are in OpenCV's BGR order, not RGB.
            timeout: The most seconds to wait for the extractor, if the device has none yet.

        Returns:
            How many images were changed, and how many others left the fleet with them.

        Raises:
            ChangeError: Some images were unreadable, or were shared by a release that did not
                record groups. The rest are changed.
            InputError: An argument cannot be used.
        """
        source = self._teacher.images(self.extractor(timeout), images, label, bgr, region)
        return self._teacher.change(source, relabel=True)

    def correct_features(
        self, features: Any, label: Labels, *, timeout: float | None = EXTRACTOR_SECONDS
    ) -> Changed:
        """Give learned rows of features another label, as `correct` does for images.

        `features` are rows that were given to `learn_features`. `label` is one new label for all
        the rows, or one for each. `timeout` is the most seconds to wait for the extractor. The
        result, a `Changed`, says how many rows were changed, and how many others left the fleet
        with them. The errors are as in `correct`: `ChangeError` and `InputError`.
        """
        source = self._rows(features, label, timeout)
        return self._teacher.change(source, relabel=True)

    def unlearn(
        self,
        images: Images,
        *,
        region: Sequence[float] | None = None,
        bgr: bool = False,
        timeout: float | None = EXTRACTOR_SECONDS,
    ) -> Changed:
        """Take images back, here and from the fleet. Any shared group of theirs is withdrawn whole.

        `images` and `region` must be as they were given to `learn`. `bgr` and `timeout` are as in
        `learn`. The result, a `Changed`, says how many images were unlearned, and how many others
        left the fleet with them. The errors are as in `correct`: `ChangeError` and `InputError`.
        """
        source = self._teacher.images(self.extractor(timeout), images, NO_LABEL, bgr, region)
        return self._teacher.change(source, relabel=False)

    def unlearn_features(
        self, features: Any, *, timeout: float | None = EXTRACTOR_SECONDS
    ) -> Changed:
        """Take rows of features back, here and from the fleet, as `unlearn` does images.

        `features` are rows that were given to `learn_features`. `timeout` is the most seconds to
        wait for the extractor. The result, a `Changed`, says how many rows were unlearned, and how
        many others left the fleet with them. The errors are as in `correct`: `ChangeError` and
        `InputError`.
        """
        source = self._rows(features, NO_LABEL, timeout)
        return self._teacher.change(source, relabel=False)

    # Classes and additions

    def unlearn_class(self, name: str, *, keep_sharing: bool = True) -> Changed:
        """Take back all that this device taught of a class. None of the images is needed.

        Args:
            name: The app's own label or, if it has none such, the fleet's name for one.
            keep_sharing: If False, the device also forgets that the class is private or open.

        Returns:
            How many images were taken back, in `changed`: 0 for a class that was not taught here.

        Raises:
            InputError: `name` is not a class's name.
        """
        keep = arguments.flag("keep_sharing", keep_sharing)
        return self._teacher.apply(class_changes.unlearn_class, clean_name(name), keep_sharing=keep)

    def add_class(self, name: str) -> None:
        """Have `progress` list the class `name` even while it has no image.

        A class that is already known keeps its sharing.

        Raises:
            InputError: `name` is not a class's name.
        """
        self._teacher.apply(class_changes.add_class, clean_name(name))

    def set_sharing(self, name: str, sharing: Sharing) -> SharingSet:
        """Choose what of a class may leave the device, even before the class has an image.

        The choice is stored.

        Args:
            name: The class's name.
            sharing: "private" for nothing more, nor its name, and its held images become private
                for good; "blended" for means of at least `floor` views; or "open" for each distinct
                view by itself.

        Returns:
            How many of the class's images the fleet has, and how many became private.

        Raises:
            InputError: An argument cannot be used.
        """
        chosen = arguments.sharing(sharing)
        return self._teacher.apply(class_changes.set_sharing, clean_name(name), chosen)

    def rename_class(self, name: str, new_name: str) -> Changed:
        """Give all of this device's images of a class another label, whether shared or not.

        `name` is the class's present name, and `new_name` its new one. If the device has a class
        `new_name` too, the two become one, with the stricter sharing. Groups that move into a
        private class are withdrawn.

        Returns:
            How many images were changed.

        Raises:
            InputError: The device has no class `name`, or `new_name` is not a class's name.
        """
        return self._teacher.apply(class_changes.rename, clean_name(name), clean_name(new_name))

    def additions(self) -> list[Addition]:
        """Return what each of the latest 1,000 calls of `learn` brought, newest first.

        Each `Addition` in the list can be given to `undo` or `relabel`.
        """
        return class_changes.list_additions(self._store)

    def undo(self, addition: int | Addition) -> Changed:
        """Take an addition back, here and from the fleet. None of the images is needed.

        Args:
            addition: A number from `Learned.addition`, or an `Addition` from `additions`.

        Returns:
            How many images were taken back, which is 0 the second time, and how many others left
            the fleet with them.

        Raises:
            InputError: The addition is not among the latest 1,000.
        """
        return self._teacher.apply(class_changes.undo, arguments.addition(addition))

    def relabel(self, addition: int | Addition, label: str) -> Changed:
        """Give all of an addition's images another label. None of the images is needed.

        Args:
            addition: A number from `Learned.addition`, or an `Addition` from `additions`.
            label: The new label.

        Returns:
            How many images were changed, and how many others left the fleet with them.

        Raises:
            InputError: The addition is not among the latest 1,000, or `label` is not a class's
                name.
        """
        number = arguments.addition(addition)
        return self._teacher.apply(class_changes.relabel, number, clean_name(label))

    def progress(self, *, own_labels: bool = False) -> dict[str, Progress]:
        """Return how far each class that was taught here has got.

        Args:
            own_labels: Whether to list classes by the app's labels, and not by the fleet's names
                for them.

        Returns:
            A `Progress` by each class's name: its sharing, its views, and how many more it needs.
        """
        as_labelled = arguments.flag("own_labels", own_labels)
        return progress.progress(self._store, self._floor, own_labels=as_labelled)
