"""FCLPF's equations against values worked out by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcil_learning.rounds import pseudo

A = np.array


def test_equation_1_is_the_mean():
    assert pseudo.prototype(A([[1.0, 2], [3, 8], [5, 2]])).tolist() == [3, 4]


def test_equation_2_goes_by_angle_and_not_by_distance():
    # Cosines to (1, 1): 0.707 for the near (1, 0), and 0.9986 for the far (100, 90).
    assert pseudo.closest(A([[1.0, 1], [5, -1]]), A([[1.0, 0], [100, 90]])).tolist() == [1, 0]


def test_equation_3_is_the_difference():
    assert pseudo.difference(A([4.0, 1]), A([1.0, 3])).tolist() == [3, -2]


def test_equation_4_finds_the_widest_direction_first():
    # About their mean, the points are (0, 2, 0), (-3, -1, 0) and (3, -1, 0): 18 along x, 6 along y.
    axes = pseudo.principal_axes(A([1.0, 4, 7]), A([[-2.0, 1, 7], [4, 1, 7]]), 2)
    assert np.abs(axes) == pytest.approx(A([[1, 0, 0], [0, 1, 0]]))


def test_equation_5_projects():
    # (3, 1) . (0.6, 0.8) = 2.6
    assert pseudo.project(A([3.0, 1]), A([[0.6, 0.8]])) == pytest.approx([1.56, 2.08])


def test_equation_6_moves_each_real_feature_of_the_closest_class():
    prototypes = A([[2.0, 0], [0, 2], [1, 5]])
    data = pseudo.TrainingSet(A([[2.0, 0], [1, 2], [-1, 2]]), A([0, 1, 1]), prototypes)
    features, labels = data.batch(np.arange(len(data)))
    assert labels.tolist() == [0, 1, 1, 2, 2]
    assert features[3:].tolist() == [[2, 5], [0, 5]]


@given(st.integers(0, 1000), st.integers(1, 4))
def test_keeping_every_component_changes_nothing(seed, held):
    rng = np.random.default_rng(seed)
    given_ = rng.normal(size=(12, 9)), np.arange(12) % held, rng.normal(size=(7, 9))
    plain, projected = pseudo.TrainingSet(*given_), pseudo.TrainingSet(*given_, components=99)
    everything = np.arange(len(plain))
    assert projected.batch(everything)[0] == pytest.approx(plain.batch(everything)[0])
