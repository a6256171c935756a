"""Telling whether a video file is shorter than its own structure says.

FFmpeg takes a cut for the end.
"""

import io
import struct
from typing import TypeAlias

SeekableFile: TypeAlias = io.BytesIO | io.FileIO

_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_GIF_END = b"\x00;"
_EDGE_BYTES = 256
_MOST_BOXES = 10**6


def is_cut_short(file: SeekableFile) -> bool:
    """Return whether a video file is shorter than its own structure says.

    The answer is False for a format that does not say how long it is. The file is left at its
    start.
    """
    size = file.seek(0, io.SEEK_END)
    try:
        start = _read(file, 0, _EDGE_BYTES)
        if start.startswith(_MATROSKA):
            return _segment_end(start) > size
        if start.startswith(b"RIFF"):  # Of AVI. A recorder that cannot seek leaves all bits set.
            return size < 8 + int.from_bytes(start[4:8], "little") < 2**32
        if start.startswith(b"GIF8"):
            return _GIF_END not in _read(file, max(size - _EDGE_BYTES, 0), _EDGE_BYTES)
        return start[4:8] == b"ftyp" and _has_cut_box(file, size)
    finally:
        file.seek(0)


def _read(file: SeekableFile, place: int, count: int) -> bytes:
    file.seek(place)
    return file.read(count)


def _segment_end(start: bytes) -> int:
    """Return where Matroska's one large element ends, or 0 if the recorder did not know."""
    _, found, rest = start.partition(_SEGMENT)
    if not found or not rest:
        return 0
    width = 9 - rest[0].bit_length()  # The size's leading zeros say how many bytes it has.
    unknown = 2 ** (7 * width) - 1
    length = int.from_bytes(rest[:width]) & unknown
    return 0 if length == unknown else len(start) - len(rest) + width + length


def _has_cut_box(file: SeekableFile, size: int) -> bool:
    """Return whether an MP4 or QuickTime file ends inside a box.

    Some cameras append data that is no box, so only known kinds count.
    """
    place = 0
    for _ in range(_MOST_BOXES):
        length, kind, long_length = struct.unpack(">I4sQ", _read(file, place, 16).ljust(16, b"\0"))
        length = long_length if length == 1 else length
        place += length
        if length < 8 or place >= size:
            return place > size and kind in (b"mdat", b"moov", b"moof")
    return False
