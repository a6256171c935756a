"""Summing views into the pieces of a masked fleet."""

import sqlite3
from collections.abc import Iterable, Sequence
from itertools import chain, islice

import numpy as np

from fcil_edge.storage import pieces
from fcil_edge.storage.pieces import Piece
from fcil_edge.storage.records import PieceTerms
from fcil_learning.whitening import Whitener
from fcil_proto.arrays import Floats
from fcil_proto.errors import ProtocolError
from fcil_proto.masking.pieces import to_words, word_bytes_for
from fcil_proto.messages import Masking, Transform, Whitening


class PieceMaker:
    """With an ε, the device must have the whitening that `masking` names."""

    def __init__(
        self, db: sqlite3.Connection, transform: Transform, masking: Masking, floor: int
    ) -> None:
        self.views = masking.piece_views
        word_bytes = word_bytes_for(transform, masking)
        self.terms = PieceTerms(floor, word_bytes, masking.epsilon, masking.whitening)
        self._whitener = None
        if masking.epsilon is not None:
            self._whitener = Whitener(Whitening(*(item.array() for item in pieces.whitening(db))))

    def make(self, spaces: Sequence[Iterable[Floats]], sizes: Sequence[int]) -> list[Piece]:
        """A piece for each of `sizes`, from each space's transformed views as pages [N, D]."""
        rows = [chain.from_iterable(map(self._words, pages)) for pages in spaces]
        totals = ([sum(islice(own, size)) for own in rows] for size in sizes)
        return [Piece(self.terms, np.hstack(parts).tobytes()) for parts in totals]

    def _words(self, views: Floats) -> np.ndarray:
        if self._whitener:
            if views.shape[1] != len(self._whitener.centre):
                raise ProtocolError("The fleet's whitening does not fit its features.")
            views = self._whitener(views)
        return to_words(views, self.terms.word_bytes)
