"""Connections to SQLite and to PostgreSQL, set up so that a commit is on disk."""

import sqlite3
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from fcil_proto.errors import InputError


def sqlite_engine(file: Path) -> sa.Engine:
    if not file.exists():  # Closing any descriptor of an open database would drop its locks.
        file.touch(0o600)
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(file)),
        connect_args={"timeout": 60},
        hide_parameters=True,
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        # In WAL mode only FULL survives a power cut, and on macOS only with fullfsync.
        # Deleted rows are overwritten, for `forget`.
        connection.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA fullfsync=ON;"
            "PRAGMA secure_delete=ON;"
        )

    return engine


def postgres_engine(url: str, silence: float) -> sa.Engine:
    """Return an engine for PostgreSQL.

    A connection that is asked something, and says nothing for `silence` seconds, is dropped.
    """
    from fcil_aggregator.store.postgres import connector

    if not url.startswith(("postgresql://", "postgres://")):
        raise InputError("--database takes a URL of the form postgresql://USER@HOST/NAME.")
    return sa.create_engine(
        "postgresql+psycopg://",
        creator=connector(url, silence),
        hide_parameters=True,
        pool_pre_ping=True,
        # psycopg names it in each BEGIN. A writer must see what the one before it committed.
        isolation_level="READ COMMITTED",
    )
