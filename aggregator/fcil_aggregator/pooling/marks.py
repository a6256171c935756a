"""Telling devices that some of their pieces have changed."""

import sqlalchemy as sa

from fcil_aggregator.store import marks
from fcil_aggregator.store.schema import pieces

_IS_UNMARKED = pieces.c.mark == sa.literal_column("0")
"""The test for an unmarked piece.

It is spelt out, since a partial index serves only a query that repeats its condition.
"""


def tell_devices(db: sa.Connection) -> None:
    """Mark the pieces that have changed, and have each device ask where its own stand."""
    db.execute(sa.update(pieces).where(_IS_UNMARKED).values(mark=marks.add(db)))
