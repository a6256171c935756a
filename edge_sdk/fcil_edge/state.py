"""What a device keeps on its disk. It never holds an image."""

import contextlib
import secrets
import sqlite3
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import msgspec
import numpy as np
from msgspec.structs import replace

from fcil_proto.arrays import Floats
from fcil_proto.errors import NoClassesError, StateError
from fcil_proto.files import private_folder
from fcil_proto.head import Head
from fcil_proto.joincode import JoinCode
from fcil_proto.messages import Ack, Contribute, Credential, Model, Plan

FORMAT = 1
FILE_NAME = "device.db"
_SCHEMA = f"""
BEGIN;
CREATE TABLE blobs (name TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE images (hash BLOB PRIMARY KEY, class TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE features (
    id INTEGER PRIMARY KEY, hash BLOB NOT NULL UNIQUE, class TEXT NOT NULL, name TEXT NOT NULL,
    contribution INTEGER, space TEXT NOT NULL, paired_space TEXT);
-- Apart, since SQLite rewrites a whole row to change one column.
CREATE TABLE vectors (
    id INTEGER PRIMARY KEY REFERENCES features ON DELETE CASCADE, vector BLOB NOT NULL,
    paired BLOB);
CREATE INDEX features_by_use ON features (contribution, space, class, paired_space, hash);
CREATE TABLE contributions (
    seq INTEGER PRIMARY KEY, id BLOB NOT NULL, samples INTEGER NOT NULL, task INTEGER,
    message BLOB NOT NULL);
CREATE INDEX contributions_by_task ON contributions (task, samples);
CREATE TABLE classes (class TEXT PRIMARY KEY, id INTEGER NOT NULL) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_SHARED = "contribution IN (SELECT seq FROM contributions WHERE task IS NOT NULL)"


class Memory(msgspec.Struct, frozen=True):
    """The device's identity, and what it knows of its fleet."""

    credential: Credential
    salt: bytes
    token: bytes
    next_token: bytes | None = None
    parent: Credential | None = None
    code: JoinCode | None = None
    """The code that admitted the device, with its secret erased."""
    offered: JoinCode | None = None
    """A code that has not been used yet."""
    code_hash: bytes = b""
    authority: bytes = b""
    plan: Plan | None = None
    space: str | None = None
    """The feature space in which the device learns and predicts."""
    last_ack: bytes | None = None
    spent: int = 0
    spent_since: float = 0.0


class Feature(NamedTuple):
    """One image's raw features and, during an upgrade, its features from the new extractor."""

    hash: bytes
    key: str
    name: str
    space: str
    vector: Floats
    paired_space: str | None = None
    paired: Floats | None = None


class Pile(NamedTuple):
    """The unshared features of one class that can be grouped together."""

    space: str
    paired_space: str | None
    key: str
    size: int


