"""Backups. One is a SQLite file, whichever database the fleet is in."""

import secrets
import sqlite3
from pathlib import Path

import sqlalchemy as sa

from fcil_aggregator.store import access, fleet, schema
from fcil_aggregator.store.database import Database, check_format, exclusive, sqlite_engine
from fcil_proto.errors import InputError, StateError

_ROWS = 200


def back_up(state: Path, output: Path) -> None:
    """Copy one moment of the fleet, which may be serving."""
    if output.exists():
        raise InputError(f"{output} exists. Give the backup a new name.")
    partial = output.with_name(f".{output.name}.{secrets.token_hex(4)}")
    with Database(state) as database:
        engine = sqlite_engine(partial)
        try:
            with database.snapshot() as source, engine.begin() as target:
                schema.metadata.create_all(target)
                _copy(source, target)
            with engine.connect() as target:
                target.exec_driver_sql("PRAGMA journal_mode=DELETE")
            engine.dispose()
            partial.replace(output)
        except sa.exc.DBAPIError as error:
            raise StateError(f"The backup failed: {error.orig}. Check the disk.") from error
        finally:
            engine.dispose()
            partial.unlink(missing_ok=True)


def restore(backup: Path, state: Path, url: str | None = None) -> None:
    """Make a new state folder from a backup. Devices replay what it lacks as they reconnect."""
    uri = f"{backup.resolve().as_uri()}?mode=ro"
    engine = sa.create_engine("sqlite://", creator=lambda: sqlite3.connect(uri, uri=True))
    try:
        with engine.connect() as source:
            if not check_format(source, str(backup)):
                raise InputError(f"{backup} is not a backup from `aggregator backup`.")
            with exclusive(state), Database(state, url, create=True) as database:
                if database.exists:
                    raise StateError(f"{state} holds a fleet. Move it away, or use a new folder.")
                with database.creating() as target:
                    _copy(source, target)
                    # Devices have moved on since, which must not make clones of them.
                    target.execute(sa.update(schema.devices).values(token=None, **access.OFFLINE))
                    target.execute(sa.update(schema.nodes).values(seen=0))
                    fleet.update(target, coordinator="")
                    if database.shared:
                        _advance_sequences(target)
    except sa.exc.DBAPIError as error:
        raise InputError(f"{backup} cannot be read as a backup: {error.orig}.") from None
    finally:
        engine.dispose()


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
