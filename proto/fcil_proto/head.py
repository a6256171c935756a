"""The head: a linear layer over transformed features, with each class's name and prototype."""

import hashlib
from collections.abc import Sequence
from functools import cached_property

import msgspec
import numpy as np
from msgspec.structs import replace

from fcil_proto import limits
from fcil_proto.arrays import Array, Floats
from fcil_proto.errors import ProtocolError
from fcil_proto.messages import DIGEST_BYTES, ClassEntry, Model, Transform, Weights


def transform(features: Floats, kind: Transform) -> Floats:
    """The method's feature transform, on [..., D]. Signs are kept, so any features will do."""
    if kind == "none":
        return features
    unit: Floats = np.abs(features)
    unit /= np.maximum(unit.sum(axis=-1, keepdims=True), 1e-24)
    np.copysign(np.sqrt(unit, out=unit), features, out=unit)
    return unit


def softmax(logits: Floats) -> Floats:
    """Probabilities along the last axis."""
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    probabilities: Floats = exponentials / exponentials.sum(-1, keepdims=True)
    return probabilities


def digest(*parts: object) -> bytes:
    """A short name for some content, by which a device says that it has it."""
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()[:DIGEST_BYTES]


def class_entry(class_id: int, name: str, samples: int, prototype: Array) -> ClassEntry:
    content = class_id, name, samples, prototype
    return ClassEntry(digest(*content), *content)


class Head:
    """A whole head, which never changes. Probabilities are softmax(x @ weights.T + bias)."""

    def __init__(self, model: Model, held: "Head | None" = None) -> None:
        """Check `model`, filling in what it leaves out from `held`."""
        known = held.classes if held else []
        if any(isinstance(item, int) and item >= len(known) for item in model.classes):
            raise ProtocolError("A head refers to a class that this device does not have.")
        self.classes: list[ClassEntry] = [
            known[item] if isinstance(item, int) else item for item in model.classes
        ]
        packed = model.weights or (held.model.weights if held else None)
        if packed is None or len(packed.matrix.shape) != 2:
            raise ProtocolError("A head has no weights.")
        self.dim: int = packed.matrix.shape[1]
        packed.matrix.expect(len(self.classes), self.dim)
        if packed.columns:
            packed.columns.expect(self.dim)
        model.bias.expect(len(self.classes))
        for entry in self.classes:
            entry.prototype.expect(self.dim)
        self._packed: Weights = packed
        self.model: Model = replace(model, classes=tuple(self.classes), weights=packed)
        self.names = [entry.name for entry in self.classes]
        self.rows = {entry.id: row for row, entry in enumerate(self.classes)}
        """The row of each class id."""
        self._last_sent = b"", self.model  # Most devices hold the same head as the one before.
        self.space = model.space
        self.transform: Transform = model.transform

    @cached_property
    def weights(self) -> Floats:
        """[C, D]"""
        return self._packed.values() * np.float32(self.model.scale)

    @cached_property
    def bias(self) -> Floats:
        """[C]"""
        return self.model.bias.values() * np.float32(self.model.scale)

    @cached_property
    def prototypes(self) -> Floats:
        """[C, D]"""
        rows: Sequence[Floats] = [entry.prototype.values() for entry in self.classes]
        return np.array(rows, np.float32).reshape(len(rows), self.dim)

    @cached_property
    def samples(self) -> Floats:
        """[C]: the images behind each prototype."""
        return np.array([entry.samples for entry in self.classes], np.float32)

    @cached_property
    def columns(self) -> Floats:
        """[D]: about 1 / each feature's deviation. A gradient travels multiplied by these."""
        columns = self._packed.columns
        return np.exp(columns.values()) if columns else np.ones(self.dim, np.float32)

    def rescaled(self, factor: float) -> "Head":
        """The head at another temperature. A device that has this one has its weights."""
        return Head(replace(self.model, scale=min(self.model.scale * factor, limits.MAGNITUDE)))

    @cached_property
    def digests(self) -> bytes:
        """What a device that holds this head sends as `have`."""
        return self.model.digest + b"".join(entry.digest for entry in self.classes)

    def without(self, have: bytes) -> Model:
        """The message for a device that holds `have`: nothing that it has is sent again."""
        last, message = self._last_sent
        if have != last:
            self._last_sent = _, message = have, self._without(have)
        return message

    def _without(self, have: bytes) -> Model:
        starts = range(DIGEST_BYTES, len(have), DIGEST_BYTES)
        known = {have[start : start + DIGEST_BYTES]: row for row, start in enumerate(starts)}
        return replace(
            self.model,
            classes=tuple(known.get(entry.digest, entry) for entry in self.classes),
            weights=None if have[:DIGEST_BYTES] == self.model.digest else self._packed,
        )
