"""Removing the metadata that makes Pillow refuse a file whose pixels are whole."""

import zlib

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_JPEG_SIGNATURE = b"\xff\xd8"
_JPEG_SCAN = 0xDA
# Application segments, but for JFIF (0), EXIF (1) and Adobe (14), which set colours or orientation.
_JPEG_UNUSED_SEGMENTS = frozenset(range(0xE0, 0xF0)) - {0xE0, 0xE1, 0xEE}


def without_metadata(content: bytes) -> bytes:
    """Return a PNG or JPEG file with only what its picture depends on, and any other unchanged."""
    if content.startswith(_PNG_SIGNATURE):
        return _bare_png(content)
    if content.startswith(_JPEG_SIGNATURE):
        return _bare_jpeg(content)
    return content


def _bare_png(content: bytes) -> bytes:
    kept, start = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while start < len(content):
        # A chunk is its data's length, its type, the data and a checksum.
        end = start + 12 + int.from_bytes(content[start : start + 4])
        chunk, start = content[start:end], end
        kind = chunk[4:8]
        sound_exif = kind == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if kind in _PNG_PICTURE_CHUNKS or sound_exif:
            kept.append(chunk)
        elif not kind.isalpha():  # The chunks have ended.
            break
    return b"".join(kept)


def _bare_jpeg(content: bytes) -> bytes:
    kept, start = [_JPEG_SIGNATURE], len(_JPEG_SIGNATURE)
    while start + 4 <= len(content) and content[start] == 0xFF and content[start + 1] != _JPEG_SCAN:
        # A segment is 0xFF, its type, and a length that counts itself and the data.
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        if content[start + 1] not in _JPEG_UNUSED_SEGMENTS:
            kept.append(content[start:end])
        start = end
    return b"".join([*kept, content[start:]])
