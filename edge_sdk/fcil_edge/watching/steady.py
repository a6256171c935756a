"""Deciding when a stream's answer has changed for good. It has no clock of its own."""

from collections import deque
from dataclasses import dataclass
from statistics import fmean

from fcil_learning.predicting.classifier import Prediction

STEADY_SECONDS = 0.8
"""An answer counts once it has lasted this long. Set by benchmarks/watching.py."""
_ROUNDING_SECONDS = 1e-3


@dataclass(frozen=True)
class WatchEvent:
    """A stream's new steady answer.

    `unknown` says that what is in view is probably of no known class, and `label` is then only the
    nearest one. `score` is the mean probability of `label` while the answer settled. `time` is
    when it had settled, in seconds from the start of the stream.
    """

    label: str
    unknown: bool
    score: float
    time: float


class SteadyAnswer:
    """Turns a prediction for each look into an event for each change."""

    def __init__(self) -> None:
        self._run: deque[tuple[float, Prediction]] = deque()
        """The latest looks that gave one answer, back to the last that is old enough."""
        self._announced: WatchEvent | None = None

    def add(self, time: float, prediction: Prediction) -> WatchEvent | None:
        """Return an event if this look has made a new answer steady. Times must increase."""
        run, old_enough = self._run, time - STEADY_SECONDS + _ROUNDING_SECONDS
        if run and _answer(run[-1][1]) != _answer(prediction):
            run.clear()
        run.append((time, prediction))
        while len(run) > 1 and run[1][0] <= old_enough:
            run.popleft()
        is_new = self._announced is None or _answer(self._announced) != _answer(prediction)
        if not is_new or run[0][0] > old_enough:
            return None
        score = fmean(look.score for _, look in run if look.label == prediction.label)
        self._announced = WatchEvent(prediction.label, prediction.unknown, score, round(time, 3))
        return self._announced


def _answer(result: Prediction | WatchEvent) -> str | None:
    """All that is unknown is one answer, whichever class is nearest."""
    return None if result.unknown else result.label
