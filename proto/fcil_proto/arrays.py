"""Arrays as typed bytes: float32, or quantised row by row."""

import math
import zlib
from typing import Annotated, Literal, TypeAlias

import msgspec
import numpy as np
import numpy.typing as npt

from fcil_proto import limits
from fcil_proto.errors import ProtocolError

Floats: TypeAlias = npt.NDArray[np.floating]
Ints: TypeAlias = npt.NDArray[np.integer]
Bits: TypeAlias = Literal[4, 8, 32]
_Extent = Annotated[int, msgspec.Meta(ge=0, le=limits.MESSAGE_BYTES)]

_CLIP_SIGMAS = 2.7
"""At 4 bits, outliers past this are clipped: finer steps for the rest lower the total error."""


class Array(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """An array on the wire. Constructing or decoding one checks its size and its values.

    At 32 bits `data` is little-endian float32. Otherwise it holds unsigned codes, and `ranges`
    holds a float32 pair (low, step) for each row along the last axis, where value = low + step *
    code. At 4 bits, codes go two to a byte, low half first, and the bytes are raw DEFLATE: a
    Huffman code saves a tenth, since most values are near the middle of their range.
    """

    shape: Annotated[tuple[_Extent, ...], msgspec.Meta(max_length=4)]
    bits: Bits
    data: bytes
    ranges: bytes = b""

    def __post_init__(self) -> None:
        rows = 0 if self.bits == 32 else math.prod(self.shape[:-1])
        length = (math.prod(self.shape) * self.bits + 7) // 8
        is_whole = len(self.ranges) == 8 * rows and (self.bits == 32 or bool(self.shape))
        if not is_whole or len(self._bytes()) != length:
            raise ValueError(f"the bytes of an array do not fit its shape {self.shape}")
        values = np.frombuffer(self.data if self.bits == 32 else self.ranges, "<f4")
        # A NaN fails both comparisons.
        if (
            values.size
            and not -limits.MAGNITUDE <= values.min() <= values.max() <= limits.MAGNITUDE
        ):
            raise ValueError(f"an array holds NaN, infinity or a value past {limits.MAGNITUDE:g}")

    def _bytes(self) -> bytes:
        if self.bits != 4:
            return self.data
        try:
            # A Huffman code spends at least a bit on a byte, so nothing honest expands further.
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(self.data, 8 * len(self.data) + 1)
        except zlib.error as error:
            raise ValueError(f"the codes of an array are damaged: {error}") from None

    @classmethod
    def of(cls, values: Floats, bits: Bits = 32) -> "Array":
        """Encode `values`."""
        values = np.asarray(values, "<f4")
        if bits == 32:
            return cls(values.shape, bits, values.tobytes())
        rows = values.reshape(-1, values.shape[-1])
        low, high = rows.min(1, keepdims=True), rows.max(1, keepdims=True)
        if bits == 4:
            mean, reach = rows.mean(1, keepdims=True), _CLIP_SIGMAS * rows.std(1, keepdims=True)
            low, high = np.maximum(low, mean - reach), np.minimum(high, mean + reach)
        top = 2**bits - 1
        step = (high - low) / top
        scaled = np.divide(rows - low, step, out=np.zeros_like(rows), where=step > 0)
        codes = np.rint(scaled).clip(0, top).astype(np.uint8).ravel()
        data = codes.tobytes()
        if bits == 4:
            codes = np.pad(codes, (0, codes.size % 2))
            coder = zlib.compressobj(wbits=-zlib.MAX_WBITS, strategy=zlib.Z_HUFFMAN_ONLY)
            data = coder.compress((codes[::2] | codes[1::2] << 4).tobytes()) + coder.flush()
        return cls(values.shape, bits, data, np.hstack([low, step]).tobytes())

    def values(self, *shape: int) -> Floats:
        """Decode to float32, possibly read-only. If `shape` is given, any other is refused."""
        if shape:
            self.expect(*shape)
        if self.bits == 32:
            return np.frombuffer(self.data, "<f4").reshape(self.shape)
        codes = np.frombuffer(self._bytes(), np.uint8)
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=1).ravel()[: math.prod(self.shape)]
        ranges = np.frombuffer(self.ranges, "<f4").reshape(*self.shape[:-1], 2)
        decoded: Floats = codes.reshape(self.shape) * ranges[..., 1:] + ranges[..., :1]
        return decoded

    def expect(self, *shape: int) -> None:
        """Refuse any other shape."""
        if self.shape != shape:
            raise ProtocolError(f"An array has shape {self.shape} where {shape} was expected.")
