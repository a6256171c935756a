"""The state of a fleet, as `aggregator status` and the status page show it."""

import time

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store import cluster, fleet, heads, ledger, schema
from fcil_proto.meter import Bytes


class HeadStatus(msgspec.Struct):
    version: int
    tasks: int
    classes: int
    rounds: int
    created: float


class DeviceStatus(msgspec.Struct):
    id: str
    name: str
    online: bool
    revoked: bool
    cloned_from: str | None
    seen: float
    bytes_up: int
    bytes_down: int


class Status(msgspec.Struct):
    """Bytes count from when the processes that are serving started."""

    serving: int
    method: str
    space: str | None
    upgrade: str | None
    task: int
    task_state: str
    round: int | None
    devices: int
    online: int
    classes: dict[str, dict[str, int]]
    heads: list[HeadStatus]
    bytes_in: int
    bytes_out: int
    bytes_by_kind: dict[str, Bytes]
    bytes_by_task: dict[int, Bytes]


def read(db: sa.Connection) -> Status:
    row, files = fleet.read(db), fleet.extractors(db)
    reports = cluster.reports(db, time.time())
    total = sum((report.traffic.total for report in reports), Bytes())
    by_kind: dict[str, Bytes] = {}
    by_task: dict[int, Bytes] = {}
    for report in reports:
        for kind, count in report.traffic.by_kind.items():
            by_kind[kind] = by_kind.get(kind, Bytes()) + count
        for task, count in report.traffic.by_task.items():
            by_task[task] = by_task.get(task, Bytes()) + count
    state = "open" if ledger.arrivals(db, row.task) else "waiting for data"
    state = "held open" if row.held else state
    state += "" if heads.covers(db, row) else "; making a head"
    kept, names = schema.heads.c, schema.classes.c
    versions = sa.select(kept.version, kept.tasks, kept.classes, kept.rounds, kept.created)
    members = sa.select(sa.func.count()).where(~schema.devices.c.revoked)
    return Status(
        serving=len(reports),
        method=row.method,
        space=files[row.extractor].space if row.extractor else None,
        upgrade=row.upgrade_note if row.upgrade else None,
        task=row.task,
        task_state=state,
        round=next((report.round for report in reports if report.round is not None), None),
        devices=db.execute(members).scalar_one(),
        online=cluster.presence(db, row.task)[0] if reports else 0,
        classes={
            name: {"samples": samples}
            for name, samples in db.execute(sa.select(names.name, names.samples).order_by(names.id))
        },
        heads=[HeadStatus(*head) for head in db.execute(versions.order_by(kept.version.desc()))],
        bytes_in=total.up,
        bytes_out=total.down,
        bytes_by_kind=by_kind,
        bytes_by_task=by_task,
    )


def devices(db: sa.Connection, limit: int | None = None) -> list[DeviceStatus]:
    """The devices, most recently seen first. Their bytes count from when they joined."""
    serving = bool(cluster.reports(db, time.time()))
    query = sa.select(schema.devices).order_by(schema.devices.c.seen.desc()).limit(limit)
    return [
        DeviceStatus(
            row.id,
            row.name,
            serving and row.node is not None,
            row.revoked,
            row.parent,
            row.seen,
            row.bytes_up,
            row.bytes_down,
        )
        for row in db.execute(query)
    ]
