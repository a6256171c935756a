"""What the aggregator last heard from the helper."""

import enum
from typing import NamedTuple

import sqlalchemy as sa

from fcil_aggregator.store.schema import helper_contact
from fcil_learning.masking.batching import BATCH_DEVICES, BATCH_VIEWS


class HelperState(enum.StrEnum):
    UNKNOWN = "unknown"
    """The helper has not been asked yet."""
    OK = "ok"
    UNREACHABLE = "unreachable"
    UNPAIRED = "unpaired"
    """The helper does not accept the aggregator's pairing code."""
    UNAPPROVED = "unapproved"
    """The helper's operator has yet to approve the fleet's terms."""
    FAILING = "failing"
    """The helper answers, but not as it should."""


class Contact(NamedTuple):
    state: str = HelperState.UNKNOWN
    detail: str = ""
    """What went wrong, as the log has it."""
    views: int = BATCH_VIEWS
    """The fewest views that a batch needs."""
    devices: int = BATCH_DEVICES
    """The fewest devices that a batch needs."""
    last_copy: int = 0
    """The store has taken in the helper's copies of batches up to this number."""


def read(db: sa.Connection) -> Contact:
    return Contact(*db.execute(sa.select(helper_contact)).first() or ())


def save(db: sa.Connection, contact: Contact) -> None:
    db.execute(sa.delete(helper_contact))
    db.execute(sa.insert(helper_contact), contact._asdict())
