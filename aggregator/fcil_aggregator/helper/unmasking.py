"""The helper's rules: which batches it gives the masks of."""

import functools
import hashlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec
import sqlalchemy as sa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fcil_aggregator.helper import copies, noise, store, terms
from fcil_aggregator.helper.store import Answered, HelperStore, hashed
from fcil_aggregator.helper.terms import FleetTerms
from fcil_learning.masking.batching import BATCH_DEVICES, BATCH_VIEWS
from fcil_proto import limits
from fcil_proto.errors import ProtocolError
from fcil_proto.masking.codes import owner_of
from fcil_proto.masking.pieces import Label, read_label
from fcil_proto.masking.requests import (
    AskRules,
    Declined,
    HelperAnswer,
    HelperRequest,
    Inspect,
    Keep,
    Masks,
    Recall,
    Rules,
    Taken,
    Unapproved,
    Unmask,
    Verdict,
    Verdicts,
)
from fcil_proto.masking.seals import mask_of, open_seal
from fcil_proto.messages import Seal

_NONCE = bytes(12)
"""The nonce, which can be fixed: a key encrypts the noise of one batch, and nothing else."""


class BatchRules(NamedTuple):
    """The least views and devices in a batch."""

    views: int = BATCH_VIEWS
    devices: int = BATCH_DEVICES


class _OpenedPiece(NamedTuple):
    label: Label
    seed: bytes
    hash: bytes
    """The hash of the seed. A piece that is sealed again, under any label, has the same."""
    stored_hash: bytes
    """The hash of `hash`.

    That is never stored, since the key of a batch's noise follows from it.
    """
    device: bytes


class Unmasker:
    """The part of the helper that answers the aggregator's requests.

    With `approves_all`, any new terms are approved at once, as in tests and simulations.
    """

    def __init__(
        self, state: HelperStore, rules: BatchRules, *, approves_all: bool = False
    ) -> None:
        self._store, self._rules, self._approves_all = state, rules, approves_all

    def answer(self, request: HelperRequest) -> HelperAnswer:
        """Answer a request, once what the answer commits the helper to is on disk.

        Raises StateError, having changed nothing, if that cannot be written.
        """
        match request:
            case AskRules():
                return self._rules_for(request)
            case Inspect(seals):
                opened = list(map(self._open, seals))
                with self._store.transaction() as db:
                    return Verdicts((_inspected(opened, *_look_up(db, opened)),))
            case Unmask():
                return self._unmask([list(map(self._open, seals)) for seals in request.batches])
            case Keep():
                with self._store.transaction() as db:
                    kept = copies.keep(db, request.copies)
                self._store.scrub()
                return kept
            case Recall(after):
                with self._store.transaction() as db:
                    return copies.recall(db, after)

    def _rules_for(self, asked: AskRules) -> Rules | Unapproved:
        with self._store.transaction() as db:
            if not self._serves(db, FleetTerms(asked.fleet, asked.epsilon, asked.spaces)):
                return Unapproved()
            last_copy = copies.last_number(db)
        deviation = noise.deviation_for(asked.epsilon) if asked.epsilon else 0
        return Rules(*self._rules, deviation / noise.SENSITIVITY, last_copy)

    def _serves(self, db: sa.Connection, asked: FleetTerms) -> bool:
        if terms.admit(db, asked):
            return True
        if self._approves_all and (waiting := terms.read(db, is_approved=False)):
            terms.approve(db, waiting.id)
        return self._approves_all

    def _unmask(self, batches: list[list[_OpenedPiece | None]]) -> Verdicts:
        with self._store.transaction() as db:
            admitted, earlier = _look_up(db, chain.from_iterable(batches))
            used: ChainMap[bytes, Answered] = ChainMap({}, earlier)
            serves = functools.cache(functools.partial(self._serves, db))
            verdicts = tuple(self._judge(pieces, admitted, used, serves) for pieces in batches)
            store.add_batches(db, used.maps[0])
        return Verdicts(verdicts)

    def _judge(
        self,
        opened: Sequence[_OpenedPiece | None],
        admitted: set[bytes],
        used: MutableMapping[bytes, Answered],
        serves: Callable[[FleetTerms], bool],
    ) -> Verdict:
        """Return the masks of one batch, or why it is declined.

        `used` has each piece's batch, and gains this batch's pieces if it is answered.
        """
        pieces = [piece for piece in opened if piece]
        is_one_kind = len({piece.label.kind for piece in pieces}) == 1
        if is_one_kind and len(pieces) == len(opened):
            answered = used.get(pieces[0].stored_hash)
            if answered and answered.name == _name_of(pieces):
                return _masks(answered, pieces)
        unfit = _inspected(opened, admitted, used)
        if unfit.invalid or unfit.taken:
            return unfit
        if not is_one_kind:
            return Declined("A batch's pieces must be of one class, one space and one ε.")
        if problem := self._problem_with(pieces):
            return Declined(problem)
        layout = pieces[0].label.layout
        spaces = tuple(filter(None, (layout.space, layout.paired_space)))
        if not serves(FleetTerms(epsilon=layout.epsilon, spaces=spaces)):
            return Declined("The helper's operator has not approved the batch's ε or extractor.")
        added = b""
        if layout.epsilon is not None:
            added = _noise_cipher(pieces).encrypt(_NONCE, noise.draw(layout).tobytes(), None)
        answered = Answered(_name_of(pieces), len(pieces), added)
        used.update(dict.fromkeys((piece.stored_hash for piece in pieces), answered))
        return _masks(answered, pieces)

    def _open(self, seal: Seal) -> _OpenedPiece | None:
        content = open_seal(seal, self._store.key)
        if content is None:
            return None
        try:
            label = read_label(seal.label)
        except ProtocolError:
            return None
        if label.owner != owner_of(content.secret):
            return None
        seed_hash = hashed(content.seed)
        return _OpenedPiece(
            label, content.seed, seed_hash, hashed(seed_hash), hashed(content.secret)
        )

    def _problem_with(self, pieces: list[_OpenedPiece]) -> str:
        views = sum(piece.label.views for piece in pieces)
        least = max(self._rules.views, *(piece.label.floor for piece in pieces))
        if views < least:
            return f"The batch has {views} views, and needs {least}."
        if views > limits.GROUP_VIEWS:
            return f"The batch has {views} views, and its sum could overflow."
        if (devices := len({piece.device for piece in pieces})) < self._rules.devices:
            return f"The batch is from {devices} devices, and needs {self._rules.devices}."
        return ""


