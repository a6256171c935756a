"""The state of a fleet, as `aggregator status` and the status page show it."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa

from fcil_aggregator.admin import batch_repair, privacy
from fcil_aggregator.admin import quality as qualities
from fcil_aggregator.admin.portions import Portion, left_out, unpaired
from fcil_aggregator.admin.privacy import Privacy
from fcil_aggregator.admin.quality import Quality
from fcil_aggregator.store import blocks, classes, cluster, entries, fleet, presence, schema
from fcil_aggregator.store import heads as stored_heads
from fcil_aggregator.store.fleet import FleetRow
from fcil_aggregator.store.groups import SET_ASIDE, LedgerState
from fcil_aggregator.upgrade import moving
from fcil_learning.evaluation.quality import Estimate
from fcil_proto.meter import Bytes

_K = TypeVar("_K")


class HeadStatus(msgspec.Struct):
    """A kept head.

    It was made from the tasks before `tasks`, or is a copy of the version `restored_from`.
    """

    version: int
    tasks: int
    classes: int
    rounds: int
    created: float
    restored_from: int | None
    in_force: bool


class DeviceStatus(msgspec.Struct):
    """One device of the fleet.

    `seen` is the time of its last message. Its bytes count from when it joined.
    """

    id: str
    name: str
    online: bool
    revoked: bool
    cloned_from: str | None
    seen: float
    bytes_up: int
    bytes_down: int
    misses_rounds: bool
    """Whether the device has missed rounds repeatedly, and is not asked for now."""
    extractor_problem: str | None
    quality: Estimate | None = None


class MergeSuggestion(msgspec.Struct):
    class_name: str = msgspec.field(name="class")
    into: str


class FleetStatus(msgspec.Struct):
    """The state of a fleet. docs/reference/reports.md describes each field."""

    serving: int
    method: str
    privacy: Privacy
    space: str | None
    upgrade: str | None
    unpaired: list[Portion]
    task: int
    task_state: str
    round: int | None
    devices: int
    online: int
    classes: dict[str, dict[str, int]]
    views: dict[str, int]
    quality: Quality
    disputes: list[Portion]
    dropped: list[Portion]
    expired: list[Portion]
    blocked: dict[str, int]
    suggested_merges: list[MergeSuggestion]
    heads: list[HeadStatus]
    held_back: str | None
    missing_rounds: list[str]
    extractor_problems: dict[str, int]
    bytes_since: float | None
    bytes_in: int
    bytes_out: int
    bytes_by_kind: dict[str, Bytes]
    bytes_by_task: dict[int, Bytes]


class Survey(NamedTuple):
    """The part of the status that takes longest to read.

    It changes only with the ledger and the head.
    """

    quality: Quality
    unpaired: list[Portion]
    dropped: list[Portion]
    expired: list[Portion]
    blocked: dict[str, int]


def survey(db: sa.Connection) -> Survey:
    space, is_masked = moving.awaited_space(db), fleet.read(db).is_masked
    return Survey(
        qualities.read(db),
        unpaired(db, space) if space else [],
        batch_repair.dropped(db) if is_masked else left_out(db, LedgerState.DROPPED),
        left_out(db, LedgerState.EXPIRED, by_device=not is_masked),
        blocks.images_kept_out(db),
    )


def read(db: sa.Connection, surveyed: Survey | None = None) -> FleetStatus:
    """Read the fleet's status. The ledger is surveyed too, unless the caller gives `surveyed`."""
    surveyed = surveyed or survey(db)
    row, files, registry = fleet.read(db), fleet.extractors(db), classes.rows(db)
    reports = cluster.reports(db, time.time())
    total = sum((report.traffic.total for report in reports), Bytes())
    members = sa.select(sa.func.count()).where(~schema.devices.c.revoked)
    in_use = [about for about in registry.values() if about.views]
    troubled = devices(db, (schema.devices.c.missed > 0) | schema.devices.c.unusable.is_not(None))
    return FleetStatus(
        serving=len(reports),
        method=row.method,
        privacy=privacy.read(db),
        space=files[row.extractor].space if row.extractor in files else None,
        upgrade=row.upgrade_note if row.upgrade else None,
        unpaired=surveyed.unpaired,
        task=row.task,
        task_state=_task_state(db, row),
        round=next((report.round for report in reports if report.round is not None), None),
        devices=db.execute(members).scalar_one(),
        online=presence.count(db, row.task)[0] if reports else 0,
        classes={about.name: {"samples": about.images} for about in in_use},
        views={about.name: about.views for about in in_use},
        quality=surveyed.quality,
        disputes=left_out(db, *SET_ASIDE),
        dropped=surveyed.dropped,
        expired=surveyed.expired,
        blocked=surveyed.blocked,
        suggested_merges=[
            MergeSuggestion(registry[source].name, registry[target].name)
            for source, target in classes.suggested_merges(db).items()
            if source in registry and target in registry
        ],
        heads=heads(db),
        held_back=row.held_back.value or None,
        missing_rounds=[item.name or item.id[:8] for item in troubled if item.misses_rounds],
        extractor_problems=Counter(filter(None, (item.extractor_problem for item in troubled))),
        bytes_since=min((report.started for report in reports), default=None),
        bytes_in=total.up,
        bytes_out=total.down,
        bytes_by_kind=_added(report.traffic.by_kind for report in reports),
        bytes_by_task=_added(report.traffic.by_task for report in reports),
    )


def _task_state(db: sa.Connection, row: FleetRow) -> str:
    state = "open" if entries.count(db, row.task) else "waiting for data"
    state = "held open" if row.held else state
    return state if row.is_decided else f"{state}; making a head"


def _added(counts: Iterable[Mapping[_K, Bytes]]) -> dict[_K, Bytes]:
    totals: dict[_K, Bytes] = {}
    for some in counts:
        for key, count in some.items():
            totals[key] = totals.get(key, Bytes()) + count
    return totals


def heads(db: sa.Connection) -> list[HeadStatus]:
    """Return the kept heads, newest first."""
    tag = fleet.read(db).head
    return [
        HeadStatus(
            h.version, h.tasks, h.classes, h.rounds, h.created, h.restored_from, h.tag == tag
        )
        for h in stored_heads.rows(db)
    ]


def devices(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[DeviceStatus]:
    """Return the devices that match, most recently seen first."""
    now, offered = time.time(), fleet.read(db)
    is_serving = bool(cluster.reports(db, now))
    query = sa.select(schema.devices).where(*conditions).order_by(schema.devices.c.seen.desc())
    return [
        DeviceStatus(
            row.id,
            row.name,
            is_serving and row.node is not None,
            row.revoked,
            row.parent,
            row.seen,
            row.bytes_up,
            row.bytes_down,
            not row.revoked and presence.is_excluded(row.missed, row.missed_at, now),
            row.unusable_reason
            if row.unusable and row.unusable in (offered.extractor, offered.upgrade)
            else None,
        )
        for row in db.execute(query)
    ]


def devices_with_quality(db: sa.Connection, quality: Quality | None = None) -> list[DeviceStatus]:
    scores, found = (quality or qualities.read(db)).devices, devices(db)
    for device in found:
        device.quality = scores.get(device.id)
    return found