class DeviceState:
    """A state folder, held by one process. Any thread may call; a change is on disk on return."""

    def __init__(self, folder: Path) -> None:
        self.folder = private_folder(folder)
        self._lock = threading.RLock()
        self._owner = filelock.FileLock(folder / "lock", mode=0o600, thread_local=False)
        try:
            self._owner.acquire(blocking=False)
        except filelock.Timeout:
            raise StateError(
                f"{folder} is in use by another Device. Close that one, or use another folder."
            ) from None
        try:
            (folder / FILE_NAME).touch(0o600)
            self._db = sqlite3.connect(folder / FILE_NAME, check_same_thread=False)
        except BaseException:
            self._owner.release()
            raise
        try:
            self.memory = self._open()
        except BaseException:
            self.close()
            raise

    def _open(self) -> Memory:
        with self._transaction() as db:
            is_new = _check_format(db, self.folder) == 0
            # A write-ahead log would keep deleted features. This way they are overwritten within
            # a page, and free pages are cut off the file.
            db.executescript("PRAGMA journal_mode=TRUNCATE; PRAGMA secure_delete=FAST;")
            db.executescript("PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON;")
            db.execute("PRAGMA cache_size=-1024")
            if is_new:
                db.executescript("PRAGMA page_size=16384; PRAGMA auto_vacuum=FULL;" + _SCHEMA)
            if stored := _blob(db, "memory"):
                return msgspec.msgpack.decode(stored, type=Memory)
        # Not stored yet, so copies of an unused folder each make a secret of their own.
        return Memory(new_credential(), secrets.token_bytes(16), secrets.token_bytes(16))

    def close(self) -> None:
        with self._lock:
            self._db.close()
            self._owner.release()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.Error as error:
            raise StateError(
                f"The state in {self.folder} cannot be used: {error}. If the disk is full, make "
                "room and try again: what was learned before is kept."
            ) from error

    def _rows(self, query: str, *arguments: object) -> list[Any]:
        with self._transaction() as db:
            return db.execute(query, arguments).fetchall()

    @contextlib.contextmanager
    def _remembering(self, **changes: Any) -> Iterator[sqlite3.Connection]:
        """A transaction that also changes `memory`."""
        with self._lock:
            memory = replace(self.memory, **changes)
            with self._transaction() as db:
                _set_blob(db, "memory", memory)
                yield db
            self.memory = memory

    def remember(self, **changes: Any) -> None:
        if any(getattr(self.memory, name) != value for name, value in changes.items()):
            with self._remembering(**changes):
                pass

    # The head

    def head(self) -> Head | None:
        with self._transaction() as db:
            return _head(db)

    def set_head(self, head: Head) -> None:
        with self._remembering(space=head.space) as db:
            _set_blob(db, "head", head.model)

    def class_ids(self) -> dict[str, int]:
        """The fleet's id for each class that this device has shared."""
        return dict(self._rows("SELECT class, id FROM classes"))

    # Features

    def classes_of(self, images: Sequence[bytes]) -> dict[bytes, str]:
        """The class as which each was learned, unless that was with a foreign extractor."""
        plan = self.memory.plan
        usable = {None, self.memory.space, *(plan.spaces if plan else ())}
        query = (
            "SELECT hash, images.class, space FROM images LEFT JOIN features USING (hash) "
            f"WHERE hash IN ({','.join('?' * len(images))})"
        )
        return {image: key for image, key, space in self._rows(query, *images) if space in usable}

    def add(self, features: Sequence[Feature]) -> list[Feature]:
        """Store the features of images that are new, and return those."""
        with self._lock:
            known = self.classes_of([item.hash for item in features])
            new = [item for item in features if item.hash not in known]
            with self._transaction() as db:
                db.executemany("REPLACE INTO images VALUES (?, ?)", (item[:2] for item in new))
                _write_features(db, new)
        return new

    def rewrite(self, features: Iterable[Feature]) -> None:
        with self._transaction() as db:
            _write_features(db, list(features))

    def piles(self) -> list[Pile]:
        return [
            Pile(*row)
            for row in self._rows(
                "SELECT space, paired_space, class, count(*) FROM features "
                "WHERE contribution IS NULL GROUP BY space, class, paired_space"
            )
        ]

    def unshared(self, pile: Pile, limit: int, after: bytes = b"") -> list[Feature]:
        """A pile's features in hash order, so neighbouring video frames are in different groups."""
        rows = self._rows(
            "SELECT hash, name, vector, paired FROM features CROSS JOIN vectors USING (id) WHERE "
            "contribution IS NULL AND space=? AND class=? AND paired_space IS ? AND hash>? "
            "ORDER BY hash LIMIT ?",
            *(pile.space, pile.key, pile.paired_space, after, limit),
        )
        other = pile.paired_space
        return [
            Feature(image, pile.key, name, pile.space, _floats(vector), other, two and _floats(two))
            for image, name, vector, two in rows
        ]

    def shared(self, space: str, limit: int) -> list[tuple[bytes, str]]:
        """The hash and class of images that the fleet has in an open task, or of a fair sample."""
        condition = f"{_SHARED} AND ? IN (space, paired_space)"
        query = f"SELECT hash, class FROM features WHERE {condition} ORDER BY hash LIMIT ?"
        return self._rows(query, space, limit)

    def vectors(self, images: Sequence[bytes], space: str) -> Floats:
        """[N, D]: the images' raw features in `space`, in order."""
        query = (
            "SELECT hash, CASE space WHEN ? THEN vector ELSE paired END "
            f"FROM features JOIN vectors USING (id) WHERE hash IN ({','.join('?' * len(images))})"
        )
        found = dict(self._rows(query, space, *images))
        return _floats(b"".join(found[image] for image in images)).reshape(len(images), -1)

    def count_shared(self) -> int:
        return int(self._rows(f"SELECT count(*) FROM features WHERE {_SHARED}")[0][0])

    def drop_features(self, before_task: int) -> None:
        with self._transaction() as db:
            db.execute(
                "DELETE FROM features WHERE contribution IN "
                "(SELECT seq FROM contributions WHERE task < ?)",
                (before_task,),
            )

    # Contributions

    def seal(self, message: Contribute, images: Sequence[bytes], *, keep_features: bool) -> None:
        """Store a contribution, after which its images are in no other."""
        with self._remembering() as db:
            seq = db.execute(
                "INSERT INTO contributions (id, samples, message) VALUES (?, ?, ?)",
                (message.id, len(images), msgspec.msgpack.encode(message)),
            ).lastrowid
            if keep_features:
                marks = [(seq, image) for image in images]
                db.executemany("UPDATE features SET contribution=? WHERE hash=?", marks)
            else:
                db.executemany("DELETE FROM features WHERE hash=?", [(i,) for i in images])

    def outstanding(self, from_task: int | None = None) -> list[int]:
        """Contributions not acknowledged and, with `from_task`, those in that task or later."""
        query = "SELECT seq FROM contributions WHERE task IS NULL OR task >= ?"
        return sorted(seq for (seq,) in self._rows(query, from_task))

    def contribution(self, seq: int) -> Contribute:
        ((data,),) = self._rows("SELECT message FROM contributions WHERE seq=?", seq)
        return msgspec.msgpack.decode(data, type=Contribute)

    def acknowledge(self, seq: int, message: Contribute, ack: Ack, keys: Sequence[str]) -> None:
        with self._remembering(last_ack=message.id) as db:
            db.execute("UPDATE contributions SET task=? WHERE seq=?", (ack.task, seq))
            db.executemany(
                "REPLACE INTO classes VALUES (?, ?)", zip(keys, ack.classes, strict=True)
            )

    def replay_all_but(self, stored: Iterable[bytes]) -> None:
        """After the aggregator was restored: all that its ledger lacks is to be sent again."""
        kept = set(stored)
        rows = self._rows("SELECT seq, id FROM contributions ORDER BY seq")
        last = next((name for _, name in reversed(rows) if name in kept), None)
        with self._remembering(last_ack=last) as db:
            lost = [(seq,) for seq, name in rows if name not in kept]
            db.executemany("UPDATE contributions SET task=NULL WHERE seq=?", lost)
            db.execute("DELETE FROM classes")

    def last_task(self) -> int:
        """The latest task that holds a contribution from this device, or -1."""
        return int(self._rows("SELECT coalesce(max(task), -1) FROM contributions")[0][0])

    def counts(self) -> tuple[int, int]:
        """How many images the fleet has acknowledged, and how many it has not."""
        query = "SELECT total(samples), total(samples * (task IS NULL)) FROM contributions"
        with self._lock:
            ((sealed, unsent),) = self._rows(query)
            return int(sealed - unsent), int(unsent) + sum(pile.size for pile in self.piles())


