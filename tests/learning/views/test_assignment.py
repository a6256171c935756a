import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fcil_learning.views.assignment import (
    COMPARED_VIEWS,
    ClassViews,
    View,
    radius_in_bits,
    signatures_of,
)
from fcil_learning.views.scale import scale_of
from made_up_features import World

SEEDS = st.integers(0, 1000)


def scale_in(world, change=lambda features: features):
    return scale_of(change(np.vstack([world.draw(n, 10) for n in range(6)])))


def views_of(features, scale, per_call=10_000):
    """Each frame's view, with only the stored views kept from one call to the next."""
    stored, numbers = {}, []
    for start in range(0, len(features), per_call):
        signatures = signatures_of(features[start : start + per_call], exact=scale is None)
        views = ClassViews(stored.values(), len(stored), radius_in_bits(scale))
        for number, signature in zip(views.assign(signatures), signatures, strict=True):
            stored.setdefault(number, View(number, signature))
            numbers.append(number)
    return numbers


@settings(max_examples=20)
@given(SEEDS, st.sampled_from([0.02, 0.06, 0.1]))
def test_any_number_of_frames_of_one_scene_are_one_view(seed, shake):
    world = World(seed=seed)
    assert set(views_of(world.frames(world.draw(0, 1), 150, shake), scale_in(world))) == {0}


@settings(max_examples=20)
@given(SEEDS)
def test_each_burst_is_one_view_and_a_later_frame_finds_it(seed):
    world = World(seed=seed)
    objects = world.draw(0, 12)
    frames = [world.frames(feature, 6) for feature in objects] + [world.frames(objects, 12, 0.05)]
    assert views_of(np.vstack(frames), scale_in(world)) == [*np.repeat(range(12), 6), *range(12)]


@settings(max_examples=20)
@given(SEEDS, st.sampled_from([1, 7, 33]))
def test_a_moving_cameras_views_are_the_same_in_one_call_or_in_many(seed, per_call):
    world = World(seed=seed)
    corners, steps = np.sqrt(world.draw(0, 6)), np.linspace(0, 1, 20)[:, None]
    path = np.vstack([(1 - steps) * corners[n] + steps * corners[n + 1] for n in range(5)])
    frames, scale = world.frames(path**2, len(path)), scale_in(world)
    assert views_of(frames, scale, per_call) == views_of(frames, scale)
    assert 5 <= len(set(views_of(frames, scale))) < 30


@pytest.mark.parametrize("means", [-1, 0, 2])
def test_an_extractor_that_shifts_its_features_has_the_same_views(means):
    world = World()
    mean = world.draw(0, 200).mean(axis=0)

    def shifted(features):
        return features + means * mean

    scale = scale_in(world, shifted)
    assert len(set(views_of(shifted(world.frames(world.draw(0, 1), 30, 0.02)), scale))) == 1
    assert len(set(views_of(shifted(world.draw(0, 30)), scale))) == 30


@pytest.mark.parametrize("per_call", [1, 10])
def test_only_equal_plain_vectors_are_one_view(per_call):
    rows = np.array([[0, 1], [0, 1.000001], [-0.0, 1], [0, 2], [0, 1.000001]], "f4")
    assert views_of(rows, None, per_call) == [0, 1, 0, 2, 1]


@pytest.mark.parametrize("per_call", [COMPARED_VIEWS + 1, 10_000])
def test_only_the_latest_views_are_compared(per_call):
    world, count = World(), COMPARED_VIEWS + 1
    features = world.draw(0, count)[[*range(count), 1, 0]]
    assert views_of(features, scale_in(world), per_call) == [*range(count), 1, count]