def _look_up(
    db: sa.Connection, opened: Iterable[_OpenedPiece | None]
) -> tuple[set[bytes], dict[bytes, Answered]]:
    """Return which of these pieces' devices are admitted, and the batches the pieces were in."""
    pieces = [piece for piece in opened if piece]
    admitted = store.admitted(db, {piece.device for piece in pieces})
    return admitted, store.batches_with(db, {piece.stored_hash for piece in pieces})


def _inspected(
    opened: Sequence[_OpenedPiece | None], admitted: set[bytes], used: Mapping[bytes, Answered]
) -> Declined:
    """Name the pieces that can be in no new batch, if there are any."""
    invalid, taken, seen = [], [], set()
    for place, piece in enumerate(opened):
        if piece is None or piece.hash in seen:
            invalid.append(place)
        elif batch := used.get(piece.stored_hash):
            taken.append(Taken(place, batch.name, batch.pieces))
            seen.add(piece.hash)
        elif piece.device in admitted:
            seen.add(piece.hash)
        else:
            invalid.append(place)
    reason = "A piece has been in another batch." if taken else ""
    if invalid:
        reason = "A piece cannot be opened, is given twice, or has a code that is not admitted."
    return Declined(reason, tuple(invalid), tuple(taken))


def _noise_cipher(pieces: list[_OpenedPiece]) -> AESGCM:
    """Return the cipher of a batch's noise.

    Its key takes every seed of the batch, so the helper's folder alone does not give it.
    """
    return AESGCM(hashed(b"fcil noise" + b"".join(sorted(piece.hash for piece in pieces))))


def _name_of(pieces: list[_OpenedPiece]) -> bytes:
    """Return a batch's name, which is the same for the same pieces in any order."""
    content = pieces[0].label.layout, sorted(piece.hash for piece in pieces)
    return hashlib.sha256(msgspec.msgpack.encode(content)).digest()


def _masks(batch: Answered, pieces: list[_OpenedPiece]) -> Masks:
    layout = pieces[0].label.layout
    total = layout.zeros()
    for piece in pieces:
        total += mask_of(piece.seed, layout)
    if batch.noise:
        total -= layout.read(_noise_cipher(pieces).decrypt(_NONCE, batch.noise, None))
    return Masks(batch.name, total.tobytes())
