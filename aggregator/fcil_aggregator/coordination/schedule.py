"""When a task closes by itself."""

from typing import NamedTuple

from fcil_aggregator.settings import Settings


class Attendance(NamedTuple):
    """The devices online, and how many of those have sent all they have for a task.

    `arrivals` is 0 until the task has an entry, and changes with each one.
    """

    arrivals: int
    online: int
    ready: int


class Schedule:
    """The rule that batches contributions into tasks. The caller supplies the time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._task = -1
        self._arrivals = 0
        self._opened = self._last_arrival = 0.0
        self._closed = -float("inf")

    def is_due(self, now: float, task: int, attendance: Attendance) -> bool:
        """Return whether to close `task`."""
        arrivals, online, ready = attendance
        if task != self._task:
            if self._arrivals:
                self._closed = now
            self._task, self._arrivals = task, 0
        if arrivals != self._arrivals:
            if not self._arrivals:
                self._opened = now
            self._arrivals, self._last_arrival = arrivals, now
        if not arrivals:
            return False
        settings = self._settings
        has_quorum = ready > 0 and ready >= settings.task_quorum * online
        # The spacing is what keeps a steady trickle from making a head of every contribution.
        is_quiet = (
            now - self._last_arrival >= settings.task_quiet
            and now - self._closed >= settings.task_spacing
        )
        return has_quorum or is_quiet or now - self._opened >= settings.task_deadline
