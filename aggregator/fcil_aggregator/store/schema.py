"""The tables. A change to them needs a new FORMAT, and a migration in `migrations/versions`."""

from typing import Any

import sqlalchemy as sa

FORMAT = 4
metadata = sa.MetaData()


def _column(name: str, kind: Any, default: object = None, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, default=default, nullable=False, **options)


def _serial(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.Integer, primary_key=True)


def _long_serial(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True)


def _group_seq() -> sa.Column[int]:
    kind = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    return sa.Column("seq", kind, primary_key=True, autoincrement=False)


def _partial_index(name: str, condition: str, *columns: str) -> sa.Index:
    where = sa.text(condition)
    return sa.Index(name, *columns, sqlite_where=where, postgresql_where=where)


alembic_version = sa.Table(
    "alembic_version", metadata, _column("version_num", sa.String(32), primary_key=True)
)

# One row. `fleet.FleetRow` describes the columns.
fleet = sa.Table(
    "fleet",
    metadata,
    _column("format", sa.Integer),
    _column("revision", sa.BigInteger, 0),
    _column("method", sa.Text),
    _column("transform", sa.Text),
    sa.Column("extractor", sa.Text),
    sa.Column("previous", sa.Text),
    sa.Column("upgrade", sa.Text),
    _column("stage", sa.Text, "none"),
    _column("upgrade_note", sa.Text, ""),
    _column("task", sa.Integer, 0),
    _column("held", sa.Boolean, False),
    _column("ledger_version", sa.Integer, 0),
    _column("removals", sa.Integer, 0),
    _column("edition", sa.Integer, 0),
    _column("summed", sa.BigInteger, 0),
    _column("decided", sa.Integer, 0),
    _column("decided_version", sa.Integer, 0),
    _column("learned", sa.Integer, 0),
    _column("head", sa.BigInteger, 0),
    _column("newest", sa.BigInteger, 0),
    _column("held_back", sa.Text, ""),
    _column("revocations", sa.Integer, 0),
    _column("coordinator", sa.Text, ""),
    _column("lease", sa.BigInteger, 0),
    sa.Column("helper", sa.LargeBinary),
    sa.Column("epsilon", sa.Double),
    sa.Column("whitening", sa.LargeBinary),
    sa.Column("directions", sa.Integer),
    sa.Column("column_names", sa.JSON),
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
    _column("uncertainty", sa.Double),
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
    # The device that it was cloned from, and the first of that line, which may be itself.
    sa.Column("parent", sa.Text),
    _column("family", sa.Text),
    sa.Column("token", sa.LargeBinary),
    _column("connections", sa.BigInteger, 0),
    _column("revoked", sa.Boolean, False),
    _column("seen", sa.Double),
    _column("bytes_up", sa.BigInteger, 0),
    _column("bytes_down", sa.BigInteger, 0),
    # Rounds that it has missed in a row, and when it missed the last.
    _column("missed", sa.Integer, 0),
    _column("missed_at", sa.Double, 0.0),
    # An extractor file that it cannot run, and why.
    sa.Column("unusable", sa.Text),
    _column("unusable_reason", sa.Text, ""),
    # While it is online: the process that holds its link, and what it has offered to do.
    sa.Column("node", sa.Text, index=True),
    _column("trainer", sa.Boolean, False),
    sa.Column("ready", sa.Integer),
    _column("willing", sa.Boolean, False),
)

# What each family of devices has stored, for its quota.
usage = sa.Table(
    "usage",
    metadata,
    _column("family", sa.Text, primary_key=True),
    _column("bytes", sa.BigInteger),
)

classes = sa.Table(
    "classes",
    metadata,
    _serial("id"),
    _column("name", sa.Text),
    # The family that first named it, and the task in which it did.
    _column("founder", sa.Text),
    _column("first_task", sa.Integer),
    # Of its kept groups.
    _column("images", sa.BigInteger, 0),
    _column("views", sa.BigInteger, 0),
    # Changes whenever the groups that a head reads of it do.
    _column("version", sa.Integer, 0),
    sqlite_autoincrement=True,
)

