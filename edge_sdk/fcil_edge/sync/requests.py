"""How far a session has got with each request that the app is waiting for."""

import enum
from dataclasses import dataclass

from fcil_edge.sync.events import Goal, SyncRequest
from fcil_proto.errors import RefusedError


class RequestStage(enum.Enum):
    NEW = enum.auto()
    """The request waits for the next pass."""
    SHARING = enum.auto()
    POLLING = enum.auto()
    """The request's images are shared, and the session's notice may be older than that."""
    WAITING = enum.auto()
    """The request waits for the aggregator to decide on its task, or for the head."""


@dataclass
class _RequestProgress:
    stage: RequestStage = RequestStage.NEW
    task: int | None = None
    refusal: RefusedError | None = None


class OpenRequests:
    def __init__(self) -> None:
        self._open: dict[SyncRequest, _RequestProgress] = {}

    def add(self, request: SyncRequest) -> None:
        self._open.setdefault(request, _RequestProgress())

    def remove(self, request: SyncRequest) -> RefusedError | None:
        """Remove a request, and return why some of its images were not shared, if they were not."""
        return self._open.pop(request, _RequestProgress()).refusal

    def take_all(self) -> list[SyncRequest]:
        requests, self._open = list(self._open), {}
        return requests

    def with_goal(self, goal: Goal) -> list[SyncRequest]:
        return [request for request in self._open if request.goal is goal]

    def at(self, stage: RequestStage, *goals: Goal) -> list[SyncRequest]:
        """Return the requests at `stage` that have one of `goals`, or by default that share."""
        wanted = goals or (Goal.SHARE, Goal.SYNC)
        return [r for r, own in self._open.items() if own.stage is stage and r.goal in wanted]

    def advance(self, stage: RequestStage, to: RequestStage) -> bool:
        """Move the requests at `stage` on to the stage `to`, and return whether there were any."""
        moved = self.at(stage)
        for request in moved:
            self._open[request].stage = to
        return bool(moved)

    def note_shared(self, task: int | None, refusal: RefusedError | None) -> None:
        """Note that nothing is left to send, and that `task` is the last that holds an entry."""
        for request in self.at(RequestStage.SHARING):
            self._open[request] = _RequestProgress(RequestStage.POLLING, task, refusal)

    def decided(self, tasks: int) -> list[SyncRequest]:
        """Return the syncs that lack only the head, once the tasks before `tasks` are decided."""
        waiting = self.at(RequestStage.WAITING, Goal.SYNC)
        return [r for r in waiting if (task := self._open[r].task) is None or task < tasks]

    def obstacle(self, request: SyncRequest) -> str:
        """Return why a request is not finished, in words. Any thread may ask."""
        progress = self._open.get(request, _RequestProgress())
        if request.goal is Goal.EXTRACTOR:
            return "the extractor has not arrived yet"
        if progress.stage is RequestStage.WAITING and progress.task is not None:
            return f"the images are shared, but there is no head yet for task {progress.task}"
        return "a transfer is still under way"
