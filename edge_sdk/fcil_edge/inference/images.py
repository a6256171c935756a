"""Turning an image, as people have it, into the square of RGB pixels that an extractor takes.

Every device of a fleet must prepare images alike, so this is the only place that does it.
"""

import hashlib
import inspect
import io
import os
import re
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from fcil_edge.inference.decoding.arrays import check_array, decode_array, from_bgr
from fcil_edge.inference.decoding.files import decode_file, decode_image, open_image
from fcil_edge.inference.decoding.limits import MAX_PIXELS, check_length
from fcil_edge.inference.decoding.memory import Turn
from fcil_edge.inference.decoding.picture import DeepPixels, Picture
from fcil_edge.inference.region import ImagePart
from fcil_proto.errors import FcilError, ImageError, InputError
from fcil_proto.extractor import Preprocessing


class UnreadableImage:
    """A placeholder for an image that `as_images` could not take. Reading it raises the reason."""

    def __init__(self, message: str) -> None:
        self.message = message


class _FileContent:
    """What an open file held, and that file's name for messages."""

    def __init__(self, content: bytes, filename: str) -> None:
        self.content, self.filename = content, filename


Pixels: TypeAlias = NDArray[np.uint8]
ImageSource: TypeAlias = (
    str
    | os.PathLike[str]
    | bytes
    | Image.Image
    | NDArray[Any]
    | UnreadableImage
    | _FileContent
    | ImagePart[Any]
)

_BUFFERS = (bytes, bytearray, memoryview)
_READY = (str, os.PathLike, bytes, Image.Image, UnreadableImage, _FileContent, ImagePart)
_CHUNK_BYTES = 2**18
_MAY_HOLD_PASSWORD = re.compile(r"^[a-z]{2,}:/|:[^/\\]*@|[?&]\w+=", re.IGNORECASE)
"""A pattern for an address that was given for a path, with or without its scheme."""
FINGERPRINT_BYTES = 16
_DEFAULT = Preprocessing()


def as_image(image: object, *, bgr: bool = False) -> ImageSource:
    """Return one image as a user gave it, in a form that can be read more than once.

    Args:
        image: A path, a file's bytes, a binary file object, a PIL image or a NumPy array. A file
            object is read now, from its start if it can seek, and is left open.
        bgr: An array's channels are OpenCV's BGR or BGRA. Other kinds of image are unaffected.

    Raises:
        InputError: `image` is a collection of images.
        ImageError: It is no image, or its file object cannot be read.
    """
    if _is_collection(image):
        raise InputError(
            f"Expected one image, and got a collection ({_type_name(image)}). For several images, "
            "use `predict_all`."
        )
    return _as_source(image, bgr)


def as_images(images: object, *, bgr: bool = False) -> Iterator[ImageSource]:
    """Apply `as_image` to one image or, lazily, to each of an iterable.

    A member that is no image does not end the iteration. It becomes an `UnreadableImage`, whose
    ImageError is raised where it is read, as a damaged file's is.

    Raises:
        ImageError: `images` is neither an image nor an iterable.
    """
    if isinstance(images, Iterable) and _is_collection(images):
        return (_as_member(image, bgr) for image in images)
    if is_single_image(images):
        return iter([_as_member(images, bgr)])
    return iter([_as_source(images, bgr)])


def _as_member(image: object, bgr: bool) -> ImageSource:
    try:
        return _as_source(image, bgr)
    except ImageError as error:
        return UnreadableImage(str(error))


def _as_source(image: Any, bgr: bool) -> ImageSource:
    if isinstance(image, _READY):
        return image
    with _reading(image):
        if isinstance(image, np.ndarray):
            check_array(image)
            return from_bgr(image) if bgr else image
        if isinstance(image, bytearray | memoryview):
            return bytes(image)
        if hasattr(image, "read"):
            return _read_file_object(image)
        advice = " Convert a tensor to a uint8 NumPy array." if _is_tensor(image) else ""
        raise ImageError(
            "pass a path, a file's bytes, a binary file object, a PIL image or a NumPy array."
            + advice
        )


