"""In a masked fleet each group is a piece. This is what a device keeps of one, beside its mean."""

import sqlite3
from collections.abc import Collection, Iterable
from typing import NamedTuple

import msgspec

from fcil_edge.storage import records
from fcil_edge.storage.queries import column, rows_among, scalar
from fcil_edge.storage.records import Delivery, PieceTerms
from fcil_proto.stored.records import StoredArray

_decoder = msgspec.msgpack.Decoder(PieceTerms)
_WHITENING, _WHITENING_DIGEST = "whitening", "whitening digest"


class Piece(NamedTuple):
    """`total` is the sum of its views, in fixed point and not yet masked."""

    terms: PieceTerms
    total: bytes


def add(db: sqlite3.Connection, number: int, piece: Piece) -> None:
    row = number, msgspec.msgpack.encode(piece.terms), piece.total
    db.execute("INSERT INTO pieces (group_number, terms, total) VALUES (?, ?, ?)", row)


def numbered(db: sqlite3.Connection, numbers: Iterable[int]) -> dict[int, Piece]:
    """Those of these groups that are pieces."""
    query = "SELECT group_number, terms, total FROM pieces WHERE group_number IN ({})"
    rows = rows_among(db, query, numbers)
    return {number: Piece(_decoder.decode(terms), total) for number, terms, total in rows}


def is_piece(db: sqlite3.Connection, number: int) -> bool:
    return bool(scalar(db, "SELECT 1 FROM pieces WHERE group_number = ?", number))


def any_made(db: sqlite3.Connection) -> bool:
    return bool(scalar(db, "SELECT 1 FROM pieces LIMIT 1"))


def without_batch(db: sqlite3.Connection, most: int) -> list[bytes]:
    """The ids of the newest pieces that the fleet has, and that are in no batch that is known."""
    query = (
        "SELECT id FROM pieces CROSS JOIN groups ON number = group_number WHERE batch IS NULL AND "
        "delivery = ? AND NOT is_withdrawn AND left_out NOT IN ('impossible', 'removed') "
        "ORDER BY group_number DESC LIMIT ?"
    )
    return column(db, query, Delivery.STORED, most)


def note_batch(db: sqlite3.Connection, number: int, batch: int, views: int) -> None:
    query = "UPDATE pieces SET batch = ?, batch_views = ? WHERE group_number = ?"
    db.execute(query, (batch, views, number))


def other_views(db: sqlite3.Connection, numbers: Collection[int]) -> int:
    """The views that leave the fleet's head with these pieces, as they are in the same batches."""
    batches = rows_among(db, "SELECT batch FROM pieces WHERE group_number IN ({})", numbers)
    query = (
        "SELECT batch, batch_views, number, views, is_withdrawn OR is_changed, left_out "
        "FROM pieces CROSS JOIN groups ON number = group_number WHERE batch IN ({})"
    )
    others: dict[int, int] = {}
    gone_before = set()
    for batch, total, number, views, is_changed, left_out in rows_among(
        db, query, {batch for (batch,) in batches if batch is not None}
    ):
        others[batch] = others.get(batch, total) - views * (number in numbers)
        if left_out or (is_changed and number not in numbers):
            gone_before.add(batch)
    return sum(max(views, 0) for batch, views in others.items() if batch not in gone_before)


def seal_again(db: sqlite3.Connection, reason: str, key: str | None = None) -> None:
    """Have an amendment carry new seals for the pieces that are left out for this reason."""
    query = (
        "UPDATE groups SET is_changed = 1 WHERE left_out = ? AND NOT is_withdrawn AND "
        "class = coalesce(?, class) AND number IN (SELECT group_number FROM pieces)"
    )
    db.execute(query, (reason, key))


def whitening_digest(db: sqlite3.Connection) -> bytes | None:
    return records.read(db, _WHITENING_DIGEST)


def whitening(db: sqlite3.Connection) -> list[StoredArray]:
    """Its centre, its scale and its matrix."""
    return msgspec.msgpack.decode(records.read(db, _WHITENING) or b"", type=list[StoredArray])


def save_whitening(db: sqlite3.Connection, digest: bytes, arrays: list[StoredArray]) -> None:
    records.write(db, _WHITENING, msgspec.msgpack.encode(arrays))
    records.write(db, _WHITENING_DIGEST, digest)
