"""A state folder's single records: the identity, the fleet, the spending and the head."""

import contextlib
import logging
import secrets
import sqlite3
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec

from fcil_edge.storage import records
from fcil_edge.storage.classes import Sharing
from fcil_edge.storage.damage import DamagedRowError
from fcil_edge.storage.database import DeviceDatabase
from fcil_edge.storage.records import (
    FleetRecord,
    Identity,
    Spending,
    StoredCredential,
    StoredRecord,
)
from fcil_learning.views.assignment import radius_in_bits
from fcil_proto.errors import StateError
from fcil_proto.head import Head
from fcil_proto.names import name_key
from fcil_proto.stored.records import load_head, store_head

_log = logging.getLogger("fcil_edge")


def new_identity() -> Identity:
    credential = StoredCredential(secrets.token_bytes(32))
    return Identity(credential, salt=secrets.token_bytes(16), token=secrets.token_bytes(16))


class DeviceStore(DeviceDatabase):
    """A state folder, with its single records as attributes that hold what was last committed."""

    def __init__(self, folder: Path, *, read_only: bool = False) -> None:
        super().__init__(folder, read_only=read_only)
        try:
            with self.transaction() as db:
                # Not stored yet, so copies of an unused folder each make a secret of their own.
                self.identity = records.load(db, "identity", Identity) or new_identity()
                self.spending = records.load(db, "spending", Spending) or Spending()
                self.reread()
        except BaseException:
            self.close()
            raise

    def reread(self) -> None:
        """Take up what the folder's owner has written since."""
        with self.transaction() as db:
            self.fleet = records.load(db, "fleet", FleetRecord) or FleetRecord()
            try:
                data = records.read(db, "head")
                self.head: Head | None = load_head(data) if data else None
            except (DamagedRowError, StateError):
                _log.warning("The stored head is damaged. The next sync fetches it again.")
                self.head = None

    def save_identity(self, identity: Identity) -> None:
        self._save("identity", identity)

    def save_spending(self, spending: Spending) -> None:
        self._save("spending", spending)

    def save_fleet(self, fleet: FleetRecord) -> None:
        self._save("fleet", fleet)

    def _save(self, name: str, record: StoredRecord) -> None:
        if record != getattr(self, name):
            with self.transaction() as db:
                records.write(db, name, record)
                self.after_commit(partial(setattr, self, name, record))

    def save_head(self, head: Head) -> None:
        """Store the fleet's head, and move the device to the head's feature space."""
        with self.transaction() as db:
            records.write(db, "head", store_head(head))
            self.save_fleet(msgspec.structs.replace(self.fleet, space=head.space))
            self.after_commit(partial(setattr, self, "head", head))

    def delete_head(self) -> None:
        with self.transaction() as db:
            records.write(db, "head", b"")
            self.after_commit(partial(setattr, self, "head", None))

    @property
    def usable_head(self) -> Head | None:
        """The fleet's head, if it has classes and is for the device's feature space."""
        head = self.head
        return head if head and head.names and head.space == self.fleet.space else None

    @property
    def head_tasks(self) -> int:
        """The number of the first task that the stored head was not made from."""
        return self.head.model.tasks if self.head else 0

    def current_name(self, name: str) -> str:
        """Return what the fleet calls a class now, after any rename or merge."""
        return self.fleet.aliases.get(name_key(name), name)

    def current_key(self, name: str) -> str:
        return name_key(self.current_name(name))

    def is_blocked(self, name: str) -> bool:
        """Return whether the operator keeps the class out."""
        return name_key(name) in self.fleet.blocked

    def view_radius(self, space: str) -> float:
        """Return the radius of a view in `space`, in bits.

        For a space whose extractor has gone, it is that of the device's present one.
        """
        scales = self.fleet.scales
        return radius_in_bits(scales.get(space, scales.get(self.fleet.space or "")))

    def is_open_class(self, sharing: Sharing) -> bool:
        """Return whether a class with this sharing sends each view by itself.

        In a masked fleet, an open class is shared as a blended one is.
        """
        return sharing == "open" and self.identity.helper is None

    @contextlib.contextmanager
    def changing_predictions(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction that readers in other processes must take up."""
        with self.transaction() as db:
            self.mark_predictions_changed()
            yield db

    def mark_predictions_changed(self) -> None:
        """Have readers in other processes solve their heads again. New parts need no mark."""
        with self.transaction() as db:
            records.write(db, "predictions", secrets.token_bytes(8))

    def predictions_stamp(self) -> bytes | None:
        """Return a stamp that differs after each `changing_predictions`."""
        with self.transaction() as db:
            return records.read(db, "predictions")
