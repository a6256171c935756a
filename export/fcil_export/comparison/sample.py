"""A bounded, readable sample of a folder of classes."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from fcil_datasets.splits import Split
from fcil_edge.folders import class_folders
from fcil_edge.inference.images import prepare
from fcil_export.calibration import with_value_range
from fcil_export.comparison.learning import LEAST_CLASS_IMAGES
from fcil_proto.errors import ImageError, InputError
from fcil_proto.extractor import Preprocessing

_T = TypeVar("_T")

_WANTED_CLASS_IMAGES = 15
"""Classes are left out before a class's share of the sample falls under this."""


@dataclass(frozen=True)
class Sample:
    """Each class's images, in name order; how they can be read; and what was left out."""

    classes: dict[str, list[Path]]
    preprocessing: Preprocessing
    notes: list[str]

    @property
    def images(self) -> list[Path]:
        return [path for own in self.classes.values() for path in own]


def sample_folder(folder: Path, most_images: int, preprocessing: Preprocessing) -> Sample:
    """Return a fixed random choice of up to `most_images` from `folder`/CLASS/.

    Raises:
        InputError: There are not two classes with enough readable images.
    """
    if most_images < 2 * _WANTED_CLASS_IMAGES:
        raise InputError(f"--images must be at least {2 * _WANTED_CLASS_IMAGES}.")
    found = class_folders(folder)
    members = Split(found.paths, found.labels).members()
    notes = found.notes()
    too_small = [name for name in members if len(members[name]) < LEAST_CLASS_IMAGES]
    large_enough = [name for name in members if len(members[name]) >= LEAST_CLASS_IMAGES]
    names = _choose(large_enough, most_images // _WANTED_CLASS_IMAGES)
    if len(names) < len(large_enough):
        notes.append(f"Took {len(names)} of {len(large_enough)} classes. --images takes more.")
    preprocessing = with_value_range(preprocessing, found.paths)
    classes, unreadable = {}, []
    for name in names:
        chosen = [found.paths[i] for i in _choose(members[name], most_images // len(names))]
        readable, reasons = _readable(chosen, preprocessing)
        unreadable += reasons
        if len(readable) >= LEAST_CLASS_IMAGES:
            classes[name] = readable
        else:
            too_small.append(name)
    if unreadable:
        notes.append(f"Left out unreadable images ({len(unreadable)}). {unreadable[0]}")
    if len(classes) < 2:
        advice = (
            f"A comparison needs two classes of {LEAST_CLASS_IMAGES} or more readable images, "
            f"and {folder} has {len(classes)}. Add images."
        )
        raise InputError(" ".join([advice, *unreadable[:1]]))
    if too_small:
        notes.append(
            f"Left out classes of fewer than {LEAST_CLASS_IMAGES} readable images "
            f"({len(too_small)}), such as {too_small[0]!r}."
        )
    return Sample(classes, preprocessing, notes)


def _choose(items: Sequence[_T], most: int) -> list[_T]:
    """Choose up to `most` items at random, but the same every time and in their own order."""
    places = random.Random(0).sample(range(len(items)), min(most, len(items)))
    return [items[place] for place in sorted(places)]


def _readable(paths: list[Path], preprocessing: Preprocessing) -> tuple[list[Path], list[str]]:
    """Return the images that can be read, and why each of the others cannot."""
    readable, reasons = [], []
    for path in paths:
        try:
            prepare(path, 1, preprocessing)
            readable.append(path)
        except ImageError as error:
            reasons.append(str(error))
    return readable, reasons
