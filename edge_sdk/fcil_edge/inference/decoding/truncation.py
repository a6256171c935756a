"""Loading an image so that a file that was cut short fails, and is not filled with grey.

libjpeg fills in what is missing before an end marker, and small cameras put one after a frame that
has overrun their buffer. Pillow fills in any file once the host app sets `LOAD_TRUNCATED_IMAGES`.
"""

import os
import struct
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile

from fcil_proto.errors import ImageError

# ITU-T T.81, B.1.1. In coded data, 0xFF is followed by zero, by a restart marker or by more fill.
_IS_MARKER = ~np.isin(np.arange(256), [0x00, 0x01, *range(0xD0, 0xD9), 0xFF])
_BLOCK_BYTES = 2**16
_HEADER_BYTES = 16
"""The bytes that are read of a segment: all of a scan's header, and enough of a frame's."""
_MOST_SEGMENTS = 10_000
_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME, _SCAN, _END = (0xC0, 0xC1), 0xC2, 0xDA, 0xD9
_COEFFICIENTS = 64
_LOOKAHEAD = b"\xff\x00" * 8
"""Padding for libjpeg, which reads up to eight bytes ahead.

It is all ones, which is no Huffman code.
"""


class _Segment(NamedTuple):
    """A JPEG segment.

    `start` is the position of its marker, and `end` the first after its header.
    """

    kind: int
    header: bytes
    start: int
    end: int


def load_whole(image: Image.Image) -> None:
    """Load an image's pixels. Raises ImageError if the file ends before they do."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None:
        image.load()
        return
    hooked: Any = image
    # Some formats put another file in `fp` when they load.
    read: Callable[[int], bytes] = getattr(image, "load_read", lambda size: hooked.fp.read(size))
    if image.tile[0].codec_name == "jpeg" and image.format in ("JPEG", "MPO"):
        start = image.tile[0].offset
        blocks = _blocks(image.fp, start, *_true_end(image.fp, start))

        def read(size: int) -> bytes:  # Pillow asks for no more than the file has, and takes more.
            return next(blocks, b"")

    def read_more(size: int) -> bytes:
        try:
            data = read(size)
        except (IndexError, struct.error):  # A PNG file ends within a chunk's header.
            data = b""
        if not data:
            raise _truncated()
        return data

    hooked.load_read = read_more  # Pillow's hook for a format's own way of reading.
    try:
        image.load()
    finally:
        del hooked.load_read


def _blocks(file: IO[bytes], start: int, end: int, ending: bytes) -> Iterator[bytes]:
    file.seek(start)
    for position in range(start, end, _BLOCK_BYTES):
        yield file.read(min(_BLOCK_BYTES, end - position))
    yield ending


def _true_end(file: IO[bytes], start: int) -> tuple[int, bytes]:
    """Choose where a JPEG ends, and with what, so that the decoder of a cut one asks for more."""
    length = file.seek(0, os.SEEK_END)
    segments = list(islice(_segments(file, start), _MOST_SEGMENTS))
    kinds = (*_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME)
    frame = next((segment for segment in segments if segment.kind in kinds), None)
    scans = [segment for segment in segments if segment.kind == _SCAN]
    if frame is None or not scans:
        return length, b""
    components, is_progressive = frame.header[5], frame.kind == _PROGRESSIVE_FRAME
    if is_progressive or scans[0].header[0] < components:
        # The decoder reads several scans up to the end marker, so that has to stay.
        finished = {pair for scan in scans for pair in _finished_by(scan.header, is_progressive)}
        if len(finished) < components * _COEFFICIENTS:
            raise _truncated()
        return length, b""
    following = next((segment for segment in segments if segment.start >= scans[0].end), None)
    if following:
        return following.start, _LOOKAHEAD
    # With no marker after them, zeros are the unwritten part of a file or of a buffer.
    file.seek(0)
    return len(file.read().rstrip(b"\0")), _LOOKAHEAD


def _segments(file: IO[bytes], position: int) -> Iterator[_Segment]:
    while (start := _next_marker(file, position)) is not None:
        file.seek(start + 1)
        kind, length = file.read(1)[0], int.from_bytes(file.read(2))  # It counts itself.
        position = start + 2 + length
        yield _Segment(kind, file.read(min(max(length - 2, 0), _HEADER_BYTES)), start, position)
        if kind == _END:
            return


def _next_marker(file: IO[bytes], position: int) -> int | None:
    """Return the position of the next JPEG marker, or None.

    It searches with NumPy, which is several times as fast as a regular expression.
    """
    file.seek(position)
    if len(pair := file.read(2)) == 2 and pair[0] == 0xFF and _IS_MARKER[pair[1]]:
        return position
    file.seek(position)
    while len(block := np.frombuffer(file.read(_BLOCK_BYTES), np.uint8)) > 1:
        candidates = np.flatnonzero(block[:-1] == 0xFF)
        if (found := candidates[_IS_MARKER[block[candidates + 1]]]).size:
            return position + int(found[0])
        position = file.seek(position + len(block) - 1)
    return None


def _finished_by(scan: bytes, is_progressive: bool) -> list[tuple[int, int]]:
    """List each component and coefficient of which a scan has the last bit (T.81, B.2.3)."""
    if not scan or len(scan) != 4 + 2 * scan[0]:
        raise _truncated()
    first, last, bits = scan[-3:] if is_progressive else (0, _COEFFICIENTS - 1, 0)
    coefficients = range(0) if bits & 0x0F else range(first, last + 1)
    return [(component, index) for component in scan[1:-3:2] for index in coefficients]


def _truncated() -> ImageError:
    return ImageError(
        "it is truncated or damaged: its data ends before its picture does. Replace or remove it."
    )
