"""Putting another head in force than the newest: rolling back, and pinning."""

import sqlalchemy as sa

from fcil_aggregator.store import fleet, heads
from fcil_aggregator.store.fleet import HeldBack
from fcil_aggregator.store.heads import HeadRow
from fcil_proto.errors import InputError


def find(kept: list[HeadRow], version: int | None, what: str = "head") -> HeadRow:
    """Return the kept head of this version or, with no version, the first."""
    for head in kept:
        if version in (None, head.version):
            return head
    versions = sorted(head.version for head in kept)
    raise InputError(f"There is no such {what}. Those kept are: {versions}.")


def roll_back(db: sa.Connection, version: int | None, now: float) -> int:
    """Publish an earlier head again, and have the next one go on from it."""
    if fleet.read(db).is_pinned:
        raise InputError("A head is pinned. Choose another with `pin VERSION`, or `unpin` first.")
    old = _usable(db, find(heads.rows(db)[1:], version, "earlier head"))
    heads.discard_residuals(db, old.tasks)
    tag = heads.restore(db, old, now).tag
    fleet.update(db, head=tag, newest=tag, held_back=HeldBack.ROLLBACK)
    heads.thin_out(db)
    return old.version


def pin(db: sa.Connection, version: int | None, now: float) -> int:
    """Hold a head in force, by default the present one, while newer ones are made behind it."""
    tag = fleet.read(db).head
    kept = [head for head in heads.rows(db) if version is not None or head.tag == tag]
    chosen = _usable(db, find(kept, version))
    fleet.update(db, head=chosen.tag, held_back=HeldBack.PIN)
    heads.follow_classes(db, now)
    return chosen.version


def unpin(db: sa.Connection, now: float) -> bool:
    """Release the pinned head. Return False if no head was pinned."""
    row = fleet.read(db)
    if row.is_pinned:
        held_back = HeldBack.UNTRAINED if row.learned < row.decided else HeldBack.NO
        if any(head.tag == row.newest and head.restored_from for head in heads.rows(db)):
            held_back = HeldBack.ROLLBACK
        fleet.update(db, head=row.newest, held_back=held_back)
        heads.follow_classes(db, now)
        if row.upgrade:  # The fleet may have been waiting to move.
            fleet.mark_edited(db)
    return row.is_pinned


def _usable(db: sa.Connection, head: HeadRow) -> HeadRow:
    if head.space != fleet.extractors(db)[fleet.read(db).extractor or ""].space:
        raise InputError("That head is for another extractor. Use `upgrade --rollback`.")
    return head
