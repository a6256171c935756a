"""`fcil-fleet samples`: images to try fcil on, laid out as the tutorial uses them."""

import argparse
from pathlib import Path
from typing import Any

from fcil_proto.errors import InputError

_NAMES = "zero", "one", "two", "three", "four", "five"
_LESSONS = {"first": _NAMES[:3], "second": _NAMES[3:5], "third": _NAMES[5:]}
_TRAINING_IMAGES, _TEST_IMAGES = 40, 10
"""The training and the test images of each class."""
_SIDE = 64
"""The side of a sample image, in pixels.

The digits have 8 pixels a side, which is too few to look at.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new folder")


def run(arguments: argparse.Namespace) -> None:
    from fcil_fleet.simulation.defaults import digits

    folder: Path = arguments.folder
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Give a new folder.")
    dataset = digits()
    parts = [(lesson, names, dataset.train, _TRAINING_IMAGES) for lesson, names in _LESSONS.items()]
    for part, names, split, count in [*parts, ("test", _NAMES, dataset.test, _TEST_IMAGES)]:
        for name in names:
            digit = str(_NAMES.index(name))
            pairs = zip(split.images, split.labels, strict=True)
            _write(
                [image for image, label in pairs if label == digit][:count], folder / part / name
            )
        print(f"{folder / part}: {count} handwritten images each of {', '.join(names)}")


def _write(images: list[Any], folder: Path) -> None:
    from PIL import Image

    folder.mkdir(parents=True)
    for number, pixels in enumerate(images):
        Image.fromarray(pixels).resize((_SIDE, _SIDE)).save(folder / f"{number}.png")
