"""Small helpers for the modules that hold SQL."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, islice
from typing import Any, TypeVar

_T = TypeVar("_T")
PAGE = 256
"""The rows that are read at once. It bounds memory, and is under SQLite's limit on parameters."""
_INSERTED_ROWS = 16
HASHES = 2**32


def hash_of(number: str) -> str:
    """Return SQL that spreads a column of consecutive numbers evenly below `HASHES`.

    This is Fibonacci hashing.

    An index stores it, so a change needs a migration.
    """
    return f"({number} * 2654435761 & {HASHES - 1})"


def marks(values: Sized) -> str:
    """Return the parameters of an `IN (...)`."""
    return ",".join("?" * len(values))


def pages(items: Iterable[_T], size: int = PAGE) -> Iterator[list[_T]]:
    remaining = iter(items)
    while page := list(islice(remaining, size)):
        yield page


def scalar(db: sqlite3.Connection, query: str, *arguments: object) -> Any:
    """Return the first value of the first row, or None."""
    row = db.execute(query, arguments).fetchone()
    return row[0] if row else None


def column(db: sqlite3.Connection, query: str, *arguments: object) -> list[Any]:
    return [row[0] for row in db.execute(query, arguments)]


def rows_among(
    db: sqlite3.Connection, query: str, values: Iterable[object], *arguments: object
) -> list[Any]:
    """Run a query whose `{}` is the last `IN (...)`, a page of `values` at a time."""
    rows = []
    for page in pages(values):
        # Each length is another statement to compile and keep, so only powers of two are used.
        page.extend([page[-1]] * (2 ** (len(page) - 1).bit_length() - len(page)))
        rows += db.execute(query.format(marks(page)), (*arguments, *page)).fetchall()
    return rows


def insert_rows(db: sqlite3.Connection, query: str, rows: Iterable[Sequence[object]]) -> None:
    """Run a query whose `{}` follows `VALUES`, for many rows at a time.

    SQLite copies the pages that a statement changes, in case it fails, so one for each row is slow.
    """
    for page in pages(rows, _INSERTED_ROWS):
        values = f"({marks(page[0])})"
        if len(page) < _INSERTED_ROWS:
            db.executemany(query.format(values), page)
        else:
            db.execute(query.format(",".join([values] * len(page))), [*chain.from_iterable(page)])
