"""The migration from format 3, which kept a group's mean apart from its images' sums.

It uses none of the device's own types, so every number below is as those two formats have it.
"""

import hmac
import sqlite3
import zlib
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec

from fcil_edge.storage.damage import decoding

_TABLES = (
    *("pairings", "pieces", "remainders", "means", "subjects", "vectors"),
    *("sums", "images", "views", "groups", "classes"),
)
_INDEXES = "views_by_class", "changed_groups"
_NO_GROUP_KNOWN = 0
# Uses, of which both formats have the first four.
_HELD, _GROUPED, _PRIVATE, _LOCAL = 1, 2, 3, 4
_REST, _GONE = 5, 6
# A group's delivery in format 3, and its state in format 4.
_OFFERED, _STORED, _NO_ROOM, _ABANDONED = 1, 2, 3, 4
_UNSURE, _UNCONFIRMED = 5, 6
_PART_VECTOR, _POOL_VECTOR, _IMAGE_VECTOR = 1, 2, 3
_SHORT_SIGNATURE, _FIRST_FRAMES_HASH = 32, 128

Row = sqlite3.Row


def set_tables_aside(db: sqlite3.Connection) -> None:
    for index in _INDEXES:
        db.execute(f"DROP INDEX {index}")
    for table in _TABLES:
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")


def move_contents(db: sqlite3.Connection) -> None:
    """Fill the tables of format 4, and drop those that were set aside."""
    db.execute("CREATE INDEX old_pieces_by_group ON old_pieces (group_number)")
    db.execute("INSERT INTO classes SELECT class, name, NULL FROM old_classes")
    mover = _Mover(db)
    mover.move_views()
    mover.move_sums()
    for group in _rows(db, "SELECT * FROM old_groups ORDER BY number"):
        mover.move_group(group)
    mover.move_images_of_no_known_group()
    mover.finish()
    _move_entries(db)
    for table in _TABLES:
        db.execute(f"DROP TABLE old_{table}")


def _rows(db: sqlite3.Connection, query: str, *arguments: object) -> Iterator[Row]:
    cursor = db.cursor()
    cursor.row_factory = Row
    return cursor.execute(query, arguments)


def _decode(data: bytes) -> Any:
    with decoding("record"):
        return msgspec.msgpack.decode(data)


def _record(db: sqlite3.Connection, name: str) -> Any:
    row = db.execute("SELECT data FROM records WHERE name = ?", (name,)).fetchone()
    return _decode(row[0]) if row else {}


