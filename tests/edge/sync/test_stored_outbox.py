"""Entries under full fleets, restored ledgers and copied folders."""

import shutil

import pytest

from device_support import copy_database, images, losing_what_follows, of_kind, places, stored
from fcil_edge import Device, LeftOut, RefusedError
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_proto import limits
from fcil_proto.messages import Check, Claim, Contribute
from support import eventually, ledger_groups, samples


def test_fewer_than_the_floor_are_held_until_there_are_enough(fcil_fleet):
    device = fcil_fleet[0]
    fcil_fleet.teach(1, "cat", "dog")
    fcil_fleet.teach(0, "owl", count=4)
    assert places(device) == (0, 4, 0)
    labels = ["owl", "cat", "dog"]
    assert [device.predict(fcil_fleet.image(label)).label for label in labels] == labels
    fcil_fleet.teach(0, "owl", count=1)
    assert places(device) == (5, 0, 0)
    assert fcil_fleet[2].predict(fcil_fleet.image("owl")).label == "owl"


@pytest.mark.fcil_fleet(1)
def test_a_long_stream_is_shared_in_disjoint_groups(fcil_fleet):
    device = fcil_fleet[0]
    device.learn(iter(fcil_fleet.images("cat", 4500)), "cat")
    device.sync()
    groups = ledger_groups(fcil_fleet.operator)["cat"]
    assert sum(group.images for group in groups) == device.counts.shared > 4400
    assert sum(places(device)) == 4500
    assert min(group.views for group in groups) >= 5


@pytest.mark.fcil_fleet(1, settings={"max_classes": 2, "device_classes": 2})
def test_at_the_class_limit_a_new_class_is_held_and_named_and_the_rest_go_on(sent, fcil_fleet):
    device = fcil_fleet[0]
    fcil_fleet.teach(0, "cat", "dog")
    device.learn(images("cat", 5) + images("owl", 5), ["cat"] * 5 + ["owl"] * 5)
    for synced in device.sync(), fcil_fleet.restart_device(0).sync():
        (item,) = synced.left_out
        assert (synced.shared, synced.held) == (25, 5)
        assert item == LeftOut("owl", "no_room", 5, item.detail)
        assert "max_classes" in item.detail
    assert fcil_fleet[0].predict(fcil_fleet.image("owl")).label == "owl"

    fcil_fleet.operator.remove_class("dog")
    eventually(lambda: samples(fcil_fleet) == {"cat": 15, "owl": 5})
    assert [item.reason for item in fcil_fleet[0].sync().left_out] == ["removed"]
    offers = [i for m in of_kind(sent, Contribute) for i in m.classes if i.name == "owl"]
    assert len(offers) == 3
    assert all(offer == offers[0] for offer in offers)


@pytest.mark.fcil_fleet(1, settings={"max_classes": 2, "device_classes": 2})
def test_a_correction_to_a_class_with_no_room_waits_for_room(fcil_fleet):
    device, wrong = fcil_fleet[0], images("owl", 5)
    fcil_fleet.teach(0, "cat", "dog")
    device.learn(wrong, "cat")
    device.sync()
    device.correct(wrong, "owl")
    assert [(item.name, item.reason) for item in device.sync().left_out] == [("owl", "no_room")]
    assert samples(fcil_fleet) == {"cat": 10, "dog": 10}
    fcil_fleet.operator.remove_class("dog")
    eventually(lambda: samples(fcil_fleet) == {"cat": 10, "owl": 5})


@pytest.mark.fcil_fleet(1)
def test_a_ledger_that_goes_back_under_a_live_link_is_replayed(sent, fcil_fleet, monkeypatch):
    monkeypatch.setattr(limits, "CHECKED_ENTRIES", 2)
    fcil_fleet.teach(0, "cat", "bee")
    earlier = fcil_fleet.folder / "earlier"
    earlier.mkdir()
    copy_database(fcil_fleet.state, earlier)
    fcil_fleet.teach(0, "dog")
    copy_database(earlier, fcil_fleet.state)
    fcil_fleet[0].learn(images("owl", 10), "owl")
    assert fcil_fleet[0].sync().shared == 40
    assert samples(fcil_fleet) == dict.fromkeys(["cat", "bee", "dog", "owl"], 10)
    assert [len(check.ids) for check in of_kind(sent, Check)] == [2, 1]


@pytest.mark.fcil_fleet(1)
def test_a_restore_loses_no_contribution_correction_or_withdrawal(fcil_fleet):
    device = fcil_fleet[0]
    before, after = images("before", 5), images("after", 5)
    fcil_fleet.teach(0, "cat", "gone")
    device.learn(before, "cat")
    device.sync()
    with losing_what_follows(fcil_fleet):
        device.learn(after, "cat")
        fcil_fleet.teach(0, "dog", "also gone")
        device.correct(before + after, ["before"] * 5 + ["after"] * 5)
        device.unlearn_class("gone")
        device.unlearn_class("also gone")
        device.sync()
    assert device.sync().shared == 30
    assert samples(fcil_fleet) == {"cat": 10, "dog": 10, "before": 5, "after": 5}


