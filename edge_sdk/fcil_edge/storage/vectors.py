"""Vectors, by their owner and the space that made them. None is ever translated in place."""

import enum
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from fcil_edge.storage.damage import decoding
from fcil_edge.storage.queries import column, insert_rows, rows_among
from fcil_proto.arrays import Floats, is_in_range

BySpace = Mapping[str, Floats]


class Owner(enum.IntEnum):
    PART = 1
    """The mean of a part's frames' raw features."""
    POOL = 2
    """The mean of a pool's parts' transformed features, by their views."""
    IMAGE = 3
    """An image's raw features in a space that its pool lacks.

    They are kept until all of the pool's images have features in that space.
    """


def save(db: sqlite3.Connection, kind: Owner, owned: Iterable[tuple[int, BySpace]]) -> None:
    rows = (
        (kind, owner, space, vector.astype("<f4", copy=False).tobytes())
        for owner, by_space in owned
        for space, vector in by_space.items()
    )
    insert_rows(db, "REPLACE INTO vectors VALUES {}", rows)


def delete(db: sqlite3.Connection, kind: Owner, owners: Iterable[int]) -> None:
    rows_among(db, "DELETE FROM vectors WHERE kind = ? AND owner IN ({})", owners, kind)


def read(
    db: sqlite3.Connection, kind: Owner, owners: Iterable[int]
) -> defaultdict[int, dict[str, Floats]]:
    """Return each owner's vectors, in every space that it has."""
    query = "SELECT space, owner, vector FROM vectors WHERE kind = ? AND owner IN ({})"
    blobs: defaultdict[str, dict[int, bytes]] = defaultdict(dict)
    for space, owner, blob in rows_among(db, query, owners, kind):
        blobs[space][owner] = blob
    found: defaultdict[int, dict[str, Floats]] = defaultdict(dict)
    for space, own in blobs.items():
        for owner, row in zip(own, _rows(list(own.values())), strict=True):
            found[owner][space] = row
    return found


def spaces_of(db: sqlite3.Connection, kind: Owner, owner: int) -> list[str]:
    return column(db, "SELECT space FROM vectors WHERE kind = ? AND owner = ?", kind, owner)


def all_have(db: sqlite3.Connection, kind: Owner, owners: Collection[int], space: str) -> bool:
    query = "SELECT owner FROM vectors WHERE kind = ? AND space = ? AND owner IN ({})"
    return len(rows_among(db, query, owners, kind, space)) == len(owners)


def drop_image_vectors(db: sqlite3.Connection, but_for: str | None) -> None:
    db.execute("DELETE FROM vectors WHERE kind = ? AND space IS NOT ?", (Owner.IMAGE, but_for))


def _rows(blobs: list[bytes]) -> Floats:
    with decoding("feature"):
        rows = np.frombuffer(b"".join(blobs), "<f4").reshape(len(blobs), -1)
        if not is_in_range(rows):
            raise ValueError("it is out of range")
    return rows
