"""Keeping the aggregator's encrypted copies of the batches that the helper has answered."""

from collections.abc import Sequence

import sqlalchemy as sa

from fcil_aggregator.helper.schema import batches, copies
from fcil_proto.masking.requests import COPY_BYTES, REQUEST_BATCHES, BatchCopy, Copies


def last_number(db: sa.Connection) -> int:
    return db.scalar(sa.select(sa.func.max(copies.c.number))) or 0


def keep(db: sa.Connection, given: Sequence[BatchCopy]) -> Copies:
    """Store copies of batches, ignoring any of a batch that the helper never answered."""
    contents = {copy.batch: copy.content for copy in given}
    answered = db.scalars(sa.select(batches.c.name).where(batches.c.name.in_(contents))).all()
    db.execute(sa.delete(copies).where(copies.c.batch.in_(answered)))
    if rows := [{"batch": name, "content": contents[name]} for name in answered if contents[name]]:
        db.execute(sa.insert(copies), rows)
    return Copies(last_number(db))


def recall(db: sa.Connection, after: int) -> Copies:
    query = sa.select(copies).where(copies.c.number > after).order_by(copies.c.number)
    found, length, last = [], 0, after
    with db.execute(query.limit(REQUEST_BATCHES)) as rows:
        for row in rows:
            found.append(BatchCopy(row.batch, row.content))
            length, last = length + len(row.content), row.number
            if length >= COPY_BYTES:
                break
    return Copies(last, tuple(found))
