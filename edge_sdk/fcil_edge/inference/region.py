"""The part of an image that the extractor is to see, in place of its centre."""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

_Image = TypeVar("_Image")


class Region(NamedTuple):
    """The edges of a rectangle, as shares of the upright image's width and height."""

    left: float
    top: float
    right: float
    bottom: float

    def cut(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return a view of this part of [height, width, 3], with at least one pixel."""
        height, width = pixels.shape[:2]
        return pixels[_span(self.top, self.bottom, height), _span(self.left, self.right, width)]

    def whole_size(self, size: int) -> int:
        """Return the pixels that a whole image needs a side, for this part to have `size`."""
        share = min(self.right - self.left, self.bottom - self.top)
        return math.ceil(min(size / share, 2**16))


@dataclass(frozen=True)
class ImagePart(Generic[_Image]):
    """A region of an image, taken as an image of its own.

    The extractor sees all of it, whatever its shape.
    """

    whole: _Image
    region: Region


def in_region(image: _Image, region: Region | None) -> _Image | ImagePart[_Image]:
    return image if region is None else ImagePart(image, region)


def _span(start: float, end: float, length: int) -> slice:
    first = min(round(start * length), length - 1)
    return slice(first, max(round(end * length), first + 1))
