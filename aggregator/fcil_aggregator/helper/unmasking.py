"""The helper's rules: which batches it gives the masks of."""

import hashlib
from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from typing import NamedTuple

import msgspec

from fcil_aggregator.helper import noise, store
from fcil_aggregator.helper.store import Answered, HelperStore, hashed
from fcil_learning.masking.batching import BATCH_DEVICES, BATCH_VIEWS
from fcil_proto import limits
from fcil_proto.errors import ProtocolError
from fcil_proto.masking.codes import owner_of
from fcil_proto.masking.pieces import Label, read_label
from fcil_proto.masking.requests import (
    AskRules,
    Declined,
    Masks,
    Rules,
    Taken,
    Unmask,
    Verdict,
    Verdicts,
)
from fcil_proto.masking.seals import mask_of, open_seal
from fcil_proto.messages import Seal


class BatchRules(NamedTuple):
    """The least views and devices in a batch."""

    views: int = BATCH_VIEWS
    devices: int = BATCH_DEVICES


class _Piece(NamedTuple):
    label: Label
    seed: bytes
    hash: bytes
    """Of the seed. A piece that is sealed again, under any label, has the same."""
    device: bytes


class Unmasker:
    def __init__(self, state: HelperStore, rules: BatchRules) -> None:
        self._store, self._rules = state, rules

    def answer(self, request: AskRules | Unmask) -> Rules | Verdicts:
        """What it answers is on disk first. Raises StateError, having changed nothing, if not."""
        if isinstance(request, AskRules):
            deviation = noise.deviation_for(request.epsilon) if request.epsilon else 0
            return Rules(*self._rules, deviation / noise.SENSITIVITY)
        batches = [[self._open(seal) for seal in seals] for seals in request.batches]
        opened = [piece for pieces in batches for piece in pieces if piece]
        with self._store.transaction() as db:
            admitted = store.admitted(db, {piece.device for piece in opened})
            earlier = store.batches_with(db, {piece.hash for piece in opened})
            used: ChainMap[bytes, Answered] = ChainMap({}, earlier)
            verdicts = tuple(self._judge(pieces, admitted, used) for pieces in batches)
            store.add_batches(db, used.maps[0])
        return Verdicts(verdicts)

    def _judge(
        self,
        opened: Sequence[_Piece | None],
        admitted: set[bytes],
        used: MutableMapping[bytes, Answered],
    ) -> Verdict:
        """`used` has each seed's batch, and gains those of this one if it is answered."""
        places: dict[bytes, int] = {}
        for place, piece in enumerate(opened):
            if piece:
                places.setdefault(piece.hash, place)
        if invalid := tuple(sorted(set(range(len(opened))) - set(places.values()))):
            return Declined("A piece cannot be opened, or is given twice.", invalid)
        pieces = [piece for piece in opened if piece]
        if len({piece.label.kind for piece in pieces}) != 1:
            return Declined("A batch's pieces must be of one class, one space and one ε.")
        name, earlier = _name_of(pieces), {key: used[key] for key in places if key in used}
        if (answered := earlier.get(pieces[0].hash)) and answered.name == name:
            return _masks(answered, pieces)
        if earlier:
            taken = (Taken(places[key], batch.name, batch.pieces) for key, batch in earlier.items())
            return Declined("A piece has been in another batch.", taken=tuple(taken))
        if invalid := tuple(n for n, piece in enumerate(pieces) if piece.device not in admitted):
            return Declined("A piece is from a device that the helper does not admit.", invalid)
        if problem := self._problem_with(pieces):
            return Declined(problem)
        layout = pieces[0].label.layout
        added = b"" if layout.epsilon is None else noise.draw(layout).tobytes()
        answered = Answered(name, len(pieces), added)
        used.update(dict.fromkeys(places, answered))
        return _masks(answered, pieces)

    def _open(self, seal: Seal) -> _Piece | None:
        content = open_seal(seal, self._store.key)
        if content is None:
            return None
        try:
            label = read_label(seal.label)
        except ProtocolError:
            return None
        if label.owner != owner_of(content.secret):
            return None
        return _Piece(label, content.seed, hashed(content.seed), hashed(content.secret))

    def _problem_with(self, pieces: list[_Piece]) -> str:
        views = sum(piece.label.views for piece in pieces)
        least = max(self._rules.views, *(piece.label.floor for piece in pieces))
        if views < least:
            return f"The batch has {views} views, and needs {least}."
        if views > limits.GROUP_VIEWS:
            return f"The batch has {views} views, and its sum could overflow."
        if (devices := len({piece.device for piece in pieces})) < self._rules.devices:
            return f"The batch is from {devices} devices, and needs {self._rules.devices}."
        return ""


def _name_of(pieces: list[_Piece]) -> bytes:
    """The same for the same pieces, in any order."""
    content = pieces[0].label.layout, sorted(piece.hash for piece in pieces)
    return hashlib.sha256(msgspec.msgpack.encode(content)).digest()


def _masks(batch: Answered, pieces: list[_Piece]) -> Masks:
    layout = pieces[0].label.layout
    total = layout.zeros()
    for piece in pieces:
        total += mask_of(piece.seed, layout)
    if batch.noise:
        total -= layout.read(batch.noise)
    return Masks(batch.name, total.tobytes())
