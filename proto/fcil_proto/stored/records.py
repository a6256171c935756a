"""Arrays and heads as format 2 stores them. A change here needs a migration in both stores."""

from typing import Literal

import msgspec
import numpy as np

from fcil_proto.arrays import WHOLE, Array, Bits, Floats, dequantise
from fcil_proto.errors import ProtocolError, StateError
from fcil_proto.head import Head
from fcil_proto.messages import ClassEntry, Model, Transform, Weights


class StoredArray(msgspec.Struct, array_like=True, frozen=True):
    """An array as it is stored.

    At 32 bits `data` is little-endian float32. Otherwise it has a byte for each value, and `ranges`
    has a float32 pair (low, step) for each row, where value = low + step * byte. Whole numbers are
    as `integers.pack` gives them, with their float32 step in `ranges`.
    """

    shape: tuple[int, ...]
    bits: Bits | Literal[1]
    data: bytes
    ranges: bytes = b""

    @classmethod
    def of(cls, array: Array) -> "StoredArray":
        if array.bits in (32, WHOLE):
            return cls(array.shape, array.bits, array.data, array.ranges)
        return cls(array.shape, array.bits, array.codes()[0].tobytes(), array.ranges)

    def array(self) -> Array:
        if self.bits == 32 or self.bits == WHOLE:
            return Array(self.shape, self.bits, self.data, self.ranges)
        codes = np.frombuffer(self.data, np.uint8).reshape(self.shape)
        return Array.from_codes(codes, np.frombuffer(self.ranges, "<f4"), self.bits)

    def values(self) -> Floats:
        if self.bits in (32, WHOLE):
            return self.array().values()
        codes = np.frombuffer(self.data, np.uint8).reshape(self.shape)
        return dequantise(codes, np.frombuffer(self.ranges, "<f4").reshape(*self.shape[:-1], 2))


class StoredClass(msgspec.Struct, array_like=True, frozen=True):
    id: int
    name: str
    views: int
    prototype: StoredArray
    digest: bytes


class StoredHead(msgspec.Struct, frozen=True):
    tag: int
    tasks: int
    space: str
    transform: Transform
    classes: list[StoredClass]
    weights: StoredArray
    columns: StoredArray | None
    bias: StoredArray
    scale: float
    spread: float
    digest: bytes
    scaling: StoredArray | None = None
    variation: float = 0.0


def store_head(head: Head) -> bytes:
    model, weights = head.model, head.packed_weights
    classes = [
        StoredClass(
            entry.id, entry.name, entry.views, StoredArray.of(entry.prototype), entry.digest
        )
        for entry in head.classes
    ]
    stored = StoredHead(
        model.tag,
        model.tasks,
        model.space,
        model.transform,
        classes,
        StoredArray.of(weights.matrix),
        StoredArray.of(weights.columns) if weights.columns else None,
        StoredArray.of(model.bias),
        model.scale,
        model.spread,
        model.digest,
        StoredArray.of(model.scaling) if model.scaling else None,
        model.variation,
    )
    return msgspec.msgpack.encode(stored)


def load_head(data: bytes) -> Head:
    """Read a head that `store_head` wrote. Raises StateError if `data` is damaged."""
    try:
        stored = msgspec.msgpack.decode(data, type=StoredHead)
        weights = Weights(
            stored.weights.array(), stored.columns.array() if stored.columns else None
        )
        classes = tuple(
            ClassEntry(item.digest, item.id, item.name, item.views, item.prototype.array())
            for item in stored.classes
        )
        return Head(
            Model(
                stored.space,
                stored.transform,
                classes,
                stored.digest,
                weights,
                stored.bias.array(),
                stored.scale,
                stored.spread,
                stored.tag,
                stored.tasks,
                scaling=stored.scaling.array() if stored.scaling else None,
                variation=stored.variation,
            )
        )
    except (msgspec.DecodeError, ValueError, ProtocolError) as error:
        raise StateError(f"A stored head is damaged: {error}") from None
