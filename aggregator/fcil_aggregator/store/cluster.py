"""What the processes of one fleet tell each other: their reports, and who holds the lease."""

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store import fleet, presence
from fcil_aggregator.store.database import decoding
from fcil_aggregator.store.schema import devices, mail, nodes
from fcil_proto.meter import Traffic

SILENT_SECONDS = 15.0
"""A process that has not reported for this long is taken to be gone."""

_RENEW_REPORT = sa.update(nodes).where(nodes.c.id == sa.bindparam("process"), nodes.c.seen > 0)
_SILENT = sa.select(nodes.c.id).where(nodes.c.seen < sa.bindparam("since"))


class Report(msgspec.Struct):
    """What a serving process says of itself.

    `url`, `hostname` and `authority` go into join codes.
    """

    url: str
    hostname: str
    authority: bytes
    monitor: str
    traffic: Traffic
    round: int | None = None
    started: float = 0.0
    """When the process's byte counts began."""


def report(db: sa.Connection, process: str, content: Report, now: float) -> bool:
    """Store a process's report.

    Return False if the process is new, or had been retired or swept away.
    """
    values = {"seen": now, "report": msgspec.msgpack.encode(content)}
    if db.execute(_RENEW_REPORT, values | {"process": process}).rowcount:
        return True
    db.execute(sa.delete(nodes).where(nodes.c.id == process))
    db.execute(sa.insert(nodes).values(id=process, **values))
    return False


def reports(db: sa.Connection, now: float | None) -> list[Report]:
    """Return the reports of the serving processes or, with no time, of all; newest first."""
    query = sa.select(nodes.c.report).order_by(nodes.c.seen.desc())
    if now is not None:
        query = query.where(nodes.c.seen > now - SILENT_SECONDS)
    found = db.scalars(query).all()
    with decoding("report"):
        return [msgspec.msgpack.decode(data, type=Report) for data in found]


def retire(db: sa.Connection, process: str) -> None:
    """Note that a process stops. Its report stays, so that `invite` still knows the address."""
    db.execute(sa.update(nodes).where(nodes.c.id == process).values(seen=0))
    db.execute(sa.update(devices).where(devices.c.node == process).values(presence.OFFLINE))
    if fleet.read(db).coordinator == process:
        fleet.update(db, coordinator="")


def sweep(db: sa.Connection, process: str, silent_since: float) -> None:
    """Clear what other processes, silent since then, have left behind."""
    silent = db.scalars(_SILENT, {"since": silent_since})
    if gone := [other for other in silent if other != process]:
        db.execute(sa.update(devices).where(devices.c.node.in_(gone)).values(presence.OFFLINE))
        db.execute(sa.delete(mail).where(mail.c.node.in_(gone)))
        db.execute(sa.delete(nodes).where(nodes.c.id.in_(gone)))


def take_lease(db: sa.Connection, process: str, stale: int | None) -> bool:
    """Renew the lease, or take it if it is free or its counter still stands at `stale`."""
    row = fleet.read(db)
    if row.coordinator not in ("", process) and row.lease != stale:
        return False
    fleet.update(db, coordinator=process, lease=row.lease + 1)
    return True