def _read_file_object(file: Any) -> _FileContent:
    if isinstance(file, io.TextIOBase):
        raise ImageError('it is open as text. Open it with mode "rb".')
    if getattr(file, "closed", False):
        raise ImageError("the file is closed. Keep it open until the call returns.")
    if inspect.iscoroutinefunction(file.read):
        raise ImageError("it is an asynchronous file. Pass the result of `await file.read()`.")
    if isinstance(file, io.BytesIO):  # It shares its bytes, so a large upload is not copied.
        check_length(len(content := file.getvalue()))
        return _FileContent(content, shown_name(file))
    # A file that was just written to stands at its end.
    position = file.tell() if hasattr(file, "seekable") and file.seekable() else None
    if position is not None:
        file.seek(0)
    received = bytearray()
    while chunk := file.read(_CHUNK_BYTES):
        received += chunk
        check_length(len(received))
    if position is not None:
        file.seek(position)
    return _FileContent(bytes(received), shown_name(file))


def _is_tensor(value: object) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not is_single_image(value) and not _is_tensor(value)


def _type_name(value: object) -> str:
    if value is None:
        return "None"
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package in ("builtins", "_io") else f"{package}.{kind.__name__}"


def prepare(image: ImageSource, size: int, preprocessing: Preprocessing = _DEFAULT) -> Pixels:
    """Return the image upright, in RGB and resized: a new uint8 array [size, size, 3]."""
    if isinstance(image, ImagePart):
        whole = upright_pixels(image.whole, image.region.whole_size(size), preprocessing)
        image, preprocessing = image.region.cut(whole), replace(preprocessing, fit="stretch")
    with _reading(image):
        return _square(image, size, preprocessing)


def upright_pixels(image: ImageSource, size: int, preprocessing: Preprocessing) -> Pixels:
    """Return all of the image in RGB, [height, width, 3].

    A large JPEG is reduced as it is for `size`.
    """
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,):
        return image
    with _reading(image), Turn() as turn:
        return np.asarray(_decode(image, size, turn).rgb(preprocessing.value_range))


def deep_values(image: ImageSource) -> NDArray[Any] | None:
    """Return the samples that a value range would apply to, or None for an image of 8 bits."""
    with _reading(image), Turn() as turn:
        # The size reduces only JPEG files, which have 8 bits.
        pixels = _decode(image, 1, turn).pixels
    return pixels.values if isinstance(pixels, DeepPixels) else None


def fingerprint(image: ImageSource) -> bytes:
    """Return a 16-byte hash of the content. Files are not decoded.

    A file and its bytes agree, and so do a PIL image and its array.
    """
    with _reading(image):
        if isinstance(image, ImagePart):
            digest = hashlib.sha256(fingerprint(image.whole) + struct.pack("<4d", *image.region))
        elif isinstance(image, Image.Image | np.ndarray):
            pixels = _pixels_to_hash(image)
            digest = hashlib.sha256(f"pixels {pixels.shape}".encode())
            digest.update(np.ascontiguousarray(pixels).data)
        else:
            digest = hashlib.sha256()
            with _open_file(image, buffering=0) as file:
                while chunk := file.read(_CHUNK_BYTES):
                    digest.update(chunk)
    return digest.digest()[:FINGERPRINT_BYTES]


def is_single_image(value: object) -> bool:
    """Return True for one image, and False for a collection. Files and arrays are iterable too."""
    if isinstance(value, np.ndarray):
        return value.ndim == 0 or (value.dtype.kind not in "OUS" and value.ndim != 4)
    return isinstance(value, (*_READY, *_BUFFERS)) or hasattr(value, "read")


def file_content(image: ImageSource) -> bytes | None:
    """Return the bytes of a file that was given as bytes or as an open file, or else None."""
    if isinstance(image, _FileContent):
        return image.content
    return image if isinstance(image, bytes) else None


def has_image_content(path: str | os.PathLike[str]) -> bool:
    """Return whether the file starts like an image of a supported format, whatever its name."""
    try:
        with _reading(path), _open_file(path) as file:
            open_image(file)
    except ImageError:
        return False
    return True


