"""Images given as NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fcil_edge.inference.decoding.limits import check_area
from fcil_edge.inference.decoding.picture import DeepPixels, Picture
from fcil_proto.errors import ImageError

_CHANNELS = (1, 3, 4)


def check_array(array: NDArray[Any]) -> None:
    """Raise ImageError for an array that could be misread as an image."""
    if array.ndim == 3 and array.shape[0] in _CHANNELS and array.shape[2] not in _CHANNELS:
        raise ImageError(
            f"its shape {array.shape} looks channels-first. Pass [height, width, 3], "
            "for example array.transpose(1, 2, 0)."
        )
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in _CHANNELS):
        raise ImageError(
            f"its shape is {array.shape}. Pass [height, width] for grey, [height, width, 3] for "
            "RGB, [height, width, 4] for RGBA, or bytes for an encoded file."
        )
    # Colours in floats may run to 1 or to 255, or be normalised. Grey ones are measurements.
    measurements = array.ndim == 2 and array.dtype.kind in "iuf"
    if array.dtype.type not in (np.uint8, np.uint16) and not measurements:
        raise ImageError(f"its type is {array.dtype}. Scale it to 0..255 and convert it to uint8.")
    check_area(array.shape[1], array.shape[0])


def from_bgr(array: NDArray[Any]) -> NDArray[Any]:
    """Convert OpenCV's BGR or BGRA to RGB or RGBA. Grey is unchanged."""
    if array.ndim == 3 and array.shape[2] == 4:
        return array[..., [2, 1, 0, 3]]
    return array[..., ::-1] if array.ndim == 3 else array


def decode_array(array: NDArray[Any]) -> Picture:
    check_array(array)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype == np.uint8:
        return Picture(Image.fromarray(array))
    if array.dtype.type is not np.uint16:
        return Picture(DeepPixels(array, None))
    values, alpha = array.astype(np.uint16, copy=False), None
    if values.ndim == 3 and values.shape[2] == 4:
        values, alpha = values[..., :3], Image.fromarray((values[..., 3] >> 8).astype(np.uint8))
    return Picture(DeepPixels(values, 2**16 - 1, alpha))
