"""What an app taught stays its own record, whatever its fleet does."""

import numpy as np
import pytest
from msgspec.structs import replace

from device_support import burst, images, losing_what_follows, of_kind, on_disk, places, stored
from fcil_edge import Device, InputError, RefusedError
from fcil_fleet.testing.fleet import Fleet
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_proto.arrays import Array
from fcil_proto.head import transform
from fcil_proto.messages import Contribute, Hello, Translation
from fcil_proto.sockets.link import Link
from support import samples

pytestmark = pytest.mark.fcil_fleet(2)


def move_to_a_new_extractor(fleet, teacher):
    fleet.teach(teacher, "old")  # It depends on the map, so pairing goes on after the move.
    (fleet.folder / "new.onnx").write_bytes(tiny_extractor(80))
    fleet.upgrade(fleet.folder / "new.onnx")
    fleet.teach(teacher, *(f"class {number}" for number in range(100)), count=5)
    assert fleet[teacher].extractor().info.dim == 80


def test_every_frame_of_a_long_private_recording_stays_private(fcil_fleet):
    device, frames = fcil_fleet[0], images("me", 1200)
    device.learn(frames, "me", subject="me", private=True)
    assert device.learn(frames, "me").duplicates == 1200
    assert (device.sync().shared, fcil_fleet.status().classes) == (0, {})


def test_no_merge_of_the_operators_splits_a_subject(fcil_fleet):
    device, names = fcil_fleet[0], [f"name {number}" for number in range(5)]
    fcil_fleet.teach(1, "me", *names, count=5)
    for frame, name in zip(images("me", 5), names, strict=True):
        with losing_what_follows(fcil_fleet):
            fcil_fleet.operator.merge_classes("me", name)
            fcil_fleet.sync()
            device.learn(frame, "me", subject="me")
    for name in names:
        fcil_fleet.operator.merge_classes(name, "me")
    fcil_fleet.sync()
    assert [own.views for own in device.progress().values()] == [1]
    assert device.sync().shared == 0


def test_a_map_of_zeros_changes_no_feature_and_isolates_no_view(sent, fcil_fleet, monkeypatch):
    receive, device = Link.receive, fcil_fleet[0]

    async def zeroed(link):
        message = await receive(link)
        if not isinstance(message, Translation):
            return message
        return replace(
            message,
            matrix=Array.of(0 * message.matrix.values()),
            offset=Array.of(0 * message.offset.values()),
        )

    monkeypatch.setattr(Link, "receive", zeroed)
    cats, first_extractor = images("cat", 5), device.extractor()
    device.learn(cats[:4], "cat")
    device.learn(images("me", 3), "me", private=True)
    move_to_a_new_extractor(fcil_fleet, teacher=1)
    assert device.traffic.messages["translate"] == 1
    sent.clear()
    device.learn(cats[4], "cat")  # With both extractors, so it can join the others.
    device.sync()
    (message,) = of_kind(sent, Contribute)
    expected = transform(first_extractor.embed(cats), "sqrt-l2").mean(axis=0)
    assert message.classes[0].means.values()[0] == pytest.approx(expected, abs=0.01)
    fcil_fleet.operator.roll_back_upgrade()
    fcil_fleet.sync()
    assert device.predict(fcil_fleet.image("me")).label == "me"


def test_a_code_of_another_fleet_is_refused_before_anything_is_sent(sent, fcil_fleet):
    fcil_fleet[0].close()
    with Fleet(0) as other:
        fcil_fleet[1].close()
        sent.clear()
        code = other.operator.invite()
        with Device(fcil_fleet.device_state(0), code, background=False) as device:
            with pytest.raises(RefusedError, match="another fleet"):
                device.sync(10)
            assert of_kind(sent, Hello) == []


def test_a_device_that_sits_rounds_out_sends_only_means(sent, fcil_fleet):
    fcil_fleet.teach(0, "cat", "dog")
    fcil_fleet.restart_device(1, rounds=False)
    sent.clear()
    fcil_fleet.teach(1, "cat")
    (message,) = of_kind(sent, Contribute)
    assert (message.guessed, message.classes[0].guesses) == ((), ())


