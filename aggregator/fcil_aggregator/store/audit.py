"""The log of every operator's action and every automatic decision."""

import enum
import time

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store.schema import audit

_KEPT = 100_000


class Actor(enum.StrEnum):
    OPERATOR = "operator"
    AGGREGATOR = "aggregator"


class Event(msgspec.Struct):
    time: float
    actor: str
    action: str
    device: str
    """The id of the device that the event concerns, or empty."""
    detail: str


def record(
    db: sa.Connection, actor: Actor, action: str, detail: str = "", device: str = ""
) -> None:
    event = Event(time.time(), actor, action, device, detail)
    key = db.execute(sa.insert(audit), msgspec.structs.asdict(event)).inserted_primary_key
    assert key is not None
    db.execute(sa.delete(audit).where(audit.c.seq <= key[0] - _KEPT))


def events(db: sa.Connection, limit: int | None) -> list[Event]:
    """Return the logged events, newest first."""
    query = sa.select(*(audit.c[field] for field in Event.__struct_fields__))
    return [Event(*row) for row in db.execute(query.order_by(audit.c.seq.desc()).limit(limit))]


def erase_details(db: sa.Connection, devices: list[str]) -> None:
    """Erase the details of these devices' events, since they name the devices' classes."""
    db.execute(sa.update(audit).where(audit.c.device.in_(devices)).values(detail=""))
