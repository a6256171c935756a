"""Which devices are online, what they have offered to do, and how they have behaved."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from fcil_aggregator.store import schema
from fcil_aggregator.store.batching import Batched
from fcil_aggregator.store.groups import IS_LEFT_OUT
from fcil_aggregator.store.schema import devices, ledger
from fcil_proto.messages import Ready, Unusable
from fcil_proto.meter import Bytes

THIS = devices.c.id == sa.bindparam("device")
CHANGE = sa.update(devices).where(THIS)
OFFLINE = {"node": None, "ready": None, "willing": False, "trainer": False}
MISSES_ALLOWED = 2
EXCLUDED_SECONDS = 3600.0
"""A device that has missed `MISSES_ALLOWED` rounds in a row is not asked for this long."""

_IS_ONLINE = devices.c.node > ""
"""The condition for a device that is online.

It is a range, so that the index passes over the devices that are asleep.
"""
_SET_READY = CHANGE.where(sa.bindparam("task") <= sa.select(schema.fleet.c.task).scalar_subquery())
_SET_OFFLINE = CHANGE.where(devices.c.token == sa.bindparam("old"))
_ADD_BYTES = CHANGE.values(
    bytes_up=devices.c.bytes_up + sa.bindparam("up"),
    bytes_down=devices.c.bytes_down + sa.bindparam("down"),
)
_ONLINE = (
    sa.select(devices.c.id, devices.c.node, devices.c.missed, devices.c.missed_at)
    .where(_IS_ONLINE)
    .order_by(devices.c.name, devices.c.seq)
)


class Volunteer(NamedTuple):
    device: str
    process: str
    missed: int
    missed_at: float


class Activity(NamedTuple):
    """A link's bytes that are not yet recorded, and when the device was last heard."""

    bytes: Bytes
    heard: float


def is_excluded(missed: int, missed_at: float, now: float) -> bool:
    return missed >= MISSES_ALLOWED and abs(now - missed_at) < EXCLUDED_SECONDS


@Batched
def set_ready(db: sa.Connection, calls: Sequence[tuple[str, Ready]]) -> list[None]:
    """Note a device's offer. One for a task that has not begun is ignored."""
    rows = [
        {"device": device, "task": ready.task, "ready": ready.task, "willing": ready.willing}
        for device, ready in calls
    ]
    db.execute(_SET_READY, rows)
    return [None] * len(calls)


def set_unusable(db: sa.Connection, device: str, message: Unusable) -> None:
    values = {"unusable": message.sha256, "unusable_reason": message.reason}
    db.execute(CHANGE, values | {"device": device})


@Batched
def sign_off(db: sa.Connection, calls: Sequence[tuple[str, bytes, Activity]]) -> list[None]:
    """Note the end of a device's link. It stays online if a newer link has replaced the token."""
    db.execute(
        _SET_OFFLINE, [OFFLINE | {"device": device, "old": token} for device, token, _ in calls]
    )
    record_activity(db, [(device, activity) for device, _, activity in calls])
    return [None] * len(calls)


def record_activity(db: sa.Connection, activities: Iterable[tuple[str, Activity]]) -> None:
    rows = [
        {"device": device, "up": item.bytes.up, "down": item.bytes.down, "seen": item.heard}
        for device, item in activities
    ]
    db.execute(_ADD_BYTES, rows)


def record_round(
    db: sa.Connection, missed: Collection[str], answered: Collection[str], now: float
) -> None:
    one_more = {"missed": devices.c.missed + 1, "missed_at": now}
    db.execute(sa.update(devices).where(devices.c.id.in_(missed)).values(one_more))
    db.execute(sa.update(devices).where(devices.c.id.in_(answered)).values(missed=0))


def count(db: sa.Connection, task: int) -> tuple[int, int]:
    """Count the devices that are online, and those that have sent all they have for `task`."""
    ready = sa.func.count().filter(devices.c.ready == task)
    online, done = db.execute(sa.select(sa.func.count(), ready).where(_IS_ONLINE)).one()
    return online, done


def volunteers(db: sa.Connection, since: int | None) -> list[Volunteer]:
    """Return the online devices with features from task `since` on.

    With None, return those with a network trainer.

    One with groups of those tasks that are left out would bring them back in through its update.
    """
    if since is None:
        return [Volunteer(*row) for row in db.execute(_ONLINE.where(devices.c.trainer))]
    doubtful = set(
        db.scalars(sa.select(ledger.c.device).where(IS_LEFT_OUT, ledger.c.task >= since).distinct())
    )
    willing = db.execute(_ONLINE.where(devices.c.ready >= since, devices.c.willing))
    return [Volunteer(*row) for row in willing if row.id not in doubtful]
