"""What one process last read of the store, and hands to devices."""

from dataclasses import dataclass, field

import sqlalchemy as sa
from msgspec.structs import replace

from fcil_aggregator.settings import Settings
from fcil_aggregator.store import access, fleet, heads, maps
from fcil_aggregator.store.database import damaged
from fcil_learning.masking.batching import PIECE_VIEWS
from fcil_learning.methods import method_named
from fcil_proto import limits
from fcil_proto.head import Head
from fcil_proto.messages import Masking, Notice, Plan, Transform
from fcil_proto.vectors import is_standardised, vector_name


@dataclass(frozen=True)
class Offer:
    """What devices are told, and may fetch."""

    plan: Plan
    notice: Notice
    dims: dict[str, int]
    """The feature size of every space that the fleet has used or prepared for."""
    head: Head | None
    """The head in force."""
    directions: int | None = field(default=None, kw_only=True)
    """With an ε, the length of a whitened view."""


@dataclass(frozen=True)
class FleetSnapshot(Offer):
    row: fleet.FleetRow
    revoked: set[str] = field(repr=False)


def plan_for(name: str, transform: Transform, settings: Settings) -> Plan:
    """Return the plan for a method, with no extractor yet."""
    method = method_named(name)
    groups = settings.groups or method.groups
    return Plan(name, transform, groups, method.bits, method.has_rounds, settings.heartbeat)


def _masked(plan: Plan, row: fleet.FleetRow) -> Plan:
    if row.helper is None:
        return plan
    # Noise is added once for each batch, so there a piece is as large as it can be.
    views = PIECE_VIEWS if row.epsilon is None else limits.GROUP_VIEWS
    masking = Masking(row.helper, views, row.epsilon, row.whitening or b"")
    return replace(plan, rounds=False, masking=masking)


def _notice(row: fleet.FleetRow) -> Notice:
    untrained_from = row.learned if row.learned < row.decided else None
    return Notice(row.head, row.decided, row.edition, row.held_back.value, untrained_from)


def read_snapshot(
    db: sa.Connection, settings: Settings, last: FleetSnapshot | None
) -> FleetSnapshot:
    """Read the store, loading only what has changed since `last`."""
    row = fleet.read(db)
    if last and (last.row.extractor, last.row.upgrade) == (row.extractor, row.upgrade):
        plan, dims = last.plan, last.dims
    else:
        files = fleet.extractors(db)
        if not {row.extractor, row.previous, row.upgrade} <= {None, *files}:
            raise damaged("an extractor file is missing")
        dims = {file.space: file.dim for file in files.values()}
        current = files.get(row.extractor or "")
        plan = replace(
            _masked(plan_for(row.method, row.transform, settings), row),
            extractor=current,
            upgrade=files.get(row.upgrade or ""),
            spaces=tuple(maps.routes(db, current.space)) if current else (),
        )
        if current and is_standardised(current.space, row.transform):
            # Eight bits across a row would leave nothing of its small columns.
            plan = replace(plan, bits=32)
    if any(map(vector_name, plan.spaces)):
        plan = replace(plan, columns=row.column_names or ())
    return FleetSnapshot(
        plan,
        _notice(row),
        dims,
        last.head if last and last.row.head == row.head else heads.load(db, row.head),
        row,
        last.revoked if last and last.row.revocations == row.revocations else access.revoked(db),
        directions=row.directions,
    )
