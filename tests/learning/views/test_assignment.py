from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fcil_learning.views.assignment import COMPARED_VIEWS, SIGNATURE_BYTES, ClassViews
from made_up_features import World

SEEDS = st.integers(0, 1000)
CALLS = st.sampled_from([1, 7, 1000])


def views_of(features, per_call, **options):
    """Each frame's view, with only the stored views kept from one call to the next."""
    stored, numbers = {}, []
    for start in range(0, len(features), per_call):
        views = ClassViews(stored.values(), len(stored), **options)
        result = views.assign(features[start : start + per_call])
        assert sum(result.is_new) == views.next_number - len(stored)
        assert all(len(view.signature) <= SIGNATURE_BYTES for view in result.changed)
        stored |= {view.number: view for view in result.changed}
        numbers += result.numbers
    return numbers


@settings(max_examples=20)
@given(SEEDS, CALLS, st.sampled_from([0.02, 0.06, 0.1]))
def test_any_number_of_frames_of_one_scene_are_one_view(seed, per_call, shake):
    world = World(seed=seed)
    assert set(views_of(world.frames(world.draw(0, 1), 150, shake), per_call)) == {0}


@settings(max_examples=20)
@given(SEEDS, CALLS)
def test_a_light_that_drifts_far_but_slowly_begins_no_view(seed, per_call):
    world = World(seed=seed)
    day, night = np.sqrt(world.draw(0, 2))
    hours = np.linspace(0, 1, 100)[:, None]
    frames = world.frames(((1 - hours) * day + hours * night) ** 2, 100, 0.02)
    assert len(set(views_of(frames[[0, -1]], 1))) == 2
    assert set(views_of(frames, per_call)) == {0}


@settings(max_examples=20)
@given(SEEDS, CALLS)
def test_each_burst_is_one_view_and_a_later_frame_finds_it(seed, per_call):
    world = World(seed=seed)
    objects = world.draw(0, 12)
    frames = [world.frames(feature, 6) for feature in objects] + [world.frames(objects, 12, 0.05)]
    assert views_of(np.vstack(frames), per_call) == [*np.repeat(range(12), 6), *range(12)]


@settings(max_examples=20)
@given(SEEDS, CALLS)
def test_distinct_images_that_look_alike_stay_distinct(seed, per_call):
    drawings = World(seed=seed, noise=0.45).draw(0, 60)
    assert views_of(drawings, per_call) == list(range(60))


def test_a_camera_that_moves_on_begins_new_views():
    world = World()
    corners, steps = np.sqrt(world.draw(0, 6)), np.linspace(0, 1, 20)[:, None]
    path = np.vstack([(1 - steps) * corners[n] + steps * corners[n + 1] for n in range(5)])
    assert len(set(views_of(world.frames(path**2, len(path)), 1))) >= 5


@pytest.mark.parametrize("per_call", [1, 10])
def test_only_equal_rows_merge_in_the_exact_mode(per_call):
    rows = np.array([[0, 1], [0, 1.000001], [-0.0, 1], [0, 2], [0, 1.000001]], "f4")
    assert views_of(rows, per_call, exact=True) == [0, 1, 0, 2, 1]


def test_only_the_latest_views_are_compared():
    features, views = World().draw(0, COMPARED_VIEWS + 1), ClassViews([], 0)
    assert all(views.assign(features).is_new)
    assert views.assign(features[[1, 0]]).numbers == [1, COMPARED_VIEWS + 1]


@settings(max_examples=20)
@given(SEEDS, CALLS)
def test_the_short_cut_for_far_frames_changes_no_view(seed, per_call):
    world = World(seed=seed)
    photos = world.draw(0, 50)
    features = np.vstack([photos, *(world.frames(photo, 3, 0.06) for photo in photos[:10])])
    features = np.random.default_rng(seed).permutation(features)
    with mock.patch("fcil_learning.views.assignment._FEW_VIEWS", -1):
        expected = views_of(features, per_call)
    assert views_of(features, per_call) == expected
