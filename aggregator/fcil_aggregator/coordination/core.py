"""When to close a task and when to make a head. It has no store and no clock of its own."""

import enum
import math

from fcil_aggregator.coordination.schedule import Attendance, Schedule
from fcil_aggregator.settings import Settings
from fcil_aggregator.store.fleet import FleetRow

_RETRY_SECONDS = 1.0


class CoordinatorState(enum.Enum):
    IDLE = enum.auto()
    BUILDING = enum.auto()
    WAITING = enum.auto()
    """The method needs rounds, and no device has offered to train."""
    FAILED = enum.auto()


class Action(enum.Enum):
    CLOSE_TASK = enum.auto()
    MAKE_HEAD = enum.auto()
    POSTPONE = enum.auto()
    """Tell the devices that their tasks are decided, though no head has them yet."""


class BuildResult(enum.Enum):
    """The outcome of `Action.MAKE_HEAD`."""

    DONE = CoordinatorState.IDLE
    NO_DEVICES = CoordinatorState.WAITING
    FAILED = CoordinatorState.FAILED


class CoordinatorCore:
    """The logic that closes tasks and calls for heads.

    Contributions keep arriving, into the next task, while a head is made.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._schedule = settings, Schedule(settings)
        self.state = CoordinatorState.IDLE
        self._retry_at = -math.inf
        self._waiting_since = math.inf
        self._tried: tuple[int, int] | None = None

    def needs_attendance(self, row: FleetRow) -> bool:
        """Return whether the open task may close by itself now."""
        if self.state is CoordinatorState.BUILDING or row.held or self._settings.manual_tasks:
            return False
        return row.is_decided or self.state is not CoordinatorState.IDLE

    def tick(self, now: float, row: FleetRow, attendance: Attendance | None) -> list[Action]:
        """Return the actions that are due now.

        `row` must have been read since the last `finished`.
        """
        if self.state is CoordinatorState.BUILDING:
            return []
        actions = []
        if attendance and self._schedule.is_due(now, row.task, attendance):
            actions.append(Action.CLOSE_TASK)
        is_overdue = now - self._waiting_since >= self._settings.task_deadline
        was_tried = self._tried == (row.task, row.ledger_version)
        if (
            self.state is CoordinatorState.WAITING
            and is_overdue
            and was_tried
            and not row.is_decided
        ):
            actions.append(Action.POSTPONE)
        is_wanted = actions or not row.is_decided or row.learned < row.decided
        if is_wanted and now >= self._retry_at:
            self.state, self._tried = CoordinatorState.BUILDING, (row.task, row.ledger_version)
            actions.append(Action.MAKE_HEAD)
        return actions

    def finished(self, now: float, result: BuildResult) -> None:
        self.state = result.value
        self._retry_at = now if result is BuildResult.DONE else now + _RETRY_SECONDS
        is_waiting = result is BuildResult.NO_DEVICES
        self._waiting_since = min(self._waiting_since, now) if is_waiting else math.inf
