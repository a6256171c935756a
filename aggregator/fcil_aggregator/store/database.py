"""Opening the store, and its transactions."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import filelock
import sqlalchemy as sa

from fcil_aggregator.store import schema
from fcil_proto.errors import InputError, StateError
from fcil_proto.files import private_folder, write_atomically

FILE_NAME = "aggregator.db"
_URL_FILE = "database-url"
_BUMP = sa.update(schema.fleet).values(revision=schema.fleet.c.revision + 1)
_CREATION_LOCK = 0x6663696C


class Database:
    """The store of a state folder: its SQLite file, or the PostgreSQL database that it names."""

    def __init__(self, state: Path, url: str | None = None, *, create: bool = False) -> None:
        self.state = state
        file, pointer = state / FILE_NAME, state / _URL_FILE
        if url is not None and file.exists():
            raise StateError(
                f"{state} already holds a fleet in SQLite. Give --database a new state folder; "
                "`aggregator backup` and `restore` move a fleet there."
            )
        if url is None and pointer.exists():
            url = pointer.read_text()
        if not create and url is None and not file.exists():
            raise StateError(
                f"{state} holds no fleet. Check --state, or start one with `aggregator serve`."
            )
        if create:
            private_folder(state)
        self.shared = url is not None
        """Whether other aggregators may be serving the same fleet."""
        self.engine = sqlite_engine(file) if url is None else _postgres_engine(url)
        try:
            with self.read() as db:
                self.exists = check_format(db, str(state))
            if not self.exists and not create:
                raise StateError(f"{state} holds no fleet yet. Start `aggregator serve` first.")
        except BaseException:
            self.close()
            raise
        if create and url is not None:
            write_atomically(pointer, url.encode(), private=True)

    @contextlib.contextmanager
    def creating(self) -> Iterator[sa.Connection]:
        """A transaction in which the tables exist, and no other process is making them."""
        with _reported(), self.engine.begin() as db:
            if self.shared:
                db.execute(sa.select(sa.func.pg_advisory_xact_lock(_CREATION_LOCK)))
            else:
                db.exec_driver_sql("BEGIN IMMEDIATE")
            schema.metadata.create_all(db)
            db.execute(_BUMP)
            yield db

    @contextlib.contextmanager
    def read(self) -> Iterator[sa.Connection]:
        with _reported(), self.engine.connect() as db:
            yield db

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Reads that all see one moment."""
        with self.read() as db:
            if self.shared:
                db.execution_options(isolation_level="REPEATABLE READ")
            else:
                db.exec_driver_sql("BEGIN")
            yield db

    @contextlib.contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """A transaction that is the only writer, and is on disk when it ends."""
        with _reported(), self.engine.begin() as db:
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


@contextlib.contextmanager
def exclusive(state: Path) -> Iterator[None]:
    """Hold a state folder against other aggregators."""
    lock = filelock.FileLock(private_folder(state) / "lock", mode=0o600, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise StateError(
            f"{state} is in use by another aggregator. Stop it, or use another state folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def check_format(db: sa.Connection, where: str) -> bool:
    """Whether a fleet is stored here. One from a newer version is refused."""
    if not sa.inspect(db).has_table(schema.fleet.name):
        return False
    found = db.scalar(sa.select(schema.fleet.c.format))
    if found is not None and found > schema.FORMAT:
        raise StateError(
            f"{where} was written by a newer fcil (format {found}; this one reads "
            f"{schema.FORMAT}). Upgrade fcil."
        )
    return found is not None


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
        # In WAL mode only FULL survives a power cut. Deleted rows are overwritten, for `forget`.
        connection.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON;"
        )

    return engine


def _postgres_engine(url: str) -> sa.Engine:
    if not url.startswith(("postgresql://", "postgres://")):
        raise InputError("--database takes a URL of the form postgresql://USER@HOST/NAME.")
    return sa.create_engine(
        sa.make_url(url).set(drivername="postgresql+psycopg"),
        hide_parameters=True,
        pool_pre_ping=True,
        # A process that hangs in a transaction must not hold the write lock for ever.
        connect_args={"options": "-c idle_in_transaction_session_timeout=60s"},
    )


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except sa.exc.DBAPIError as error:
        raise StateError(
            f"The store failed: {str(error.orig).strip()}. Check the disk or the database."
        ) from error
