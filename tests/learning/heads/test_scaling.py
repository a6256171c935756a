import numpy as np
import pytest

from fcil_learning.heads.scaling import Scaling
from fcil_learning.heads.statistics import statistics_of
from fcil_learning.methods import Job, method_named
from fcil_learning.methods.base import build_alone
from vector_data import blobs, unscaled

ROWS, LABELS = blobs(30)


def by_class(rows):
    return {str(c): (rows[c == LABELS].astype(np.float32), np.ones(30, "f4")) for c in range(4)}


def measure(rows):
    return Scaling.measure(by_class(rows).values())


def test_offsets_and_units_make_no_difference():
    expected = measure(ROWS).apply(ROWS)
    assert measure(unscaled(ROWS)).apply(unscaled(ROWS)) == pytest.approx(expected, abs=1e-2)
    assert expected.std(axis=0) == pytest.approx(1, abs=0.2)


def test_a_few_wild_rows_hardly_move_it():
    wild = ROWS.copy()
    wild[:4] = 1e6
    assert measure(ROWS).stands_for(measure(wild))
    assert not measure(ROWS).stands_for(measure(10 * ROWS))
    assert not measure(ROWS).stands_for(measure(ROWS + 100))


def test_a_constant_column_and_its_rounding_stay_near_zero():
    rows = ROWS.copy()
    rows[:, 0], rows[:, 1] = 0, 1234.5 * (1 + 1e-7 * np.sign(ROWS[:, 1]))
    assert np.abs(measure(rows).apply(rows)[:, :2]).max() < 1e-5


def test_a_converted_head_gives_the_same_logits_and_a_residual_is_not_carried_over():
    old, new = measure(ROWS), measure(3 * ROWS + 1)
    seen = []

    class Remembering(type(method_named("prototypes"))):
        def build(self, job):
            seen.append(job.residual and list(job.residual))
            outcome = yield from super().build(job)
            return type(outcome)(outcome.head, {"kept": np.ones(1)})

    known = statistics_of(by_class(old.apply(ROWS)))
    first = build_alone(Remembering(), Job(known, "", "none", scaling=old))
    for scaling in old, new:
        build_alone(Remembering(), Job(known, "", "none", residual=first.residual, scaling=scaling))
    assert seen == [None, ["kept"], None]
    before, after = (
        Scaling.of(head).apply(ROWS) @ head.weights.T + head.bias
        for head in (first.head, new.convert(first.head))
    )
    assert after == pytest.approx(before, abs=1e-3)
