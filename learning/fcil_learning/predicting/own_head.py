"""A device's own head: a prior, fitted to what was taught on the device.

The prior is the fleet's head. If the device has more views than that head, it makes the prior
itself, with the aggregator's `prototypes` method.

- `OwnHead.solve` reads what the device keeps, or a sample of it, and can take a second or two.
  Call it lazily, at the first prediction after a start, a new fleet head, a correction, a rename or
  a change of space, so that a device that only learns never pays for it.
- After `learn`, pass the new frames to `plus` if there is an `OwnHead`. That takes milliseconds.
  If the result `needs_solving`, drop it, and solve again at the next prediction.
- Predict with `classifier`, which is built at first use.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from fcil_learning.heads.scaling import Scaling, standardised
from fcil_learning.methods.base import Job
from fcil_learning.methods.prototypes import HeadTraining
from fcil_learning.predicting.classifier import Classifier
from fcil_learning.predicting.fitting import Prior
from fcil_learning.predicting.taught import (
    LatestRows,
    RunningStatistics,
    TaughtRows,
    ViewsTotal,
    add_totals,
)
from fcil_proto.head import Head
from fcil_proto.messages import Transform
from fcil_proto.names import name_key

_GROWTH = 0.25
"""A head is solved again once the rows that were taught have grown by this share."""


@dataclass(frozen=True)
class _OwnViews:
    """What was taught here, by `name_key`."""

    lacked: dict[str, ViewsTotal] = field(default_factory=dict)
    """The views that the prior lacks."""
    known: dict[str, ViewsTotal] = field(default_factory=dict)
    rows: LatestRows = field(default_factory=LatestRows)
    """Some of the frames that the prior lacks."""

    def plus(self, pages: Iterable[TaughtRows], head: Classifier) -> "_OwnViews":
        lacked, known, rows = dict(self.lacked), dict(self.known), self.rows
        for page in pages:
            if page.in_head and name_key(page.name) in head.rows:
                add_totals(known, [page.total()])
            else:
                add_totals(lacked, [page.total()])
                rows = rows.plus(name_key(page.name), page.means)
        return _OwnViews(lacked, known, rows)

    def totals(self) -> dict[str, ViewsTotal]:
        return add_totals(dict(self.known), self.lacked.values())


@dataclass(frozen=True, eq=False)
class OwnHead:
    """A device's own head, which never changes. Make one with `solve`."""

    _head: Classifier
    _prior: Prior | None
    """The prior, or None for a head of under two classes.

    Such a head says nothing of how classes differ.
    """
    _own: _OwnViews
    _scaling: Scaling | None
    _frames_left: float
    """How many more frames may come through `plus`."""

    @classmethod
    def solve(
        cls,
        transform: Transform,
        fleet: Head | None,
        taught: Callable[[], Iterable[TaughtRows]],
        scaling: Scaling | None = None,
    ) -> "OwnHead":
        """Solve a head from the fleet's for this space, or None, and all that was taught in it.

        `taught` is called once or twice, and can read from the store. For plain vectors, `scaling`
        is the fleet's head's, if there is one.
        """
        head = Classifier.of(fleet) if fleet and fleet.names else Classifier.empty(transform)
        own = _OwnViews()
        if len(head.names) > 1:
            own = own.plus(_pages(taught(), scaling), head)
        lacked_views = sum(total.views for total in own.lacked.values())
        if len(head.names) < 2 or lacked_views > head.views.sum():
            head, own = _solved_here(head, _pages(taught(), scaling))
        frames = sum(total.frames for total in own.totals().values())
        return cls(
            head, Prior(head) if len(head.names) > 1 else None, own, scaling, _GROWTH * frames
        )

    def plus(self, taught: Iterable[TaughtRows]) -> "OwnHead":
        """Return the head with newly learned frames."""
        pages = list(_pages(taught, self._scaling))
        left = self._frames_left - sum(len(page.means) for page in pages)
        return replace(self, _own=self._own.plus(pages, self._head), _frames_left=left)

    @property
    def needs_solving(self) -> bool:
        """Whether `solve` must take in what has come through `plus`, or would do clearly better."""
        is_short = self._prior is None and self._own.lacked.keys() - self._head.rows.keys()
        return bool(is_short) or self._frames_left < 0

    @cached_property
    def classifier(self) -> Classifier:
        """The classifier to predict with.

        It has no `names` if there is neither a fleet's class nor a taught one.
        """
        head, own = self._head, self._own
        if self._prior and (own.lacked or own.known):
            head = self._prior.fitted(own.lacked, own.known, own.rows.by_class)
        row_of = head.rows
        views = {row_of[key]: total for key, total in own.totals().items() if key in row_of}
        frames = {row_of[key]: rows for key, rows in own.rows.by_class.items() if key in row_of}
        spread = replace(head.spread, site_views=views, site_frames=frames)
        return replace(head, spread=spread, scaling=self._scaling)


def _pages(taught: Iterable[TaughtRows], scaling: Scaling | None) -> Iterator[TaughtRows]:
    pages = (page for page in taught if len(page.means))
    return (replace(page, means=standardised(page.means, scaling)) for page in pages)


def _solved_here(head: Classifier, pages: Iterable[TaughtRows]) -> tuple[Classifier, _OwnViews]:
    """Solve a head of `head`'s classes and the new ones. It lacks only how a view's frames vary."""
    lacked, known, repeats = RunningStatistics(), dict[str, ViewsTotal](), LatestRows()
    for page in pages:
        add_totals(known, [page.total()])
        if not (page.in_head and name_key(page.name) in head.rows):
            lacked.add(page)
            repeats = repeats.plus(name_key(page.name), page.means[page.views < 1])
    if lacked.totals:
        views = head.views.tolist()
        classes = add_totals({}, map(ViewsTotal, head.names, head.prototypes, views, views))
        job = Job(
            lacked.statistics(add_totals(classes, lacked.totals.values())), "", head.transform
        )
        del lacked
        solved = Classifier.of(HeadTraining(job, prototype_bits=32, exact=True).without_rounds())
        # The fleet's groups may show the spread better than a few views here.
        has_more_views = job.statistics.views.sum() > 2 * head.views.sum()
        head = (
            solved if has_more_views else replace(solved, spread=head.spread, columns=head.columns)
        )
    return head, _OwnViews(known=known, rows=repeats)
