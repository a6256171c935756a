"""Labelled images or vectors, with a training and a test split."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from fcil_datasets.cifar import is_cifar100, read_cifar100
from fcil_datasets.vectors import read_vectors
from fcil_edge.folder_layouts import SplitKind, split_kind
from fcil_edge.folders import ClassFolders, class_folders, loose_files, subfolders
from fcil_proto.errors import InputError
from fcil_proto.names import clean_name, name_key


@dataclass(frozen=True, eq=False)
class Split:
    """Images, as paths or uint8 arrays of height x width x 3, and the class name of each.

    In a data set of vectors, each "image" is a row. `sites` names the device that holds each.
    `notes` has a sentence for whatever was found beside the images, and is not used.
    """

    images: Sequence[Path | np.ndarray]
    labels: list[str]
    sites: list[str] | None = None
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Iterable[int]) -> "Split":
        """Return the images at `indices`, in that order."""
        chosen = list(indices)
        sites = self.sites and [self.sites[i] for i in chosen]
        images, labels = [self.images[i] for i in chosen], [self.labels[i] for i in chosen]
        return Split(images, labels, sites, self.notes)

    def only(self, classes: Collection[str]) -> "Split":
        """Return the images of `classes`."""
        wanted = set(classes)
        return self.take(i for i, label in enumerate(self.labels) if label in wanted)

    def spelled_as(self, classes: Iterable[str]) -> "Split":
        """Return the images of `classes` in any letter case, labelled as `classes` spells them."""
        spelling = {name_key(name): name for name in classes}
        shown = {label: spelling.get(name_key(label), "") for label in set(self.labels)}
        return replace(self, labels=[shown[label] for label in self.labels]).only(spelling.values())

    def members(self) -> dict[str, list[int]]:
        """Return the indices of each class's images."""
        members = defaultdict(list)
        for index, label in enumerate(self.labels):
            members[label].append(index)
        return dict(members)

    def limited(self, per_class: int) -> "Split":
        """Return the first `per_class` images of each class, taken from its sites in turn."""
        if per_class < 1:
            raise InputError(f"Keep at least one image of each class, not {per_class}.")
        members = map(self._sites_in_turn, self.members().values())
        return self.take(sorted(i for own in members for i in own[:per_class]))

    def _sites_in_turn(self, indices: list[int]) -> list[int]:
        if (sites := self.sites) is None:
            return indices
        turns: defaultdict[str, Iterator[int]] = defaultdict(count)
        return sorted(indices, key=lambda index: next(turns[sites[index]]))

    def hold_out(self, every: int) -> tuple["Split", "Split"]:
        """Return two splits: the rest, and each class's every `every`-th image."""
        held = {i for own in self.members().values() for i in own[every - 1 :: every]}
        return self.take(i for i in range(len(self)) if i not in held), self.take(sorted(held))


@dataclass(frozen=True, eq=False)
class Dataset:
    """A training and a test split. Every test class is also a training class."""

    name: str
    train: Split
    test: Split

    @property
    def classes(self) -> list[str]:
        """The classes, in name order, which for CIFAR-100 is the order of its labels."""
        return sorted(set(self.train.labels))

    @property
    def sites(self) -> list[str]:
        """The devices that the data names, in name order. Empty if it names none."""
        return sorted(set(self.train.sites or ()))

    @property
    def notes(self) -> list[str]:
        """What was left out of either split, in sentences for the user."""
        return list(dict.fromkeys(self.train.notes + self.test.notes))

    @property
    def features(self) -> int | None:
        """The length of a row, if the data is vectors."""
        first = self.train.images[0]
        return len(first) if isinstance(first, np.ndarray) and first.ndim == 1 else None

    def validation(self) -> "Dataset":
        """Return a data set for tuning.

        It tests on every tenth training image of each class, and trains on the rest.
        """
        train, test = self.train.hold_out(10)
        if not test:
            raise InputError(
                f"{self.name} is too small for a validation split: a class needs 10 images."
            )
        return Dataset(f"{self.name} (validation)", train, test)

    def limited(self, per_class: int) -> "Dataset":
        """Return at most `per_class` images of each class, in each of the two splits."""
        return Dataset(self.name, self.train.limited(per_class), self.test.limited(per_class))


def load_dataset(path: Path, *, by_site: bool = False) -> Dataset:
    """Read train/CLASS/ and test/CLASS/ folders, or CIFAR-100 or TinyImageNet as distributed.

    If there is no test split, or it has no labels, the validation split takes its place. With
    `by_site`, the training images are in train/SITE/CLASS/.
    """
    if not path.exists():
        raise InputError(f"There is no data at {path}. Check the path.")
    if by_site:
        train, test = _split_folders(path, _site_folders)
    elif is_cifar100(path):
        train, test = (Split(*part) for part in read_cifar100(path))
    elif (path / "val" / "val_annotations.txt").is_file():
        train, test = _tiny_imagenet(path)
    else:
        train, test = _split_folders(path, folder_split)
    return _matched(path.resolve().name.removesuffix(".tar.gz"), train, test)


