"""What one process knows of the fleet: its picture of the store, and what it hands to devices."""

from dataclasses import dataclass, field

import numpy as np
import sqlalchemy as sa

from fcil_aggregator.methods import METHODS
from fcil_aggregator.settings import Settings
from fcil_aggregator.store import access, fleet, heads, maps
from fcil_proto.errors import RefusedError
from fcil_proto.messages import Contribute, Notice, Plan

_UNIT_SLACK = 1.05
"""Quantisation can make the mean of unit vectors this long."""


@dataclass(frozen=True)
class View:
    row: fleet.FleetRow
    plan: Plan
    dims: dict[str, int]
    """The feature size of every space that the fleet has used or prepared for."""
    published: heads.Published | None
    revoked: set[str] = field(repr=False)

    @property
    def notice(self) -> Notice:
        return self.published.head.model.notice if self.published else Notice()

    def check(self, message: Contribute) -> None:
        """Refuse a contribution that does not fit the fleet's features."""
        if message.space not in self.plan.spaces or message.paired_space not in (None, *self.dims):
            raise RefusedError(
                "extractor",
                "These features come from an extractor that is not the fleet's. "
                "Let the device fetch the fleet's own.",
            )
        for groups in message.classes:
            for means, space in (
                (groups.means, message.space),
                (groups.paired, message.paired_space),
            ):
                if means is None and space is None:
                    continue
                shape = (len(groups.counts), self.dims[space]) if space is not None else None
                if means is None or means.shape != shape:
                    found = means and means.shape
                    reason = f"The means of {groups.name!r} have shape {found}, not {shape}."
                    raise RefusedError("malformed", reason)
                is_unit = self.plan.transform == "sqrt-l2"
                if is_unit and np.linalg.norm(means.values(), axis=1).max() > _UNIT_SLACK:
                    reason = f"The means of {groups.name!r} are too long for unit-length features."
                    raise RefusedError("malformed", reason)


def look(db: sa.Connection, settings: Settings, last: View | None) -> View:
    """Read the store, loading only what has changed since `last`."""
    row = fleet.read(db)
    if last and (last.row.extractor, last.row.upgrade) == (row.extractor, row.upgrade):
        plan, dims = last.plan, last.dims
    else:
        files = fleet.extractors(db)
        dims = {file.space: file.dim for file in files.values()}
        method, current = METHODS[row.method], files.get(row.extractor or "")
        plan = Plan(
            method=row.method,
            transform=row.transform,
            groups=settings.groups or method.groups,
            bits=method.bits,
            rounds=method.has_rounds,
            heartbeat=settings.heartbeat,
            extractor=current,
            upgrade=files.get(row.upgrade or ""),
            spaces=tuple(maps.routes(db, current.space)) if current else (),
        )
    return View(
        row,
        plan,
        dims,
        last.published if last and last.row.head == row.head else heads.load(db, row.head),
        last.revoked if last and last.row.revocations == row.revocations else access.revoked(db),
    )
