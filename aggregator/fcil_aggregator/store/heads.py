"""The published heads. The newest few are kept, to roll back to."""

import secrets
from typing import NamedTuple

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from fcil_aggregator.store import fleet
from fcil_aggregator.store.schema import heads
from fcil_proto.head import Head
from fcil_proto.messages import Model, Notice

KEPT = 10


class Published(NamedTuple):
    """A head, the state of the ledger that it was made from, and what its rounds learned."""

    head: Head
    epoch: int
    residual: bytes | None


def load(db: sa.Connection, tag: int) -> Published | None:
    query = sa.select(heads.c.model, heads.c.epoch, heads.c.residual).where(heads.c.tag == tag)
    row = db.execute(query).first()
    if row is None:
        return None
    return Published(Head(msgspec.msgpack.decode(row.model, type=Model)), row.epoch, row.residual)


def publish(db: sa.Connection, item: Published, tasks: int, rounds: int, now: float) -> int:
    """Make `item` the fleet's head for all tasks before `tasks`, and return its version."""
    # Versions come round again after a restore, so devices tell heads apart by a random tag.
    tag = 2**62 + secrets.randbits(62)
    query = sa.insert(heads).values(
        tag=tag,
        tasks=tasks,
        epoch=item.epoch,
        classes=len(item.head.classes),
        rounds=rounds,
        created=now,
        model=msgspec.msgpack.encode(replace(item.head.model, notice=Notice(tag, tasks))),
        residual=item.residual,
    )
    version: int = db.execute(query.returning(heads.c.version)).scalar_one()
    kept = sa.select(heads.c.version).order_by(heads.c.version.desc()).limit(KEPT)
    db.execute(sa.delete(heads).where(heads.c.version.not_in(kept)))
    fleet.update(db, head=tag, learned=tasks)
    return version


def covers(db: sa.Connection, row: fleet.FleetRow) -> bool:
    """Whether the fleet's head has every closed task and every edit in it."""
    found = db.execute(sa.select(heads.c.tasks, heads.c.epoch).where(heads.c.tag == row.head))
    return found.first() == (row.task, row.epoch) or row.task == 0


def drop_all(db: sa.Connection) -> None:
    db.execute(sa.delete(heads))
    fleet.update(db, head=0)
