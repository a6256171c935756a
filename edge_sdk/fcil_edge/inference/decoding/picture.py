"""A decoded image, and its conversion to upright 8-bit RGB."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from fcil_edge.inference.decoding.value_range import to_eight_bits
from fcil_proto.extractor import Preprocessing, ValueRange

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = frozenset({5, 6, 7, 8})
"""The orientations in which stored columns are shown as rows."""
_LAST_ON_TOP = frozenset({3, 4, 7, 8})
"""The orientations in which the last stored row or column is shown at the top."""
_RESAMPLING = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_STRIP_PIXELS = 2**20


@dataclass(frozen=True)
class DeepPixels:
    """Samples of more than 8 bits, [height, width] or [height, width, 3].

    `full_scale` is the value of white at their bit depth. Floats and signed integers have none.
    """

    values: NDArray[Any]
    full_scale: int | None
    alpha: Image.Image | None = None


@dataclass(frozen=True)
class Picture:
    """Pixels as they are stored, and the EXIF orientation that they are to be shown in."""

    pixels: Image.Image | DeepPixels
    orientation: int = 1

    def rgb(self, value_range: ValueRange | None = None) -> Image.Image:
        """Return the picture upright, in 8-bit RGB with no transparency.

        The result may be the very image that was decoded.
        """
        image = self._eight_bits(value_range)
        return self._upright(_flattening(image)(image))

    def square(self, size: int, preprocessing: Preprocessing) -> Image.Image:
        """Return what `rgb` gives as a square of `size`, without making a copy of a large image."""
        image = self._eight_bits(preprocessing.value_range)
        flatten, resampling = _flattening(image), _RESAMPLING[preprocessing.interpolation]
        is_sideways = self.orientation in _SIDEWAYS
        width, height = image.size[::-1] if is_sideways else image.size
        left, top, right, bottom = 0.0, 0.0, float(width), float(height)
        if preprocessing.fit == "crop":
            side = min(width, height)
            left, right = (width - side) / 2, (width + side) / 2
            top, bottom = (height - side) / 2, (height + side) / 2
        if width * height <= _STRIP_PIXELS or width <= size:
            whole = self._upright(flatten(image))
            return whole.resize((size, size), resampling, (left, top, right, bottom))
        # Pillow too resizes along one axis and then the other, so only the rounding can differ.
        narrow = Image.new("RGB", (size, height))
        for start, stored in strips(image, of_columns=is_sideways):
            strip = self._upright(flatten(stored))
            rows = strip.height
            position = height - start - rows if self.orientation in _LAST_ON_TOP else start
            narrow.paste(
                strip.resize((size, rows), resampling, (left, 0, right, rows)), (0, position)
            )
        return narrow.resize((size, size), resampling, (0, top, size, bottom))

    def _eight_bits(self, value_range: ValueRange | None) -> Image.Image:
        if not isinstance(self.pixels, DeepPixels):
            return self.pixels
        image = to_eight_bits(self.pixels.values, self.pixels.full_scale, value_range)
        if self.pixels.alpha is not None:
            image.putalpha(self.pixels.alpha)
        return image

    def _upright(self, image: Image.Image) -> Image.Image:
        turn = _UPRIGHT.get(self.orientation)
        return image if turn is None else image.transpose(turn)


def strips(image: Image.Image, *, of_columns: bool = False) -> Iterator[tuple[int, Image.Image]]:
    """Yield a few rows or columns at a time, each strip with the number of its first."""
    width, height = image.size
    length, across = (width, height) if of_columns else (height, width)
    step = max(1, _STRIP_PIXELS // across)
    for start in range(0, length, step):
        end = min(start + step, length)
        yield start, image.crop((start, 0, end, height) if of_columns else (0, start, width, end))


def _flattening(image: Image.Image) -> Callable[[Image.Image], Image.Image]:
    """Choose how any part of `image` becomes RGB: over white, unless that leaves nothing to see."""
    if not image.has_transparency_data:
        return lambda part: part if part.mode == "RGB" else part.convert("RGB")
    is_drawn, hidden_colours = False, set()
    for _, strip in strips(image):
        colours = _rgba(strip)
        if _only_colour(_over("white", colours)) != (255, 255, 255):
            return partial(_over, "white")
        is_drawn |= colours.getchannel("A").getbbox() is not None
        hidden_colours.add(_only_colour(colours.convert("RGB")))
    if is_drawn:  # A white drawing on nothing.
        return partial(_over, "black")
    if len(hidden_colours) == 1 and None not in hidden_colours:  # An empty canvas.
        return partial(_over, "white")
    # Screen grabbers write a fourth channel and leave it at zero.
    return lambda part: _rgba(part).convert("RGB")


def _rgba(image: Image.Image) -> Image.Image:
    if image.mode == "RGBA":
        return image
    return (image.convert("LA") if image.mode == "La" else image).convert("RGBA")


def _over(background: str, image: Image.Image) -> Image.Image:
    colours, shown = _rgba(image), Image.new("RGB", image.size, background)
    shown.paste(colours, mask=colours)
    return shown


def _only_colour(image: Image.Image) -> object:
    """Return the image's only colour, or None if it has several."""
    counted = image.getcolors(1)  # It stops at the second colour that it meets.
    return counted[0][1] if counted else None
