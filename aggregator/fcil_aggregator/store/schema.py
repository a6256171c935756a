"""The tables. A change to them needs a new FORMAT and a tested migration."""

from typing import Any

import sqlalchemy as sa

FORMAT = 1
metadata = sa.MetaData()


def _column(name: str, kind: Any, default: object = None, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, default=default, nullable=False, **options)


def _serial(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.Integer, primary_key=True)


fleet = sa.Table(
    "fleet",
    metadata,
    _column("format", sa.Integer),
    # Every write transaction raises this first, which makes it the only writer.
    _column("revision", sa.BigInteger, 0),
    _column("method", sa.Text),
    _column("transform", sa.Text),
    sa.Column("extractor", sa.Text),
    sa.Column("previous", sa.Text),
    # The second extractor that devices run, and what is still to do with the pairs it gives.
    sa.Column("upgrade", sa.Text),
    _column("stage", sa.Text, ""),
    _column("upgrade_note", sa.Text, ""),
    # The task that contributions go into, and whether an operator holds it open.
    _column("task", sa.Integer, 0),
    _column("held", sa.Boolean, False),
    # Raised when the ledger is edited, so that everything solved from it is solved again.
    _column("epoch", sa.Integer, 0),
    # The newest head's tag, and the tasks that have been in a head, even one since dropped.
    _column("head", sa.BigInteger, 0),
    _column("learned", sa.Integer, 0),
    _column("revocations", sa.Integer, 0),
    _column("coordinator", sa.Text, ""),
    _column("lease", sa.BigInteger, 0),
)

secrets = sa.Table(
    "secrets",
    metadata,
    _column("name", sa.Text, primary_key=True),
    _column("value", sa.LargeBinary),
)

extractors = sa.Table(
    "extractors",
    metadata,
    _serial("seq"),
    _column("sha256", sa.Text, unique=True),
    _column("space", sa.Text),
    _column("dim", sa.Integer),
    _column("length", sa.Integer),
    _column("data", sa.LargeBinary),
)

# Linear maps between feature spaces, fitted when the fleet changes extractor.
maps = sa.Table(
    "maps",
    metadata,
    _column("source", sa.Text, primary_key=True),
    _column("target", sa.Text, primary_key=True),
    _column("doubt", sa.Double),
    _column("data", sa.LargeBinary),
)

invites = sa.Table(
    "invites",
    metadata,
    _column("hash", sa.LargeBinary, primary_key=True),
    _column("purpose", sa.Text),
    _column("expires", sa.Double),
    sa.Column("uses", sa.Integer),
)

devices = sa.Table(
    "devices",
    metadata,
    _serial("seq"),
    # A hash of the device's secret.
    _column("id", sa.Text, unique=True),
    _column("name", sa.Text),
    sa.Column("parent", sa.Text),
    sa.Column("token", sa.LargeBinary),
    _column("revoked", sa.Boolean, False),
    _column("seen", sa.Double),
    _column("bytes_up", sa.BigInteger, 0),
    _column("bytes_down", sa.BigInteger, 0),
    # While it is online: the process that holds its link, and what it has offered to do.
    sa.Column("node", sa.Text),
    _column("trainer", sa.Boolean, False),
    sa.Column("ready", sa.Integer),
    _column("willing", sa.Boolean, False),
)

classes = sa.Table(
    "classes",
    metadata,
    _serial("id"),
    _column("name", sa.Text),
    _column("samples", sa.BigInteger, 0),
    sqlite_autoincrement=True,
)

# A class keeps its earlier names, since devices go on using them.
names = sa.Table(
    "names",
    metadata,
    _column("key", sa.Text, primary_key=True),
    _column("class_id", sa.Integer),
)

contributions = sa.Table(
    "contributions",
    metadata,
    _column("id", sa.LargeBinary, primary_key=True),
    _column("device", sa.Text, index=True),
    _column("task", sa.Integer, index=True),
)

# One row for each class of each contribution.
groups = sa.Table(
    "groups",
    metadata,
    _serial("seq"),
    _column("class_id", sa.Integer, index=True),
    _column("device", sa.Text),
    _column("task", sa.Integer, index=True),
    _column("samples", sa.BigInteger),
    _column("space", sa.Text),
    sa.Column("paired_space", sa.Text, index=True),
    _column("data", sa.LargeBinary),
)

heads = sa.Table(
    "heads",
    metadata,
    _serial("version"),
    _column("tag", sa.BigInteger, unique=True),
    _column("tasks", sa.Integer),
    _column("epoch", sa.Integer),
    _column("classes", sa.Integer),
    _column("rounds", sa.Integer),
    _column("created", sa.Double),
    _column("model", sa.LargeBinary),
    sa.Column("residual", sa.LargeBinary),
    sqlite_autoincrement=True,
)

nodes = sa.Table(
    "nodes",
    metadata,
    _column("id", sa.Text, primary_key=True),
    _column("seen", sa.Double),
    _column("report", sa.LargeBinary),
)

# Requests from one process to another, each deleted once it is answered or given up.
mail = sa.Table(
    "mail",
    metadata,
    _serial("id"),
    _column("node", sa.Text, index=True),
    _column("device", sa.Text),
    sa.Column("request", sa.LargeBinary),
    sa.Column("reply", sa.LargeBinary),
    sqlite_autoincrement=True,
)
