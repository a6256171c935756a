"""`leave`, and then another fleet or the same one."""

import asyncio

import pytest

from device_support import images, of_kind, places
from fcil_edge import (
    AsyncDevice,
    ExtractorError,
    InputError,
    Left,
    Predictor,
    RefusedError,
    SyncError,
    Withdrawal,
)
from fcil_fleet import Fleet
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_proto.messages import Amend, Contribute, Hello, Pool
from masked_support import teach
from support import samples


def join(home, fleet, **options):
    """The first device of `home` joins `fleet`."""
    if fleet.helper and fleet is not home:
        options["helper"] = fleet.helper.store.invite("guest")[0]
    address = home.wires[0].address if fleet is home else None
    device = home.restart_device(0, join=fleet.operator.invite(address), **options)
    device.sync()
    return device


def means_by_id(messages):
    sent = (item for message in of_kind(messages, Contribute) for item in message.classes)
    return {
        own: row for item in sent for own, row in zip(item.ids, item.means.values(), strict=True)
    }


@pytest.mark.fcil_fleet(2)
def test_another_fleet_gets_the_same_groups_and_the_first_counts_none_twice(fcil_fleet, sent):
    home, owls = fcil_fleet, images("owl", 5)
    with home.task():
        for name, own in ("cat", images("cat", 10)), ("owl", owls), ("me", images("me", 5)):
            home[0].learn(own, name)
        home[1].learn(images("dog", 5), "dog")
    home[0].set_sharing("me", "private")
    home.operator.rename_class("cat", "kitten")
    home.sync()
    first = means_by_id(sent)
    secrets = {hello.credential.secret for hello in of_kind(sent, Hello)}
    with Fleet(1) as other, Predictor(home.device_state(0)) as predictor:
        assert "dog" in predictor.classes
        assert asyncio.run(AsyncDevice(home[0]).leave()) == Left(shared=20)
        assert (home[0].has_fleet, places(home[0])) == (False, (0, 0, 20))
        assert home[0].classes == predictor.classes == ["cat", "me", "owl"]
        with pytest.raises(InputError, match="no fleet"):
            home[0].leave()
        sent.clear()
        device = join(home, other)
        assert (samples(other), places(device)) == ({"cat": 10, "owl": 5}, (15, 0, 5))
        assert secrets.isdisjoint(hello.credential.secret for hello in of_kind(sent, Hello))
        assert "me" not in {change.name for a in of_kind(sent, Amend) for change in a.changes}
        for own, mean in means_by_id(sent).items():
            assert mean == pytest.approx(first[own], abs=0.002)
        device.unlearn(owls)
        device.learn(images("eel", 5), "eel")
        assert device.sync().shared == 15
        assert device.leave(withdraw=True) == Left(shared=0, withdrawn=15)
        other.sync()
        assert samples(other) == {}
    join(home, home)
    assert (samples(home), home.status().devices) == ({"kitten": 10, "dog": 5, "eel": 5}, 2)


@pytest.mark.fcil_fleet(1, background=False)
def test_a_fleet_that_cannot_be_reached_holds_a_device_only_if_it_withdraws(fcil_fleet):
    home = fcil_fleet
    home.teach(0, "cat", "dog")
    home.cut(0)
    with pytest.raises(SyncError):
        home[0].leave(withdraw=True, timeout=0.1)
    home.restore(0)
    assert (home[0].sync().shared, samples(home)) == (20, {"cat": 10, "dog": 10})
    home.cut(0)
    home[0].unlearn_class("dog")
    assert home[0].leave(timeout=0.1) == Left(10, 0, (Withdrawal("dog", 10),))
    home.restore(0)
    device = home.restart_device(0, join=home.operator.invite())
    assert device.leave(withdraw=True).withdrawn == 10
    home.operator.close_task()
    assert samples(home) == {}


@pytest.mark.parametrize(
    ("here", "there"), [("floor", "masked"), ("masked", "floor"), ("masked", "masked")]
)
def test_what_was_sent_enters_or_leaves_no_masked_fleet(here, there, sent):
    with Fleet(3, privacy=here, background=False) as home, Fleet(0, privacy=there) as other:
        cats = teach(home, "cat", count=5)[0]
        home[0].learn(images("dog", 5), "dog")
        home[0].leave()
        sent.clear()
        if there == "floor":
            with pytest.raises(RefusedError, match="allow='floor'"):
                join(home, other, allow="fclpf-warm")
        device = join(home, other, allow=["floor", "fclpf-warm"], helper="")
        device.learn(cats, "cat")
        device.sync()
        assert (places(device), set(device.classes)) == ((5, 0, 5), {"cat", "dog"})
        assert sum(len(entry.group_ids) for entry in of_kind(sent, Contribute | Pool)) == 1
        assert of_kind(sent, Amend) == []
        device.leave()
        device = join(home, home, helper="")
        assert (samples(home), places(device)) == ({"cat": 15}, (5, 0, 5))
        device.unlearn_class("cat")
        home.sync()
        assert samples(home).get("cat", 0) <= 10


@pytest.mark.fcil_fleet(1)
def test_a_group_moves_once_it_has_the_new_fleets_extractor(fcil_fleet, tmp_path, sent):
    home, file = fcil_fleet, tmp_path / "new.onnx"
    file.write_bytes(tiny_extractor(80))
    photos = {name: images(name, 5) for name in ("cat", "dog")}
    for name, own in photos.items():
        home[0].learn(own, name)
    home.sync()
    with Fleet(0, extractor=file) as other:
        home[0].leave()
        sent.clear()
        with pytest.raises(ExtractorError, match="another extractor"):
            join(home, other)
        assert of_kind(sent, Contribute | Amend) == []
        home[0].leave()
        join(home, home)
        home.operator.drop(class_name="dog")
        home.upgrade(file)
        home[0].learn(photos["cat"], "cat")
        home.sync()
        home[0].leave()
        device = join(home, other, extractor=None)
        assert (samples(other), device.progress()["dog"].learn_again) == ({"cat": 5}, 5)
        device.learn(photos["dog"], "dog")
        device.sync()
        assert samples(other) == {"cat": 5, "dog": 5}
