"""Scaling samples of more than 8 bits to 256 levels, without losing the picture unnoticed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fcil_proto.errors import ImageError
from fcil_proto.extractor import ValueRange

# With no range given, white is the largest value of the bit depth. That is only a guess, and it
# is wrong for a sensor of 14 bits or fewer in a 16-bit file, which reaches at most 64 levels.
_FEW_LEVELS_OF_BIT_DEPTH = 64
# In a range that was given, a blank wall rightly has few levels. An image is refused only if it
# holds half an 8-bit picture's values and keeps no more levels than 12 bits would of 16.
_FEW_LEVELS_OF_RANGE = 16
_VALUES_OF_A_PICTURE = 128
# A range may be meant to cut off a background, as a CT window does, but not nearly everything.
_MAX_SHARE_OUTSIDE = 0.9

_REMEDY = "Export the extractor with a --value-range that suits it, or save it with 8 bits."


def to_eight_bits(
    values: NDArray[Any], full_scale: int | None, value_range: ValueRange | None
) -> Image.Image:
    """Scale `values` to an 8-bit image, with NaN as black.

    Black and white are the ends of `value_range`, or else 0 and `full_scale`.
    """
    if value_range is None:
        if full_scale is None:
            raise ImageError(
                f"its {values.dtype} values, {_extent(values)}, have no known range. {_REMEDY}"
            )
        low, high = 0.0, float(full_scale)
    else:
        low, high = value_range
    if values.dtype == np.uint16:  # A table spares the copy of a large image in floats.
        image = Image.fromarray(_scaled(np.arange(2**16), low, high)[values])
    else:
        image = Image.fromarray(_scaled(values, low, high))

    levels = int(np.reshape(image.histogram(), (-1, 256)).any(axis=0).sum())
    if value_range is None:
        # A mask or a drawing has few values to begin with, and loses none.
        flattened = levels <= _FEW_LEVELS_OF_BIT_DEPTH and _distinct(values) >= 2 * levels
    else:
        flattened = levels <= _FEW_LEVELS_OF_RANGE and _distinct(values) >= _VALUES_OF_A_PICTURE
        outside = np.mean((values < low) | (values > high))
        if outside > _MAX_SHARE_OUTSIDE and _distinct(values) > 1:
            raise ImageError(
                f"{outside:.0%} of its values, {_extent(values)}, are outside the value range "
                f"{low:g} to {high:g}. {_REMEDY}"
            )
    if flattened:
        raise ImageError(
            f"its values, {_extent(values)}, use so little of the value range {low:g} to {high:g} "
            f"that only {levels} of 256 levels would be left. {_REMEDY}"
        )
    return image


def _scaled(values: NDArray[Any], low: float, high: float) -> NDArray[np.uint8]:
    levels = np.clip(values, low, high, dtype=np.float64)
    levels -= low
    levels *= 256 / (high - low)
    np.nan_to_num(levels, copy=False)
    return np.asarray(levels.clip(0, 255, out=levels), np.uint8)


def _distinct(values: NDArray[Any]) -> int:
    return len(np.unique(values))


def _extent(values: NDArray[Any]) -> str:
    return f"from {np.fmin.reduce(values, None):g} to {np.fmax.reduce(values, None):g}"
