"""A device through a change of its fleet's extractor."""

import numpy as np
import pytest

from device_support import burst, images, of_kind, places, stored
from fcil_edge import Extractor
from fcil_edge.storage.vectors import Owner
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_proto.head import transform
from fcil_proto.messages import Amend, Contribute
from support import samples

pytestmark = pytest.mark.fcil_fleet(2)
MANY = {f"class {number}": images(f"class {number}", 5) for number in range(100)}
HALF_MADE_PAIRS = f"SELECT count(*) FROM vectors WHERE kind = {Owner.IMAGE:d}"


@pytest.fixture
def new_file(tmp_path):
    (tmp_path / "new.onnx").write_bytes(tiny_extractor(80))
    return tmp_path / "new.onnx"


def teach_many(fleet, device):
    with fleet.task():
        given = [image for own in MANY.values() for image in own]
        return fleet[device].learn(given, [label for label in MANY for _ in range(5)])


def test_known_images_learned_again_pair_their_group_and_count_once(sent, fcil_fleet, new_file):
    cats = images("cat", 5)
    frames = [*burst(cats[0], 2), *cats[1:]]
    fcil_fleet[0].learn(frames, "cat")
    fcil_fleet.sync()
    fcil_fleet.upgrade(new_file)
    sent.clear()
    assert fcil_fleet[0].learn(frames[:5], "cat").duplicates == 5
    device = fcil_fleet.restart_device(0)
    device.sync()
    assert of_kind(sent, Amend) == []
    for _ in range(2):
        assert device.learn(frames, "cat").duplicates == 6
        device.sync()
    ((change,),) = [message.changes for message in of_kind(sent, Amend)]
    rows = transform(Extractor(new_file).embed(frames), "sqrt-l2")
    expected = np.array([0.5, 0.5, 1, 1, 1, 1]) @ rows / 5
    assert change.paired.values() == pytest.approx(expected, abs=0.002)
    assert (of_kind(sent, Contribute), samples(fcil_fleet)) == ([], {"cat": 6})
    assert stored(fcil_fleet.device_state(0), HALF_MADE_PAIRS) == [(0,)]


def test_a_fleet_moves_on_photos_that_it_already_had(fcil_fleet, new_file):
    teach_many(fcil_fleet, 0)
    before = samples(fcil_fleet)
    fcil_fleet.upgrade(new_file)
    assert teach_many(fcil_fleet, 0).learned == 0
    assert [device.extractor().info.dim for device in fcil_fleet.devices] == [80, 80]
    assert samples(fcil_fleet) == before
    assert fcil_fleet[1].predict(images("class 7", 1, seed=1)[0]).label == "class 7"


def test_what_a_sleeper_kept_to_itself_crosses_into_the_new_space(fcil_fleet, new_file):
    sleeper, withdrawn = fcil_fleet[1], images("withdrawn", 5)
    sleeper.learn(withdrawn, "withdrawn")
    sleeper.sync()
    sleeper.unlearn(withdrawn[0])
    sleeper.learn(images("few", 3), "few")
    sleeper.learn(images("me", 3), "me", private=True)
    sleeper.sync()
    fcil_fleet.teach(0, "old")  # It depends on the map, so pairing goes on after the move.
    fcil_fleet.cut(1)
    fcil_fleet.upgrade(new_file)
    teach_many(fcil_fleet, 0)
    fcil_fleet.restore(1)
    fcil_fleet.sync()
    assert sleeper.extractor().info.dim == 80
    for label in "few", "me", "withdrawn":
        assert sleeper.predict(images(label, 1, seed=1)[0]).label == label
    sleeper.learn(images("few", 2, seed=2), "few")  # With both extractors, so they can join.
    sleeper.sync()
    assert (samples(fcil_fleet)["few"], places(sleeper)) == (5, (5, 0, 7))
    assert sleeper.traffic.messages["translate"] == 1


def test_half_made_pairs_are_deleted_when_the_upgrade_is_called_off(fcil_fleet, new_file):
    device, cats = fcil_fleet[0], images("cat", 5)
    device.learn(cats, "cat")
    fcil_fleet.upgrade(new_file)
    device.learn(cats[:2], "cat")
    device.learn(images("dog", 3), "dog")
    assert stored(fcil_fleet.device_state(0), HALF_MADE_PAIRS) == [(2,)]
    fcil_fleet.operator.roll_back_upgrade()
    fcil_fleet.sync()
    fcil_fleet.teach(0, "dog", count=2)
    assert stored(fcil_fleet.device_state(0), HALF_MADE_PAIRS) == [(0,)]
    assert samples(fcil_fleet) == {"cat": 5, "dog": 5}


def test_progress_says_what_to_learn_again_before_and_after_a_move(fcil_fleet, new_file):
    def outdated():
        return {name: own.learn_again for name, own in device.progress().items() if own.learn_again}

    device = fcil_fleet[0]
    photos = {name: images(name, 5) for name in ("cat", "me", "withdrawn")}
    for name, own in photos.items():
        device.learn(own, name, private=name == "me")
    fcil_fleet.sync()
    device.unlearn(photos["withdrawn"].pop())
    assert outdated() == {}
    fcil_fleet.upgrade(new_file)
    assert outdated() == {"cat": 5, "me": 5, "withdrawn": 4}
    device.learn(photos.pop("cat"), "cat")
    fcil_fleet.sync()
    assert (device.extractor().info.dim, outdated()) == (80, {"me": 5, "withdrawn": 4})
    assert device.classes == ["cat", "me", "withdrawn"]
    assert device.traffic.messages["translate"] == 1
    for name, own in photos.items():
        device.learn(own, name, private=name == "me")
        assert device.predict(images(name, 1, seed=1)[0]).label == name
    assert outdated() == {}
