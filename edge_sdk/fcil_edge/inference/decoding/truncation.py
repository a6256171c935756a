"""Loading an image so that a file that was cut short fails, and is not filled with grey.

libjpeg fills in what is missing before an end marker, and small cameras put one after a frame that
has overrun their buffer. Pillow fills in any file once the host app sets `LOAD_TRUNCATED_IMAGES`.
"""

import struct
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile

from fcil_proto.errors import ImageError

# ITU-T T.81, B.1.1. In coded data, 0xFF is followed by zero, by a restart marker or by more fill.
_IS_MARKER = ~np.isin(np.arange(256), [0x00, 0x01, *range(0xD0, 0xD9), 0xFF])
_SEARCH_BYTES = 2**16
_MOST_SEGMENTS = 10_000
_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME, _SCAN, _END = (0xC0, 0xC1), 0xC2, 0xDA, 0xD9
_COEFFICIENTS = 64
_LOOKAHEAD = b"\xff\x00" * 8
"""libjpeg reads up to eight bytes ahead. These are all ones, which is no Huffman code."""


class _Segment(NamedTuple):
    """`start` is the position of its marker, and `end` the first after its header."""

    kind: int
    header: bytes
    start: int
    end: int


def load_whole(image: Image.Image) -> None:
    """Load the pixels. Raises ImageError if the file ends before they do."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None:
        image.load()
        return
    read: Callable[[int], bytes] = getattr(image, "load_read", image.fp.read)
    if image.tile[0].codec_name == "jpeg" and image.format in ("JPEG", "MPO"):
        image.fp.seek(image.tile[0].offset)
        # All at once, since Pillow asks for no more bytes than the file has.
        chunks = [b"", _without_false_end(image.fp.read())]

        def read(size: int) -> bytes:
            return chunks.pop()

    def read_more(size: int) -> bytes:
        try:
            data = read(size)
        except (IndexError, struct.error):  # A PNG file ends within a chunk's header.
            data = b""
        if not data:
            raise _truncated()
        return data

    hooked: Any = image
    hooked.load_read = read_more  # Pillow's hook for a format's own way of reading.
    try:
        image.load()
    finally:
        del hooked.load_read


def _without_false_end(jpeg: bytes) -> bytes:
    """Return bytes for which the decoder asks for more, if the picture in them is not whole."""
    segments = list(islice(_segments(jpeg), _MOST_SEGMENTS))
    kinds = (*_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME)
    frame = next((segment for segment in segments if segment.kind in kinds), None)
    scans = [segment for segment in segments if segment.kind == _SCAN]
    if frame is None or not scans:
        return jpeg
    components, is_progressive = frame.header[5], frame.kind == _PROGRESSIVE_FRAME
    if is_progressive or scans[0].header[0] < components:
        # The decoder reads several scans up to the end marker, so that has to stay.
        finished = {pair for scan in scans for pair in _finished_by(scan.header, is_progressive)}
        if len(finished) < components * _COEFFICIENTS:
            raise _truncated()
        return jpeg
    following = next((segment for segment in segments if segment.start >= scans[0].end), None)
    # With no marker after them, zeros are the unwritten part of a file or of a buffer.
    return (jpeg[: following.start] if following else jpeg.rstrip(b"\0")) + _LOOKAHEAD


def _segments(jpeg: bytes) -> Iterator[_Segment]:
    position = 0
    while (start := _next_marker(jpeg, position)) is not None:
        kind, position = jpeg[start + 1], start + 2 + int.from_bytes(jpeg[start + 2 : start + 4])
        yield _Segment(kind, jpeg[start + 4 : position], start, position)
        if kind == _END:
            return


def _next_marker(jpeg: bytes, position: int) -> int | None:
    """Search with NumPy, since a regular expression adds a sixth to a large photo's decoding."""
    if position + 1 < len(jpeg) and jpeg[position] == 0xFF and _IS_MARKER[jpeg[position + 1]]:
        return position
    for start in range(position, len(jpeg), _SEARCH_BYTES):
        block = np.frombuffer(jpeg, np.uint8)[start : start + _SEARCH_BYTES + 1]
        candidates = np.flatnonzero(block[:-1] == 0xFF)
        if (found := candidates[_IS_MARKER[block[candidates + 1]]]).size:
            return start + int(found[0])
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
