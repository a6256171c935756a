"""The migration from format 1, which stored messages and kept no views."""

import contextlib
import hashlib
import sqlite3
import zlib

import msgspec

from fcil_edge.storage import records
from fcil_edge.storage.records import (
    UNKNOWN_GROUP,
    ContributedClass,
    Contribution,
    Delivery,
    FleetRecord,
    Identity,
    Pins,
    Spending,
    Stage,
    StoredPlan,
    Use,
)
from fcil_learning.views import ClassViews
from fcil_proto.names import name_key
from fcil_proto.stored import format_1

_TABLES = "vectors", "features", "images", "contributions", "classes", "blobs"


class _Plan(StoredPlan, frozen=True):
    method: str = ""


class _Memory(msgspec.Struct):
    """What format 1's one record held besides the fields of `Identity`."""

    plan: _Plan | None = None
    space: str | None = None
    spent: int = 0
    spent_since: float = 0.0


class _Contribute(msgspec.Struct):
    space: str
    classes: tuple[format_1.Groups, ...]
    paired_space: str | None = None


def set_tables_aside(db: sqlite3.Connection) -> None:
    for table in _TABLES:
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")


def move_contents(db: sqlite3.Connection) -> None:
    """Fill the tables of format 2, and drop those that were set aside."""
    blobs = dict(db.execute("SELECT name, data FROM old_blobs"))
    salt = _move_memory(db, blobs["memory"]) if "memory" in blobs else b""
    if "head" in blobs:
        # A damaged head is fetched again.
        with contextlib.suppress(msgspec.MsgspecError, ValueError, zlib.error):
            records.write(db, "head", format_1.migrated_head(blobs["head"]))
    first_groups = _move_contributions(db)
    db.execute(
        "INSERT INTO images (hash, class, group_number) SELECT hash, class, ? FROM old_images",
        (UNKNOWN_GROUP,),
    )
    _move_features(db, salt, first_groups)
    for table in _TABLES:
        db.execute(f"DROP TABLE old_{table}")


def _move_memory(db: sqlite3.Connection, data: bytes) -> bytes:
    """Returns the salt."""
    identity = msgspec.msgpack.decode(data, type=Identity)
    memory = msgspec.msgpack.decode(data, type=_Memory)
    pins = Pins(memory.plan.method) if memory.plan else None
    records.write(db, "identity", msgspec.structs.replace(identity, pins=pins))
    records.write(db, "fleet", FleetRecord(memory.plan, memory.space))
    records.write(db, "spending", Spending(memory.spent, memory.spent_since))
    return identity.salt


def _move_contributions(db: sqlite3.Connection) -> dict[tuple[int, str], int]:
    """Returns the number of the first group of each class in each contribution."""
    first_groups: dict[tuple[int, str], int] = {}
    query = "SELECT seq, id, task, message FROM old_contributions ORDER BY seq"
    for number, entry_id, task, data in db.execute(query):
        message = msgspec.msgpack.decode(data, type=_Contribute)
        classes = []
        for groups in message.classes:
            numbers = _move_groups(db, message, groups, task)
            first_groups.setdefault((number, name_key(groups.name)), numbers[0])
            classes.append(ContributedClass(groups.name, numbers))
        bits = message.classes[0].means.bits
        record = Contribution(message.space, message.paired_space, bits, tuple(classes))
        stage = Stage.UNSENT if task is None else Stage.ACKNOWLEDGED
        row = number, entry_id, stage, task, msgspec.msgpack.encode(record)
        db.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", row)
    return first_groups


def _move_groups(
    db: sqlite3.Connection, message: _Contribute, groups: format_1.Groups, task: int | None
) -> tuple[int, ...]:
    key, delivery = name_key(groups.name), Delivery.UNSENT if task is None else Delivery.STORED
    db.execute("INSERT OR IGNORE INTO classes VALUES (?, ?)", (key, groups.name))
    means = {message.space: groups.means.stored().values()}
    if message.paired_space and groups.paired:
        means[message.paired_space] = groups.paired.stored().values()
    numbers = []
    for index, (group_id, images) in enumerate(zip(groups.ids(), groups.counts, strict=True)):
        number = db.execute(
            "INSERT INTO groups (id, class, views, images, space, paired_space, delivery, task) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (group_id, key, images, images, message.space, message.paired_space, delivery, task),
        ).lastrowid
        for space, rows in means.items():
            row = number, space, records.to_blob(rows[index])
            db.execute("INSERT INTO means VALUES (?, ?, ?)", row)
        numbers.append(number or 0)
    return tuple(numbers)


def _move_features(
    db: sqlite3.Connection, salt: bytes, first_groups: dict[tuple[int, str], int]
) -> None:
    """Held features become views. Those kept for rounds count as part of their class's groups."""
    query = (
        "SELECT id, hash, class, name, contribution, space, paired_space, vector, paired "
        "FROM old_features JOIN old_vectors USING (id) ORDER BY id"
    )
    known: dict[tuple[str, str], ClassViews] = {}
    for row in db.execute(query):
        number, image, key, name, contribution, space, paired_space, vector, paired = row
        group = first_groups[contribution, key] if contribution else None
        # A view takes the number of its first feature. Shared ones were each counted as a view.
        views = ClassViews([], number)
        if group is None:
            views = known.setdefault((key, space), views)
            views.next_number = number
        assignment = views.assign(records.to_rows([vector]))
        view = assignment.numbers[0]
        db.execute("INSERT OR IGNORE INTO classes VALUES (?, ?)", (key, name))
        if assignment.is_new[0]:
            # From the image, so that copies of the folder that migrate apart derive one claim.
            secret = hashlib.sha256(salt + image).digest()[:16]
            db.execute("INSERT INTO origins VALUES (?, ?, 0)", (view, secret))
            db.execute(
                "INSERT INTO views (id, class, space, origin, group_number) VALUES (?, ?, ?, ?, ?)",
                (view, key, space, view, group),
            )
        for changed in assignment.changed:
            signing = "UPDATE views SET signature = ? WHERE id = ?"
            db.execute(signing, (changed.signature, changed.number))
        use = Use.GROUPED if group else Use.HELD
        db.execute(
            "INSERT INTO sums VALUES (?, ?, ?, ?, ?, ?, 1, 1)",
            (number, view, use, key, space, paired_space),
        )
        db.execute("INSERT INTO vectors VALUES (?, ?, ?)", (number, vector, paired))
        if group is None:
            db.execute(
                "UPDATE images SET sum = ?, origin = ?, group_number = NULL WHERE hash = ?",
                (number, view, image),
            )
