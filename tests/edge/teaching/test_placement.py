"""Frames become views, and floors count views."""

import numpy as np
import pytest

from device_support import burst, images, places, stored
from fcil_edge import Device, Progress
from fcil_edge.storage import additions
from fcil_edge.teaching import placement
from fcil_learning.views.assignment import KEPT_FRAMES
from support import ledger_groups, samples


def test_frames_of_one_scene_are_never_shared_and_are_recognised_here(fcil_fleet):
    fcil_fleet.teach(1, "cat", "dog")
    (scene,) = images("door", 1)
    result = fcil_fleet[0].learn(burst(scene, 50), "door")
    assert (result.learned, result.similar) == (50, 49)
    device = fcil_fleet.restart_device(0)
    assert sum(device.learn(frame, "door").similar for frame in burst(scene, 10, seed=1)) == 10
    device.sync()
    assert device.progress() == {"door": Progress(1, 4, False, 60, shared_views=0, held_views=1)}
    assert device.predict(burst(scene, 1, seed=2)[0]).label == "door"
    assert "door" not in samples(fcil_fleet)


@pytest.mark.fcil_fleet(1)
def test_each_view_weighs_the_same_however_many_frames_it_has(fcil_fleet):
    device, cats = fcil_fleet[0], images("cat", 5)
    device.learn([*burst(cats[0], 60), *cats[1:]], "cat")
    device.sync()
    (group,) = ledger_groups(fcil_fleet.operator)["cat"]
    assert (group.views, group.images) == (5, 64)
    assert device.progress()["cat"] == Progress(5, 0, True, 64, shared_views=5, held_views=0)
    rows = np.sqrt(device.extractor().embed(cats))
    expected = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).mean(axis=0)
    assert device.head.prototypes[0] == pytest.approx(expected, abs=0.01)


@pytest.mark.fcil_fleet(1)
def test_a_later_frame_of_a_shared_view_is_similar_and_is_not_sent(fcil_fleet):
    cats = images("cat", 5)
    fcil_fleet[0].learn(cats, "cat")
    fcil_fleet.sync()
    device = fcil_fleet.restart_device(0)
    assert device.learn([burst(cat, 1)[0] for cat in cats], "cat").similar == 5
    device.sync()
    assert (places(device), samples(fcil_fleet)) == ((5, 0, 5), {"cat": 5})
    assert device.progress()["cat"].views == 5


def test_frames_with_different_labels_never_merge(alone):
    result = alone.learn(burst(images("door", 1)[0], 4), ["open", "shut"] * 2)
    assert result.similar == 2
    assert [about.views for about in alone.progress().values()] == [1, 1]


def test_a_subject_is_one_view_across_calls_restarts_and_corrections(alone, state):
    assert alone.learn(images("mug", 6), "mug", subject="item-17").similar == 5
    alone.close()
    with Device(state) as device:
        assert device.learn(images("mug", 3, seed=1), "mug", subject="item-17").similar == 3
        device.learn(images("mug", 2, seed=2), "mug", subject="item-18")
        assert device.progress()["mug"].views == 2
        device.correct(images("mug", 6), "cup")
        assert {name: about.views for name, about in device.progress().items()} == {
            "cup": 1,
            "mug": 2,
        }


def test_held_images_can_be_given_their_subject_later(alone):
    alone.learn(images("mug", 4), "mug")
    assert alone.learn(images("mug", 4), "mug", subject="item-17").duplicates == 4
    assert (alone.progress()["mug"].views, alone.counts.held) == (1, 4)


def test_subjects_cannot_make_one_scene_reach_the_floor(alone):
    for number, frame in enumerate(burst(images("mug", 1)[0], 5)):
        alone.learn(frame, "mug", subject=f"item-{number}")
    assert alone.progress()["mug"].needed == 4


@pytest.mark.fcil_fleet(1)
def test_a_private_frame_stays_out_of_the_mean_of_the_view_that_it_matches(fcil_fleet):
    device, cats = fcil_fleet[0], images("cat", 5)
    device.learn(burst(cats[0], 7), "cat", private=True)
    device.learn(cats, "cat")
    device.sync()
    assert (places(device), samples(fcil_fleet)) == ((5, 0, 7), {"cat": 5})


@pytest.mark.parametrize("private", [False, True])
def test_a_camera_left_on_one_scene_holds_a_bounded_amount(alone, state, monkeypatch, private):
    monkeypatch.setattr(placement, "TRACED_FRAMES", 100)
    monkeypatch.setattr(additions, "KEPT_ADDITIONS", 2)
    (scene,) = images("door", 1)
    tables = "parts", "vectors", "views", "images"

    def record(seed):
        for part in np.split(np.array(burst(scene, 300, seed)), 10):
            alone.learn(part, "door", private=private)
        return [stored(state, f"SELECT count(*) FROM {table}")[0][0] for table in tables]

    first, second = record(0), record(1)
    assert second[:3] == first[:3]
    assert max(first[:2]) <= 2 * KEPT_FRAMES + 3
    assert second[2:] == [1, 600 if private else 200]
    assert alone.progress()["door"].images == 600
    alone.unlearn(burst(scene, 300) + burst(scene, 300, 1) * private)
    assert (alone.progress(), alone.classes) == ({}, [])


def test_one_subject_is_one_view_however_it_looks(alone):
    alone.learn(images("cat", 4), "cat", subject="Tom")
    assert alone.learn(images("cat", 3, seed=1), "cat", subject="Tom").similar == 3
    alone.learn(images("cat", 2, seed=2), "cat", subject="Kit")
    assert alone.progress()["cat"].views == 2


def test_new_subjects_do_not_make_views_of_one_scene(alone):
    for number, frame in enumerate(burst(images("door", 1)[0], 9)):
        alone.learn(frame, "door", subject=str(number))
    assert alone.progress()["door"].views == 1
