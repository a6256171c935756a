"""What an extractor file says about itself, and how to read that without an ONNX library.

The file is an ONNX model from `images` (uint8 [N, size, size, 3], RGB) to `features`
(float32 [N, dim]). Its metadata entry `fcil` holds an `ExtractorInfo` as JSON.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from fcil_proto.errors import ExtractorError, InputError

FORMAT = 2
"""The newest format. Format 2 adds the value range, which a reader of format 1 would ignore."""
METADATA_KEY = "fcil"
INPUT = "images"
OUTPUT = "features"
MAX_SIZE = 1024
PROBE_SIZE = 32

Precision = Literal["float32", "fp16", "int8"]
Fit = Literal["crop", "stretch"]
Interpolation = Literal["bilinear", "bicubic"]
ValueRange = tuple[float, float]

_MOST_STORED_FEATURES = 16384
"""The most features that a file may have and still open, as released files may.

`limits.FEATURES` binds exports and fleets.
"""
_PROBE_BYTES = PROBE_SIZE * PROBE_SIZE * 3
_METADATA_PROPS, _KEY, _VALUE = 14, 1, 2  # Field numbers in onnx.proto.


class Preprocessing(msgspec.Struct, frozen=True):
    """How an upright image becomes a square of 8-bit RGB.

    Its centre is cropped, or all is stretched. In an image of more than 8 bits, the two values of
    `value_range` become black and white. Without one, they are the ends of the image's bit depth.
    """

    fit: Fit = "crop"
    interpolation: Interpolation = "bicubic"
    value_range: ValueRange | None = None

    def __post_init__(self) -> None:
        if self.value_range is not None:
            low, high = self.value_range
            if not 0 < high - low < math.inf:
                raise InputError(
                    f"A value range is a finite number and a higher one, not {low} and {high}."
                )

    def as_stored(self) -> dict[str, Any]:
        """Return the fields as a file and its space's id have them, without an unset range."""
        fields: dict[str, Any] = {"fit": self.fit, "interpolation": self.interpolation}
        if self.value_range is not None:
            fields["value_range"] = [float(value) for value in self.value_range]
        return fields


class Probe(msgspec.Struct, frozen=True):
    """A small RGB image, row by row, and its features as little-endian float32."""

    pixels: Annotated[bytes, Meta(min_length=_PROBE_BYTES, max_length=_PROBE_BYTES)]
    features: bytes

    def __repr__(self) -> str:
        return "Probe(...)"


class ExtractorInfo(msgspec.Struct, frozen=True, kw_only=True):
    """An extractor's description. Files with the same `space` may serve one fleet."""

    format: Annotated[int, Meta(ge=1)] = 1
    name: Annotated[str, Meta(min_length=1, max_length=200)]
    space: Annotated[str, Meta(pattern=r"^[0-9a-f]{1,32}\Z")]
    dim: Annotated[int, Meta(ge=1, le=_MOST_STORED_FEATURES)]
    size: Annotated[int, Meta(ge=1, le=MAX_SIZE)]
    precision: Precision
    preprocessing: Preprocessing
    probe: Probe
    # False when the graph takes one image only, or a batch would change its members' features.
    batchable: bool = True
    # The usual squared distance between two images' features, once they are transformed.
    scale: Annotated[float, Meta(ge=0, le=4)] | None = None

    def __post_init__(self) -> None:
        if len(self.probe.features) != 4 * self.dim:
            raise ValueError(f"the probe does not hold {self.dim} features")


class _Version(msgspec.Struct):
    format: int


def encode_info(info: ExtractorInfo) -> str:
    """Return the text of the metadata entry, in the oldest format that can hold `info`."""
    fields = msgspec.structs.asdict(info)
    fields["format"] = 1 if info.preprocessing.value_range is None else 2
    fields["preprocessing"] = info.preprocessing.as_stored()
    return msgspec.json.encode(fields).decode()


def read_info(model: bytes) -> ExtractorInfo:
    """Return the description that is stored in an extractor file, given the file's content."""
    try:
        entries = [
            dict(_fields(entry))
            for number, entry in _fields(memoryview(model))
            if number == _METADATA_PROPS
        ]
    except (ValueError, IndexError):
        raise ExtractorError(
            "The extractor is not a whole ONNX file. Copy it again, or make one with fcil-export."
        ) from None
    key = memoryview(METADATA_KEY.encode())
    text = next((entry.get(_VALUE) for entry in entries if entry.get(_KEY) == key), None)
    if text is None:
        raise ExtractorError(
            "The file has no fcil extractor description. Make an extractor with fcil-export; "
            "its --weights option also takes your own ONNX model."
        )
    try:
        version = msgspec.json.decode(text, type=_Version).format
        if version > FORMAT:
            raise ExtractorError(
                f"The extractor has format {version}, and this fcil reads up to {FORMAT}. "
                "Upgrade fcil."
            )
        return msgspec.json.decode(text, type=ExtractorInfo)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ExtractorError(
            f"The extractor's description is damaged ({error}). Export it again."
        ) from None


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the length-delimited fields of a protobuf message, by number. Nothing is copied."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        wire_type = tag & 7
        if wire_type not in (0, 2):  # ModelProto has only integers, strings and messages.
            raise ValueError("unexpected wire type")
        value, position = _varint(message, position)
        if wire_type == 2:
            if position + value > len(message):
                raise ValueError("truncated field")
            yield tag >> 3, message[position : position + value]
            position += value


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = message[start + index]
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("overlong integer")
