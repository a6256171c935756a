"""Telling folders that are classes from the other folders that data sets have."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path

from fcil_proto.errors import InputError


class SplitKind(Enum):
    """The kinds of split of a data set, each with the words that name its folder."""

    TRAIN = ("train", "training")
    TEST = ("test", "testing")
    VALIDATION = ("val", "valid", "validation", "dev", "eval", "evaluation", "holdout")


# A word, perhaps with more round it: seg_train, test_set, val2017.
_SPLIT_NAME = re.compile(r"(?:.+[ _-])??([a-z]+?)(?:[ _-]?(?:set|data|dataset|images|split|\d+))?")
_UNLABELLED = re.compile(r"_*(?:unlabell?ed|no[ _-]?labels?)_*")
_IMAGE_FOLDERS = frozenset({"data", "images", "img", "imgs", "jpegimages"})
_ANNOTATION_FOLDERS = frozenset({"annotations", "labels", "masks", "segmentationclass"})
_LABEL_FILES = frozenset(
    {".csv", ".tsv", ".xls", ".xlsx", ".ods", ".parquet", ".mat"}
    | {".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml"}
)
_SORTING = (
    "Put each class's images in a folder named after it. In FiftyOne, export an "
    "ImageClassificationDirectoryTree."
)


def split_kind(name: str) -> SplitKind | None:
    """Return the split that a folder of this name would hold."""
    match = _SPLIT_NAME.fullmatch(name.lower())
    return next((kind for kind in SplitKind if match and match[1] in kind.value), None)


def is_unlabelled(name: str) -> bool:
    """Return whether `name` is a folder where labelling tools put images that have no class."""
    return _UNLABELLED.fullmatch(name.lower()) is not None


def check_folders_are_classes(images: Mapping[Path, Sequence[Path]], files: Sequence[Path]) -> None:
    """Raise if the sibling folders that hold `images` are not classes.

    `files` are the others in and beside them. No name is enough alone, since a train is a class and
    a ticket may be valid.
    """
    _check_splits(images)
    _check_depth(images)
    _check_label_files(images, files)


def _check_depth(images: Mapping[Path, Sequence[Path]]) -> None:
    """Refuse one folder of folders, unless the plain folders beside it outnumber those in it."""
    inner = {folder: _subfolders(folder, own) - _IMAGE_FOLDERS for folder, own in images.items()}
    nested = [folder for folder in images if len(inner[folder]) >= min(2, len(images))]
    plain = [folder for folder in images if not inner[folder]]
    if len(nested) != 1 or len(plain) != len(images) - 1 or len(inner[nested[0]]) < len(plain):
        return
    (folder,) = nested
    beside = f", while those of {plain[0].name!r} lie directly in it" if plain else ""
    raise InputError(
        f"The images of {folder} are in folders such as {min(inner[folder])!r}{beside}. If those "
        f"are the classes, give {folder}. If {folder.name!r} is a class, move its images directly "
        "into it."
    )


def _check_splits(images: Mapping[Path, Sequence[Path]]) -> None:
    named = [folder for folder in images if split_kind(folder.name)]
    if not named:
        return
    nested = {folder for folder, own in images.items() if len(_subfolders(folder, own)) > 1}
    several_kinds = len({split_kind(folder.name) for folder in named}) > 1
    mostly_splits = several_kinds and 2 * len(named) >= len(images)
    only_splits_are_nested = bool(nested) and nested <= set(named)
    if not mostly_splits and not only_splits_are_nested:
        return
    example = next((f for f in named if split_kind(f.name) is SplitKind.TRAIN), named[0])
    remedy = f"Give one split, such as {example}."
    if not _subfolders(example, images[example]):
        remedy = f"Sort the images of {example} into a folder for each class, and give that."
    raise InputError(
        f"{example.parent} holds a data set's splits ({', '.join(f.name for f in named)}), not "
        f"classes. {remedy} If they are classes, rename them."
    )


def _check_label_files(images: Mapping[Path, Sequence[Path]], files: Sequence[Path]) -> None:
    """Refuse a folder of images whose labels are kept in files."""
    folders = [folder for folder in images if folder.name.lower() not in _ANNOTATION_FOLDERS]
    is_alone = len(folders) == 1
    for folder in folders:
        is_named_so = folder.name.lower() in _IMAGE_FOLDERS
        if not is_alone and not is_named_so:
            continue
        near = files if is_alone else [file for file in files if file.parent == folder.parent]
        if labels := _label_file(near, images[folder]):
            shown = labels.relative_to(folder.parent)
            raise InputError(
                f"{folder} looks like a data set's folder of images, and labels in {shown} are not "
                f"read. {_SORTING} If {folder.name!r} is a class, move such files out of "
                f"{folder.parent}."
            )
        if is_alone and is_named_so:
            raise InputError(f"{folder} is a data set's folder of images, not a class. {_SORTING}")


def _label_file(files: Sequence[Path], images: Sequence[Path]) -> Path | None:
    """Find a table, or a text file that is named after an image, as YOLO's labels are."""
    stems = {image.stem for image in images}
    for file in files:
        suffix = file.suffix.lower()
        if suffix in _LABEL_FILES or (suffix == ".txt" and file.stem in stems):
            return file
    return None


def _subfolders(folder: Path, images: Sequence[Path]) -> set[str]:
    """Return the subfolders that hold `images`, or none if most lie directly in `folder`."""
    depth = len(folder.parts)
    inner = [image.parts[depth] for image in images if len(image.parts) > depth + 1]
    return set(inner) if 2 * len(inner) > len(images) else set()
