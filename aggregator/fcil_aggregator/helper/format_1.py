"""The migration of a helper's store from format 1, which kept each batch's noise in the clear."""

import hashlib

import sqlalchemy as sa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NEW_TABLES = (
    "CREATE TABLE terms (is_approved BOOLEAN NOT NULL PRIMARY KEY, fleet BLOB NOT NULL, "
    "epsilon DOUBLE, spaces JSON NOT NULL)",
    "CREATE TABLE copies (number INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, "
    "batch BLOB NOT NULL UNIQUE, content BLOB NOT NULL)",
)


def migrate(db: sa.Connection) -> None:
    """Encrypt the noise under the hashes of its batch's seeds, and keep only hashes of those."""
    run = db.exec_driver_sql
    for statement in _NEW_TABLES:
        run(statement)
    run("ALTER TABLE pieces RENAME TO old_pieces")
    run("CREATE TABLE pieces (hash BLOB NOT NULL PRIMARY KEY, batch BLOB NOT NULL) WITHOUT ROWID")
    run("CREATE INDEX old_pieces_by_batch ON old_pieces (batch)")
    for name in run("SELECT name FROM batches").scalars().all():
        hashes = sorted(run("SELECT hash FROM old_pieces WHERE batch = ?", (name,)).scalars())
        rows = [(hashlib.sha256(own).digest(), name) for own in hashes]
        run("INSERT INTO pieces VALUES (?, ?)", rows)
        if noise := run("SELECT noise FROM batches WHERE name = ?", (name,)).scalar():
            key = hashlib.sha256(b"fcil noise" + b"".join(hashes)).digest()
            encrypted = AESGCM(key).encrypt(bytes(12), noise, None)
            run("UPDATE batches SET noise = ? WHERE name = ?", (encrypted, name))
    run("DROP TABLE old_pieces")
    run("UPDATE helper SET format = 2")
