"""Summing views in fixed point, as a masked fleet's pieces have them."""

import sqlite3
from collections.abc import Iterable, Sequence

import numpy as np

from fcil_edge.storage import records
from fcil_edge.storage.records import StoredLayout
from fcil_learning.masking.whitening import Whitener
from fcil_proto.arrays import Floats
from fcil_proto.errors import ProtocolError
from fcil_proto.masking.pieces import Words, to_words, word_bytes_for
from fcil_proto.messages import Masking, Transform, Whitening
from fcil_proto.stored.records import StoredArray

_WHITENING, _WHITENING_DIGEST = "whitening", "whitening digest"


class PieceMaker:
    """For pieces of one or two `spaces`. With an ε, the device must have the fleet's whitening."""

    def __init__(
        self, db: sqlite3.Connection, transform: Transform, masking: Masking, spaces: Sequence[str]
    ) -> None:
        self.spaces, self.word_bytes = spaces, word_bytes_for(transform, masking)
        self._masking, self._whitener = masking, None
        if masking.epsilon is not None:
            stored = records.load(db, _WHITENING, list[StoredArray]) or []
            self._whitener = Whitener(Whitening(*(item.array() for item in stored)))

    def sum(self, views: Sequence[Iterable[Floats]]) -> tuple[StoredLayout, bytes]:
        """From each space's transformed views, as pages [N, D]."""
        totals = np.hstack([sum(map(self._page_sum, pages)) for pages in views])
        first, *others = self.spaces
        terms = self.word_bytes, self._masking.epsilon, self._masking.whitening
        return StoredLayout(
            first, others[0] if others else None, len(totals), *terms
        ), totals.tobytes()

    def _page_sum(self, views: Floats) -> Words:
        if self._whitener:
            if views.shape[1] != len(self._whitener.centre):
                raise ProtocolError("The fleet's whitening does not fit its features.")
            views = self._whitener(views)
        words = to_words(views, self.word_bytes)
        total: Words = words.sum(axis=0, dtype=words.dtype)
        return total


def lacks_whitening(db: sqlite3.Connection, masking: Masking | None) -> bool:
    if masking is None or masking.epsilon is None:
        return False
    return records.read(db, _WHITENING_DIGEST) != masking.whitening


def save_whitening(db: sqlite3.Connection, digest: bytes, whitening: Whitening) -> None:
    arrays = whitening.centre, whitening.scale, whitening.matrix
    records.write(db, _WHITENING, list(map(StoredArray.of, arrays)))
    records.write(db, _WHITENING_DIGEST, digest)
