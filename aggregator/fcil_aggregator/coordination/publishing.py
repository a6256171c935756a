"""The last step in making a head: storing it, and telling the devices."""

import sqlalchemy as sa

from fcil_aggregator.store import fleet, heads
from fcil_aggregator.store.fleet import FleetRow, HeldBack
from fcil_learning.methods.base import Outcome


def publish(
    db: sa.Connection, basis: FleetRow, before: int, outcome: Outcome, now: float, *, is_news: bool
) -> int | None:
    """Store a head for the tasks before `before`, and return its version.

    `basis` is the fleet when the ledger was read. The result is None if the lease has changed hands
    since, or an operator has changed what the head rests on. Unless it `is_news`, the last head
    stays.
    """
    row = fleet.read(db)
    if _grounds(row) != _grounds(basis):
        return None
    # Groups that were taken back meanwhile may have taken part in the rounds.
    residual = outcome.residual if row.removals == basis.removals else None
    tag, version = row.newest, None
    if is_news:
        stored = heads.add(db, outcome.head, before, now, rounds=outcome.rounds, residual=residual)
        tag, version = stored.tag, stored.version
    else:
        heads.extend(db, tag, residual, before)
    fleet.update(db, newest=tag, learned=before, decided=before, decided_version=row.ledger_version)
    if row.is_pinned:
        heads.follow_classes(db, now)
    else:
        fleet.update(db, head=tag, held_back=HeldBack.NO)
    heads.thin_out(db)
    return version


def _grounds(row: FleetRow) -> tuple[object, ...]:
    return row.coordinator, row.ledger_version, row.newest


def postpone(db: sa.Connection, now: float) -> None:
    """Decide on every closed task without a new head, so that no device waits for one."""
    row = fleet.read(db)
    held_back = HeldBack.PIN if row.is_pinned else HeldBack.UNTRAINED
    fleet.update(db, decided=row.task, decided_version=row.ledger_version, held_back=held_back)
    heads.follow_classes(db, now)
