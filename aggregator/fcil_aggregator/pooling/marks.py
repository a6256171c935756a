"""Marks, by which a device asks only for what has changed about its pieces.

A mark has a nonce, so that one from before a restore is not taken for a later one.
"""

import secrets

import sqlalchemy as sa

from fcil_aggregator.store import fleet
from fcil_aggregator.store.schema import piece_marks, pieces

_SEQ_BYTES = _NONCE_BYTES = 5
_KEPT_MARKS = 100_000
"""A device whose mark is older is told of all its pieces."""
_IS_UNMARKED = pieces.c.mark == sa.literal_column("0")
"""Spelt out, since a partial index serves only a query that repeats its condition."""


def tell_devices(db: sa.Connection) -> None:
    """Mark the pieces that have changed, and have each device ask where its own stand."""
    new = sa.insert(piece_marks).values(nonce=secrets.token_bytes(_NONCE_BYTES))
    db.execute(new)
    seq = db.execute(sa.select(sa.func.max(piece_marks.c.seq))).scalar_one()
    db.execute(sa.update(pieces).where(_IS_UNMARKED).values(mark=seq))
    db.execute(sa.delete(piece_marks).where(piece_marks.c.seq <= seq - _KEPT_MARKS))
    fleet.update(db, edition=fleet.new_stamp())


def newest(db: sa.Connection) -> bytes:
    row = db.execute(sa.select(piece_marks).order_by(piece_marks.c.seq.desc()).limit(1)).first()
    return row.seq.to_bytes(_SEQ_BYTES) + row.nonce if row else b""


def number_of(db: sa.Connection, mark: bytes) -> int:
    """0 for a mark that the store does not have."""
    seq = int.from_bytes(mark[:_SEQ_BYTES])
    nonce = db.scalar(sa.select(piece_marks.c.nonce).where(piece_marks.c.seq == seq))
    return seq if nonce == mark[_SEQ_BYTES:] else 0