# A class keeps its earlier names, since devices go on using them.
class_names = sa.Table(
    "class_names",
    metadata,
    _serial("id"),
    _column("key", sa.Text, unique=True),
    _column("class_id", sa.Integer, index=True),
    # The class that it named before any merge.
    _column("origin", sa.Integer),
    sqlite_autoincrement=True,
)

# Each class that was merged into `target`, as `classes` had it.
merges = sa.Table(
    "merges",
    metadata,
    _column("id", sa.Integer, primary_key=True, autoincrement=False),
    _column("name", sa.Text),
    _column("founder", sa.Text),
    _column("first_task", sa.Integer),
    _column("target", sa.Integer),
)

# Two classes that seem to be one thing.
merge_suggestions = sa.Table(
    "merge_suggestions",
    metadata,
    _column("source", sa.Integer, primary_key=True, autoincrement=False),
    _column("target", sa.Integer),
)

# Each name of a class that the operator has blocked, and what the class was called then.
blocks = sa.Table(
    "blocks",
    metadata,
    _column("key", sa.Text, primary_key=True),
    _column("name", sa.Text),
)

# When each task closed. One with no row counts as closed with the last before it that has one.
task_ends = sa.Table(
    "task_ends",
    metadata,
    _column("task", sa.Integer, primary_key=True, autoincrement=False),
    _column("time", sa.Double),
    sa.Index("task_ends_by_time", "time", "task"),
)

# Each contribution and amendment, so that a repeat counts once.
entries = sa.Table(
    "entries",
    metadata,
    _long_serial("seq"),
    _column("id", sa.LargeBinary, unique=True),
    _column("nonce", sa.LargeBinary),
    _column("device", sa.Text),
    _column("task", sa.Integer, index=True),
    _column("views", sa.BigInteger),
    sa.Column("no_room", sa.LargeBinary),
    sqlite_autoincrement=True,
)

claims = sa.Table(
    "claims",
    metadata,
    _column("family", sa.Text, primary_key=True),
    _column("claim", sa.LargeBinary, primary_key=True),
    _column("entry", sa.LargeBinary),
    sqlite_with_rowid=False,
)

# One row for each group. `groups.Group` describes the columns.
ledger = sa.Table(
    "ledger",
    metadata,
    _column("family", sa.Text),
    _column("id", sa.LargeBinary),
    _column("device", sa.Text),
    _column("task", sa.Integer),
    _column("label", sa.Text),
    _column("class_id", sa.Integer),
    _column("state", sa.Text),
    _column("accepted", sa.Boolean),
    _column("looks_like", sa.Integer),
    _column("revision", sa.Integer),
    _column("rank", sa.Integer),
    _column("views", sa.Integer),
    _column("images", sa.Integer),
    sa.Column("guesses", sa.LargeBinary),
    _column("head_task", sa.Integer),
    _column("is_ageless", sa.Boolean),
    _column("mark", sa.BigInteger),
    _column("space", sa.Text),
    _group_seq(),
    sa.Index("ledger_by_id", "family", "id"),
    sa.Index("ledger_by_rank", "class_id", "state", "rank"),
    sa.Index("ledger_by_device", "class_id", "device", "rank"),
    sa.Index("ledger_by_age", "class_id", "seq"),
    sa.Index("ledger_by_task", "class_id", "state", "is_ageless", "task", "seq"),
    _partial_index("ledger_by_mark", "mark > 0", "family", "mark"),
    _partial_index("ledger_left_out", "state <> 'kept'", "state", "family"),
    _partial_index("ledger_left_out_by_task", "state <> 'kept'", "task"),
    _partial_index("ledger_scored", "guesses IS NOT NULL", "seq"),
)

