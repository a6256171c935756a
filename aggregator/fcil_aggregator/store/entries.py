"""The ledger's entries, each stored once however often it comes, and the receipts for them."""

import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store.batching import Batched, rows_with
from fcil_aggregator.store.database import decoding
from fcil_aggregator.store.schema import claims, entries, fleet, usage
from fcil_proto.errors import RefusedError

_SEQ_BYTES = _NONCE_BYTES = 5
_ROW_BYTES = 128
"""The bytes that an entry, a claim or a change counts for in a device's quota."""
_FIND = sa.select(
    entries.c.id, entries.c.task, entries.c.no_room, entries.c.seq, entries.c.nonce
).where(entries.c.id.in_(sa.bindparam("ids", expanding=True)))
_NONCES = sa.select(entries.c.seq, entries.c.nonce).where(
    entries.c.seq.in_(sa.bindparam("seqs", expanding=True))
)
_NEWEST = sa.select(entries.c.seq, entries.c.nonce).order_by(entries.c.seq.desc()).limit(1)
_TASK_AND_USED = sa.select(fleet.c.task, usage.c.family, usage.c.bytes).outerjoin_from(
    fleet, usage, usage.c.family.in_(sa.bindparam("families", expanding=True))
)
_USE = sa.text(
    "INSERT INTO usage (family, bytes) VALUES (:family, :bytes) "
    "ON CONFLICT (family) DO UPDATE SET bytes = usage.bytes + excluded.bytes"
)
_ADD_ENTRY, _ADD_CLAIMS = sa.insert(entries), sa.insert(claims)


class Sender(NamedTuple):
    device: str
    family: str


class Stored(NamedTuple):
    """An entry's task, the positions in it for which there was no room, and a receipt for it."""

    task: int
    no_room: tuple[int, ...]
    receipt: bytes


class NewEntry(NamedTuple):
    id: bytes
    device: str
    task: int
    views: int
    no_room: tuple[int, ...]


class StorageUsage(NamedTuple):
    """The task that takes entries, and the bytes that some families have stored."""

    task: int
    used: dict[str, int]

    def require_room(self, family: str, quota: int, unsaved: int = 0) -> None:
        if self.used.get(family, 0) + unsaved >= quota:
            raise RefusedError(
                "limit",
                f"This device has stored its share of {quota} bytes. "
                "The fleet's operator can raise `device_bytes`.",
            )


class Claims:
    """Which entries hold the claims that some families want. `save` stores those it has given."""

    def __init__(self, db: sa.Connection, wanted: Iterable[tuple[str, bytes]]) -> None:
        self._db = db
        found = rows_with(db, (claims.c.family, claims.c.claim), wanted, claims.c.entry)
        self._holders: dict[tuple[str, bytes], bytes] = {(f, c): entry for f, c, entry in found}
        self._given: list[dict[str, object]] = []

    def reserve(self, family: str, entry_id: bytes, wanted: Collection[bytes]) -> list[bytes]:
        """Give claims to an entry, all or none. Returns those that another entry has."""
        holders = {claim: self._holders.get((family, claim)) for claim in wanted}
        taken = [claim for claim, holder in holders.items() if holder not in (None, entry_id)]
        for claim, holder in holders.items():
            if holder is None and not taken:
                self._holders[family, claim] = entry_id
                self._given.append({"family": family, "claim": claim, "entry": entry_id})
        return taken

    def save(self) -> None:
        if self._given:
            self._db.execute(_ADD_CLAIMS, self._given)
        self._given = []


def unknown_receipts(db: sa.Connection, receipts: Iterable[bytes]) -> set[bytes]:
    """Return the receipts that were given after the point to which the ledger has gone back."""
    if given := set(filter(None, receipts)):
        seqs = [int.from_bytes(receipt[:_SEQ_BYTES]) for receipt in given]
        given -= {_receipt(seq, nonce) for seq, nonce in db.execute(_NONCES, {"seqs": seqs})}
    return given


def knows(db: sa.Connection, receipt: bytes) -> bool:
    """Return False if the ledger has gone back to before the receipt was given."""
    return not unknown_receipts(db, [receipt])


@Batched
def require(db: sa.Connection, calls: Sequence[tuple[bytes]]) -> list[RefusedError | None]:
    """Refuse a receipt that the ledger lacks."""
    unknown = unknown_receipts(db, (receipt for (receipt,) in calls))
    return [gap() if receipt in unknown else None for (receipt,) in calls]


