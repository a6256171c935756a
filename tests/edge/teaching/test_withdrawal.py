"""Taking back what was taught."""

import numpy as np
import pytest

from device_support import burst, images, of_kind, on_disk, places
from fcil_edge import Changed, ChangeError, Device
from fcil_edge.teaching.live_classifier import OwnHead
from fcil_proto.head import transform
from fcil_proto.messages import Amend, Contribute
from support import eventually, samples

pytestmark = pytest.mark.fcil_fleet(2)
FIVE = images("owl", 5)


@pytest.fixture
def device(fcil_fleet):
    """It has shared one group, of five owls that it called cats."""
    fcil_fleet.teach(1, "cat", "dog")
    fcil_fleet[0].learn(FIVE, "cat")
    fcil_fleet.sync()
    return fcil_fleet[0]


def taught_here(fleet):
    """The fleet's images, less those of the other device."""
    fleet.sync()
    others = {"cat": 10, "dog": 10}
    own = {name: count - others.get(name, 0) for name, count in samples(fleet).items()}
    return {name: count for name, count in own.items() if count}


def test_held_images_are_corrected_and_unlearned_with_no_fleet(alone, state):
    owls, cats = images("owl", 3), images("cat", 3)
    alone.learn(owls + cats, "cat")
    alone.learn(images("dog", 2), "dog")
    stranger = images("eel", 1)
    assert alone.correct(owls + stranger, "owl") == Changed(changed=3, unknown=1)
    assert alone.correct(owls, "OWL") == Changed(unchanged=3)
    assert alone.predict(images("owl", 1, seed=1)[0]).label == "owl"
    assert alone.unlearn(cats) == Changed(changed=3)
    assert alone.unlearn_class("Dog") == Changed(changed=2)
    assert alone.unlearn_class("never taught") == Changed()
    rows = alone.extractor().embed(cats)
    alone.close()
    assert not any(row.tobytes() in on_disk(state) for row in rows)
    with Device(state) as again:
        assert (again.classes, places(again)) == (["owl"], (0, 3, 0))
        assert again.learn(cats, "lynx").learned == 3


def test_an_unreadable_image_is_named_and_the_rest_are_changed(alone):
    alone.learn(FIVE, "cat")
    with pytest.raises(ChangeError, match=r"gone\.png") as raised:
        alone.correct([*FIVE, "gone.png"], "owl")
    assert (raised.value.result.changed, alone.classes) == (5, ["owl"])


def test_a_group_is_relabelled_if_all_its_images_are_named(sent, fcil_fleet, device):
    sent.clear()
    assert device.correct(FIVE, "owl") == Changed(changed=5)
    assert taught_here(fcil_fleet) == {"owl": 5}
    assert places(device) == (5, 0, 0)
    assert fcil_fleet[1].predict(images("owl", 1, seed=1)[0]).label == "owl"
    assert (len(of_kind(sent, Amend)), of_kind(sent, Contribute)) == (1, [])


def test_a_group_is_withdrawn_whole_if_only_some_are_named(fcil_fleet, device):
    assert device.correct(FIVE[:2], "owl") == Changed(changed=2, others_withdrawn=3)
    assert taught_here(fcil_fleet) == {}
    assert places(device) == (0, 0, 5)
    assert {name: about.images for name, about in device.progress().items()} == {"cat": 3, "owl": 2}
    # Its images enter no other group, even with enough new ones beside them.
    device.learn(images("owl", 5, seed=1), "owl")
    assert taught_here(fcil_fleet) == {"owl": 5}


def test_the_own_head_keeps_exactly_the_others_of_a_withdrawn_group(fcil_fleet, monkeypatch):
    device, frames = fcil_fleet[0], [*burst(FIVE[0], 3), *FIVE[1:]]
    device.learn(frames, "cat")
    device.sync()
    device.unlearn(frames[0])
    device.correct(frames[3], "owl")
    pages, solve = [], OwnHead.solve
    monkeypatch.setattr(OwnHead, "solve", lambda *a: pages.extend(a[2]()) or solve(*a))
    assert set(fcil_fleet.restart_device(0).classes) == {"cat", "owl"}
    rows = transform(fcil_fleet[0].extractor().embed(frames), "sqrt-l2")
    weights = np.array([0, 1 / 3, 1 / 3, 0, 1, 1, 1])
    cat, owl = pages
    assert (cat.name, cat.in_head, cat.views[0]) == ("cat", False, pytest.approx(weights.sum()))
    assert cat.means[0] == pytest.approx(weights @ rows / weights.sum(), abs=1e-5)
    assert owl.means[0] == pytest.approx(rows[3], abs=1e-6)


