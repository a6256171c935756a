"""The state folder: which database it stands for, who may use it, and whether it is new."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import filelock
import sqlalchemy as sa

from fcil_aggregator.store import schema
from fcil_aggregator.store.cluster import SILENT_SECONDS
from fcil_aggregator.store.database import Database, stored_format
from fcil_aggregator.store.engines import postgres_engine, sqlite_engine
from fcil_proto.errors import StateError
from fcil_proto.files import private_folder, write_atomically

FILE_NAME = "aggregator.db"
_URL_FILE = "database-url"
_UNFINISHED_FILE = "unfinished"
"""The file that names the command that is putting a fleet into the folder, until it has."""
_SIGNS_OF_A_FLEET = (FILE_NAME, _URL_FILE, "server.pem", "monitor-port")
_SERVING_PATIENCE, _COMMAND_PATIENCE = 10.0, 600.0


def open_fleet(state: Path) -> Database:
    """Open the database of an existing fleet, which may be serving, migrated if it is older."""
    if not ((state / FILE_NAME).exists() or (state / _URL_FILE).exists()):
        raise StateError(
            f"{state} holds no fleet. Check --state, or start one with `aggregator serve`."
        )
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(_connect(state, None, _COMMAND_PATIENCE))
        found = database.stored_format()
        if found is None:
            raise StateError(
                f"{state} holds no fleet. Run `aggregator restore` with a backup, or start one "
                "with `aggregator serve` in a new folder."
            )
        if found < schema.FORMAT:
            with exclusive(state):
                migrate(database)
        stack.pop_all()
    return database


@contextlib.contextmanager
def preparing(
    state: Path, url: str | None, command: Literal["serve", "restore"]
) -> Iterator[sa.Connection]:
    """Open a transaction in which the tables exist, for a command that may have to fill them.

    The caller holds `exclusive`. A folder that has lost its fleet is only for `restore`.
    """
    marker = state / _UNFINISHED_FILE
    was_used = any((state / name).exists() for name in _SIGNS_OF_A_FLEET)
    if not was_used and not marker.exists():
        write_atomically(marker, command.encode(), private=True)
    with _connect(state, url, _COMMAND_PATIENCE) as database:
        if database.stored_format() is not None:
            migrate(database)
        elif command == "serve" and not (marker.exists() and marker.read_bytes() == b"serve"):
            raise StateError(
                f"{state} has lost its fleet, or a restore into it was cut short. Run "
                "`aggregator restore` with a backup, or start a new fleet in a new folder."
            )
        else:
            write_atomically(marker, command.encode(), private=True)
        with database.changing_tables() as db:
            if stored_format(db) is None:
                schema.metadata.create_all(db)
            yield db
    if url is not None:
        write_atomically(state / _URL_FILE, url.encode(), private=True)
    marker.unlink(missing_ok=True)


def open_for_serving(state: Path) -> Database:
    """Open the database for serving, after `preparing`.

    It gives up on a silent database soon, and connects again.
    """
    return _connect(state, None, _SERVING_PATIENCE)


def migrate(database: Database) -> None:
    """Bring an older format up to date, in one transaction."""
    if database.stored_format() == schema.FORMAT:
        return
    from alembic import command
    from alembic.config import Config

    with database.changing_tables() as db:
        if stored_format(db) == schema.FORMAT:  # Another process was first.
            return
        is_recent = schema.nodes.c.seen > time.time() - SILENT_SECONDS
        if database.shared and db.scalar(sa.select(schema.nodes.c.id).where(is_recent).limit(1)):
            raise StateError(
                "An older aggregator is serving this database. Stop every one, and try again "
                f"in {SILENT_SECONDS:.0f} seconds."
            )
        config = Config(attributes={"connection": db})
        config.set_main_option("script_location", f"{__package__}:migrations")
        command.upgrade(config, "head")


@contextlib.contextmanager
def exclusive(state: Path, purpose: str = "lock") -> Iterator[None]:
    """Hold a state folder against other processes with the same purpose."""
    try:
        lock = filelock.FileLock(private_folder(state) / purpose, mode=0o600, thread_local=False)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise StateError(
            f"{state} is in use by another aggregator. Stop it, or use another state folder."
        ) from None
    except OSError as error:
        raise _unwritable(state, error) from None
    try:
        yield
    finally:
        lock.release()


def _connect(state: Path, url: str | None, patience: float) -> Database:
    file, pointer = state / FILE_NAME, state / _URL_FILE
    if url is not None and file.exists():
        raise StateError(
            f"{state} already holds a fleet in SQLite. Give --database a new state folder; "
            "`aggregator backup` and `restore` move a fleet there."
        )
    try:
        if url is None and pointer.exists():
            url = pointer.read_text("utf-8", "replace").strip()
        engine = sqlite_engine(file) if url is None else postgres_engine(url, patience)
    except OSError as error:
        raise _unwritable(state, error) from None
    return Database(engine, patience)


def _unwritable(state: Path, error: OSError) -> StateError:
    return StateError(
        f"{state} cannot be used as a state folder: {error.strerror}. "
        "Give --state a folder that this user can write to."
    )