def load_vectors(file: Path) -> Dataset:
    """Read an .npz file with train_x, train_y, test_x, test_y and, optionally, train_device."""
    if not file.is_file():
        raise InputError(f"There is no file at {file}. Check the path.")
    train, test = (
        Split(list(own.rows), own.labels, own.sites, own.notes) for own in read_vectors(file)
    )
    return _matched(file.stem, train, test)


def folder_split(root: Path) -> Split:
    """Read the images in root/CLASS/."""
    found = class_folders(root)
    return Split(list(found.paths), list(found.labels), notes=_notes(found, root, root.name))


def _notes(found: ClassFolders, folder: Path, shown: str) -> tuple[str, ...]:
    """Return the notes on what was left out.

    Reports are passed around, so paths start at `folder`, which is called `shown`.
    """
    return tuple(f"In {shown}: {note.replace(f'{folder}{os.sep}', '')}" for note in found.notes())


def _site_folders(root: Path) -> Split:
    """Read the images in root/SITE/CLASS/."""
    images: list[Path | np.ndarray] = []
    labels: list[str] = []
    sites: list[str] = []
    notes = _notes(ClassFolders(ignored=loose_files(root)), root, root.name)
    for site in subfolders(root):
        if not subfolders(site):
            raise InputError(
                f"The site {site} has no class folders. --split folders reads train/SITE/CLASS/; "
                "for train/CLASS/, leave it out."
            )
        found = class_folders(site)
        images += found.paths
        labels += found.labels
        sites += [site.name] * len(found.labels)
        notes += _notes(found, site, f"{root.name}/{site.name}")
    return Split(images, labels, sites, notes)


def _split_folders(root: Path, read_training: Callable[[Path], Split]) -> tuple[Split, Split]:
    training = _folder_of(root, SplitKind.TRAIN) if root.is_dir() else None
    found = (_folder_of(root, kind) for kind in (SplitKind.TEST, SplitKind.VALIDATION))
    held_out = [folder for folder in found if folder is not None]
    if training is None or not held_out:
        raise InputError(
            f"{root} is not a data set. Give a folder that holds train/CLASS/ and test/CLASS/, "
            "CIFAR-100 or TinyImageNet as their authors distribute them, or an .npz of vectors."
        )
    train = read_training(training)
    classes = {name_key(label) for label in set(train.labels)}
    for folder in held_out:
        if any(name_key(inner.name) in classes for inner in subfolders(folder)):
            return train, folder_split(folder)
    if subfolders(held_out[-1]):  # What is wrong with its classes is found later.
        return train, folder_split(held_out[-1])
    raise InputError(
        f"The images in {held_out[-1]} have no classes, so they cannot be scored. Put some "
        f"labelled images in {root / 'val' / 'CLASS'}."
    )


def _folder_of(root: Path, kind: SplitKind) -> Path | None:
    """Return the folder that holds a split's classes.

    A plain name wins over one such as train_old.
    """
    named = [folder for folder in subfolders(root) if split_kind(folder.name) is kind]
    plain = [folder for word in kind.value for folder in named if folder.name.lower() == word]
    if not plain and len(named) > 1:
        raise InputError(
            f"{root} has both {named[0].name} and {named[1].name}. Rename the one to use as "
            f"{kind.value[0]}."
        )
    if not named:
        return None
    folder = (plain or named)[0]
    # Unpacking train.zip often gives train/train/.
    return folder / folder.name if subfolders(folder) == [folder / folder.name] else folder


def _tiny_imagenet(root: Path) -> tuple[Split, Split]:
    """Read TinyImageNet.

    Its test images have no public labels, so the papers test on its validation images.
    """
    paths = sorted((root / "train").glob("*/images/*.JPEG"), key=lambda path: path.parts)
    train = Split(paths, [path.parts[-3] for path in paths])
    annotations = root / "val" / "val_annotations.txt"
    text = annotations.read_text(encoding="utf-8-sig", errors="replace")
    rows = sorted(line.split() for line in text.splitlines() if line.strip())
    if any(len(row) < 2 for row in rows):
        raise InputError(f"Each line of {annotations} must name an image and then its class.")
    test = Split([root / "val" / "images" / row[0] for row in rows], [row[1] for row in rows])
    return train, test


def _matched(name: str, train: Split, test: Split) -> Dataset:
    """Spell each class, in both splits, as the training split first does."""
    if not train or not test:
        raise InputError(f"{name} has no {'test' if train else 'training'} images.")
    spelling: dict[str, str] = {}
    for label in dict.fromkeys(train.labels):
        spelling.setdefault(name_key(label), clean_name(label))
    unknown = sorted(label for label in set(test.labels) if name_key(label) not in spelling)
    if unknown:
        raise InputError(
            f"{name} has test images of {unknown[0]!r} but no training images. Add some, or remove "
            f"that class from the test split.{_site_hint(train, unknown[0])}"
        )
    return Dataset(name, train.spelled_as(spelling.values()), test.spelled_as(spelling.values()))


def _site_hint(train: Split, label: str) -> str:
    """Return a hint for a class that turns out to be one folder further down."""
    if any(isinstance(image, Path) and image.parent.name == label for image in train.images):
        return " If the folders are train/SITE/CLASS/, add --split folders."
    return ""
