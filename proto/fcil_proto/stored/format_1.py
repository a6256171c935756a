"""Reading format 1, for the migrations of both stores. They must agree on ids and on tags."""

import hashlib
import math
import zlib

import msgspec
import numpy as np

from fcil_proto.arrays import Bits
from fcil_proto.messages import SHORT_ID_BYTES, Transform
from fcil_proto.stored.records import StoredArray, StoredClass, StoredHead


class Format1Array(msgspec.Struct, array_like=True):
    """An array of format 1. At 4 bits, codes are two to a byte, low half first, and deflated."""

    shape: tuple[int, ...]
    bits: Bits
    data: bytes
    ranges: bytes = b""

    def stored(self) -> StoredArray:
        data = self.data
        if self.bits == 4:
            pairs = np.frombuffer(zlib.decompress(data, -zlib.MAX_WBITS), np.uint8)
            codes = np.stack([pairs & 15, pairs >> 4], axis=1).ravel()
            data = codes[: math.prod(self.shape)].tobytes()
        return StoredArray(self.shape, self.bits, data, self.ranges)


class Format1Groups(msgspec.Struct):
    name: str
    counts: tuple[int, ...]
    means: Format1Array
    paired: Format1Array | None = None

    def ids(self) -> tuple[bytes, ...]:
        """Derive the groups' ids from what both sides have stored, since format 1 had none."""
        content = hashlib.sha256(self.name.encode() + b"\0" + self.means.data + self.means.ranges)
        return tuple(
            hashlib.sha256(content.digest() + index.to_bytes(4, "little")).digest()[:SHORT_ID_BYTES]
            for index in range(len(self.counts))
        )


class _Class(msgspec.Struct, array_like=True):
    digest: bytes
    id: int
    name: str
    samples: int
    prototype: Format1Array


class _Format1Weights(msgspec.Struct, array_like=True):
    matrix: Format1Array
    columns: Format1Array | None = None


class _Format1Notice(msgspec.Struct):
    tag: int = 0
    tasks: int = 0


class _Format1Model(msgspec.Struct):
    notice: _Format1Notice
    space: str
    transform: Transform
    classes: list[_Class]
    digest: bytes
    weights: _Format1Weights
    bias: Format1Array
    scale: float
    spread: float


def migrated_tag(tag: int) -> int:
    """Return a tag of format 1, which had 63 bits, cut to the 53 that tags now have."""
    return tag % 2**53


def migrated_head(data: bytes) -> bytes:
    """Convert a stored head of format 1 to the bytes that `load_head` reads."""
    model = msgspec.msgpack.decode(data, type=_Format1Model)
    stored = StoredHead(
        migrated_tag(model.notice.tag),
        model.notice.tasks,
        model.space,
        model.transform,
        [
            StoredClass(c.id, c.name, c.samples, c.prototype.stored(), c.digest)
            for c in model.classes
        ],
        model.weights.matrix.stored(),
        model.weights.columns.stored() if model.weights.columns else None,
        model.bias.stored(),
        model.scale,
        model.spread,
        model.digest,
    )
    return msgspec.msgpack.encode(stored)
