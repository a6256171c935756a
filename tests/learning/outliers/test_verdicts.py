import numpy as np
import pytest

from fcil_learning.outliers.class_model import ClassGroups, fit
from fcil_learning.outliers.verdicts import BatchKey, judge


def taught(*batches):
    """A sole device's class. Each batch is a task, and where its six groups lie."""
    tasks, places = np.repeat(batches, 6, axis=0).T
    means = places[:, None] + np.random.default_rng(batches[0]).normal(size=(len(tasks), 16)) / 2
    return fit(
        ClassGroups(means.astype("f4"), np.full(len(tasks), 4, "f4"), "a" * len(tasks), tasks)
    )


NAMES = {1: "lime", 2: "apple"}


@pytest.mark.parametrize(("place", "set_aside"), [(10, set()), (12, {BatchKey(1, "a", 2)})])
def test_a_sole_devices_class_may_come_near_another_but_not_be_it(place, set_aside):
    classes = {1: taught((0, 0), (2, place)), 2: taught((1, 12))}
    assert judge(classes, NAMES).set_aside.keys() == set_aside


def test_an_inexact_swap_is_set_aside_and_one_half_stays_when_the_other_is_dropped():
    limes, apples = taught((0, 0), (2, 10)), taught((1, 12), (2, 2))
    both = judge({1: limes, 2: apples}, NAMES).set_aside
    assert both.keys() == {BatchKey(1, "a", 2), BatchKey(2, "a", 2)}
    left = judge({1: limes, 2: taught((1, 12))}, NAMES, both).set_aside
    assert left.keys() == {BatchKey(1, "a", 2)}
