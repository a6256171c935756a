"""The migration from format 3.

It brings means by space, each group's label and scored head, splits, ages and blocks.
"""

import json
import time
import unicodedata
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"

_LONG = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_INTEGERS = "task", "class_id", "looks_like", "revision", "rank", "views", "images"
_KEPT = ", ".join(
    ["seq", "family", "id", "device", "state", "accepted", "guesses", "space", *_INTEGERS]
)
_SUM_BYTES = 8


def upgrade() -> None:
    db = op.get_bind()
    op.add_column(
        "class_names", sa.Column("origin", sa.Integer, nullable=False, server_default="0")
    )
    op.execute("UPDATE class_names SET origin = class_id")
    op.create_table(
        "merges",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        *_required(sa.Text, "name", "founder"),
        *_required(sa.Integer, "first_task", "target"),
    )
    op.add_column("fleet", sa.Column("column_names", sa.JSON))
    _move_means()
    _remake_ledger(db)
    _remake_sums(db)
    _extend_pieces()
    _add_ages_and_blocks(db)
    op.execute("UPDATE fleet SET format = 4")


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _move_means() -> None:
    op.create_table(
        "means",
        sa.Column("seq", _LONG, primary_key=True, autoincrement=False),
        sa.Column("space", sa.Text, primary_key=True),
        *_required(sa.Boolean, "is_first"),
        *_required(sa.LargeBinary, "mean"),
    )
    op.execute("INSERT INTO means SELECT seq, space, TRUE, mean FROM ledger WHERE length(mean) > 0")
    op.execute(
        "INSERT INTO means SELECT seq, paired_space, FALSE, paired FROM ledger "
        "WHERE paired_dim > 0 AND paired_space <> space"
    )
    _partial_index("means_paired", "means", "NOT is_first", "space")


def _remake_ledger(db: sa.Connection) -> None:
    """Make the ledger's table anew, since SQLite drops a column only from 3.35 on."""
    op.execute(f"CREATE TABLE old_ledger AS SELECT {_KEPT} FROM ledger")
    op.drop_table("ledger")
    op.create_table(
        "ledger",
        sa.Column("seq", _LONG, primary_key=True, autoincrement=False),
        *_required(sa.Text, "family", "device", "label", "state", "space"),
        *_required(sa.LargeBinary, "id"),
        *_required(sa.Boolean, "accepted", "is_ageless"),
        *_required(sa.BigInteger, "mark"),
        *_required(sa.Integer, "head_task", *_INTEGERS),
        sa.Column("guesses", sa.LargeBinary),
    )
    op.execute(
        f"INSERT INTO ledger ({_KEPT}, label, head_task, is_ageless, mark) "
        f"SELECT {_KEPT}, '', task - 1, FALSE, 0 FROM old_ledger"
    )
    op.drop_table("old_ledger")
    op.create_index("ledger_by_id", "ledger", ["family", "id"])
    op.create_index("ledger_by_rank", "ledger", ["class_id", "state", "rank"])
    op.create_index("ledger_by_device", "ledger", ["class_id", "device", "rank"])
    op.create_index("ledger_by_age", "ledger", ["class_id", "seq"])
    op.create_index("ledger_by_task", "ledger", ["class_id", "state", "is_ageless", "task", "seq"])
    _partial_index("ledger_by_mark", "ledger", "mark > 0", "family", "mark")
    _partial_index("ledger_left_out", "ledger", "state <> 'kept'", "state", "family")
    _partial_index("ledger_left_out_by_task", "ledger", "state <> 'kept'", "task")
    _partial_index("ledger_scored", "ledger", "guesses IS NOT NULL", "seq")
    labelling = sa.text("UPDATE ledger SET label = :label WHERE class_id = :id")
    for class_id, name in db.execute(sa.text("SELECT id, name FROM classes")).all():
        label = unicodedata.normalize("NFC", name.casefold())
        db.execute(labelling, {"id": class_id, "label": label})


def _remake_sums(db: sa.Connection) -> None:
    old = db.execute(sa.text("SELECT * FROM sums")).all()
    op.drop_table("sums")
    sums = op.create_table(
        "sums",
        sa.Column("class_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("spaces", sa.Text, primary_key=True),
        *_required(sa.BigInteger, "views"),
        *_required(sa.LargeBinary, "total"),
    )
    for row in old:
        spaces = [(row.space, len(row.total) // _SUM_BYTES - row.paired_dim)]
        if row.paired_dim:
            spaces.append((row.paired_space, row.paired_dim))
        values = {"class_id": row.class_id, "views": row.views, "total": bytes(row.total)}
        db.execute(sa.insert(sums), values | {"spaces": json.dumps(spaces)})


def _extend_pieces() -> None:
    """Extend the tables for the helper to inspect each waiting piece and get each batch's copy."""
    op.add_column("pieces", sa.Column("kind", sa.LargeBinary))
    for name, kind in ("floor", sa.Integer()), ("mark", sa.BigInteger()):
        op.add_column("pieces", sa.Column(name, kind, nullable=False, server_default="0"))
    _partial_index("pieces_by_kind", "pieces", "kind IS NOT NULL", "kind", "device", "floor", "seq")
    op.create_index("pieces_by_mark", "pieces", ["family", "mark"])
    _partial_index("pieces_unmarked", "pieces", "mark = 0", "mark")
    op.execute("UPDATE pieces SET state = 'new' WHERE state = 'unfilled'")
    for table, column in ("marks", "nonce"), ("changed_batches", "batch"):
        op.create_table(
            table,
            sa.Column("seq", _LONG, primary_key=True),
            *_required(sa.LargeBinary, column),
            sqlite_autoincrement=True,
        )
    op.execute("INSERT INTO changed_batches (batch) SELECT id FROM ledger WHERE family = 'batch'")
    op.create_table(
        "helper_contact",
        *_required(sa.Text, "state", "detail"),
        *_required(sa.Integer, "views", "devices"),
        *_required(sa.BigInteger, "last_copy"),
    )


def _add_ages_and_blocks(db: sa.Connection) -> None:
    """Add the tables of blocks and of the times at which tasks closed.

    Nothing says when the earlier tasks closed, so their age counts from now.
    """
    op.create_table(
        "blocks", sa.Column("key", sa.Text, primary_key=True), *_required(sa.Text, "name")
    )
    op.create_table(
        "task_ends",
        sa.Column("task", sa.Integer, primary_key=True, autoincrement=False),
        *_required(sa.Double, "time"),
    )
    op.create_index("task_ends_by_time", "task_ends", ["time", "task"])
    closed = sa.text("INSERT INTO task_ends SELECT 0, :now FROM fleet WHERE task > 0")
    db.execute(closed, {"now": time.time()})


def _partial_index(name: str, table: str, condition: str, *columns: str) -> None:
    where = sa.text(condition)
    op.create_index(name, table, list(columns), sqlite_where=where, postgresql_where=where)
