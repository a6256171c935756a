"""Finding images in folders, and their labels in FOLDER/CLASS/image."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fcil_edge.folder_layouts import check_folders_are_classes, is_unlabelled
from fcil_edge.inference.decoding.files import SUFFIXES
from fcil_edge.inference.images import has_image_content, shown_name
from fcil_proto.errors import InputError
from fcil_proto.names import clean_name

# What operating systems and file servers leave behind, besides names that start with a dot.
_JUNK = frozenset(
    {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir", "$recycle.bin"}
    | {"system volume information", "lost+found"}
)


@dataclass(frozen=True)
class ClassFolders:
    """The images that were found in class folders.

    `labels[i]` is the name of the class folder that holds `paths[i]`.
    """

    paths: list[Path] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)  # Class folders with no image.
    ignored: list[Path] = field(default_factory=list)  # Not an image, or outside any class.
    unlabelled: list[Path] = field(default_factory=list)  # Folders whose files are all ignored.

    def notes(self) -> list[str]:
        """Return sentences that tell the user what was left out."""
        notes = [f"The class folder {name!r} has no images." for name in self.empty]
        for folder in self.unlabelled:
            notes.append(f"{folder} is not a class. To use its images, move each into its class.")
        if self.ignored:
            notes.append(
                f"Left out {len(self.ignored)} files that are not images in a class folder, such "
                f"as {self.ignored[0]}."
            )
        return notes


def image_files(path: Path) -> list[Path]:
    """Return `path` itself if it is a file, or the images at any depth below it, in name order."""
    if not path.exists():
        raise InputError(
            f"{shown_name(path)} does not exist. Give an image file or a folder of images."
        )
    if not path.is_dir():
        return [path]
    return [file for file in _walk(path, _ancestors(path)) if _is_image(file)]


def class_folders(root: Path) -> ClassFolders:
    """Return the images of `root`/CLASS/, at any depth, with classes and images in name order.

    Raises:
        InputError: There are none, or the folders are something else, such as a data set's splits.
    """
    if not root.is_dir():
        raise InputError(
            f"{shown_name(root)} is not a folder. Give one laid out as FOLDER/CLASS/image."
        )
    found = ClassFolders()
    above = _ancestors(root) | {root.resolve()}
    images: dict[Path, list[Path]] = {}
    for path in subfolders(root):
        if is_unlabelled(path.name):
            found.unlabelled.append(path)
            found.ignored.extend(_walk(path, set(above)))
        else:
            for file in _walk(path, set(above)):
                if _is_image(file):
                    images.setdefault(path, []).append(file)
                else:
                    found.ignored.append(file)
            if path not in images:
                found.empty.append(path.name)
    found.ignored.extend(loose_files(root))
    check_folders_are_classes(images, found.ignored)
    for folder, own in images.items():
        _check_class_name(folder)
        found.paths.extend(own)
        found.labels.extend([folder.name] * len(own))
    if not found.paths:
        raise InputError(
            f"{root} has no images in class folders. Put each class's images in a folder "
            f"named after it, such as {root / 'cat' / 'photo.jpg'}."
        )
    return found


def subfolders(folder: Path) -> list[Path]:
    """Return the visible folders directly in `folder`, in name order."""
    return [folder / entry.name for entry in _visible(folder) if _is_folder(entry)]


def loose_files(folder: Path) -> list[Path]:
    """Return the visible files directly in `folder`, in name order."""
    return [folder / entry.name for entry in _visible(folder) if not _is_folder(entry)]


def _check_class_name(folder: Path) -> None:
    try:
        clean_name(folder.name)
    except InputError as error:
        raise InputError(f"Rename the folder {str(folder)!r}. {error}") from None


def _ancestors(path: Path) -> set[Path]:
    return set(path.resolve().parents)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield the visible files below `folder`.

    Links are followed, but no folder is entered twice.
    """
    real = folder.resolve()
    if real in seen:
        return
    seen.add(real)
    for entry in _visible(folder):
        if _is_folder(entry):
            yield from _walk(folder / entry.name, seen)
        else:
            yield folder / entry.name


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _JUNK]
    except OSError as error:
        raise InputError(
            f"Cannot list {folder}: {error.strerror}. Make it readable or move it away."
        ) from error
    return sorted(kept, key=lambda entry: entry.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # DirEntry.is_dir saves a system call a file, but raises on a link that points to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _is_image(file: Path) -> bool:
    # A damaged file with an image's name is kept, so that reading it reports what is wrong.
    return file.suffix.lower() in SUFFIXES or has_image_content(file)
