"""Arrays as typed bytes: float32, quantised row by row, or whole numbers of one step."""

import math
import zlib
from typing import Annotated, Final, Literal, TypeAlias

import msgspec
import numpy as np
import numpy.typing as npt

from fcil_proto import integers, limits
from fcil_proto.errors import ProtocolError

Floats: TypeAlias = npt.NDArray[np.floating]
Ints: TypeAlias = npt.NDArray[np.integer]
Codes: TypeAlias = npt.NDArray[np.uint8]
Bits: TypeAlias = Literal[4, 8, 32]
WHOLE: Final = 1
"""The value of `Array.bits` for whole numbers, each in as many bits as it needs."""
_Extent = Annotated[int, msgspec.Meta(ge=0, le=limits.MESSAGE_BYTES)]

_LEAST_STEP = 1e-30
_MOST_STEPS = 32
"""The most steps in a typical value. Packing takes time and space for each step."""
_FEW_VALUES = 32
"""Python checks up to this many values in less time than numpy takes to begin."""
_CLIP_SIGMAS = 2.7
"""At 4 bits, values past this many deviations are clipped.

Finer steps for the rest lower the total error.
"""


def dequantise(codes: Codes, ranges: Floats) -> Floats:
    """Decode `codes` [..., D] to float32 [..., D], given each row's (low, step) as [..., 2]."""
    values: Floats = codes * ranges[..., 1:] + ranges[..., :1]
    return values


def is_in_range(values: Floats) -> bool:
    """Return whether every value is within `limits.MAGNITUDE`. A NaN fails every comparison."""
    if values.size <= _FEW_VALUES:
        return all(abs(value) <= limits.MAGNITUDE for value in values.ravel().tolist())
    if np.vdot(values, values) <= limits.MAGNITUDE**2 / 2:  # One pass settles nearly all arrays.
        return True
    return bool(-limits.MAGNITUDE <= values.min() <= values.max() <= limits.MAGNITUDE)


