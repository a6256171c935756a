"""The SQLite file of a state folder: its owner and its transactions."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

import filelock

from fcil_edge.storage import counts, schema
from fcil_edge.storage.damage import DamagedRowError, blaming, decoding, is_disk_failure
from fcil_proto.errors import FcilError, StateError
from fcil_proto.files import private_folder

FILE_NAME = "device.db"
_BUSY_SECONDS = 60
"""A reader in another process holds the file while it solves a head."""
_RESERVE_BYTES = 512 * 1024, 4 * 1024 * 1024
"""The least and the most disk space that is kept for sharing once the rest is full.

The journal of the smallest step takes about 400 KB.
"""
_IS_THROWAWAY = ContextVar("is_throwaway", default=False)


@contextlib.contextmanager
def throwaway_state() -> Iterator[None]:
    """Have state that this thread opens meanwhile never wait for the disk. A crash may damage it.

    No other connection can read such state. This is for a simulation's folders, which are deleted
    at its end.
    """
    token = _IS_THROWAWAY.set(True)
    try:
        yield
    finally:
        _IS_THROWAWAY.reset(token)


class DeviceDatabase:
    """The SQLite file of a state folder.

    One process owns a folder, and any of its threads may call. Others may open it `read_only`.

    Raises StateError if the folder is in use, cannot be written, is damaged or is too new.
    """

    def __init__(self, folder: Path, *, read_only: bool = False) -> None:
        self.folder = folder
        self._file = folder / FILE_NAME
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._is_closed = False
        self._after_commit: list[Callable[[], object]] = []
        with contextlib.ExitStack() as opened, blaming(folder):
            if not read_only:
                self._take_ownership(opened)
            elif not self._file.exists():
                raise StateError(f"{folder} is not a device's state folder. Check the path.")
            self._db = self._watched = opened.enter_context(_connected(self._file))
            if read_only and self._format() < schema.FORMAT:
                # Only the owner may migrate the file, so a reader migrates a copy.
                self._db = opened.enter_context(_connected(None))
                self._watched.backup(self._db)
            while (found := self._format()) < schema.FORMAT:
                with self.transaction() as db:
                    schema.migrate_once(db, found)
            if not read_only:
                with self.transaction() as db:
                    counts.keep(db)
            self._db.execute(f"PRAGMA query_only = {read_only:d}")
            self._opened = opened.pop_all()

    def _take_ownership(self, opened: contextlib.ExitStack) -> None:
        private_folder(self.folder)
        owner = filelock.FileLock(self.folder / "lock", mode=0o600, thread_local=False)
        try:
            owner.acquire(blocking=False)
        except filelock.Timeout:
            raise StateError(
                f"{self.folder} is in use by another Device. Close that one, or use another "
                "folder. To predict only, open a Predictor."
            ) from None
        opened.callback(owner.release)
        if not self._file.exists():
            _create(self._file)

    def _format(self) -> int:
        found: int = self._db.execute("PRAGMA user_version").fetchone()[0]
        if found > schema.FORMAT:
            raise StateError(
                f"{self.folder} was written by a newer fcil (format {found}; this one reads "
                f"{schema.FORMAT}). Upgrade fcil."
            )
        if found < 1:
            raise DamagedRowError(f"{FILE_NAME} is empty, or is not fcil's")
        return found

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    @property
    def is_open(self) -> bool:
        return not (self._is_closed or self.is_forked)

    def check_open(self) -> None:
        """Raise StateError once closed, and in a forked child, which shares the parent's file."""
        if self.is_forked:
            raise StateError(
                "A Device does not survive a fork. Open it in the child instead, or use a "
                "Predictor there."
            )
        if self._is_closed:
            raise StateError("This Device is closed.")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction, which is all or nothing, and on disk at its end.

        One inside another is part of the outer one.
        """
        self.check_open()  # First, since a forked child may have inherited the lock held.
        with self._lock, blaming(self.folder):
            self.check_open()
            if self._db.in_transaction:
                yield self._db
                return
            self._after_commit.clear()
            self._db.execute("BEGIN")
            with self._checking_on_failure(), self._db:
                yield self._db
            for callback in self._after_commit.copy():
                callback()

    @contextlib.contextmanager
    def _checking_on_failure(self) -> Iterator[None]:
        """Check the file after an error, and raise DamagedRowError only if damage is found.

        A changed byte can break any code.
        """
        try:
            yield
        except FcilError:
            raise
        except (ArithmeticError, LookupError, TypeError, ValueError, sqlite3.Error) as error:
            if not is_disk_failure(error):
                with decoding("table"):
                    found = schema.damage_in(self._db)
                if found:
                    raise DamagedRowError(found) from error
            raise

    def after_commit(self, callback: Callable[[], object]) -> None:
        """Call `callback` if the open transaction commits, before any other begins."""
        self._after_commit.append(callback)

    def outside_changes(self) -> int:
        """Return a number that changes whenever another connection has written to the file."""
        self.check_open()
        with self._lock, blaming(self.folder):
            return int(self._watched.execute("PRAGMA data_version").fetchone()[0])

    @property
    def is_copy(self) -> bool:
        """Whether this database reads a migrated copy, which does not follow the file."""
        return self._db is not self._watched

    def keep_reserve(self) -> None:
        """Set some disk aside. Sharing writes a little before it can free a lot."""
        self.check_open()
        least, most = _RESERVE_BYTES
        with blaming(self.folder), (self.folder / "reserve").open("ab") as reserve:
            lacking = min(max(self._file.stat().st_size // 8, least), most) - reserve.tell()
            if lacking > 0:
                # Random, or a file system that compresses would set nothing aside.
                reserve.write(os.urandom(lacking))

    def release_reserve(self) -> None:
        with blaming(self.folder):
            (self.folder / "reserve").unlink(missing_ok=True)

    def close(self) -> None:
        if self.is_forked:  # The file and its lock are still the parent's.
            return
        with self._lock:
            self._is_closed = True
            self._opened.close()


@contextlib.contextmanager
def _connected(file: Path | None) -> Iterator[sqlite3.Connection]:
    """Connect to a file that exists or, with None, to memory."""
    uri = f"{file.absolute().as_uri()}?mode=rw" if file else ":memory:"
    db = sqlite3.connect(
        uri, timeout=_BUSY_SECONDS, uri=True, isolation_level=None, check_same_thread=False
    )
    with contextlib.closing(db):
        # A write-ahead log would keep deleted features. This way they are overwritten within a
        # page, and free pages are cut off the file. On macOS only `fullfsync` reaches the disk.
        with decoding("table"):  # SQLite's message about a damaged one may not be text.
            db.executescript(
                "PRAGMA journal_mode = TRUNCATE; PRAGMA secure_delete = FAST;"
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
                "PRAGMA cache_size = -1024; PRAGMA temp_store = MEMORY;"
            )
        if _IS_THROWAWAY.get():
            db.executescript(
                "PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;"
                "PRAGMA locking_mode = EXCLUSIVE;"
            )
        yield db


def _create(file: Path) -> None:
    """Create a database file. The file appears whole, so an empty one is known to be damaged."""
    partial = file.with_suffix(".new")
    partial.unlink(missing_ok=True)
    file.with_name(f"{file.name}-journal").unlink(missing_ok=True)
    partial.touch(0o600)
    with _connected(partial) as db:
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA page_size = 16384;")
        db.executescript("PRAGMA auto_vacuum = FULL; BEGIN;")
        schema.create(db)
        db.commit()
    partial.replace(file)
