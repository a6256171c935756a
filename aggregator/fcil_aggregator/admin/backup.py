"""Backups. One is a SQLite file, whichever database the fleet is in."""

import contextlib
import hashlib
import os
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from fcil_aggregator.store import audit, fleet, presence, schema, state_folder
from fcil_aggregator.store.database import Database, stored_format
from fcil_aggregator.store.engines import sqlite_engine
from fcil_proto.errors import InputError, StateError

_ROWS = 200


def back_up(state: Path, output: Path) -> None:
    """Copy one moment of the fleet, which may be serving."""
    if output.exists():
        raise InputError(f"{output} exists. Give the backup a new name.")
    # The name is the same each time, so the next backup clears what a killed one left.
    mark = hashlib.sha256(os.fsencode(state.resolve())).hexdigest()[:12]
    partial = output.with_name(f".fcil-backup-{mark}")
    with (
        state_folder.open_fleet(state) as database,
        state_folder.exclusive(state, "backup-lock"),
        _scratch_file(partial),
    ):
        with database.snapshot() as source, Database(sqlite_engine(partial), 0) as copy:
            with copy.changing_tables() as target:
                schema.metadata.create_all(target)
                _copy(source, target)
            with copy.read() as target:
                target.exec_driver_sql("PRAGMA journal_mode=DELETE")
        partial.replace(output)
        with contextlib.suppress(StateError), database.write() as db:  # Its disk may be full.
            audit.record(db, audit.Actor.OPERATOR, "backup", output.name)


def restore(backup: Path, state: Path, url: str | None = None) -> None:
    """Make a new state folder from a backup. Devices replay what it lacks as they reconnect."""
    with _reading(backup) as source:
        found = stored_format(source)
        if found is None:
            raise InputError(f"{backup} is not a backup from `aggregator backup`.")
        if (verdict := source.scalar(sa.text("PRAGMA integrity_check(1)"))) != "ok":
            raise InputError(f"{backup} is damaged: {verdict}")
    with (
        state_folder.exclusive(state),
        state_folder.preparing(state, url, "restore") as target,
        _scratch_file(state / "restoring.db") as scratch,
    ):
        if stored_format(target) is not None:
            raise StateError(f"{state} holds a fleet. Move it away, or use a new folder.")
        if found < schema.FORMAT:  # The backup itself is never changed.
            scratch.touch(0o600)
            shutil.copyfile(backup, scratch)
            with Database(sqlite_engine(scratch), 0) as older:
                state_folder.migrate(older)
        with _reading(scratch if found < schema.FORMAT else backup) as source:
            _copy(source, target)
        # Devices have moved on since, which must not make clones of them.
        target.execute(sa.update(schema.devices).values(token=None, **presence.OFFLINE))
        target.execute(sa.update(schema.nodes).values(seen=0))
        fleet.update(target, coordinator="", edition=fleet.new_stamp())
        if target.dialect.name == "postgresql":
            _advance_sequences(target)
        audit.record(target, audit.Actor.OPERATOR, "restore", backup.name)


@contextlib.contextmanager
def _reading(backup: Path) -> Iterator[sa.Connection]:
    uri = f"{backup.resolve().as_uri()}?mode=ro"
    engine = sa.create_engine("sqlite://", creator=lambda: sqlite3.connect(uri, uri=True))

    @sa.event.listens_for(engine, "handle_error")
    def blame_the_backup(context: sa.engine.ExceptionContext) -> None:
        raise InputError(f"{backup} cannot be read as a backup: {context.original_exception}.")

    try:
        with engine.connect() as source:
            yield source
    finally:
        engine.dispose()


@contextlib.contextmanager
def _scratch_file(file: Path) -> Iterator[Path]:
    """Yield the place for a SQLite file, which is empty before the block and after it."""

    def clear() -> None:
        for suffix in "", "-wal", "-shm", "-journal":
            file.with_name(file.name + suffix).unlink(missing_ok=True)

    clear()
    try:
        yield file
    finally:
        clear()


def _copy(source: sa.Connection, target: sa.Connection) -> None:
    for table in schema.metadata.sorted_tables:
        if table is not schema.mail:
            query = sa.select(table).execution_options(yield_per=_ROWS)
            for rows in source.execute(query).mappings().partitions():
                target.execute(sa.insert(table), [dict(row) for row in rows])


def _advance_sequences(db: sa.Connection) -> None:
    for table in schema.metadata.sorted_tables:
        if (column := table.autoincrement_column) is not None:
            sequence = sa.func.pg_get_serial_sequence(table.name, column.name)
            db.execute(sa.select(sa.func.setval(sequence, sa.func.max(column))))
