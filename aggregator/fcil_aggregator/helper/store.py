"""The helper's state folder: its keys, the devices that it admits, and what it has answered."""

import contextlib
import hashlib
import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding

from fcil_aggregator.helper import format_1, schema, terms
from fcil_aggregator.helper.terms import FleetTerms
from fcil_aggregator.serving.tls import new_authority
from fcil_aggregator.store.engines import sqlite_engine
from fcil_proto.errors import InputError, StateError
from fcil_proto.files import private_folder
from fcil_proto.joincode import to_url
from fcil_proto.masking.codes import DeviceCode, PairingCode, owner_of

FILE_NAME = "helper.db"
_helper, _devices, _pieces, _batches = schema.helper, schema.devices, schema.pieces, schema.batches
_AMONG: sa.BindParameter[bytes] = sa.bindparam("hashes", expanding=True)
_ADMITTED = sa.select(_devices.c.hash).where(_devices.c.hash.in_(_AMONG), ~_devices.c.revoked)
_USED = sa.select(_pieces).where(_pieces.c.hash.in_(_AMONG))
_NAMED = sa.select(_batches).where(_batches.c.name.in_(_AMONG))


class Answered(NamedTuple):
    """A batch, with the noise that its answer had, encrypted."""

    name: bytes
    pieces: int
    noise: bytes


class AdmittedDevice(NamedTuple):
    id: str
    name: str
    invited: float
    revoked: bool