def test_corrections_one_at_a_time_bring_the_group_back(fcil_fleet, device):
    results = []
    for image in FIVE:
        assert "owl" not in taught_here(fcil_fleet)
        results.append(fcil_fleet.restart_device(0).correct(image, "owl").others_withdrawn)
    assert (results, taught_here(fcil_fleet)) == ([4, 0, 0, 0, 0], {"owl": 5})
    assert places(fcil_fleet[0]) == (5, 0, 0)


@pytest.mark.parametrize("label", ["cat", "owl"])
@pytest.mark.parametrize("how", ["unlearn", "unlearn_class"])
def test_a_withdrawn_group_comes_back_once_all_its_images_are_learned_again(
    sent, fcil_fleet, device, how, label
):
    sent.clear()
    result = device.unlearn(FIVE[0]) if how == "unlearn" else device.unlearn_class("cat")
    assert result.changed + result.others_withdrawn == 5
    assert device.learn(FIVE[:4], label).learned == 4
    assert taught_here(fcil_fleet) == {}
    assert device.learn(FIVE, label).learned == 1
    assert taught_here(fcil_fleet) == {label: 5}
    assert (places(device), of_kind(sent, Contribute)) == ((5, 0, 0), [])
    assert device.learn(FIVE, label).duplicates == 5


def test_a_group_with_a_private_image_does_not_come_back(fcil_fleet, device):
    device.unlearn(FIVE)
    device.learn(FIVE[0], "owl", private=True)
    device.learn(FIVE, "owl")
    assert (taught_here(fcil_fleet), places(device)) == ({}, (0, 0, 5))


@pytest.mark.parametrize("label", ["cat", "owl"])
def test_frames_like_those_of_a_withdrawn_group_are_not_shared(fcil_fleet, device, label):
    device.correct(FIVE[:4], label) if label == "owl" else device.unlearn(FIVE[:4])
    device.learn([burst(image, 1)[0] for image in FIVE[:4]] + images("owl", 1, seed=1), label)
    assert taught_here(fcil_fleet) == {}


@pytest.mark.parametrize("way_back", ["learn", "relabel"])
def test_images_that_came_back_hold_back_only_their_repeats(fcil_fleet, way_back):
    device, cats = fcil_fleet[0], images("cat", 40)
    addition = device.learn(cats, "cat").addition
    device.sync()
    if way_back == "learn":
        device.unlearn(cats)
        device.learn(cats, "cat")
    else:
        device.relabel(addition, "owl")
        device.relabel(addition, "cat")
    # Each is between two images, so many lie close to the edge of a view.
    shares = np.linspace(0.2, 0.5, len(cats))[:, None, None, None]
    blends = (1 - shares) * cats + shares * images("cat", len(cats), seed=1)
    similar = device.learn(list(blends.astype(np.uint8)), "cat").similar
    device.sync()
    assert 0 < similar < len(cats) - 5
    assert places(device) == (2 * len(cats) - similar, 0, similar)


def test_changes_made_offline_hold_here_at_once_and_reach_the_fleet_later(fcil_fleet, device):
    fcil_fleet.teach(0, "eel")
    fcil_fleet.cut(0)
    device.correct(FIVE, "owl")
    assert device.unlearn_class("eel").changed == 10
    device = fcil_fleet.restart_device(0)
    assert device.classes == ["cat", "dog", "owl"]
    assert device.predict(images("owl", 1, seed=1)[0]).label == "owl"
    fcil_fleet.restore(0)
    assert taught_here(fcil_fleet) == {"owl": 5}


def test_a_group_whose_answer_was_lost_is_still_taken_back(fcil_fleet, sent):
    device = fcil_fleet[0]
    fcil_fleet.teach(1, "cat", "dog")
    fcil_fleet.cut(0, silently=True)
    device.learn(FIVE, "cat")
    eventually(lambda: len(of_kind(sent, Contribute)) == 3)
    device.unlearn(FIVE)
    fcil_fleet.cut(0)
    fcil_fleet.restore(0)
    assert taught_here(fcil_fleet) == {}


def test_features_are_corrected_and_unlearned_as_images_are(fcil_fleet):
    device = fcil_fleet[0]
    rows = device.extractor().embed(images("owl", 20))
    device.learn_features(rows, "cat")
    device.sync()
    assert device.correct_features(rows, "owl") == Changed(changed=20)
    assert device.unlearn_features(rows[0]) == Changed(changed=1, others_withdrawn=4)
    device.sync()
    assert samples(fcil_fleet) == {"owl": 15}