def test_classes_that_only_this_device_has_outlive_a_change_of_extractor(fcil_fleet):
    device, cats = fcil_fleet[0], images("cat", 5)
    device.learn(cats, "cat")
    device.learn(owls := images("owl", 5), "owl")
    device.sync()
    device.unlearn(cats[0])
    move_to_a_new_extractor(fcil_fleet, teacher=1)
    device.unlearn(owls[0])
    device.sync()
    for label in "cat", "owl":
        named = [best.label for best in device.predict_all(images(label, 20, seed=1))]
        assert named.count(label) >= 18
        assert device.progress()[label].images == 4


def test_a_class_that_waits_for_a_batch_outlives_a_change_of_extractor():
    with Fleet(4, privacy="masked") as fleet:
        fleet.teach(0, "cat", count=5)
        (fleet.folder / "new.onnx").write_bytes(tiny_extractor(80))
        fleet.upgrade(fleet.folder / "new.onnx")
        labels = [f"class {number}" for number in range(60) for _ in range(20)]
        with fleet.task():
            for device in fleet.devices[1:]:
                device.learn([fleet.image(label) for label in labels], labels)
        assert fleet[0].extractor().info.dim == 80
        assert [item.reason for item in fleet[0].sync().left_out] == ["unfilled"]
        named = [best.label for best in fleet[0].predict_all(images("cat", 20))]
        assert named.count("cat") >= 18


@pytest.mark.parametrize("way", ["correct", "rename_class"])
def test_a_removed_class_is_taught_under_its_right_name(fcil_fleet, way):
    device, dogs = fcil_fleet[0], images("dog", 20)
    device.learn(dogs, "dgo")
    fcil_fleet.sync()
    fcil_fleet.operator.remove_class("dgo")
    fcil_fleet.sync()
    assert getattr(device, way)(dogs if way == "correct" else "dgo", "dog").changed == 20
    fcil_fleet.sync()
    assert (samples(fcil_fleet), fcil_fleet[1].classes) == ({"dog": 20}, ["dog"])


def test_a_merge_that_a_restore_has_undone_left_the_devices_labels_alone(fcil_fleet):
    fcil_fleet.teach(0, "wolf", "dog")
    with losing_what_follows(fcil_fleet):
        fcil_fleet.operator.merge_classes("wolf", "dog")
        fcil_fleet.sync()
    fcil_fleet.sync()
    assert fcil_fleet[0].unlearn_class("dog").changed == 10
    fcil_fleet.sync()
    assert samples(fcil_fleet) == {"wolf": 10}


@pytest.mark.parametrize("privacy", ["floor", "masked"])
def test_a_split_undoes_a_merge_with_all_that_was_taught_since(privacy, database_url):
    with Fleet(3, privacy=privacy, settings={"database": database_url}) as fleet:

        def all_teach(*labels):
            with fleet.task():
                for device in range(3):
                    fleet.teach(device, *labels)

        all_teach("pup", "wolf", "dog")
        fleet.operator.merge_classes("pup", "wolf")
        fleet.operator.merge_classes("wolf", "dog")
        all_teach("wolf")
        assert samples(fleet) == {"dog": 120}
        assert list(fleet[0].progress()) == ["dog"]
        assert fleet[0].progress(own_labels=True)["wolf"].fleet_name == "dog"
        fleet.operator.split_class("wolf")
        fleet.sync()
        assert samples(fleet) == {"wolf": 90, "dog": 30}
        fleet.operator.split_class("pup")
        fleet.sync()
        assert samples(fleet) == {"pup": 30, "wolf": 60, "dog": 30}
        assert fleet[1].predict(fleet.image("wolf")).label == "wolf"
        with pytest.raises(InputError, match="No merge of 'dog'"):
            fleet.operator.split_class("dog")


