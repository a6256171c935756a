"""A device's own head: the fleet's, if there is one, with all that was taught on the device.

How a device uses it:

- `OwnHead.solve` reads everything that the device keeps, and can take seconds for a large store.
  Call it lazily, at the first prediction after a start, a new fleet head, a correction, a rename or
  a change of space, so that a device that only learns never pays for it.
- After `learn`, pass the new frames to `plus` if there is an `OwnHead`. That takes milliseconds.
  If the result `needs_solving`, drop it, and solve again at the next prediction.
- Predict with `classifier`, which is built at first use.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fcil_learning.heads.scaling import Scaling, standardised
from fcil_learning.methods.base import Job
from fcil_learning.methods.prototypes import HeadTraining
from fcil_learning.predicting.adaptation import Metric, with_views
from fcil_learning.predicting.classifier import Classifier
from fcil_learning.predicting.fitting import Examples, fitted
from fcil_learning.predicting.site import at_site
from fcil_learning.predicting.taught import RunningStatistics, Taught, Total, add_totals
from fcil_proto.head import Head
from fcil_proto.messages import Transform
from fcil_proto.names import name_key

__all__ = ["PAGE_ROWS", "OwnHead", "Taught"]

PAGE_ROWS = 256
"""A `Taught` should have at most about this many rows, which bounds the memory of a solution."""
_GROWTH = 0.25
"""A head is solved again once the rows that were taught have grown by this share."""
_OWN_VIEW_WORTH = 3.0
"""A view on the device tells this many times as much about the covariance as one of the fleet's,
which came in a group. Checked by `offline` in benchmarks/teaching.py."""
_LEAST_OWN_SHARE = 0.1
"""If the device has less than this share of what is known, it only adapts the fleet's head."""
_USUAL_SPREAD = 0.2
"""The squared distance of a photo's unit-length feature from its prototype, for want of better."""


@dataclass(frozen=True, eq=False)
class _Solution:
    head: Classifier
    rows: int
    """How many rows it was solved from."""
    scaling: Scaling | None

    @cached_property
    def metric(self) -> Metric:
        return Metric(self.head)


@dataclass(frozen=True, eq=False)
class OwnHead:
    """Never changes. Make one with `solve`."""

    _solution: _Solution
    _examples: Examples
    _added: dict[str, Total] = field(default_factory=dict)
    _added_rows: int = 0

    @classmethod
    def solve(
        cls,
        transform: Transform,
        fleet: Head | None,
        taught: Iterable[Taught],
        scaling: Scaling | None = None,
    ) -> "OwnHead":
        """From the fleet's head for this space, or None, and all that was taught in this space.

        `taught` is read once, so it can be a generator over the store. For plain vectors, `scaling`
        is the fleet's head's, if there is one.
        """
        head = Classifier.of(fleet) if fleet and fleet.names else Classifier.empty(transform)
        examples, lacked, everything, rows = Examples(), RunningStatistics(), dict[str, Total](), 0
        for page in _pages(taught, scaling):
            add_totals(everything, [Total.of(page.name, *page.by_view())])
            rows += len(page.means)
            if page.in_head and name_key(page.name) in head.rows:
                examples = examples.plus_known(page, head)
            else:
                lacked.add(page)
                examples = examples.plus_new(page)
        head = at_site(head, everything)
        return cls(_Solution(_with_lacked(head, lacked), rows, scaling), examples)

    def plus(self, taught: Iterable[Taught]) -> "OwnHead":
        """With newly learned frames, a row each, with `views` 1 if it began a view and else 0."""
        examples, added, rows = self._examples, dict(self._added), self._added_rows
        for page in _pages(taught, self._solution.scaling):
            add_totals(added, [Total.of(page.name, *page.by_view())])
            examples = examples.plus_new(page)
            rows += len(page.means)
        return OwnHead(self._solution, examples, added, rows)

    @property
    def needs_solving(self) -> bool:
        """Whether so much has come through `plus` that `solve` would do clearly better."""
        head = self._solution.head
        has_second_class = len(head.names) < 2 and bool(self._added.keys() - head.rows.keys())
        return has_second_class or self._added_rows > _GROWTH * self._solution.rows

    @cached_property
    def classifier(self) -> Classifier:
        """It has no `names` if there is neither a fleet's class nor a taught one."""
        head, scaling = self._fitted(), self._solution.scaling
        return replace(head, scaling=scaling) if scaling else head

    def _fitted(self) -> Classifier:
        solution = self._solution
        if not self._added and not self._examples:
            return solution.head
        if solution.head.names:
            head = with_views(solution.head, solution.metric, self._added)
            return fitted(head, solution.metric, self._examples)
        head = _solved(solution.head, RunningStatistics(), self._added)
        return fitted(head, Metric(head), self._examples)


def _pages(taught: Iterable[Taught], scaling: Scaling | None) -> Iterable[Taught]:
    pages = (page for page in taught if len(page.means))
    return (replace(page, means=standardised(page.means, scaling)) for page in pages)


def _with_lacked(head: Classifier, lacked: RunningStatistics) -> Classifier:
    """A mix of the head adapted to the views that it lacks, and one solved from their scatter."""
    if not lacked.totals:
        return head
    if not head.names:
        return _solved(head, lacked, lacked.totals)
    own = _OWN_VIEW_WORTH * sum(max(views - 1, 0) for views in lacked.counted_views())
    share = own / (own + float(head.views.sum()))
    can_adapt = len(head.names) > 1  # A head of one class says nothing of how classes differ.
    if can_adapt and share < _LEAST_OWN_SHARE:
        return with_views(head, Metric(head), lacked.totals)
    solved = _solved(head, lacked, lacked.totals)
    adapted = with_views(head, Metric(head), lacked.totals) if can_adapt else solved
    return replace(
        solved,
        weights=solved.weights * share + adapted.weights * (1 - share),
        bias=solved.bias * share + adapted.bias * (1 - share),
        columns=solved.columns * share + head.columns * (1 - share),
    )


def _solved(head: Classifier, lacked: RunningStatistics, totals: dict[str, Total]) -> Classifier:
    """The `prototypes` method's head, over the classes of `head` and then the new ones."""
    classes = add_totals({}, map(Total, head.names, head.prototypes, head.views.tolist()))
    known = lacked.statistics(add_totals(classes, totals.values()))
    training = HeadTraining(Job(known, "", head.transform), prototype_bits=32, exact=True)
    views = np.maximum([total.views for total in classes.values()], 1, dtype=np.float32)
    solved = replace(Classifier.of(training.without_rounds()), views=views)
    if head.transform == "none":
        return solved
    # One view of each class shows no spread, and then every other image would be unknown.
    seen = float((1 - np.vecdot(known.means, known.means)) @ views)
    return replace(solved, spread=(seen + _USUAL_SPREAD) / (float((views - 1).sum()) + 1))