class Snapshot:
    """An image that no longer depends on its source, which the caller may now overwrite.

    Only that much is done at once. Decoding waits for `pixels`, which any thread may call.
    """

    def __init__(self, image: ImageSource, size: int, preprocessing: Preprocessing) -> None:
        self._size, self._preprocessing = size, preprocessing
        self._name = shown_name(image)
        self._content: bytes | Pixels
        if isinstance(image, Image.Image | np.ndarray | ImagePart):
            self._content = prepare(image, size, preprocessing)
        else:
            with _reading(image), _open_file(image) as file:
                self._content = file.read()

    def pixels(self) -> Pixels:
        """Return what `prepare` gives for the image."""
        if not isinstance(self._content, bytes):
            return self._content
        with _reading(self._name):
            return _square(self._content, self._size, self._preprocessing)


def shown_name(image: object) -> str:
    """Return what a message calls an image or a video file."""
    if isinstance(image, str | os.PathLike):
        path = os.fsdecode(image)
        is_address = _MAY_HOLD_PASSWORD.search(path) and not os.path.lexists(path)
        return "the address, which was taken for a file's path" if is_address else path
    name = getattr(image, "filename", None) or getattr(image, "name", None)
    if name and isinstance(name, str | os.PathLike):
        return os.fsdecode(name)
    return f"the image given as {_type_name(image)}"


@contextmanager
def _reading(image: object) -> Iterator[None]:
    """Turn any failure into an ImageError that names the image."""
    if isinstance(image, UnreadableImage):
        raise ImageError(image.message)
    try:
        yield
    except Exception as error:  # Decoders raise SyntaxError, struct.error, EOFError and more.
        if isinstance(error, Image.DecompressionBombError):
            reason = f"it is too large. Shrink it to {MAX_PIXELS:,} pixels or fewer."
        elif isinstance(error, MemoryError) or "out of memory" in str(error)[:100]:
            reason = "there is not enough memory to decode it. Shrink it, or allow more memory."
        elif isinstance(error, Warning):
            reason = f"this program's warning filters make an error of Pillow's warning: {error}"
        elif isinstance(error, FcilError | UnidentifiedImageError):
            reason = str(error)
        elif isinstance(error, OSError) and error.strerror:
            reason = f"{error.strerror}."
        else:
            reason = f"it is damaged ({str(error) or type(error).__name__}). Replace or remove it."
        raise ImageError(f"Cannot read {shown_name(image)}: {reason}") from error


def _open_file(image: object, buffering: int = -1) -> BinaryIO:
    if isinstance(image, _FileContent):
        return io.BytesIO(image.content)
    if isinstance(image, _BUFFERS):
        check_length(len(image))
        return io.BytesIO(image)
    if not isinstance(image, str | os.PathLike):
        raise ImageError("pass a path, a file's bytes, a PIL image or a NumPy array.")
    status = os.stat(image)
    if not stat.S_ISREG(status.st_mode):  # Opening a named pipe would wait for ever.
        raise ImageError("it is a folder or a special file. Pass the path of an image file.")
    check_length(status.st_size)
    return open(image, "rb", buffering)


def _decode(image: ImageSource, size: int, turn: Turn) -> Picture:
    if isinstance(image, np.ndarray):
        return decode_array(image)
    if isinstance(image, Image.Image):
        return decode_image(image, turn)
    with _open_file(image) as file:
        return decode_file(file, size, turn)


def _pixels_to_hash(image: Image.Image | NDArray[Any]) -> NDArray[Any]:
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,):
        check_array(image)
        return image
    with Turn() as turn:
        picture = _decode(image, 1, turn)
        if isinstance(picture.pixels, DeepPixels):
            return picture.pixels.values
        return np.asarray(picture.rgb())


def _square(image: ImageSource, size: int, preprocessing: Preprocessing) -> Pixels:
    with Turn() as turn:
        return np.asarray(_decode(image, size, turn).square(size, preprocessing))
