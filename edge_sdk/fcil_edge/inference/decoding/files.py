"""Image files and PIL images, decoded with all the bits that they store."""

import io
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from fcil_edge.inference.decoding import tiff
from fcil_edge.inference.decoding.memory import Turn
from fcil_edge.inference.decoding.metadata import without_metadata
from fcil_edge.inference.decoding.picture import DeepPixels, Picture, strips
from fcil_edge.inference.decoding.truncation import load_whole
from fcil_proto.errors import FcilError, ImageError, MissingExtraError

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"}
    | {".webp", ".tif", ".tiff", ".avif", ".heic", ".heif"}
)
# Only these decoders see a file: some of Pillow's others start external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypheim", b"ftypheis", b"ftyphevc", b"ftypmif1")
_SIXTEEN_BITS = 2**16 - 1

# Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
_OTHER_BYTE_ORDER = {"L": "B", "B": "L", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTE_MODES = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in _OTHER_BYTE_ORDER.items()
} | {"LA;16B": "RGBA"}


def open_image(file: BinaryIO) -> Image.Image:
    """Open an image file, reading its header alone."""
    file.seek(0)
    start = file.read(32)
    file.seek(0)
    if start.startswith(tiff.SIGNATURES):
        return tiff.TiffFile(file)
    if start[4:12] in _HEIC_BRANDS and b"avif" not in start:
        return _open_heic(file)
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        raise UnidentifiedImageError(
            f"it is not a {', '.join(_FORMATS)} or HEIC image, or its start is damaged."
        ) from None


def decode_file(file: BinaryIO, size: int, turn: Turn) -> Picture:
    """Decode a file's first frame.

    A large JPEG is reduced, but stays at least twice `size` pixels a side.
    """
    try:
        return _decode(file, size, turn)
    except (FcilError, MemoryError):
        raise
    except Exception:
        # Pillow also parses profiles and comments, and fails at a large or damaged one.
        file.seek(0)
        content = file.read()
        bare = without_metadata(content)
        if bare == content:
            raise
    return _decode(io.BytesIO(bare), size, turn)


def decode_image(image: Image.Image, turn: Turn) -> Picture:
    """Decode a caller's PIL image, at its current frame."""
    if _is_closed(image):
        raise ImageError(
            "it was closed. Use it inside its `with` block, or pass its path or a copy()."
        )
    if isinstance(image, TiffImageFile):
        tiff.check_layout(image.tag_v2)
    if _loses_bits_on_loading(image) and image.tell() == 0:
        return decode_file(image.fp, max(image.size), turn)  # type: ignore[attr-defined]
    return _load(image, turn)


def _open_heic(file: BinaryIO) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ModuleNotFoundError:
        raise MissingExtraError("pillow_heif, which reads HEIC,", "heic") from None
    # Called directly, since registering the plugin would alter the host app's Pillow.
    reader: Callable[[BinaryIO], Image.Image] = HeifImageFile
    return reader(file)


def _decode(file: BinaryIO, size: int, turn: Turn) -> Picture:
    image = open_image(file)
    if image.format in ("JPEG", "MPO"):
        # Decode at 1/2, 1/4 or 1/8 scale, but leave the resize a factor of two to smooth.
        image.draft(None, (2 * size, 2 * size))
    if not _loses_bits_on_loading(image):
        return _load(image, turn)
    turn.take(*image.size)
    if image.format == "PPM":
        return Picture(_deep_ppm(image, file))
    return _sixteen_bit_colour(file)


def _load(image: Image.Image, turn: Turn) -> Picture:
    turn.take(*image.size)
    load_whole(image)
    is_deep = image.mode.startswith(("I", "F"))
    return Picture(_deep_grey(image) if is_deep else image, _orientation(image))


def _is_closed(image: Image.Image) -> bool:
    if isinstance(image, ImageFile.ImageFile) and image.tile:  # Its pixels are still in its file.
        return image.fp is None or getattr(image.fp, "closed", False)
    try:
        image.load()
    except ValueError as error:  # Pillow has no other way to ask.
        if "closed image" in str(error):
            return True
        raise
    return False


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a file with damaged EXIF as it is stored, too.
        return 1


def _decoder_arguments(tile: Any) -> tuple[Any, ...]:
    """Return the arguments of one of Pillow's tiles. The first is the stored pixels' layout."""
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _loses_bits_on_loading(image: Image.Image) -> bool:
    if not isinstance(image, ImageFile.ImageFile) or not image.tile:
        return False
    tile = image.tile[0]
    if tile.codec_name == "ppm":
        return bool(_decoder_arguments(tile)[-1] > 255)
    return image.format in ("PNG", "TIFF") and _decoder_arguments(tile)[0] in _LOW_BYTE_MODES


def _deep_ppm(image: Any, file: BinaryIO) -> DeepPixels:
    """Read a PPM file's stored values, which Pillow would rescale by the header's maximum."""
    tile = image.tile[0]
    shape = (image.height, image.width, 3) if image.mode == "RGB" else (image.height, image.width)
    file.seek(tile.offset)
    values = np.frombuffer(file.read(), ">u2", int(np.prod(shape))).reshape(shape)
    return DeepPixels(values.astype(np.uint16), _decoder_arguments(tile)[-1])


def _sixteen_bit_colour(file: BinaryIO) -> Picture:
    """Decode the file twice, for the high and the low bytes, with one copy in memory at a time."""
    image: Any = open_image(file)
    layout, *_ = _decoder_arguments(image.tile[0])
    load_whole(image)
    orientation = _orientation(image)
    values = np.empty((image.height, image.width, 3), np.uint16)
    for start, strip in strips(image):
        values[start : start + strip.height] = np.asarray(strip)[..., :3]
    values <<= 8
    alpha = image.getchannel("A") if image.mode == "RGBA" else None
    image = open_image(file)
    for index, tile in enumerate(image.tile):
        rest = _decoder_arguments(tile)[1:]
        image.tile[index] = tile._replace(args=(_LOW_BYTE_MODES[layout], *rest))
    # Read as four channels, grey with alpha has the grey's low byte second.
    channels = slice(1, 2) if layout == "LA;16B" else slice(3)
    for start, strip in strips(image):
        values[start : start + strip.height] |= np.asarray(strip)[..., channels]
    pixels = DeepPixels(values, _SIXTEEN_BITS, alpha or _colour_key(image, values))
    return Picture(pixels, orientation)


def _deep_grey(image: Image.Image) -> DeepPixels:
    values = np.asarray(image)
    alpha = _colour_key(image, values)
    full_scale = None
    if image.mode != "F" and values.min() >= 0 and values.max() <= _SIXTEEN_BITS:
        values, full_scale = values.astype(np.uint16, copy=False), _SIXTEEN_BITS
    if isinstance(image, TiffImageFile):
        if tiff.sample_bits(image.tag_v2) == 12:
            full_scale = 2**12 - 1
        if tiff.needs_inverting(image.tag_v2):
            values = -values if full_scale is None else full_scale - values
    return DeepPixels(values, full_scale, alpha)


def _colour_key(image: Image.Image, values: NDArray[Any]) -> Image.Image | None:
    """Return the alpha channel of a file that names one colour as transparent, or else None."""
    if "transparency" not in image.info:
        return None
    opaque = np.atleast_3d(values != image.info["transparency"]).any(axis=2)
    return Image.fromarray(opaque.astype(np.uint8) * 255)
