"""Deciding when a stream's answer has changed for good. It has no clock of its own."""

from collections import deque
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from fcil_learning.predicting.classifier import Prediction
from fcil_learning.predicting.unknown import UNKNOWN_ABOVE

STEADY_SECONDS = 0.8
"""By default, an answer counts once it has lasted this long. Set by benchmarks/watching.py."""
_LOOKS = 4
"""The further looks that confirm an answer. Twice as many cost more, and gave no better events."""
_NOVELTY_MARGIN = 0.5
"""To end the answer in force, novelty must cross its limit by this many standard deviations.
Otherwise a thing that is near the limit gives an event each time it stirs. Set likewise."""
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


class _Look(NamedTuple):
    time: float
    prediction: Prediction
    answer: str | None
    """The label, or None for all that is unknown, whichever class is nearest."""


class SteadyAnswer:
    """A filter that turns a prediction for each look into an event for each change."""

    def __init__(self, seconds: float = STEADY_SECONDS) -> None:
        self._seconds = seconds
        self.interval = seconds / _LOOKS
        """The seconds that are wanted between looks."""
        self._run: deque[_Look] = deque()
        """The latest looks that gave one answer, back to the last that is old enough."""
        self._announced: _Look | None = None

    def add(self, time: float, prediction: Prediction) -> WatchEvent | None:
        """Return an event if this look has made a new answer steady. Times must increase."""
        run, look = self._run, _Look(time, prediction, self._answer(prediction))
        if run and run[-1].answer != look.answer:
            run.clear()
        run.append(look)
        old_enough = time - self._seconds + _ROUNDING_SECONDS
        while len(run) > 1 and run[1].time <= old_enough:
            run.popleft()
        if run[0].time > old_enough or (self._announced and self._announced.answer == look.answer):
            return None
        self._announced, label = look, prediction.label
        score = fmean(own.prediction.score for own in run if own.prediction.label == label)
        return WatchEvent(label, look.answer is None, score, round(time, 3))

    def _answer(self, prediction: Prediction) -> str | None:
        limit = UNKNOWN_ABOVE
        if self._announced and self._announced.answer is None:
            limit -= _NOVELTY_MARGIN
        elif self._announced and self._announced.answer == prediction.label:
            limit += _NOVELTY_MARGIN
        return None if prediction.novelty > limit else prediction.label