class _Mover:
    """The mover of format 3's rows into format 4's tables.

    A sum becomes the part of the same id, and a view the scene of the same id.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._last_part = self._last("old_sums")
        self._last_view: int = db.execute("SELECT max(id) FROM old_views").fetchone()[0] or 0
        self._spare_sums: list[Row] = []

    def _last(self, table: str) -> int:
        query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = ?"
        return int(self._db.execute(query, (table,)).fetchone()[0])

    def move_views(self) -> None:
        """Move the views.

        A private frame whose hash was not kept cannot be told, so its view is never shared.
        """
        self._db.execute(
            "INSERT INTO views SELECT id, space, class, id, group_number IS NOT NULL OR EXISTS "
            "(SELECT 1 FROM old_sums WHERE view = old_views.id AND use = ? AND traced < frames), "
            "guess, substr(signature, 1, ?) FROM old_views",
            (_PRIVATE, _FIRST_FRAMES_HASH),
        )

    def move_sums(self) -> None:
        """Move the sums.

        Those of grouped frames go with their groups, as do images that were learned again.
        """
        db = self._db
        db.execute(
            "INSERT INTO vectors SELECT ?, id, space, vector FROM old_sums JOIN old_vectors "
            "ON sum = id UNION ALL SELECT ?, id, paired_space, paired FROM old_sums "
            "JOIN old_vectors ON sum = id WHERE paired IS NOT NULL AND paired_space != space",
            (_PART_VECTOR, _PART_VECTOR),
        )
        for total in _rows(db, "SELECT * FROM old_sums WHERE use != ? ORDER BY id", _GROUPED):
            own = list(_rows(db, "SELECT * FROM old_images WHERE sum = ?", total["id"]))
            use = total["use"] if total["use"] in (_HELD, _PRIVATE) else _LOCAL
            place = total["class"], use, total["view"]
            members = [image for image in own if image["group_number"]]
            others = [image for image in own if not image["group_number"]]
            if total["frames"] > len(members):
                self._add_part(*place, total["frames"] - len(members), others, number=total["id"])
            for image in members:
                about = image["group_number"], image["weight"]
                number = self._add_part(*place, 1, [image], *about)
                db.execute(
                    "INSERT INTO vectors SELECT kind, ?, space, vector FROM vectors "
                    "WHERE kind = ? AND owner = ?",
                    (number, _PART_VECTOR, total["id"]),
                )

    def move_group(self, group: Row) -> None:
        db, number = self._db, group["number"]
        query = (
            "SELECT old_images.*, use, view FROM old_images "
            "LEFT JOIN old_sums ON old_sums.id = sum "
            "WHERE group_number = ? ORDER BY weight, subject, sum"
        )
        own = list(_rows(db, query, number))
        pooled = [i for i in own if i["class"] is not None and i["use"] in (None, _GROUPED)]
        for image in own:
            if image["class"] is None:
                self._add_part(None, _GONE, None, 1, [image], number, image["weight"])
        is_whole = not group["is_withdrawn"]
        use = _GROUPED if is_whole and group["delivery"] != _ABANDONED else _LOCAL
        pool = self._last_part + 1
        self._last_part = pool
        if own:
            self._add_pooled(group, pooled, use if is_whole else _REST, pool)
        elif is_whole:
            self._add_untraced(group, use, pool)
        source = "old_means" if is_whole else "old_remainders"
        if pooled or is_whole:
            query = f"SELECT ?, ?, space, vector FROM {source} WHERE group_number = ?"
            db.execute(f"INSERT INTO vectors {query}", (_POOL_VECTOR, pool, number))
        if not is_whole:
            db.execute(
                "UPDATE views SET signature = substr(signature, 1, ?) WHERE id IN "
                "(SELECT id FROM old_views WHERE group_number = ?)",
                (_SHORT_SIGNATURE, number),
            )
        self._add_group(group, is_traced=bool(own))

    def _add_pooled(self, group: Row, pooled: list[Row], use: int, pool: int) -> None:
        """Add the parts of a group's pooled images.

        Once a group's sums were deleted, format 3 did not know which view had an image.
        """
        about = group["number"], pool
        if use == _GROUPED and all(image["use"] == _GROUPED for image in pooled):
            for number, same_sum in groupby(sorted(pooled, key=_sum_of), _sum_of):
                own = list(same_sum)
                place = group["class"], use, own[0]["view"], len(own), own
                self._add_part(*place, about[0], own[0]["weight"], pool, number=number)
            return
        query = "SELECT id FROM old_views WHERE group_number = ? AND class = ?"
        views = [view for (view,) in self._db.execute(query, (group["number"], group["class"]))]
        for weight, same_weight in groupby(pooled, lambda image: image["weight"]):
            own, size = list(same_weight), round(1 / weight)
            for start in range(0, len(own), size):
                run = own[start : start + size]
                view = views.pop() if views else self._unsigned_view(group)
                self._add_part(group["class"], use, view, len(run), run, about[0], weight, pool)

    def _add_untraced(self, group: Row, use: int, pool: int) -> None:
        """Add a part for each image of a group of format 1.

        Format 1 counted each image as a view. It gave a class's features to its first group.
        """
        query = (
            "SELECT old_sums.id, view FROM old_views JOIN old_sums ON view = old_views.id "
            "WHERE group_number = ? AND use = ? ORDER BY old_sums.id DESC"
        )
        self._spare_sums += _rows(self._db, query, group["number"], _GROUPED)
        for _ in range(group["images"]):
            number, view = self._spare_sums.pop() if self._spare_sums else (None, None)
            place = group["class"], use, view or self._unsigned_view(group)
            self._add_part(*place, 1, [], group["number"], 1.0, pool, number=number)

    def _unsigned_view(self, group: Row) -> int:
        self._last_view += 1
        row = self._last_view, group["space"], group["class"], self._last_view
        self._db.execute("INSERT INTO views VALUES (?, ?, ?, ?, 1, NULL, x'')", row)
        return self._last_view

    def _add_group(self, group: Row, *, is_traced: bool) -> None:
        db, state = self._db, group["delivery"]
        wanted = None if group["is_withdrawn"] or state == _ABANDONED else group["class"]
        told = wanted
        if state == _STORED and (group["is_changed"] or group["task"] is None):
            state, told = _UNSURE, group["former_class"] or group["class"]
        elif state == _STORED and group["left_out"] == "no_room":
            state = _NO_ROOM
        elif state == _STORED and not is_traced:
            state = _UNCONFIRMED
        elif state == _OFFERED and (group["is_changed"] or group["revision"]):
            state = _UNSURE
        piece = next(
            _rows(db, "SELECT * FROM old_pieces WHERE group_number = ?", group["number"]), None
        )
        db.execute(
            "INSERT INTO groups VALUES (?, ?, ?, ?, 0, ?, ?, ?, EXISTS (SELECT 1 FROM parts "
            "JOIN old_sums USING (id) WHERE group_number = ? AND pool IS NOT NULL), "
            "?, ?, ?, ?, ?, ?, 0)",
            (
                *(group[name] for name in ("number", "id", "views", "images", "space", "guesses")),
                piece and self._piece(group, piece),
                *(group["number"], wanted, told, state),
                *(group[name] for name in ("revision", "task", "former_class")),
            ),
        )
        if piece or group["left_out"]:
            batch = (piece["batch"], piece["batch_views"]) if piece else (None, None)
            row = group["number"], group["left_out"], group["detail"], self._last_part, *batch
            db.execute("INSERT INTO verdicts VALUES (?, ?, ?, ?, ?, ?)", row)

    def _piece(self, group: Row, piece: Row) -> bytes:
        """Return a piece in its new form.

        Its seed was derived from its sum, which a withdrawn piece no longer keeps.
        """
        floor, word_bytes, epsilon, whitening = _decode(piece["terms"])
        size = len(piece["total"]) // word_bytes, word_bytes
        layout = group["space"], group["paired_space"], *size, epsilon, whitening
        content = msgspec.msgpack.encode(("mask", group["id"], layout, piece["total"]))
        seed = hmac.digest(_record(self._db, "identity")["salt"], content, "sha256")
        query = "SELECT name FROM old_classes WHERE class = ?"
        (name,) = self._db.execute(query, (group["class"],)).fetchone()
        total = None if group["is_withdrawn"] else piece["total"]
        return msgspec.msgpack.encode((layout, floor, seed, total, name))

    def move_images_of_no_known_group(self) -> None:
        """Move the images that were shared in format 1 and are in no sum, or were unlearned."""
        query = (
            "SELECT * FROM old_images WHERE group_number = ? AND "
            "NOT EXISTS (SELECT 1 FROM old_sums WHERE id = sum) ORDER BY class"
        )
        for key, same_class in groupby(_rows(self._db, query, _NO_GROUP_KNOWN), _class_of):
            own = list(same_class)
            frames, use = (0, _GROUPED) if key else (len(own), _GONE)
            self._add_part(key, use, None, frames, own)

    def _add_part(
        self,
        key: str | None,
        use: int,
        view: int | None,
        frames: int,
        images: list[Row],
        group: int | None = None,
        weight: float | None = None,
        pool: int | None = None,
        *,
        number: int | None = None,
    ) -> int:
        if number is None:
            number = self._last_part = self._last_part + 1
        row = number, key, use, view, view, frames, len(images), group, weight, pool
        self._db.execute("INSERT INTO parts VALUES (?, ?, ?, 0, ?, ?, ?, ?, ?, ?, ?)", row)
        self._db.executemany(
            "INSERT INTO images VALUES (?, ?, ?, ?, ?, ?)",
            (
                (
                    *(image["id"], image["hash"], number, image["origin"]),
                    image["subject"] if key else None,
                    image["group_number"] == _NO_GROUP_KNOWN,
                )
                for image in images
            ),
        )
        return number

    def finish(self) -> None:
        db = self._db
        db.execute("INSERT INTO vectors SELECT ?, * FROM old_pairings", (_IMAGE_VECTOR,))
        query = "DELETE FROM vectors WHERE kind = ? AND owner NOT IN (SELECT id FROM parts)"
        db.execute(query, (_PART_VECTOR,))
        db.execute(
            "UPDATE views SET scene = NULL, signature = substr(signature, 1, ?), guess = NULL "
            "WHERE NOT EXISTS (SELECT 1 FROM parts WHERE scene = views.id)",
            (_SHORT_SIGNATURE,),
        )
        db.execute("DELETE FROM classes WHERE class NOT IN (SELECT coalesce(class, '') FROM parts)")
        # Rounds count on later groups having higher numbers than any there has been.
        for table, last in ("groups", self._last("old_groups")), ("parts", self._last_part):
            db.execute("DELETE FROM sqlite_sequence WHERE name = ?", (table,))
            db.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", (table, last))
        if fleet := _record(db, "fleet"):  # The device then asks about its unconfirmed groups.
            data = msgspec.msgpack.encode(fleet | {"edition": 0})
            query = "UPDATE records SET checksum = ?, data = ? WHERE name = 'fleet'"
            db.execute(query, (zlib.crc32(data), data))


def _sum_of(image: Row) -> int:
    return int(image["sum"])


def _class_of(image: Row) -> str | None:
    key: str | None = image["class"]
    return key


def _move_entries(db: sqlite3.Connection) -> None:
    """Rewrite each entry to name only its groups.

    A group that has changed since is then left out of the entry.
    """
    for number, data in db.execute("SELECT number, record FROM entries").fetchall():
        record = _decode(data)
        if record["type"] == "amendment":
            new = {"type": "amendment", "groups": [change[0] for change in record["changes"]]}
        else:
            new = dict(record)
            new["groups"] = [group for _, own in new.pop("classes") for group in own]
        query = "UPDATE entries SET record = ? WHERE number = ?"
        db.execute(query, (msgspec.msgpack.encode(new), number))