def gap() -> RefusedError:
    return RefusedError("gap", "The ledger lacks entries that it has acknowledged.")


def newest_receipt(db: sa.Connection) -> bytes:
    row = db.execute(_NEWEST).first()
    return _receipt(*row) if row else b""


def _receipt(seq: int, nonce: bytes) -> bytes:
    return seq.to_bytes(_SEQ_BYTES) + nonce


def find(db: sa.Connection, entry_id: bytes) -> Stored | None:
    return find_all(db, [entry_id]).get(entry_id)


def find_all(db: sa.Connection, ids: Sequence[bytes]) -> dict[bytes, Stored]:
    """Return those of these entries that are stored, by id, each with the newest receipt."""
    rows = db.execute(_FIND, {"ids": ids}).all()
    receipt = newest_receipt(db) if rows else b""
    return {row.id: Stored(row.task, _unpack_no_room(row.no_room), receipt) for row in rows}


def _unpack_no_room(packed: bytes | None) -> tuple[int, ...]:
    with decoding("entry"):
        return msgspec.msgpack.decode(packed, type=tuple[int, ...]) if packed else ()


def tasks_of(db: sa.Connection, ids: Collection[bytes]) -> dict[bytes, int]:
    """Return the task of each of these entries that is stored."""
    query = sa.select(entries.c.id, entries.c.task).where(entries.c.id.in_(ids))
    return dict(db.execute(query).all())


def usage_of(db: sa.Connection, families: Sequence[str]) -> StorageUsage:
    rows = db.execute(_TASK_AND_USED, {"families": families}).all()
    return StorageUsage(int(rows[0].task), {family: used for _, family, used in rows if used})


def open_task_within_quota(db: sa.Connection, family: str, quota: int) -> int:
    """Return the task that takes entries, or refuse a family that has stored its share."""
    found = usage_of(db, [family])
    found.require_room(family, quota)
    return found.task


def quota_bytes(rows: int, data_bytes: int = 0) -> int:
    return rows * _ROW_BYTES + data_bytes


def use(db: sa.Connection, family: str, rows: int, data_bytes: int = 0) -> None:
    use_all(db, {family: quota_bytes(rows, data_bytes)})


def use_all(db: sa.Connection, more: Mapping[str, int]) -> None:
    """Add bytes to what each family has stored."""
    if more:
        db.execute(_USE, [{"family": family, "bytes": count} for family, count in more.items()])


def add(
    db: sa.Connection, entry_id: bytes, device: str, task: int, views: int, no_room: tuple[int, ...]
) -> Stored:
    return add_all(db, [NewEntry(entry_id, device, task, views, no_room)])[entry_id]


def add_all(db: sa.Connection, new: Sequence[NewEntry]) -> dict[bytes, Stored]:
    """Store new entries, and return them by id, each with its own receipt."""
    if not new:
        return {}
    rows = [
        entry._asdict()
        | {
            "nonce": secrets.token_bytes(_NONCE_BYTES),
            "no_room": msgspec.msgpack.encode(entry.no_room) if entry.no_room else None,
        }
        for entry in new
    ]
    db.execute(_ADD_ENTRY, rows)
    return {
        entry_id: Stored(task, _unpack_no_room(no_room), _receipt(seq, nonce))
        for entry_id, task, no_room, seq, nonce in db.execute(_FIND, {"ids": [e.id for e in new]})
    }


def count(db: sa.Connection, task: int) -> int:
    return db.execute(sa.select(sa.func.count()).where(entries.c.task == task)).scalar_one()


def last_arrival(db: sa.Connection, open_task: int) -> int:
    """Return a number that changes with each entry of the open task, or 0 if it has none.

    Unlike `count`, it costs the same however many there are.
    """
    row = db.execute(_NEWEST.add_columns(entries.c.task)).first()
    return int(row.seq) if row and row.task == open_task else 0


def new_views(db: sa.Connection, since: int, before: int) -> int:
    """Count the views that devices contributed to the tasks `since` to `before` - 1."""
    tasks = entries.c.task >= since, entries.c.task < before
    return int(db.scalar(sa.select(sa.func.sum(entries.c.views)).where(*tasks)) or 0)
