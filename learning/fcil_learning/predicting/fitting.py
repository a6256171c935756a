"""The least change to a head that makes it name some examples as they were taught.

Prototypes cannot tell a fixed camera's classes apart, which are nearly one picture, and hardly
move for one image that was taught because the head got it wrong. This is a support vector machine
with a squared hinge, pulled towards the head.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from fcil_learning.predicting.adaptation import Metric
from fcil_learning.predicting.classifier import Classifier
from fcil_learning.predicting.taught import Taught, even_share
from fcil_proto.arrays import Floats, Ints
from fcil_proto.names import name_key

# These were set on validation splits, for `fixed_camera` in benchmarks/teaching.py.
_MARGIN = 3.0
"""An example's logit for its own class should lead every other by this much."""
_USUAL_LEAD_SHARE = 0.5
"""A repeated frame's should also lead by this share of what such frames usually do."""
_GROUP_MARGINS = 2.0
"""Beside such frames, a group's mean should lead by this many margins, so that its frames do."""
_RIDGE = 0.005
"""The pull towards the head, as a share of a view's squared distance from its prototype."""
_STEPS = 8


@dataclass(frozen=True)
class _Latest:
    """The latest transformed features [N, D] of each class, by `name_key`: `room` in all."""

    room: int
    by_class: dict[str, Floats] = field(default_factory=dict)

    def plus(self, key: str, features: Floats) -> "_Latest":
        if not len(features):
            return self
        by_class = dict(self.by_class)
        by_class[key] = np.vstack([by_class.pop(key, features[:0]), features], dtype=np.float32)
        latest = list(by_class.items())[-self.room :]
        most = even_share([len(rows) for _, rows in latest], self.room)
        kept = {key: rows[-most:].copy() if len(rows) > most else rows for key, rows in latest}
        return _Latest(self.room, kept)


@dataclass(frozen=True)
class Examples:
    """A bounded choice of what was taught. Its size sets the cost of a fit, a few milliseconds."""

    repeated: _Latest = _Latest(96)
    """Frames of views that have several."""
    others: _Latest = _Latest(32)
    settled: _Latest = _Latest(32)
    """Rows that the fleet's head has and names rightly. They only keep a fit from spoiling that."""

    def __bool__(self) -> bool:
        return bool(self.repeated.by_class or self.others.by_class)

    def plus_new(self, page: Taught) -> "Examples":
        """With rows that the fleet's head lacks."""
        key, is_repeated = name_key(page.name), page.views < 1
        repeated = self.repeated.plus(key, page.means[is_repeated])
        return Examples(repeated, self.others.plus(key, page.means[~is_repeated]), self.settled)

    def plus_known(self, page: Taught, fleet: Classifier) -> "Examples":
        """With rows that `fleet` was built from."""
        key = name_key(page.name)
        is_right = fleet.logits(page.means).argmax(axis=1) == fleet.rows[key]
        others = self.others.plus(key, page.means[~is_right])
        return Examples(self.repeated, others, self.settled.plus(key, page.means[is_right]))


def fitted(head: Classifier, metric: Metric, examples: Examples) -> Classifier:
    """Every example's class must be in `head`."""
    if not examples or len(head.names) < 2:
        return head
    kinds = examples.repeated, examples.others, examples.settled
    classes = [item for kind in kinds for item in kind.by_class.items()]
    features = np.vstack([rows for _, rows in classes])
    labels = np.concatenate([np.full(len(rows), head.rows[key]) for key, rows in classes])
    start, margins = head.logits(features), np.full(len(labels), _MARGIN, np.float32)
    if frames := sum(map(len, examples.repeated.by_class.values())):
        # A head made from a few scenes is very sure of itself, and any margin is small to it.
        usual = float(np.abs(_leads(start, labels)[:frames]).mean())
        margins[:frames] = max(_MARGIN, _USUAL_LEAD_SHARE * usual)
        settled = sum(map(len, examples.settled.by_class.values()))
        margins[len(margins) - settled :] = _GROUP_MARGINS * margins[0]
    wanted = _with_margins(start, labels, margins)
    if np.array_equal(wanted, start):
        return head
    offsets = features - metric.centre
    directions = metric.directions(offsets)
    kernel = directions @ offsets.T
    kernel[np.diag_indices_from(kernel)] += _RIDGE
    inverse = np.linalg.inv(kernel)
    for _ in range(_STEPS):
        shares = inverse @ (wanted - start)
        wanted = _with_margins(wanted - _RIDGE * shares, labels, margins)
    change = shares.T @ directions
    return replace(head, weights=head.weights + change, bias=head.bias - change @ metric.centre)


def _leads(logits: Floats, labels: Ints) -> Floats:
    """[N]: how far each label's logit is above the best of the others."""
    own, rivals = (np.arange(len(labels)), labels), logits.copy()
    rivals[own] = -np.inf
    leads: Floats = logits[own] - rivals.max(axis=1)
    return leads


def _with_margins(logits: Floats, labels: Ints, margins: Floats) -> Floats:
    """Logits [N, C] near to these, in which each label leads by at least its margin."""
    own = np.arange(len(labels)), labels
    lacking = np.maximum(margins - _leads(logits, labels), 0)
    raised = logits[own] + lacking / 2
    wanted = np.minimum(logits, np.where(lacking > 0, raised - margins, np.inf)[:, None])
    wanted[own] = raised
    return wanted