@pytest.mark.fcil_fleet(1, extractor="tiny")
def test_after_a_restore_from_before_an_upgrade_the_rest_wait_for_it(fcil_fleet, tmp_path):
    fleet, new_file = fcil_fleet, tmp_path / "new.onnx"
    new_file.write_bytes(tiny_extractor(80))
    device = fleet.restart_device(0, extractor=None)

    def teach_many(prefix):
        with fleet.task():
            for number in range(100):
                device.learn(fleet.images(f"{prefix} {number}", 5), f"{prefix} {number}")

    fleet.teach(0, "old")
    with losing_what_follows(fleet):
        fleet.operator.upgrade(new_file, refine=False)
        fleet.sync()
        teach_many("paired")
        assert device.extractor().info.dim == 80
        fleet.teach(0, "only new")
    with pytest.raises(RefusedError, match="upgrade"):
        device.sync()
    device.learn(fleet.images("later"), "later")
    with pytest.raises(RefusedError, match="upgrade"):
        device.sync()
    assert (sum(samples(fleet).values()), "only new" in samples(fleet)) == (520, False)
    assert places(device) == (520, 10, 0)

    fleet.operator.upgrade(new_file, refine=False)
    device.learn(fleet.images("last"), "last")
    eventually(lambda: samples(fleet).get("only new") == 10)


@pytest.fixture
def copies(fcil_fleet, tmp_path):
    """Copies device 0's folder, and opens both."""
    opened = []

    def copy():
        fcil_fleet[0].close()
        shutil.copytree(fcil_fleet.device_state(0), tmp_path / "copy")
        fcil_fleet.restore(0)
        opened.append(Device(tmp_path / "copy", background=False))
        return fcil_fleet.restart_device(0, background=False), opened[0]

    yield copy
    for device in opened:
        device.close()


def test_copies_are_told_apart_and_lose_nothing(fcil_fleet, copies):
    fcil_fleet.teach(0, "cat")
    fcil_fleet.cut(0)
    fcil_fleet.teach(0, "unsent")
    for device, label in zip(copies(), ("dog", "owl"), strict=True):
        device.sync()
        device.learn(fcil_fleet.images(label), label)
        assert device.sync().shared == 30
    assert fcil_fleet.status().devices == 4
    assert samples(fcil_fleet) == {"cat": 10, "unsent": 10, "dog": 10, "owl": 10}


def test_images_that_two_copies_hold_are_shared_by_one(sent, fcil_fleet, copies, tmp_path):
    fcil_fleet.teach(0, "cat", count=4)
    first, second = copies()
    for device in first, second:
        device.learn(fcil_fleet.image("cat"), "cat")
        device.sync()
    assert samples(fcil_fleet) == {"cat": 5}
    assert (places(first), places(second)) == ((5, 0, 0), (0, 1, 4))
    assert (len(of_kind(sent, Claim)), len(of_kind(sent, Contribute))) == (2, 1)
    assert stored(tmp_path / "copy", "SELECT count(*) FROM groups") == [(0,)]

    second.learn(fcil_fleet.images("cat", 4), "cat")
    assert second.sync().shared == 5
    assert samples(fcil_fleet) == {"cat": 10}


def test_a_correction_in_one_copy_does_not_let_an_image_be_shared_twice(fcil_fleet, copies):
    held = images("cat", 4)
    fcil_fleet[0].learn(held, "cat")
    first, second = copies()
    first.learn(fcil_fleet.image("cat"), "cat")
    first.sync()
    second.correct(held, "lynx")
    second.learn(fcil_fleet.image("cat"), "lynx")
    second.sync()
    assert samples(fcil_fleet) == {"cat": 5}


def test_a_replay_keeps_the_groups_that_have_none_of_a_copys_images(sent, fcil_fleet, copies):
    fcil_fleet.teach(0, "cat", count=4)
    first, second = copies()
    first.learn(images("cat", 1) + images("dog", 10), ["cat"] + ["dog"] * 10)
    with losing_what_follows(fcil_fleet):
        assert first.sync().shared == 15
    second.learn(fcil_fleet.image("cat"), "cat")
    second.sync()
    first.sync()
    assert samples(fcil_fleet) == {"cat": 5, "dog": 10}
    assert (places(first), places(second)) == ((10, 0, 5), (5, 0, 0))
    assert (
        len({i.ids for m in of_kind(sent, Contribute) for i in m.classes if i.name == "dog"}) == 1
    )

    first.unlearn_class("dog")
    first.sync()
    assert samples(fcil_fleet) == {"cat": 5}


def test_images_learned_on_the_link_need_no_claim(sent, fcil_fleet):
    fcil_fleet.teach(0, "cat")
    (contribution,) = of_kind(sent, Contribute)
    assert (len(contribution.claims), of_kind(sent, Claim)) == (1, [])
