"""The head: a linear layer over transformed features, with each class's name and prototype."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import msgspec
import numpy as np
from msgspec.structs import replace

from fcil_proto import limits
from fcil_proto.arrays import WHOLE, Array, Floats
from fcil_proto.errors import ProtocolError
from fcil_proto.integers import LARGEST, Integers
from fcil_proto.messages import DIGEST_BYTES, ClassEntry, Model, Transform, Weights

_MESSAGES_KEPT = 16
"""The messages that a head caches.

Most devices hold one of a few heads, so what they are sent is worked out once.
"""


def transform(features: Floats, kind: Transform) -> Floats:
    """Apply a method's transform to features [..., D]. Signs are kept, so any features will do.

    "sqrt-l2" takes square roots, and scales each feature to unit length.
    """
    if kind == "none":
        return features
    if features.min(initial=0) >= 0:  # As after a ReLU. Restoring signs takes half the time.
        shares: Floats = features / np.maximum(features.sum(axis=-1, keepdims=True), 1e-24)
        np.sqrt(shares, out=shares)
        return shares
    unit: Floats = np.abs(features)
    unit /= np.maximum(unit.sum(axis=-1, keepdims=True), 1e-24)
    np.copysign(np.sqrt(unit, out=unit), features, out=unit)
    return unit


def softmax(logits: Floats) -> Floats:
    """Turn logits into probabilities along the last axis."""
    probabilities: Floats = np.exp(logits - logits.max(-1, keepdims=True))
    probabilities /= probabilities.sum(-1, keepdims=True)
    return probabilities


def digest(*parts: object) -> bytes:
    """Return a short name for some content, by which a device says that it has it."""
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()[:DIGEST_BYTES]


def class_entry(class_id: int, name: str, views: int, prototype: Array) -> ClassEntry:
    content = class_id, name, views, prototype
    return ClassEntry(digest(*content), *content)


class Head:
    """The linear layer from D features to C classes, with each class's name and prototype.

    Probabilities are `softmax(x @ weights.T + bias)`, where `x` is already transformed or, for
    plain vectors, standardised. A head never changes. A method makes one with `Job.head`.
    """

    def __init__(self, model: Model, held: "Head | None" = None) -> None:
        """Check `model`, filling in what it leaves out from `held`.

        Args:
            model: The head as a message.
            held: The head that the receiver already has, to which `model` may refer.

        Raises:
            ProtocolError: The arrays do not fit one another, or `model` refers to something that
                `held` lacks.
        """
        known = held.classes if held else []
        if any(isinstance(item, int) and item >= len(known) for item in model.classes):
            raise ProtocolError("A head refers to a class that this device does not have.")
        self.classes: list[ClassEntry] = [
            known[item] if isinstance(item, int) else item for item in model.classes
        ]
        """The entry of each class, by row: its `id`, `name`, `views` and encoded `prototype`."""
        packed = model.weights or (held.model.weights if held else None)
        # Decoding is a large part of a round's cost, so what `held` has decoded is kept.
        self._numbers: Integers | None = None
        if model.relative and packed:
            packed, self._numbers = _added(held, packed.matrix, self.classes)
        elif held and not model.weights:
            self._numbers = held._numbers
        self._decoded: list[Floats | None] = [
            held._decoded[item] if held and isinstance(item, int) else None
            for item in model.classes
        ]
        if packed is None or len(packed.matrix.shape) != 2:
            raise ProtocolError("A head has no weights.")
        self.dim: int = packed.matrix.shape[1]
        """The number of features, D."""
        packed.matrix.expect(len(self.classes), self.dim)
        if packed.columns:
            packed.columns.expect(self.dim)
        model.bias.expect(len(self.classes))
        if model.scaling and not (model.scaling.values(2, self.dim)[1] > 0).all():
            raise ProtocolError("A head's scaling has a scale that is not above 0.")
        for entry in self.classes:
            entry.prototype.expect(self.dim)
        self.packed_weights: Weights = packed
        """The weights as they travel on the wire. `weights` has them decoded."""
        self.model: Model = replace(
            model, classes=tuple(self.classes), weights=packed, relative=False
        )
        """The whole head as a message, with nothing left out."""
        self.names = [entry.name for entry in self.classes]
        """The name of each class, by row."""
        self.rows = {entry.id: row for row, entry in enumerate(self.classes)}
        """The row of each class, by its id."""
        self._messages: dict[tuple[bytes, bool], Model] = {}
        self.space = model.space
        """The id of the feature space that the head is for."""
        self.transform: Transform = model.transform
        """The transform that features go through before the head: "sqrt-l2" or "none"."""

    @cached_property
    def weights(self) -> Floats:
        """The weights [C, D], in float32."""
        matrix = self.packed_weights.matrix
        values = (
            matrix.times_step(self.whole_numbers()) if matrix.bits == WHOLE else matrix.values()
        )
        return values * self.columns * np.float32(self.model.scale)

    def whole_numbers(self) -> Integers:
        """Return the weights [C, D] in steps, for a rounded head. Do not change the result."""
        if self._numbers is None:
            self._numbers = self.packed_weights.matrix.whole_numbers()
        return self._numbers

    @cached_property
    def bias(self) -> Floats:
        """The bias [C], in float32."""
        return self.model.bias.values() * np.float32(self.model.scale)

    @cached_property
    def prototypes(self) -> Floats:
        """The prototypes [C, D]: each class's mean feature."""
        prototypes = np.empty((len(self.classes), self.dim), np.float32)
        for row, values in enumerate(self._prototype_rows()):
            prototypes[row] = values
        self._decoded = list(prototypes)
        return prototypes

    def _prototype_rows(self) -> Iterator[Floats]:
        for entry, decoded in zip(self.classes, self._decoded, strict=True):
            yield entry.prototype.values() if decoded is None else decoded

    @cached_property
    def views(self) -> Floats:
        """The number of views [C] behind each prototype."""
        return np.array([entry.views for entry in self.classes], np.float32)

    @cached_property
    def columns(self) -> Floats:
        """The scale [D] of each feature's weights: about 1 / its deviation, or 1 if there is none.

        A gradient travels multiplied by these.
        """
        columns = self.packed_weights.columns
        return np.exp(columns.values()) if columns else np.ones(self.dim, np.float32)

    def rescaled(self, factor: float) -> "Head":
        """Return this head with its logits multiplied by `factor`: at another temperature.

        A device that has this head already has the new one's weights.
        """
        return Head(replace(self.model, scale=min(self.model.scale * factor, limits.MAGNITUDE)))

    def with_classes(self, names: Mapping[int, str]) -> "Head":
        """Return this head with only the classes whose ids are in `names`, under those names."""
        rows = [row for row, entry in enumerate(self.classes) if entry.id in names]
        classes = tuple(
            class_entry(entry.id, names[entry.id], entry.views, entry.prototype)
            for entry in (self.classes[row] for row in rows)
        )
        weights = replace(self.packed_weights, matrix=self.packed_weights.matrix.rows(rows))
        bias = self.model.bias.values()[rows]
        changes = {"weights": weights, "digest": digest(weights), "bias": Array.of(bias)}
        return Head(replace(self.model, classes=classes, **changes))

    @cached_property
    def digests(self) -> bytes:
        """The digests of the weights and the classes, which a device sends as `have`."""
        return self.model.digest + b"".join(entry.digest for entry in self.classes)

    @cached_property
    def name(self) -> bytes:
        """A short name for the head. Two heads of one name differ at most in bias and scale."""
        return digest(self.digests)

    @cached_property
    def centre(self) -> Floats:
        """The mean [D] of the prototypes."""
        total = sum(self._prototype_rows(), np.zeros(self.dim))
        centre: Floats = (total / max(len(self.classes), 1)).astype(np.float32)
        return centre

    def without(self, have: bytes, held: "Head | None" = None) -> Model:
        """Return this head as a message that leaves out what a device already has.

        Args:
            have: The `digests` of the head that the device holds.
            held: That head, if the sender still has it. Then the weights may go as a difference.
        """
        key = have, held is None
        if (message := self._messages.get(key)) is None:
            if len(self._messages) >= _MESSAGES_KEPT:
                self._messages.clear()
            message = self._messages[key] = self._without(have, held)
        return message

    def _without(self, have: bytes, held: "Head | None") -> Model:
        starts = range(DIGEST_BYTES, len(have), DIGEST_BYTES)
        known = {have[start : start + DIGEST_BYTES]: row for row, start in enumerate(starts)}
        classes = tuple(known.get(entry.digest, entry) for entry in self.classes)
        own, message = self.packed_weights, replace(self.model, classes=classes)
        if have[:DIGEST_BYTES] == self.model.digest:
            return replace(message, weights=None)
        if held and own.matrix.bits == WHOLE and _is_on_grid(held, self.dim, own.columns):
            change = Array.of_integers(self.whole_numbers() - _numbers_of(held, self.classes))
            if len(change.data) < len(own.matrix.data) + len(
                own.columns.data if own.columns else b""
            ):
                return replace(message, weights=Weights(change), relative=True)
        return message


def _is_on_grid(head: Head, dim: int, columns: Array | None) -> bool:
    packed = head.packed_weights
    return (packed.matrix.bits, head.dim, packed.columns) == (WHOLE, dim, columns)


def _numbers_of(held: Head, classes: Sequence[ClassEntry]) -> Integers:
    """Return the held head's weights [C, D] in steps for `classes`, with 0 for any it lacks."""
    padded = np.vstack([held.whole_numbers(), np.zeros(held.dim, np.int16)])
    return padded[[held.rows.get(entry.id, -1) for entry in classes]]


def _added(
    held: Head | None, change: Array, classes: Sequence[ClassEntry]
) -> tuple[Weights, Integers]:
    """Return the held head's weights with `change` added: packed, and as whole numbers."""
    if held is None or (change.bits, held.packed_weights.matrix.bits) != (WHOLE, WHOLE):
        raise ProtocolError("A head refers to weights that this device does not have.")
    change.expect(len(classes), held.dim)
    numbers = _numbers_of(held, classes) + change.whole_numbers()
    if np.abs(numbers).max(initial=0) > LARGEST:
        raise ProtocolError("A head's change takes its weights out of range.")
    return Weights(Array.of_integers(numbers), held.packed_weights.columns), numbers
