"""Finding the images that the subcommands' path arguments name."""

import sys
from collections.abc import Iterable
from pathlib import Path

from fcil_edge.folders import ClassFolders, class_folders, image_files
from fcil_edge.storage.database import FILE_NAME
from fcil_proto.commands.display import printable
from fcil_proto.errors import InputError, StateError


def existing_state(folder: Path) -> Path:
    if not (folder / FILE_NAME).exists():
        raise StateError(f"{folder} holds no device. Run `fcil-edge learn` or `sync` first.")
    return folder


def images_at(paths: Iterable[Path]) -> list[Path]:
    files = [file for path in paths for file in image_files(path)]
    if not files:
        raise InputError("There are no images there. Give image files, or folders that hold some.")
    return files


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def labelled_images(root: Path) -> ClassFolders:
    if root.is_file():
        raise InputError(f"{root} is a file, and not a folder of classes. `learn` needs --label.")
    found = class_folders(root)
    for name in found.empty:
        note(f"The class folder {name!r} has no images.")
    if found.ignored:
        note(
            f"Left out {len(found.ignored)} files that are not images in a class folder, such as "
            f"{found.ignored[0]}."
        )
    return found
