"""The images that an export is calibrated and checked with, and the value range that they use."""

import random
from collections.abc import Iterator, Sequence
from itertools import islice

import msgspec
import numpy as np
from sklearn.datasets import load_sample_images

from fcil_edge.inference.images import ImageSource, Pixels, deep_values, prepare
from fcil_proto.errors import ImageError, InputError
from fcil_proto.extractor import Preprocessing, ValueRange

MIN_CALIBRATION = 8
MAX_CALIBRATION = 256

# Left out at each end of a range: a sensor's dead pixels, and a few frames unlike the others.
_STRAY_PIXELS = 0.001
_STRAY_IMAGES = 0.05


def with_value_range(preprocessing: Preprocessing, images: Sequence[ImageSource]) -> Preprocessing:
    """Return `preprocessing` with the range that the images need, unless it states one."""
    if preprocessing.value_range is not None:
        return preprocessing
    return msgspec.structs.replace(preprocessing, value_range=find_value_range(images))


def find_value_range(images: Sequence[ImageSource]) -> ValueRange | None:
    """Return the range of the images with over 8 bits, or None if their bit depth serves as one."""
    ends, needed = [], False
    for image in islice(_shuffled(images), MAX_CALIBRATION):
        try:
            values = deep_values(image)
        except ImageError:  # `prepare_sample` reports it.
            continue
        if values is None or not (finite := values[np.isfinite(values)]).size:
            continue
        low, high = np.quantile(finite, [_STRAY_PIXELS, 1 - _STRAY_PIXELS], method="nearest")
        if low < high:
            ends.append((low, high))
            needed = needed or not _is_readable_without_range(image)
    if not needed:
        return None
    lows, highs = np.transpose(ends)
    return (
        float(np.quantile(lows, _STRAY_IMAGES, method="lower")),
        float(np.quantile(highs, 1 - _STRAY_IMAGES, method="higher")),
    )


def prepare_sample(
    images: Sequence[ImageSource], size: int, preprocessing: Preprocessing
) -> tuple[Pixels, list[str]]:
    """Return up to MAX_CALIBRATION prepared images, and why each unreadable one was skipped."""
    pixels, unreadable = [], []
    for image in _shuffled(images):
        try:
            pixels.append(prepare(image, size, preprocessing))
        except ImageError as error:
            unreadable.append(str(error))
        if len(pixels) == MAX_CALIBRATION:
            break
    if len(pixels) < MIN_CALIBRATION:
        raise InputError(
            f"Calibration needs at least {MIN_CALIBRATION} readable images, and found "
            f"{len(pixels)}. Give a few hundred like the fleet's."
            + "".join(f" {reason}" for reason in unreadable[:1])
        )
    return np.array(pixels), unreadable


def sample_photos() -> list[Pixels]:
    """Return pieces of scikit-learn's two photos, for when the user gives no images."""
    return [
        photo[top : top + 224, left : left + 224]
        for photo in load_sample_images().images
        for top in range(0, 200, 64)
        for left in range(0, 400, 128)
    ]


def _shuffled(images: Sequence[ImageSource]) -> Iterator[ImageSource]:
    """Yield the images in a fixed random order, since a folder's first are all of one class."""
    order = list(range(len(images)))
    random.Random(0).shuffle(order)
    return (images[index] for index in order)


def _is_readable_without_range(image: ImageSource) -> bool:
    try:
        prepare(image, 1)
    except ImageError:
        return False
    return True