# A group's mean in each space, as `groups.pack_means` gives it.
means = sa.Table(
    "means",
    metadata,
    _group_seq(),
    _column("space", sa.Text, primary_key=True),
    # Whether the group was made in this space.
    _column("is_first", sa.Boolean),
    _column("mean", sa.LargeBinary),
    _partial_index("means_paired", "NOT is_first", "space"),
)

# In a masked fleet, what devices send. `pooling.pieces.Piece` describes the columns. Its seal
# and its masked words are emptied once the piece's batch is unmasked.
pieces = sa.Table(
    "pieces",
    metadata,
    _long_serial("seq"),
    _column("family", sa.Text),
    _column("id", sa.LargeBinary),
    _column("device", sa.Text),
    _column("task", sa.Integer),
    sa.Column("name", sa.Text),
    sa.Column("key", sa.Text),
    _column("revision", sa.Integer, 0),
    _column("state", sa.Text),
    _column("dropped", sa.Boolean, False),
    _column("views", sa.Integer),
    _column("images", sa.Integer),
    sa.Column("batch", sa.LargeBinary),
    _column("batch_pieces", sa.Integer, 0),
    _column("label", sa.LargeBinary),
    _column("box", sa.LargeBinary),
    _column("masked", sa.LargeBinary),
    sa.Column("kind", sa.LargeBinary),
    _column("floor", sa.Integer, 0),
    # The row of `marks` that followed its last change, or 0 until there is one.
    _column("mark", sa.BigInteger, 0, onupdate=0),
    _partial_index("pieces_by_kind", "kind IS NOT NULL", "kind", "device", "floor", "seq"),
    sa.Index("pieces_by_mark", "family", "mark"),
    _partial_index("pieces_unmarked", "mark = 0", "mark"),
    sa.Index("pieces_by_id", "family", "id"),
    sa.Index("pieces_by_state", "state", "family"),
    sa.Index("pieces_by_batch", "batch"),
    sqlite_autoincrement=True,
)

# Moments at which pieces or verdicts have changed. A device asks for the changes since one.
marks = sa.Table(
    "marks",
    metadata,
    _long_serial("seq"),
    _column("nonce", sa.LargeBinary),
    sqlite_autoincrement=True,
)

# Batches that have changed since the helper was given a copy of them.
changed_batches = sa.Table(
    "changed_batches",
    metadata,
    _long_serial("seq"),
    _column("batch", sa.LargeBinary),
    sqlite_autoincrement=True,
)

# At most one row. `pooling.contact.Contact` describes the columns.
helper_contact = sa.Table(
    "helper_contact",
    metadata,
    _column("state", sa.Text),
    _column("detail", sa.Text),
    _column("views", sa.Integer),
    _column("devices", sa.Integer),
    _column("last_copy", sa.BigInteger),
)

# The sums of views * mean over the kept groups up to `fleet.summed`, in fixed point.
sums = sa.Table(
    "sums",
    metadata,
    _column("class_id", sa.Integer, primary_key=True, autoincrement=False),
    # `groups.Group.spaces`, as JSON. `total` has their sums end to end.
    _column("spaces", sa.Text, primary_key=True),
    _column("views", sa.BigInteger),
    _column("total", sa.LargeBinary),
)

heads = sa.Table(
    "heads",
    metadata,
    _serial("version"),
    _column("tag", sa.BigInteger, unique=True),
    _column("tasks", sa.Integer),
    _column("name", sa.LargeBinary),
    _column("space", sa.Text),
    _column("classes", sa.Integer),
    _column("rounds", sa.Integer),
    _column("created", sa.Double),
    sa.Column("restored_from", sa.Integer),
    _column("model", sa.LargeBinary),
    sa.Column("residual", sa.LargeBinary),
    sqlite_autoincrement=True,
)

audit = sa.Table(
    "audit",
    metadata,
    _long_serial("seq"),
    _column("time", sa.Double),
    _column("actor", sa.Text),
    _column("action", sa.Text),
    _column("device", sa.Text),
    _column("detail", sa.Text),
    sqlite_autoincrement=True,
)

# The processes that serve the fleet.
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
