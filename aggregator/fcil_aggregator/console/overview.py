"""All that the status page shows."""

import time
from pathlib import Path

import msgspec
import sqlalchemy as sa

from fcil_aggregator.admin import status
from fcil_aggregator.admin.advice import Advice, Problem, Remedy
from fcil_aggregator.admin.status import DeviceStatus, FleetStatus
from fcil_aggregator.store import audit, fleet

_EVENTS = 50


class Overview(msgspec.Struct):
    """All that the status page shows.

    `state` is the state folder, for the commands that the page offers.
    """

    time: float
    link_expires: float
    state: str
    status: FleetStatus
    devices: list[DeviceStatus]
    problems: list[Problem]
    next_steps: list[Remedy]
    log: list[audit.Event]


class OverviewReader:
    """A reader of overviews, which keeps its survey of the ledger until that changes."""

    def __init__(self, state: Path) -> None:
        self.advice = Advice(state.resolve())
        self._survey: tuple[object, status.Survey] | None = None

    def status(self, db: sa.Connection) -> FleetStatus:
        row, kept = fleet.read(db), self._survey
        key = (
            row.summed,
            row.learned,
            row.removals,
            row.edition,
            row.ledger_version,
            row.head,
            row.upgrade,
        )
        if kept is None or kept[0] != key:
            kept = self._survey = key, status.survey(db)
        return status.read(db, kept[1])

    def overview(self, db: sa.Connection, link_expires: float) -> Overview:
        found = self.status(db)
        return Overview(
            time.time(),
            link_expires,
            self.advice.state,
            found,
            status.devices_with_quality(db, found.quality),
            self.advice.problems(found),
            self.advice.next_steps(found),
            audit.events(db, _EVENTS),
        )
