from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcil_learning.rounds.blending import SecretNoise, blend, group_means, leverages

SIZES = np.array([5] * 14 + [10])
VIEWS, LIMIT = 80, 0.05
NO_NOISE = mock.Mock(normal=lambda size: np.zeros(size))


def crafted(kind, rng):
    if kind == "one view a sum":
        return np.eye(VIEWS, 6)
    if kind == "a difference is one view":
        return rng.normal(size=(VIEWS, 1)) + 1e-3 * np.eye(VIEWS, 6)
    return rng.standard_cauchy((VIEWS, 6))


@pytest.mark.parametrize("scale", [1e-44, 1, 1e20])
@pytest.mark.parametrize("kind", ["one view a sum", "a difference is one view", "heavy tails"])
def test_no_combination_of_the_sums_is_much_of_one_view(kind, scale):
    rng = np.random.default_rng(0)
    weights, lengths = (scale * crafted(kind, rng)).astype("f4"), rng.uniform(0.5, 2, VIEWS)
    clean = blend(weights, lengths, SIZES, LIMIT, NO_NOISE)
    noises = np.array([blend(weights, lengths, SIZES, LIMIT, rng) - clean for _ in range(40)])
    noise = np.square(noises * lengths[:, None]).sum(axis=1).mean()
    assert leverages(clean * lengths[:, None], noise).max() < 1.1 * LIMIT


@given(st.integers(0, 1000))
def test_the_sums_hold_nothing_of_the_group_means(seed):
    rng = np.random.default_rng(seed)
    blended = blend(rng.normal(size=(VIEWS, 3)), rng.random(VIEWS), SIZES, LIMIT, rng)
    assert group_means(blended, SIZES) == pytest.approx(0, abs=1e-9)


def test_an_outlying_view_is_little_of_the_sums():
    rng, lengths = np.random.default_rng(1), np.append(100, np.ones(VIEWS - 1))
    features = np.diag(lengths)
    features[1:5, 0] = -25
    offsets = features - np.repeat(group_means(features, SIZES), SIZES, axis=0)
    weights = blend(rng.normal(size=(VIEWS, 6)), np.linalg.norm(offsets, axis=1), SIZES, LIMIT, rng)
    squares = np.square(weights.T @ features).sum(axis=0)
    assert squares[0] < 0.3 * squares.sum()


def test_weights_that_are_the_same_throughout_each_group_give_nothing():
    weights = np.repeat(np.arange(len(SIZES)), SIZES)[:, None].astype("f4")
    assert not blend(weights, np.ones(VIEWS), SIZES, LIMIT, np.random.default_rng(0)).any()


def test_secret_noise_is_gaussian_and_follows_its_secret():
    one, same, other = (SecretNoise(key).normal((200, 100)) for key in (b"a", b"a", b"b"))
    assert (one == same).all()
    assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.03
    assert np.quantile(one, [0.023, 0.5, 0.841]) == pytest.approx([-2, 0, 1], abs=0.06)
