"""What a failure of a state folder's files means. Any other failure is a bug, and stays one."""

import contextlib
import errno
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from fcil_proto.errors import FcilError, StateError

_UNUSABLE_FILE = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
}
_DAMAGED_FILE = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}


class DiskFullError(StateError):
    """The disk of a state folder has no room."""


class DamagedRowError(Exception):
    """A stored value is not as it was written."""


@contextlib.contextmanager
def decoding(what: str) -> Iterator[None]:
    """Raise DamagedRowError if decoding a stored value fails. Wrap nothing else in this."""
    try:
        yield
    except (ArithmeticError, TypeError, ValueError) as error:
        raise DamagedRowError(f"a stored {what} cannot be read: {error}") from error


@contextlib.contextmanager
def blaming(folder: Path) -> Iterator[None]:
    """Turn a failure of the folder's files into a StateError that names its cause."""
    try:
        yield
    except FcilError:
        raise
    except (OSError, sqlite3.Error, DamagedRowError) as error:
        if explained := _explained(folder, error):
            raise explained from error
        raise


def is_disk_failure(error: Exception) -> bool:
    return _code_of(error) in (sqlite3.SQLITE_FULL, *_UNUSABLE_FILE)


def _code_of(error: Exception) -> int:
    return (getattr(error, "sqlite_errorcode", None) or 0) & 0xFF


def _explained(folder: Path, error: Exception) -> StateError | None:
    code = _code_of(error)
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    if is_full or code == sqlite3.SQLITE_FULL:
        return DiskFullError(
            f"{folder} cannot be written, since its disk is full. Make room, or sync so that held "
            "images are shared, and try again: what was learned before is kept."
        )
    if isinstance(error, OSError) or code in _UNUSABLE_FILE:
        return StateError(
            f"The state folder {folder} cannot be used: {error}. It must be a folder that this "
            "user can read and write, on a disk that works."
        )
    is_bad_text = isinstance(error, sqlite3.OperationalError) and not code
    if isinstance(error, DamagedRowError) or code in _DAMAGED_FILE or is_bad_text:
        return StateError(
            f"The state in {folder} is damaged ({str(error)[:200]!r}). Put back a copy of the "
            "folder, or join again with a new one: the fleet keeps what was shared."
        )
    return None