def hashed(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


class HelperStore:
    """The helper's database. With `create`, an empty folder gets new keys.

    Its methods raise StateError if the disk fails.
    """

    def __init__(self, state: Path, *, create: bool = False) -> None:
        file = state / FILE_NAME
        if not file.exists():
            _check_is_unused(state, create)
        self._engine = sqlite_engine(private_folder(state) / FILE_NAME)
        try:
            with self.transaction() as db:
                if not sa.inspect(db).has_table(_helper.name):
                    _check_is_unused(state, create)
                    _create(db)
                if (found := db.scalar(sa.select(_helper.c.format))) == 1:
                    format_1.migrate(db)
                elif found != schema.FORMAT:
                    raise StateError(f"{state} is from a newer fcil (format {found}). Upgrade it.")
                row = db.execute(sa.select(_helper)).one()
            if found != schema.FORMAT:
                self.scrub()
        except BaseException:
            self.close()
            raise
        self.key = X25519PrivateKey.from_private_bytes(row.key)
        self.authority: bytes = row.authority
        self.secret: bytes = row.secret
        """The secret with which the aggregator proves itself."""

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """Open a transaction that is the only writer, and is on disk when it ends."""
        try:
            with self._engine.begin() as db:
                db.exec_driver_sql("BEGIN IMMEDIATE")
                yield db
        except sa.exc.DBAPIError as error:
            raise StateError(f"The helper's store failed: {error.orig}. Check its disk.") from error

    def scrub(self) -> None:
        """Overwrite what was deleted in the database's file too, and empty its log."""
        with contextlib.suppress(sa.exc.DBAPIError), self._engine.connect() as db:
            db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._engine.dispose()

    def note_url(self, url: str) -> None:
        with self.transaction() as db:
            db.execute(sa.update(_helper).values(url=url))

    def pair(self, address: str | None = None) -> str:
        """Return the pairing code for the aggregator.

        By default it has the address that was last served.
        """
        with self.transaction() as db:
            url = to_url(address) if address else db.execute(sa.select(_helper.c.url)).scalar_one()
        if not url:
            raise StateError("The helper has no address yet. Start `aggregator helper` first.")
        certificate = x509.load_pem_x509_certificate(self.authority).public_bytes(Encoding.DER)
        return PairingCode(url, certificate, self._public_key(), self.secret).text()

    def invite(self, name: str = "", count: int = 1) -> list[str]:
        """Admit `count` new devices, and return a helper code for each."""
        made = [secrets.token_bytes(32) for _ in range(count)]
        about = {"name": name, "invited": time.time(), "revoked": False}
        with self.transaction() as db:
            db.execute(sa.insert(_devices), [{"hash": hashed(item)} | about for item in made])
            served = terms.read(db, is_approved=True) or FleetTerms()
        key = self._public_key()
        return [DeviceCode(key, secret, *served).text() for secret in made]

    def terms(self) -> tuple[FleetTerms | None, FleetTerms | None]:
        """Return the terms that the helper serves, and any that wait for approval."""
        with self.transaction() as db:
            return terms.read(db, is_approved=True), terms.read(db, is_approved=False)

    def approve(self, terms_id: str) -> FleetTerms:
        with self.transaction() as db:
            return terms.approve(db, terms_id)

    def _public_key(self) -> bytes:
        return self.key.public_key().public_bytes_raw()

    def devices(self) -> list[AdmittedDevice]:
        """List the invited devices, oldest first.

        An id is the `owner` in the labels of the device's pieces.
        """
        length = len(owner_of(b""))
        with self.transaction() as db:
            rows = db.execute(sa.select(_devices).order_by(_devices.c.invited, _devices.c.hash))
            return [AdmittedDevice(row.hash[:length].hex(), *row[1:]) for row in rows]

    def revoke(self, device: str) -> AdmittedDevice:
        """Revoke a device's code, and return the device.

        `device` is a name, or the start of an id.
        """
        known = [item for item in self.devices() if device]
        found = [item for item in known if item.name == device]
        found = found or [item for item in known if item.id.startswith(device)]
        if len(found) != 1:
            problem = f"{len(found)} devices match" if found else "No device matches"
            raise InputError(f"{problem} {device!r}. Give an id from `aggregator helper devices`.")
        start = bytes.fromhex(found[0].id)
        with self.transaction() as db:
            is_it = sa.func.substr(_devices.c.hash, 1, len(start)) == start
            db.execute(sa.update(_devices).where(is_it).values(revoked=True))
        return found[0]


def _check_is_unused(state: Path, create: bool) -> None:
    if (state / "lock").exists():
        raise StateError(
            f"{state} is an aggregator's folder. The helper needs one of its own, on a machine "
            "that the fleet's operator cannot read."
        )
    if not create:
        raise StateError(f"{state} holds no helper. Check --state, or run `aggregator helper`.")
    if (state / "server.pem").exists():
        raise StateError(
            f"{state} has lost the helper's key, without which no waiting piece can be unmasked. "
            "Put helper.db back as it last was, or start a new helper and fleet in new folders."
        )


def _create(db: sa.Connection) -> None:
    schema.metadata.create_all(db)
    keys = {"key": X25519PrivateKey.generate().private_bytes_raw(), "authority": new_authority()}
    values = {"format": schema.FORMAT, "secret": secrets.token_bytes(32), "url": ""}
    db.execute(sa.insert(_helper), keys | values)


def admitted(db: sa.Connection, hashes: Collection[bytes]) -> set[bytes]:
    """Return those of `hashes`, of devices' secrets, whose devices are admitted and not revoked."""
    return set(db.scalars(_ADMITTED, {"hashes": list(hashes)}))


def batches_with(db: sa.Connection, hashes: Collection[bytes]) -> dict[bytes, Answered]:
    """Return the batch that each of these pieces was in, if any, by the piece's stored hash."""
    used = db.execute(_USED, {"hashes": list(hashes)}).all()
    found = db.execute(_NAMED, {"hashes": list({name for _, name in used})})
    batches = {row.name: Answered(*row) for row in found}
    return {seed_hash: batches[name] for seed_hash, name in used}


def add_batches(db: sa.Connection, by_seed: Mapping[bytes, Answered]) -> None:
    if by_seed:
        db.execute(sa.insert(_batches), [batch._asdict() for batch in set(by_seed.values())])
        rows = [{"hash": seed_hash, "batch": batch.name} for seed_hash, batch in by_seed.items()]
        db.execute(sa.insert(_pieces), rows)