def new_credential() -> Credential:
    return Credential(secrets.token_bytes(32))


def extractor_path(folder: Path, space: str) -> Path:
    # The name comes from the network, so it goes into the path as hexadecimal.
    return folder / f"extractor-{space.encode().hex()}.onnx"


def read_model(folder: Path) -> tuple[bytes, Head]:
    """The extractor file and the fleet's head from a state folder, which may be in use."""
    file = folder / FILE_NAME
    if not file.exists():
        raise StateError(f"{folder} is not a device's state folder. Check the path.")
    with contextlib.closing(sqlite3.connect(file, timeout=30)) as db:
        head = _head(db) if _check_format(db, folder) else None
    if head is None or not head.classes:
        raise NoClassesError(f"{folder} holds no head yet. Run `fcil-edge sync` first.")
    return extractor_path(folder, head.space).read_bytes(), head


def _check_format(db: sqlite3.Connection, folder: Path) -> int:
    found: int = db.execute("PRAGMA user_version").fetchone()[0]
    if found > FORMAT:
        raise StateError(
            f"{folder} was written by a newer fcil (format {found}; this one reads {FORMAT}). "
            "Upgrade fcil."
        )
    return found


def _blob(db: sqlite3.Connection, name: str) -> bytes | None:
    row = db.execute("SELECT data FROM blobs WHERE name=?", (name,)).fetchone()
    return row[0] if row else None


def _set_blob(db: sqlite3.Connection, name: str, value: msgspec.Struct) -> None:
    db.execute("REPLACE INTO blobs VALUES (?, ?)", (name, msgspec.msgpack.encode(value)))


def _head(db: sqlite3.Connection) -> Head | None:
    data = _blob(db, "head")
    return Head(msgspec.msgpack.decode(data, type=Model)) if data else None


def _floats(data: bytes) -> Floats:
    return np.frombuffer(data, "<f4")


def _write_features(db: sqlite3.Connection, items: Collection[Feature]) -> None:
    db.executemany(
        "REPLACE INTO features VALUES (NULL, ?, ?, ?, NULL, ?, ?)",
        ((item.hash, item.key, item.name, item.space, item.paired_space) for item in items),
    )
    db.executemany(
        "INSERT INTO vectors SELECT id, ?, ? FROM features WHERE hash=?",
        ((_bytes(item.vector), _bytes(item.paired), item.hash) for item in items),
    )


def _bytes(vector: Floats | None) -> bytes | None:
    return None if vector is None else vector.astype("<f4", copy=False).tobytes()
