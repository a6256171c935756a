"""The migration from format 1.

It brings a row for each group, entries with receipts, and heads as stored records.
"""

import io
import secrets
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import sqlalchemy as sa
from alembic import op

from fcil_proto.stored import format_1
from fcil_proto.stored.records import load_head

revision = "2"
down_revision = None

_ROWS = 200
_LONG = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_STAGES = {"": "none", "move": "move", "move, refine": "move-then-refine", "refine": "refine"}


class _Residual(msgspec.Struct):
    ids: list[int]
    samples: list[float]
    margin: float
    correction: format_1.Format1Array


def upgrade() -> None:
    db = op.get_bind()
    _add_small_tables()
    families = _migrate_devices(db)
    _migrate_names(db)
    _migrate_contributions(db)
    _migrate_groups(db, families)
    _migrate_fleet_and_heads(db)
    op.alter_column("maps", "doubt", new_column_name="uncertainty")
    op.execute("DELETE FROM mail")
    op.execute("UPDATE nodes SET seen = 0")


def _required(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


def _key(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def _add(table: str, **columns: tuple[Any, str]) -> None:
    for name, (kind, default) in columns.items():
        op.add_column(table, _required(name, kind, server_default=default))


def _pages(db: sa.Connection, table: str, key: str) -> Iterator[list[sa.Row[Any]]]:
    """Yield a table's rows, a few at a time, so that memory does not grow with the fleet."""
    page = db.execute(sa.text(f"SELECT * FROM {table} ORDER BY {key} LIMIT {_ROWS}")).all()
    later = sa.text(f"SELECT * FROM {table} WHERE {key} > :last ORDER BY {key} LIMIT {_ROWS}")
    while page:
        yield list(page)
        page = db.execute(later, {"last": getattr(page[-1], key)}).all()


def _add_small_tables() -> None:
    op.create_table("usage", _key("family", sa.Text), _required("bytes", sa.BigInteger))
    op.create_table(
        "merge_suggestions", _key("source", sa.Integer), _required("target", sa.Integer)
    )
    op.create_table(
        "claims",
        _key("family", sa.Text),
        _key("claim", sa.LargeBinary),
        _required("entry", sa.LargeBinary),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "sums",
        _key("class_id", sa.Integer),
        _key("space", sa.Text),
        _key("paired_space", sa.Text),
        _key("paired_dim", sa.Integer),
        _required("views", sa.BigInteger),
        _required("total", sa.LargeBinary),
    )
    op.create_table(
        "audit",
        sa.Column("seq", _LONG, primary_key=True),
        _required("time", sa.Double),
        *(_required(name, sa.Text) for name in ("actor", "action", "device", "detail")),
        sqlite_autoincrement=True,
    )


def _migrate_devices(db: sa.Connection) -> dict[str, str]:
    _add(
        "devices",
        family=(sa.Text, ""),
        connections=(sa.BigInteger, "0"),
        missed=(sa.Integer, "0"),
        missed_at=(sa.Double, "0"),
        unusable_reason=(sa.Text, ""),
    )
    op.add_column("devices", sa.Column("unusable", sa.Text))
    op.create_index("ix_devices_node", "devices", ["node"])
    families: dict[str, str] = {}
    for device, parent in db.execute(sa.text("SELECT id, parent FROM devices ORDER BY seq")).all():
        families[device] = families.get(parent, parent or device)
    if families:
        db.execute(
            sa.text("UPDATE devices SET family = :family, node = NULL WHERE id = :id"),
            [{"id": device, "family": family} for device, family in families.items()],
        )
    return families


def _migrate_names(db: sa.Connection) -> None:
    op.create_table(
        "class_names",
        sa.Column("id", sa.Integer, primary_key=True),
        _required("key", sa.Text, unique=True),
        _required("class_id", sa.Integer, index=True),
        sqlite_autoincrement=True,
    )
    op.execute("INSERT INTO class_names (key, class_id) SELECT key, class_id FROM names")
    op.drop_table("names")
    op.alter_column("classes", "samples", new_column_name="images")
    _add(
        "classes",
        founder=(sa.Text, ""),
        first_task=(sa.Integer, "-1"),
        views=(sa.BigInteger, "0"),
        version=(sa.Integer, "0"),
    )
    op.execute("UPDATE classes SET views = images")


def _migrate_contributions(db: sa.Connection) -> None:
    entries = op.create_table(
        "entries",
        sa.Column("seq", _LONG, primary_key=True),
        _required("id", sa.LargeBinary, unique=True),
        _required("nonce", sa.LargeBinary),
        _required("device", sa.Text),
        _required("task", sa.Integer, index=True),
        _required("views", sa.BigInteger),
        sa.Column("no_room", sa.LargeBinary),
        sqlite_autoincrement=True,
    )
    # Format 1 did not say which contribution brought a group. Only each task's sum is read.
    by_task = sa.text("SELECT task, sum(samples) FROM groups GROUP BY task")
    views = {task: int(total) for task, total in db.execute(by_task)}
    for page in _pages(db, "contributions", "id"):
        rows = [
            row._asdict() | {"nonce": secrets.token_bytes(5), "views": views.pop(row.task, 0)}
            for row in page
        ]
        db.execute(sa.insert(entries), rows)
    op.drop_table("contributions")


def _migrate_groups(db: sa.Connection, families: dict[str, str]) -> None:
    ledger = op.create_table(
        "ledger",
        sa.Column("seq", _LONG, primary_key=True),
        *(_required(name, sa.Text) for name in ("family", "device", "state")),
        _required("id", sa.LargeBinary),
        _required("accepted", sa.Boolean),
        *(_required(name, sa.Integer) for name in ("task", "class_id", "looks_like", "revision")),
        *(_required(name, sa.Integer) for name in ("rank", "views", "images", "paired_dim")),
        sa.Column("guesses", sa.LargeBinary),
        *(_required(name, sa.Text) for name in ("space", "paired_space")),
        *(_required(name, sa.LargeBinary) for name in ("mean", "paired")),
        sqlite_autoincrement=True,
    )
    used: Counter[str] = Counter()
    for page in _pages(db, "groups", "seq"):
        rows = [group for row in page for group in _groups(row, families.get(row.device, ""))]
        db.execute(sa.insert(ledger), rows)
        for group in rows:
            used[group["family"]] += len(group["mean"]) + len(group["paired"])
    op.drop_table("groups")
    for family, count in used.items():
        values = {"family": family, "bytes": count}
        db.execute(sa.text("INSERT INTO usage (family, bytes) VALUES (:family, :bytes)"), values)
    op.create_index("ledger_by_id", "ledger", ["family", "id"])
    op.create_index("ledger_by_rank", "ledger", ["class_id", "state", "rank"])
    op.create_index("ledger_by_device", "ledger", ["class_id", "device", "rank"])
    op.create_index("ledger_by_age", "ledger", ["class_id", "seq"])
    for name, condition, columns in (
        ("ledger_left_out", "state <> 'kept'", ["state", "family"]),
        ("ledger_paired", "paired_dim > 0", ["paired_space", "rank"]),
        ("ledger_scored", "guesses IS NOT NULL", ["seq"]),
    ):
        where = sa.text(condition)
        op.create_index(name, "ledger", columns, sqlite_where=where, postgresql_where=where)


def _groups(row: sa.Row[Any], family: str) -> Iterator[dict[str, Any]]:
    old = msgspec.msgpack.decode(row.data, type=format_1.Format1Groups)
    means = _packed(old.means)
    pairs = _packed(old.paired) if old.paired else [b""] * len(means)
    for group_id, images, mean, paired in zip(old.ids(), old.counts, means, pairs, strict=True):
        yield {
            "family": family,
            "id": group_id,
            "device": row.device,
            "task": row.task,
            "class_id": row.class_id,
            "state": "kept",
            "accepted": False,
            "looks_like": 0,
            "revision": 0,
            "rank": zlib.crc32(mean) >> 1,
            "views": images,
            "images": images,
            "space": row.space,
            "paired_space": row.paired_space or "",
            "paired_dim": old.paired.shape[1] if old.paired else 0,
            "mean": mean,
            "paired": paired,
        }


def _packed(means: format_1.Format1Array) -> list[bytes]:
    """Return each row as format 2 stores it: "f" and float32, or "q", its range and its codes."""
    stored, rows = means.stored(), means.shape[0]
    letter, width = b"f" if stored.bits == 32 else b"q", len(stored.data) // rows
    return [
        letter + stored.ranges[8 * row : 8 * (row + 1)] + stored.data[width * row :][:width]
        for row in range(rows)
    ]


def _migrate_fleet_and_heads(db: sa.Connection) -> None:
    old = db.execute(sa.text("SELECT head, learned, stage FROM fleet")).one()
    newest = sa.text("SELECT epoch FROM heads WHERE tag = :tag")
    version = db.scalar(newest, {"tag": old.head})
    op.alter_column("fleet", "epoch", new_column_name="ledger_version")
    _add(
        "fleet",
        removals=(sa.Integer, "0"),
        edition=(sa.Integer, "1"),  # Devices have yet to learn of renamed and merged classes.
        summed=(sa.BigInteger, "0"),
        decided=(sa.Integer, "0"),
        decided_version=(sa.Integer, "0"),
        newest=(sa.BigInteger, "0"),
        held_back=(sa.Text, ""),
    )
    db.execute(
        sa.text(
            "UPDATE fleet SET format = 2, stage = :stage, head = :tag, newest = :tag, "
            "decided = learned, decided_version = :version, coordinator = ''"
        ),
        {
            "stage": _STAGES[old.stage],
            "tag": format_1.migrated_tag(old.head),
            "version": -1 if version is None else version,
        },
    )
    _migrate_heads(db)


def _migrate_heads(db: sa.Connection) -> None:
    """Migrate the heads. The table is made anew, since SQLite drops a column only from 3.35 on."""
    old = db.execute(sa.text("SELECT * FROM heads ORDER BY version")).all()
    op.drop_table("heads")
    heads = op.create_table(
        "heads",
        sa.Column("version", sa.Integer, primary_key=True),
        _required("tag", sa.BigInteger, unique=True),
        *(_required(name, sa.Integer) for name in ("tasks", "classes", "rounds")),
        _required("name", sa.LargeBinary),
        _required("space", sa.Text),
        _required("created", sa.Double),
        sa.Column("restored_from", sa.Integer),
        _required("model", sa.LargeBinary),
        sa.Column("residual", sa.LargeBinary),
        sqlite_autoincrement=True,
    )
    for row in old:
        model = format_1.migrated_head(row.model)
        head = load_head(model)
        values = {name: getattr(row, name) for name in ("version", "tasks", "classes", "rounds")}
        values |= {
            "tag": format_1.migrated_tag(row.tag),
            "name": head.name,
            "space": head.space,
            "created": row.created,
            "model": model,
            "residual": row.residual and _residual(row.residual),
        }
        db.execute(sa.insert(heads), values)
    if db.dialect.name == "postgresql":
        op.execute(
            "SELECT setval(pg_get_serial_sequence('heads', 'version'), max(version)) FROM heads"
        )


def _residual(data: bytes) -> bytes:
    old, content = msgspec.msgpack.decode(data, type=_Residual), io.BytesIO()
    np.savez(
        content,
        ids=np.array(old.ids),
        views=np.array(old.samples, np.float32),
        margin=np.array(old.margin),
        correction=old.correction.stored().values(),
    )
    return content.getvalue()