def test_nothing_on_the_disk_gives_an_unlearned_images_feature_or_subject(fcil_fleet):
    device, cats, state = fcil_fleet[0], images("cat", 5), fcil_fleet.device_state(0)
    device.learn(cats[0], "cat", subject="the neighbour's cat")
    device.learn(cats[1:], "cat")
    fcil_fleet.sync()
    rows = transform(device.extractor().embed(cats), "sqrt-l2")
    device.unlearn(cats[0])
    fcil_fleet.sync()
    assert b"neighbour" not in on_disk(state)
    # Any run of floats in the file is tried, beside the mean of the other four.
    values, wanted = np.frombuffer(on_disk(state), np.uint8), rows.mean(axis=0)
    for offset in range(4):
        floats = values[offset:][: (len(values) - offset) // 4 * 4].view("<f4")
        with np.errstate(invalid="ignore"):
            runs = np.lib.stride_tricks.sliding_window_view(floats, len(wanted))
            assert not (np.abs(runs - wanted) < 1e-4).all(axis=1).any()


def test_a_device_keeps_its_name_when_it_is_opened_with_none(fcil_fleet):
    fcil_fleet.restart_device(0, name="").sync()
    fcil_fleet.add_device(name="device-0")
    with pytest.raises(InputError, match="2 devices match"):
        fcil_fleet.operator.revoke("device-0")


@pytest.mark.parametrize("error", [TypeError, KeyError])
def test_a_bug_in_a_transaction_is_not_called_damage(fcil_fleet, error):
    for transaction in fcil_fleet[0]._store.transaction, fcil_fleet.operator.database.write:
        with pytest.raises(error), transaction():
            raise error("a bug")


def test_an_open_class_shares_each_view_once_and_a_subject_does_not_merge_them(fcil_fleet):
    device, mugs = fcil_fleet[0], images("mug", 3)
    device.learn([*mugs, *burst(mugs[0], 4)], "mug", subject="my mug")
    device.learn(images("mug", 1, seed=1), "mug", private=True)
    assert device.sync().shared == 0
    device.set_sharing("mug", "open")
    fcil_fleet.sync()
    assert (device.progress()["mug"].shared_views, places(device)) == (3, (7, 0, 1))
    device.learn(burst(mugs[1], 2, seed=1), "mug")
    assert fcil_fleet.restart_device(0).sync().shared == 7
    assert fcil_fleet[1].predict(fcil_fleet.image("mug")).label == "mug"


def test_a_private_class_keeps_what_was_shared_and_its_name_is_not_sent(sent, fcil_fleet):
    device = fcil_fleet[0]
    fcil_fleet.teach(0, "cat", "dog")
    device.learn(images("cat", 2), "cat")
    result = device.set_sharing("cat", "private")
    assert (result.shared, result.made_private) == (10, 2)
    device.set_sharing("diary", "private")
    device.rename_class("dog", "diary")
    device.set_sharing("cat", "blended")
    device.learn(images("cat", 4, seed=1), "cat")
    fcil_fleet.sync()
    assert (samples(fcil_fleet), places(device)) == ({"cat": 10}, (10, 4, 12))
    assert "diary" not in repr(sent)


def test_additions_outlive_a_restart_and_the_running_counts_stay_true(fcil_fleet):
    first = fcil_fleet[0].learn(images("cup", 9), "cup").addition
    second = fcil_fleet[0].learn(images("can", 3), "cup", more=True).addition
    fcil_fleet[0].learn(images("can", 2, seed=1), "cup", addition=second)
    fcil_fleet.sync()
    device = fcil_fleet.restart_device(0)
    assert [(item.id, item.images) for item in device.additions()] == [(second, 5), (first, 9)]
    assert device.relabel(second, "can").others_withdrawn == 0
    fcil_fleet.sync()
    assert samples(fcil_fleet) == {"cup": 9, "can": 5}
    assert [device.undo(first).changed for _ in range(2)] == [9, 0]
    fcil_fleet.sync()
    assert (samples(fcil_fleet), device.classes) == ({"can": 5}, ["can"])
    assert stored(fcil_fleet.device_state(0), "SELECT DISTINCT class FROM counts") == [("can",)]
