"""This process's place among those that serve the fleet: its report, and the lease."""

import time
from typing import NamedTuple

import sqlalchemy as sa

from fcil_aggregator.store import cluster, fleet, mail
from fcil_aggregator.store.async_store import AsyncStore

_REPORT_SECONDS = 2.0
_CHANGED_REPORT_SECONDS = 0.2
_LEASE_SECONDS = 3 * _REPORT_SECONDS


class ClusterRole(NamedTuple):
    is_coordinator: bool
    was_taken_for_dead: bool


class Membership:
    def __init__(self, process: str, store: AsyncStore) -> None:
        self._process, self._store = process, store
        self._lease_seen: tuple[int | None, float] = None, 0.0
        self._last: tuple[cluster.Report | None, float] = None, 0.0

    async def check_in(self, report: cluster.Report, lease: int) -> ClusterRole | None:
        """Tell the store how this process is doing, and try for the lease, if it is time."""
        now, (last, since) = time.monotonic(), self._last
        if last and now - since < (_REPORT_SECONDS if report == last else _CHANGED_REPORT_SECONDS):
            return None
        # The lease is timed on this process's own clock, so machines need not agree on the time.
        if lease != self._lease_seen[0]:
            self._lease_seen = lease, now
        stale = lease if now - self._lease_seen[1] > _LEASE_SECONDS else None
        is_coordinator, was_known = await self._store.write(_check_in, self._process, report, stale)
        self._last = report, now
        return ClusterRole(is_coordinator, last is not None and not was_known)


def _check_in(
    db: sa.Connection, process: str, report: cluster.Report, stale: int | None
) -> tuple[bool, bool]:
    now = time.time()
    was_known = cluster.report(db, process, report, now)
    previous = fleet.read(db).coordinator
    if not cluster.take_lease(db, process, stale):
        return False, was_known
    if previous != process:
        cluster.retire(db, previous)
        mail.discard_all(db, for_coordinator=False)
    cluster.sweep(db, process, now - cluster.SILENT_SECONDS)
    return True, was_known
