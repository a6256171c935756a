"""Whatever an app does, nothing that its device sends isolates fewer views than the floor."""

import itertools
import tempfile
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fcil_edge import Device, Extractor, LearnError
from fcil_fleet import Fleet
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_proto.head import transform
from fcil_proto.messages import Amend, Contribute
from support import samples

FLOOR, SCENES, FRAMES, DIM = 3, 16, 2, 256
RNG = np.random.default_rng(0)
ROWS = (RNG.gamma(1, size=(SCENES, 1, DIM)) * RNG.normal(1, 0.03, (SCENES, FRAMES, DIM))).reshape(
    -1, DIM
)
"""Row n is a frame of scene n // FRAMES. They are independent, so a mean shows who is in it."""
EXAMPLES = itertools.count()

some_rows = st.one_of(
    st.lists(st.integers(0, len(ROWS) - 1), min_size=1, max_size=12),
    st.builds(
        lambda start, count: list(range(len(ROWS)))[start : start + count],
        st.integers(0, 24),
        st.integers(4, 32),
    ),
)
labels = st.sampled_from(["a", "b"])
steps = st.one_of(
    st.tuples(st.just("learn"), some_rows, labels),
    st.tuples(st.just("learn"), some_rows, labels),
    st.tuples(st.sampled_from(["private", "subject", "correct", "unlearn"]), some_rows, labels),
    st.tuples(
        st.sampled_from(["correct", "unlearn", "unlearn_class", "restart"]), some_rows, labels
    ),
)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    file = tmp_path_factory.mktemp("grouping") / "extractor.onnx"
    file.write_bytes(tiny_extractor(DIM))
    # This method's means are exact, so least squares can tell two frames of a scene apart.
    limits = {"manual_tasks": True, "groups": 100, "transform": "sqrt-l2", "request_rate": 10_000}
    with Fleet(0, extractor=file, method="fedavg", settings=limits) as fleet:
        yield fleet, Extractor(file)


def members_of(groups):
    """The rows in each group's mean, by least squares."""
    weights = np.linalg.lstsq(transform(ROWS, "sqrt-l2").T, groups.means.values().T)[0].T
    return [frozenset(np.flatnonzero(row > 0.002).tolist()) for row in weights]


class App:
    """Makes the calls, and keeps its own account of what each row now is."""

    def __init__(self, state, code, extractor):
        self._open = lambda: Device(state, code, extractor=extractor, floor=FLOOR, background=False)
        self.device, self.prefix = self._open(), f"{next(EXAMPLES)} "
        self.labels, self.private = {}, set()

    def step(self, action, rows, label):
        device, name, given = self.device, self.prefix + label, ROWS[rows]
        if action == "restart":
            device.close()
            self.device = self._open()
        elif action == "correct":
            device.correct_features(given, name)
            self.labels |= {row: name for row in rows if row in self.labels}
        elif action in ("unlearn", "unlearn_class"):
            if action == "unlearn":
                device.unlearn_features(given)
            else:
                device.unlearn_class(name)
                rows = [row for row, known in self.labels.items() if known == name]
            self.labels = {row: known for row, known in self.labels.items() if row not in rows}
            self.private -= set(rows)
        else:
            self._learn(action, list(dict.fromkeys(rows)), name)

    def _failures(self, rows, name, **options):
        try:
            return self.device.learn_features(ROWS[rows], name, **options).failed
        except LearnError as error:
            return error.result.failed

    def _learn(self, action, rows, name):
        options = {"private": action == "private", "subject": "it" if action == "subject" else None}
        failed = self._failures(rows, name, **options)
        refused = {rows[int(text.split()[1])] for text in failed if "shared already" in text}
        # Rows of another class get one message for all. Each of them is refused again.
        relabelled = (row for row in rows if self.labels.get(row, name) != name)
        refused |= {row for row in relabelled if self._failures([row], name)}
        self.labels |= dict.fromkeys(set(rows) - refused, name)
        if action == "private":
            self.private |= set(rows) - refused


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.lists(st.tuples(steps, st.booleans()), min_size=4, max_size=14))
def test_no_sequence_of_calls_isolates_fewer_views_than_the_floor(fleet, sent, script):
    fleet, extractor = fleet
    sent.clear()
    members, standing = {}, {}
    with tempfile.TemporaryDirectory() as state:
        app = App(state, fleet.operator.invite(), extractor)
        try:
            for step, shares in [*script, (("restart", [], ""), True)]:
                app.step(*step)
                if shares:
                    app.device.share()
                    take_in(sent, members, standing, app.private)
            counts = app.device.counts
        finally:
            app.device.close()
    # The means are of disjoint sets of rows, so no combination of them is of fewer than one.
    assert max(Counter(row for rows in members.values() for row in rows).values(), default=1) == 1
    assert all(len({row // FRAMES for row in rows}) >= FLOOR for rows in members.values())
    # The fleet has no row that was taken back, and none under a label that it no longer has.
    expected = Counter(name for group, name in standing.items() if name for _ in members[group])
    for group, name in standing.items():
        assert name is None or {app.labels.get(row) for row in members[group]} == {name}
    in_fleet = {name: n for name, n in samples(fleet).items() if name.startswith(app.prefix)}
    assert (in_fleet, counts.shared) == (expected, expected.total())
    assert counts.shared + counts.held + counts.local == len(app.labels)


def take_in(sent, members, standing, private):
    """Note each group's rows and its label, from the messages since the last call."""
    for message in sent:
        if isinstance(message, Contribute):
            for item in message.classes:
                for group, rows in zip(item.ids, members_of(item), strict=True):
                    assert members.setdefault(group, rows) == rows
                    assert not rows & private
                    standing.setdefault(group, item.name)
        elif isinstance(message, Amend):
            standing |= {change.group: change.name for change in message.changes}
    sent.clear()
    assert not any(members[group] & private for group, name in standing.items() if name)
