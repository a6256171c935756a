"""Marks, by which a device asks only for what has changed about its groups or pieces.

A mark has a nonce, so that one from before a restore is not taken for a later one.
"""

import secrets

import sqlalchemy as sa

from fcil_aggregator.store import fleet
from fcil_aggregator.store.schema import marks

_SEQ_BYTES = _NONCE_BYTES = 5
_KEPT_MARKS = 100_000
"""The most marks that are kept. A device whose mark is older is told everything."""


def add(db: sa.Connection) -> int:
    """Have each device ask what has changed. Returns the number to store with the changes."""
    db.execute(sa.insert(marks).values(nonce=secrets.token_bytes(_NONCE_BYTES)))
    seq: int = db.execute(sa.select(sa.func.max(marks.c.seq))).scalar_one()
    db.execute(sa.delete(marks).where(marks.c.seq <= seq - _KEPT_MARKS))
    fleet.update(db, edition=fleet.new_stamp())
    return seq


def newest(db: sa.Connection) -> bytes:
    row = db.execute(sa.select(marks).order_by(marks.c.seq.desc()).limit(1)).first()
    return row.seq.to_bytes(_SEQ_BYTES) + row.nonce if row else b""


def number_of(db: sa.Connection, mark: bytes) -> int:
    """Return a mark's number, or 0 for a mark that the store does not have."""
    seq = int.from_bytes(mark[:_SEQ_BYTES])
    nonce = db.scalar(sa.select(marks.c.nonce).where(marks.c.seq == seq))
    return seq if nonce == mark[_SEQ_BYTES:] else 0
