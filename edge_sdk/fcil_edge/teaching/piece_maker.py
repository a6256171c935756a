"""Summing views in fixed point, as a masked fleet's pieces have them."""

import sqlite3
from collections.abc import Iterable, Sequence

import numpy as np

from fcil_edge.storage import held, records, vectors
from fcil_edge.storage.records import Identity, StoredLayout
from fcil_edge.storage.store import DeviceStore
from fcil_edge.storage.vectors import Owner
from fcil_learning.masking.whitening import Whitener
from fcil_proto.arrays import Floats
from fcil_proto.errors import InputError, ProtocolError
from fcil_proto.masking.pieces import UNITS, Words, to_words, word_bytes_for
from fcil_proto.messages import Masking, Transform, Whitening
from fcil_proto.stored.records import StoredArray

_WHITENING, _WHITENING_DIGEST = "whitening", "whitening digest"
_LEAST_VALUE = 8 / UNITS[8]
"""In fixed point, a smaller value of a plain vector keeps fewer than three bits."""
_DEAD_SHARE, _TELLING_ROWS = 0.05, 5
"""An embedding may have this share of values that are all but 0, and fewer rows any by chance."""
_CHECKED_ROWS = 1000


class PieceMaker:
    """A maker of pieces of one or two `spaces`.

    With an ε, the device must have the fleet's whitening.
    """

    def __init__(
        self, db: sqlite3.Connection, transform: Transform, masking: Masking, spaces: Sequence[str]
    ) -> None:
        self.spaces, self.word_bytes = spaces, word_bytes_for(transform, masking)
        self._masking, self._whitener = masking, None
        if masking.epsilon is not None:
            stored = records.load(db, _WHITENING, list[StoredArray]) or []
            self._whitener = Whitener(Whitening(*(item.array() for item in stored)))

    def sum(self, views: Sequence[Iterable[Floats]]) -> tuple[StoredLayout, bytes]:
        """Return a piece's layout and sum, from each space's transformed views as pages [N, D]."""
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


def check_resolution(store: DeviceStore, rows: Floats) -> None:
    """Raise InputError if the device's pieces could not hold these plain vectors [N, D]."""
    if _sums_raw_values(store, store.identity):
        _refuse_lost_columns(rows)


def check_held_rows(store: DeviceStore, masked: Identity) -> None:
    """Apply `check_resolution` to what the device learned before it took the identity `masked`."""
    if not _sums_raw_values(store, masked):
        return
    with store.transaction() as db:
        found = vectors.read(db, Owner.PART, held.latest_parts(db, _CHECKED_ROWS))
    space = store.fleet.space or ""
    if rows := [own[space] for own in found.values() if space in own]:
        remedy = (
            " This device holds such rows: open it without the helper code and take them back "
            "with `unlearn_class`, or use a new state folder."
        )
        _refuse_lost_columns(np.array(rows), remedy)


def _sums_raw_values(store: DeviceStore, identity: Identity) -> bool:
    """Return whether the device's pieces sum raw values.

    With an ε, the whitening first brings every column to one size.
    """
    is_masked = bool(identity.helper or (identity.pins and identity.pins.is_masked))
    return is_masked and not identity.strictest_epsilon and store.fleet.transform == "none"


def _refuse_lost_columns(rows: Floats, remedy: str = "") -> None:
    largest = np.abs(rows).max(axis=0, initial=0)
    lost = np.flatnonzero((largest > 0) & (largest < _LEAST_VALUE))
    is_much = len(rows) >= _TELLING_ROWS and len(lost) > _DEAD_SHARE * len(largest)
    if is_much or 0 < len(lost) == np.count_nonzero(largest):
        raise InputError(
            f"These values are too small for masked sums, which count in steps of "
            f"{1 / UNITS[8]:.1e}: {len(lost)} columns would be lost, such as column {lost[0]}, "
            f"whose largest is {largest[lost[0]]:.1e}. Multiply such columns by a constant that "
            f"brings them near 1, the same on every device and in `predict_features`.{remedy}"
        )


def lacks_whitening(db: sqlite3.Connection, masking: Masking | None) -> bool:
    if masking is None or masking.epsilon is None:
        return False
    return records.read(db, _WHITENING_DIGEST) != masking.whitening


def save_whitening(db: sqlite3.Connection, digest: bytes, whitening: Whitening) -> None:
    arrays = whitening.centre, whitening.scale, whitening.matrix
    records.write(db, _WHITENING, list(map(StoredArray.of, arrays)))
    records.write(db, _WHITENING_DIGEST, digest)
