"""The helper's tables. A change to them needs a new FORMAT, and a migration."""

import sqlalchemy as sa

FORMAT = 2
metadata = sa.MetaData()

# One row.
helper = sa.Table(
    "helper",
    metadata,
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("key", sa.LargeBinary, nullable=False),
    sa.Column("authority", sa.LargeBinary, nullable=False),
    sa.Column("secret", sa.LargeBinary, nullable=False),
    sa.Column("url", sa.Text, nullable=False),
)
# The terms that the helper serves, and the last others that it was asked to.
terms = sa.Table(
    "terms",
    metadata,
    sa.Column("is_approved", sa.Boolean, primary_key=True),
    sa.Column("fleet", sa.LargeBinary, nullable=False),
    sa.Column("epsilon", sa.Double),
    sa.Column("spaces", sa.JSON, nullable=False),
)
devices = sa.Table(
    "devices",
    metadata,
    sa.Column("hash", sa.LargeBinary, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("invited", sa.Double, nullable=False),
    sa.Column("revoked", sa.Boolean, nullable=False),
)
# Every piece that has been in a batch, by the hash of its seed's hash.
pieces = sa.Table(
    "pieces",
    metadata,
    sa.Column("hash", sa.LargeBinary, primary_key=True),
    sa.Column("batch", sa.LargeBinary, nullable=False),
    sqlite_with_rowid=False,
)
# The noise is encrypted under a key that follows from the seeds, which are not kept.
batches = sa.Table(
    "batches",
    metadata,
    sa.Column("name", sa.LargeBinary, primary_key=True),
    sa.Column("pieces", sa.Integer, nullable=False),
    sa.Column("noise", sa.LargeBinary, nullable=False),
)
# What the aggregator has left here of each batch, which only it can read.
copies = sa.Table(
    "copies",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("batch", sa.LargeBinary, nullable=False, unique=True),
    sa.Column("content", sa.LargeBinary, nullable=False),
    sqlite_autoincrement=True,
)
