"""What the processes of one fleet tell each other: the lease, their reports, and mail."""

from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store import access, fleet
from fcil_aggregator.store.schema import devices, mail, nodes
from fcil_proto.meter import Traffic

SILENT_SECONDS = 15.0
"""A process that has not reported for this long is taken to be gone."""
COORDINATOR = "coordinator"
"""Mail to this node is for whichever process holds the lease."""
_ONLINE = (
    sa.select(devices.c.id, devices.c.node)
    .where(devices.c.node != "")
    .order_by(devices.c.name, devices.c.seq)
)
_TRAINERS = _ONLINE.where(devices.c.trainer)
_WILLING = _ONLINE.where(devices.c.ready >= sa.bindparam("since"), devices.c.willing)


class Report(msgspec.Struct):
    """`url`, `hostname` and `authority` go into join codes."""

    url: str
    hostname: str
    authority: bytes
    monitor: str
    traffic: Traffic
    round: int | None = None


class Volunteer(NamedTuple):
    device: str
    node: str


class Letter(NamedTuple):
    id: int
    device: str
    request: bytes


def report(db: sa.Connection, node: str, content: Report, now: float) -> bool:
    """False if the process is new, or had been retired or swept away."""
    values = {"seen": now, "report": msgspec.msgpack.encode(content)}
    this = nodes.c.id == node
    if db.execute(sa.update(nodes).where(this, nodes.c.seen > 0).values(values)).rowcount:
        return True
    db.execute(sa.delete(nodes).where(this))
    db.execute(sa.insert(nodes).values(id=node, **values))
    return False


def reports(db: sa.Connection, now: float | None) -> list[Report]:
    """The reports of the processes that are serving, or with no time, of all; newest first."""
    query = sa.select(nodes.c.report).order_by(nodes.c.seen.desc())
    if now is not None:
        query = query.where(nodes.c.seen > now - SILENT_SECONDS)
    return [msgspec.msgpack.decode(data, type=Report) for data in db.scalars(query)]


def retire(db: sa.Connection, node: str) -> None:
    """A process stops. Its report stays, so that `invite` still knows the address."""
    db.execute(sa.update(nodes).where(nodes.c.id == node).values(seen=0))
    db.execute(sa.update(devices).where(devices.c.node == node).values(access.OFFLINE))
    if fleet.read(db).coordinator == node:
        fleet.update(db, coordinator="")


def sweep(db: sa.Connection, node: str, silent_since: float) -> None:
    """Clear what other processes, silent since then, have left behind."""
    gone = list(db.scalars(sa.select(nodes.c.id).where(nodes.c.seen < silent_since)))
    if gone := [other for other in gone if other != node]:
        db.execute(sa.update(devices).where(devices.c.node.in_(gone)).values(access.OFFLINE))
        db.execute(sa.delete(mail).where(mail.c.node.in_(gone)))
        db.execute(sa.delete(nodes).where(nodes.c.id.in_(gone)))


def take_lease(db: sa.Connection, node: str, stale: int | None) -> bool:
    """Renew the lease, or take it if it is free or its counter still stands at `stale`."""
    row = fleet.read(db)
    if row.coordinator not in ("", node) and row.lease != stale:
        return False
    fleet.update(db, coordinator=node, lease=row.lease + 1)
    return True


def presence(db: sa.Connection, task: int) -> tuple[int, int]:
    """How many devices are online, and how many of them have sent all they have for `task`."""
    ready = sa.func.count().filter(devices.c.ready == task)
    online, done = db.execute(sa.select(sa.func.count(), ready).where(devices.c.node != "")).one()
    return online, done


def volunteers(db: sa.Connection, since: int | None) -> list[Volunteer]:
    """Online devices with features from task `since` on or, with None, with a network trainer."""
    rows = db.execute(_TRAINERS) if since is None else db.execute(_WILLING, {"since": since})
    return [Volunteer(*row) for row in rows.all()]


def post(db: sa.Connection, node: str, device: str, request: bytes) -> int:
    query = sa.insert(mail).values(node=node, device=device, request=request)
    letter: int = db.execute(query.returning(mail.c.id)).scalar_one()
    return letter


def unanswered(db: sa.Connection, node: str) -> list[int]:
    query = sa.select(mail.c.id).where(mail.c.node == node, mail.c.reply.is_(None))
    return list(db.scalars(query.order_by(mail.c.id)))


def open_letter(db: sa.Connection, letter: int) -> Letter | None:
    query = sa.select(mail.c.id, mail.c.device, mail.c.request).where(mail.c.id == letter)
    row = db.execute(query.where(mail.c.reply.is_(None))).first()
    return Letter(*row) if row else None


def answer(db: sa.Connection, letter: int, reply: bytes) -> None:
    db.execute(sa.update(mail).where(mail.c.id == letter).values(request=None, reply=reply))


def reply_to(db: sa.Connection, letter: int) -> bytes | None:
    """None while the answer is awaited, and empty if none will come."""
    row = db.execute(sa.select(mail.c.reply).where(mail.c.id == letter)).first()
    return row.reply if row else b""


def discard(db: sa.Connection, letter: int) -> None:
    db.execute(sa.delete(mail).where(mail.c.id == letter))


def discard_all(db: sa.Connection, *, for_coordinator: bool) -> None:
    """Drop the requests that an earlier operator's command, or an earlier coordinator, left."""
    db.execute(sa.delete(mail).where((mail.c.node == COORDINATOR) == for_coordinator))