class Array(msgspec.Struct, array_like=True, frozen=True):
    """An array on the wire, at 32, 8 or 4 bits. Make one with `of`, and read it with `values`.

    Constructing or decoding one checks its size and its values.

    At 32 bits `data` is little-endian float32. Otherwise it holds unsigned codes, and `ranges`
    holds a float32 pair (low, step) for each row along the last axis, where value = low + step *
    code. At 4 bits, codes go two to a byte, low half first. The bytes of codes are raw DEFLATE:
    a Huffman code saves a tenth, since most values are near the middle of their range.

    With `WHOLE`, `data` is from `integers.pack`, and `ranges` is one float32: the step. A few bytes
    may then stand for many values, so they are checked only when decoded: `expect` a shape first.
    """

    shape: Annotated[tuple[_Extent, ...], msgspec.Meta(max_length=4)]
    """The array's shape, of up to four axes."""
    bits: Bits | Literal[1]
    """The bits for each value: 32, 8 or 4; or `WHOLE`, for whole numbers of one step."""
    data: bytes
    """The encoded values."""
    ranges: bytes = b""
    """The float32 numbers that turn codes or whole numbers into values. It is empty at 32 bits."""

    def __post_init__(self) -> None:
        if not self._fits_shape():
            raise ValueError(f"the bytes of an array do not fit its shape {self.shape}")
        if not is_in_range(np.frombuffer(self.data if self.bits == 32 else self.ranges, "<f4")):
            raise ValueError(f"an array holds NaN, infinity or a value past {limits.MAGNITUDE:g}")

    def _fits_shape(self) -> bool:
        if self.bits == WHOLE:
            return len(self.ranges) == 4
        if self.bits == 32:
            return not self.ranges and len(self.data) == 4 * math.prod(self.shape)
        has_ranges = bool(self.shape) and len(self.ranges) == 8 * math.prod(self.shape[:-1])
        return has_ranges and len(self._bytes()) == (math.prod(self.shape) * self.bits + 7) // 8

    def _bytes(self) -> bytes:
        try:
            # A Huffman code spends at least a bit on a byte, so nothing honest expands further.
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(self.data, 8 * len(self.data) + 1)
        except zlib.error as error:
            raise ValueError(f"the codes of an array are damaged: {error}") from None

    @classmethod
    def of(cls, values: Floats, bits: Bits = 32) -> "Array":
        """Encode a numpy array for the wire.

        Args:
            values: The numbers, each finite and at most `limits.MAGNITUDE` in size.
            bits: 32 for float32. At 8 or 4, each row along the last axis is rounded to even steps
                over its own range, and at 4 its outliers are clipped first.

        Raises:
            ValueError: The array would hold NaN, infinity or a value that is too large.
        """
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
        codes = np.rint(scaled).clip(0, top).astype(np.uint8)
        return cls.from_codes(codes.reshape(values.shape), np.hstack([low, step]), bits)

    @classmethod
    def from_codes(cls, codes: Codes, ranges: Floats, bits: Bits) -> "Array":
        """Make an array at 4 or 8 bits from the codes and the ranges that `codes` returns."""
        packed = codes.ravel()
        if bits == 4:
            packed = np.pad(packed, (0, packed.size % 2))
            packed = packed[::2] | np.left_shift(packed[1::2], 4, dtype=np.uint8)
        coder = zlib.compressobj(wbits=-zlib.MAX_WBITS, strategy=zlib.Z_HUFFMAN_ONLY)
        data = coder.compress(packed.tobytes()) + coder.flush()
        return cls(codes.shape, bits, data, np.asarray(ranges, "<f4").tobytes())

    @classmethod
    def of_integers(cls, numbers: integers.Integers, step: float = 1.0) -> "Array":
        """Make a `WHOLE` array whose values are `numbers` times `step`.

        No number may be above `integers.LARGEST` in size.
        """
        return cls(numbers.shape, WHOLE, integers.pack(numbers), np.array(step, "<f4").tobytes())

    @classmethod
    def in_steps(cls, values: Floats, step: float) -> "Array":
        """Make a `WHOLE` array by rounding `values` to `step`, or to a larger step if need be."""
        sizes = np.abs(values)
        step = max(step, float(sizes.max()) / integers.LARGEST, float(sizes.mean()) / _MOST_STEPS)
        step = max(step, _LEAST_STEP)
        return cls.of_integers(np.rint(values / step).astype(np.int16), step)

    def whole_numbers(self) -> integers.Integers:
        """Return the number of steps in each value of a `WHOLE` array."""
        return integers.unpack(self.data, math.prod(self.shape)).reshape(self.shape)

    def codes(self) -> tuple[Codes, Floats]:
        """Return a 4- or 8-bit array's codes, a byte each, and its rows' (low, step) [..., 2]."""
        codes: Codes = np.frombuffer(self._bytes(), np.uint8)
        if self.bits == 4:
            halves = np.stack([codes & 15, codes >> 4], axis=1, dtype=np.uint8)
            codes = halves.ravel()[: math.prod(self.shape)]
        ranges = np.frombuffer(self.ranges, "<f4").reshape(*self.shape[:-1], 2)
        return codes.reshape(self.shape), ranges

    def values(self, *shape: int) -> Floats:
        """Decode the array to a float32 numpy array, which may be read-only.

        Args:
            *shape: The shape that the array must have. With none, any shape will do.

        Raises:
            ProtocolError: The array has another shape, or its whole numbers are damaged.
        """
        if shape:
            self.expect(*shape)
        if self.bits == 32:
            return np.frombuffer(self.data, "<f4").reshape(self.shape)
        if self.bits != WHOLE:
            return dequantise(*self.codes())
        return self.times_step(self.whole_numbers())

    def times_step(self, numbers: integers.Integers) -> Floats:
        """Return the values of a `WHOLE` array, from the `numbers` that `whole_numbers` gave."""
        values: Floats = numbers * np.frombuffer(self.ranges, "<f4")[0]
        if not is_in_range(values):
            raise ProtocolError(f"An array holds a value past {limits.MAGNITUDE:g}.")
        return values

    def rows(self, rows: list[int]) -> "Array":
        """Return the given rows of a matrix as a new array, with their values unchanged."""
        if self.bits == 32:
            return self.of(self.values()[rows])
        if self.bits == WHOLE:
            return msgspec.structs.replace(
                self.of_integers(self.whole_numbers()[rows]), ranges=self.ranges
            )
        codes, ranges = self.codes()
        return self.from_codes(codes[rows], ranges[rows], self.bits)

    def expect(self, *shape: int) -> None:
        """Raise ProtocolError unless the array has this shape."""
        if self.shape != shape:
            raise ProtocolError(f"An array has shape {self.shape} where {shape} was expected.")
