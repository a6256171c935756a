"""Small whole numbers in about as many bits as their entropy, even if that is far below one.

DEFLATE spends at least a bit on a symbol, so the numbers are first split into rows of flags, eight
to a byte: which are not 0; the signs of those; which of those are above 1 in size; and so on.
"""

import zlib

import numpy as np
import numpy.typing as npt

from fcil_proto.errors import ProtocolError
from fcil_proto.limits import MESSAGE_BYTES

Integers = npt.NDArray[np.int16]
_Flags = npt.NDArray[np.bool]
_Row = tuple[npt.NDArray[np.uint8], int]
"""Flags, eight to a byte, and how many there are."""
LARGEST = 2047
_OWN_CODE_BYTES = 256
"""A row of flags with more bytes than this pays for a Huffman code of its own."""
_SPARSE = 0.02
_MOST_BYTES_A_NUMBER = 16


def pack(numbers: Integers) -> bytes:
    """Pack whole numbers into bytes. No number may be above `LARGEST` in size."""
    flat = numbers.ravel()
    is_nonzero = flat != 0
    # `compress` is several times as fast as indexing, for flags that follow no pattern.
    left = flat.compress(is_nonzero)
    rows, sizes = [is_nonzero, left < 0], np.abs(left)
    for size in range(1, int(sizes.max(initial=0)) + 1):
        rows.append(sizes > size)
        sizes = sizes.compress(rows[-1])
    packed = [np.packbits(row).tobytes() for row in rows]
    # Runs pay only where nearly all numbers are 0.
    is_sparse = len(left) < _SPARSE * len(flat)
    strategy = zlib.Z_RLE if is_sparse else zlib.Z_HUFFMAN_ONLY
    coder = zlib.compressobj(wbits=-zlib.MAX_WBITS, memLevel=9, strategy=strategy)
    parts = []
    for row in packed:
        parts.append(coder.compress(row))
        if len(row) > _OWN_CODE_BYTES:
            parts.append(coder.flush(zlib.Z_BLOCK))
    return b"".join(parts) + coder.flush()


def unpack(data: bytes, count: int) -> Integers:
    """Undo `pack`. Raises ProtocolError unless `data` holds exactly `count` numbers."""
    try:
        most = min(_MOST_BYTES_A_NUMBER * count + 2 * LARGEST, MESSAGE_BYTES)
        inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, most)
    except zlib.error as error:
        raise ProtocolError(f"The numbers of an array are damaged: {error}") from None
    packed, end = np.frombuffer(inflated, np.uint8), 0

    def next_row(length: int) -> _Row:
        nonlocal end
        start, end = end, end + (length + 7) // 8
        if end > len(packed):
            raise ProtocolError("The numbers of an array are cut short.")
        return packed[start:end], length

    is_nonzero = _flags(next_row(count))
    left = int(np.count_nonzero(is_nonzero))
    signs = 1 - 2 * _flags(next_row(left)).view(np.int8)
    rows: list[_Row] = []
    while left and len(rows) < LARGEST:
        rows.append(next_row(left))
        left = int(np.count_nonzero(_flags(rows[-1])))
    if left or end != len(packed):
        raise ProtocolError("The numbers of an array do not fit its shape.")
    # From the largest size down, which needs no table of where each number belongs.
    sizes = np.zeros(0, np.int16)
    for size in range(len(rows), 0, -1):
        sizes = _placed(sizes, _flags(rows[size - 1]), size)
    return _placed(sizes * signs, is_nonzero, 0)


def _flags(row: _Row) -> _Flags:
    packed, length = row
    return np.unpackbits(packed, count=length).view(bool)


def _placed(numbers: Integers, flags: _Flags, other: int) -> Integers:
    """Return an array with `numbers` in turn where `flags` are set, and `other` elsewhere."""
    placed = np.empty(len(flags), np.int16)
    placed.fill(other)
    placed[flags.nonzero()] = numbers
    return placed
