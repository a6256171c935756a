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
    """Each call is on disk when it returns, and needs no link to the fleet."""

    _store: DeviceStore
    _teacher: Teacher
    _floor: int

    @abstractmethod
    def extractor(self, timeout: float | None = EXTRACTOR_SECONDS) -> Extractor:
        """The extractor in use, which is fetched first if need be."""

    @abstractmethod
    def _rows(
        self, features: Any, labels: Labels, timeout: float | None, paired: Any = None
    ) -> FrameSource:
        """An app's features or plain vectors, checked against the fleet's space."""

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
            labels: One label for all, or one for each, in order.
            subject: Says that these images, and all others with it, show one thing: one view.
            private: Use them on this device only. Nothing of them ever leaves it.
            addition: That of an earlier call's result, to go on with it.
            more: Another call will go on with this addition, so do not share it before that.
            region: Learn only this part of each image, as in `predict`.
            bgr: Arrays are in OpenCV's BGR order, not RGB.
            timeout: For fetching the extractor, if the device has none yet.

        Returns:
            How many were new, known or similar to others, which labels are doubted, and the
            number of the addition.

        Raises:
            LearnError: Some were unreadable, or are known as another class. The rest are learned.
            InputError: An argument cannot be used.
            StateError: The disk is full. What was learned before is kept.
            MissingExtraError: There is a video file, and PyAV is not installed.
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
        """As `learn`, for rows [N, dim] that the fleet's extractor made, or plain vectors.

        Equal rows are one image. During an upgrade, `paired` has the same images' features from
        the other extractor.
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
            images: As they were given to `learn`. Those that were never learned are left alone.
            label: One for all, or one for each.
            region: As it was given to `learn`, since each region is an image of its own.
            bgr: As in `learn`.
            timeout: As in `learn`.

        Returns:
            How many were changed, and how many others left the fleet with them.

        Raises:
            ChangeError: Some were unreadable, or were shared by a release that did not record
                groups. The rest are changed.
        """
        source = self._teacher.images(self.extractor(timeout), images, label, bgr, region)
        return self._teacher.change(source, relabel=True)

    def correct_features(
        self, features: Any, label: Labels, *, timeout: float | None = EXTRACTOR_SECONDS
    ) -> Changed:
        """As `correct`, for rows that were given to `learn_features`."""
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

        The arguments, the result and the errors are as in `correct`.
        """
        source = self._teacher.images(self.extractor(timeout), images, NO_LABEL, bgr, region)
        return self._teacher.change(source, relabel=False)

    def unlearn_features(
        self, features: Any, *, timeout: float | None = EXTRACTOR_SECONDS
    ) -> Changed:
        """As `unlearn`, for rows that were given to `learn_features`."""
        source = self._rows(features, NO_LABEL, timeout)
        return self._teacher.change(source, relabel=False)

    # Classes and additions

    def unlearn_class(self, name: str, *, keep_sharing: bool = True) -> Changed:
        """Take back all that this device taught of a class. It needs none of the images.

        Args:
            name: The app's own label or, if it has none such, the fleet's name for one.
            keep_sharing: False also forgets that the class is private or open.

        Returns:
            How many images that was, in `changed`: 0 for a class that was not taught here.

        Raises:
            InputError: `name` is not a class's name.
        """
        keep = arguments.flag("keep_sharing", keep_sharing)
        return self._teacher.apply(class_changes.unlearn_class, clean_name(name), keep_sharing=keep)

    def add_class(self, name: str) -> None:
        """Have `progress` list a class even while it has no image. A known one keeps its sharing.

        Raises:
            InputError: `name` is not a class's name.
        """
        self._teacher.apply(class_changes.add_class, clean_name(name))

    def set_sharing(self, name: str, sharing: Sharing) -> SharingSet:
        """Choose what may leave the device of a class, even one with no image yet. It is stored.

        Args:
            name: The class.
            sharing: "private" for nothing more, nor its name, and its held images become private
                for good; "blended" for means of at least `floor` views; or "open" for each
                distinct view by itself.

        Returns:
            How many of its images the fleet has, and how many became private.

        Raises:
            InputError: An argument cannot be used.
        """
        chosen = arguments.sharing(sharing)
        return self._teacher.apply(class_changes.set_sharing, clean_name(name), chosen)

    def rename_class(self, name: str, new_name: str) -> Changed:
        """Give all of this device's images of a class another label, whether shared or not.

        If the device has that class too, the two become one, with the stricter sharing. Groups that
        move into a private class are withdrawn.

        Returns:
            How many images were changed.

        Raises:
            InputError: The device has no class `name`, or `new_name` is not a class's name.
        """
        return self._teacher.apply(class_changes.rename, clean_name(name), clean_name(new_name))

    def additions(self) -> list[Addition]:
        """What each of the latest 1,000 calls of `learn` brought, newest first."""
        return class_changes.list_additions(self._store)

    def undo(self, addition: int | Addition) -> Changed:
        """Take an addition back, here and from the fleet. It needs none of the images.

        Args:
            addition: From `Learned.addition` or `additions`.

        Returns:
            How many images that was, which is 0 the second time, and how many others left the
            fleet with them.

        Raises:
            InputError: It is not among the latest 1,000.
        """
        return self._teacher.apply(class_changes.undo, arguments.addition(addition))

    def relabel(self, addition: int | Addition, label: str) -> Changed:
        """Give all of an addition's images another label. The rest is as in `undo`."""
        number = arguments.addition(addition)
        return self._teacher.apply(class_changes.relabel, number, clean_name(label))

    def progress(self, *, own_labels: bool = False) -> dict[str, Progress]:
        """For each class taught here: its sharing, its views, and how many more it needs.

        Args:
            own_labels: List classes by the app's labels, and not by the fleet's names for them.
        """
        as_labelled = arguments.flag("own_labels", own_labels)
        return progress.progress(self._store, self._floor, own_labels=as_labelled)
