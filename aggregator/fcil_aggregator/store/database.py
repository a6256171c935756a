"""A fleet's database, and its transactions."""

import contextlib
import sqlite3
import zipfile
from collections.abc import Iterator
from typing import Self

import sqlalchemy as sa

from fcil_aggregator.store import schema
from fcil_proto.errors import StateError

_BUMP = sa.update(schema.fleet).values(revision=schema.fleet.c.revision + 1)
# Set in each transaction, since a pooler hands connections round. A process that hangs must not
# hold the write lock for ever, and a server that commits lazily would lose acknowledged data.
_POSTGRES_SETTINGS = sa.text(
    "SELECT set_config('idle_in_transaction_session_timeout', :idle, true), "
    "set_config('application_name', 'fcil writer ' || :idle, true), "
    "set_config('synchronous_commit', "
    "replace(current_setting('synchronous_commit'), 'off', 'on'), true)"
)
_SCHEMA_LOCK = 0x6663696C
_UNDECODABLE = AttributeError, LookupError, TypeError, ValueError, EOFError, zipfile.BadZipFile
_SQLITE_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Database:
    """A fleet's database.

    `patience` is how many seconds a writer may sit idle in PostgreSQL, holding the lock.
    """

    def __init__(self, engine: sa.Engine, patience: float) -> None:
        self.engine = engine
        self.shared = engine.dialect.name == "postgresql"
        """Whether other aggregators may be serving the same fleet."""
        self._idle = {"idle": f"{patience:.0f}s"}

    def stored_format(self) -> int | None:
        """Return the stored fleet's format, or None if no fleet is stored here."""
        with self.read() as db:
            return stored_format(db)

    @contextlib.contextmanager
    def changing_tables(self) -> Iterator[sa.Connection]:
        """Open a transaction that may make or change tables, while no other process does."""
        with _reported(), self.engine.begin() as db:
            if self.shared:
                db.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
            else:
                db.exec_driver_sql("BEGIN IMMEDIATE")
            if stored_format(db) is not None:
                db.execute(_BUMP)
            yield db

    @contextlib.contextmanager
    def read(self) -> Iterator[sa.Connection]:
        with _reported(), self.engine.connect() as db:
            yield db

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Open a connection whose reads all see one moment."""
        with self.read() as db:
            if self.shared:
                db.execution_options(isolation_level="REPEATABLE READ")
            else:
                db.exec_driver_sql("BEGIN")
            yield db

    @contextlib.contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """Open a transaction that is the only writer, and is on disk when it ends."""
        with _reported(), self.engine.begin() as db:
            if self.shared:
                db.execute(_POSTGRES_SETTINGS, self._idle)
            db.execute(_BUMP)
            yield db

    def scrub(self) -> None:
        """Leave no copy of deleted rows in SQLite's log. PostgreSQL's is for its own operator."""
        if not self.shared:
            with self.read() as db:
                db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self.engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stored_format(db: sa.Connection) -> int | None:
    """Return the stored fleet's format, or None if no fleet is stored here.

    One from a newer version is refused.
    """
    if not sa.inspect(db).has_table(schema.fleet.name):
        return None
    found: int | None = db.scalar(sa.select(schema.fleet.c.format))
    if found is not None and found > schema.FORMAT:
        raise StateError(
            f"This fleet was stored by a newer fcil (format {found}; this one reads "
            f"{schema.FORMAT}). Upgrade fcil."
        )
    return found


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except sa.exc.DBAPIError as error:
        if getattr(error.orig, "sqlite_errorcode", 0) & 0xFF in _SQLITE_DAMAGE:
            raise damaged(error.orig) from error
        raise StateError(
            f"The store failed: {str(error.orig).strip()}. Check the disk or the database."
        ) from error


@contextlib.contextmanager
def decoding(what: str) -> Iterator[None]:
    """Report a failure to decode a stored value as damage.

    Wrap nothing else in this: any other failure is a bug.

    SQLite has no checksums, so a changed byte shows only as a value that makes no sense.
    """
    try:
        yield
    except _UNDECODABLE as error:
        raise damaged(f"a stored {what} cannot be read ({str(error)[:200]})") from error


def damaged(cause: object) -> StateError:
    return StateError(
        f"The store seems damaged: {cause}. Run `aggregator restore` with a backup, "
        "into a new state folder."
    )
