"""Masked fleets, as their devices and their operators see them."""

import numpy as np
import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from fcil_aggregator.admin.advice import Advice
from fcil_aggregator.pooling import batches
from fcil_aggregator.store import schema
from fcil_aggregator.store.groups import unpack_means
from fcil_edge import InputError, RefusedError
from fcil_edge.sync.sealing import Sealer
from fcil_fleet import Fleet
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_proto.errors import StateError
from fcil_proto.head import transform
from fcil_proto.messages import MASKED_SUMS, Poll
from masked_support import reasons, teach
from raw_device import RawDevice, contribution, made_up_groups
from support import eventually, ledger_groups

pytestmark = pytest.mark.fcil_fleet(4, privacy="masked")


def problems(fleet):
    return " ".join(problem.text for problem in Advice(fleet.state).problems(fleet.status()))


def test_a_class_too_thin_on_every_device_is_learned_exactly(database_url):
    with Fleet(5, privacy="masked", settings={"database": database_url}) as fleet:
        images = teach(fleet, "cat", range(5), count=2)
        teach(fleet, "dog", count=20)
        (group,) = ledger_groups(fleet.operator)["cat"]
        features = fleet[0].extractor().embed([image for own in images.values() for image in own])
        mean = transform(features, "sqrt-l2").mean(axis=0)
        assert unpack_means([group.mean])[0] == pytest.approx(mean, abs=2**-14)
        assert fleet.add_device().predict(fleet.image("cat")).label == "cat"
        assert fleet.status().views == {"cat": 10, "dog": 60}
        sent = {kind for device in fleet.devices for kind in device.traffic.messages}
        assert "pool" in sent
        assert sent.isdisjoint({"contribute", "update", "train"})


def test_pieces_wait_for_a_batch_and_everyone_is_told(fcil_fleet):
    teach(fcil_fleet, "cat", (0, 1), count=15)
    assert reasons(fcil_fleet[0]) == {("cat", "unfilled"): 15}
    assert fcil_fleet[0].predict(fcil_fleet.image("cat")).label == "cat"
    waiting = fcil_fleet.status().privacy.waiting["cat"]
    assert (waiting.views, waiting.devices, fcil_fleet.status().views) == (30, 2, {})
    assert (waiting.lacks_views, waiting.lacks_devices) == (1, 1)
    teach(fcil_fleet, "cat", [2], count=1)
    assert (reasons(fcil_fleet[0]), fcil_fleet.status().views) == ({}, {"cat": 31})


def test_what_the_aggregator_stores_of_a_piece_is_noise(fcil_fleet):
    teach(fcil_fleet, "cat", [0], count=40)
    with fcil_fleet.operator.database.snapshot() as db:
        words = np.frombuffer(b"".join(db.scalars(sa.select(schema.pieces.c.masked))), "<i4")
    assert len(words) == 8 * 64
    assert np.abs(words / 2**31).mean() == pytest.approx(0.5, abs=0.1)


def test_a_batch_has_each_members_floor(fcil_fleet):
    fcil_fleet.restart_device(3, floor=30)
    teach(fcil_fleet, "cat", range(4))
    assert (fcil_fleet.status().views, reasons(fcil_fleet[3])) == (
        {"cat": 12},
        {("cat", "unfilled"): 4},
    )
    teach(fcil_fleet, "cat", count=12)
    assert reasons(fcil_fleet[3]) == {}
    assert max(group.views for group in ledger_groups(fcil_fleet.operator)["cat"]) >= 30


def test_devices_that_vanish_after_sending_lose_and_delay_nothing(fcil_fleet):
    with fcil_fleet.task():
        for n, device in enumerate(fcil_fleet.devices):
            device.learn(fcil_fleet.images("cat", 3), "cat")
            device.share()
            if n % 2:
                fcil_fleet.cut(n, silently=True)
    assert fcil_fleet[0].head.views.tolist() == [12]


# Taking back


def test_unlearning_withdraws_the_batch_and_learning_again_restores_it(fcil_fleet):
    images = teach(fcil_fleet, "cat")
    changed = fcil_fleet[0].unlearn(images[0][:1])
    assert (changed.others_withdrawn, changed.other_views_withdrawn) == (3, 8)
    fcil_fleet.sync()
    assert (fcil_fleet.status().views, reasons(fcil_fleet[1])) == ({}, {("cat", "withdrawn"): 4})
    assert fcil_fleet[1].predict(fcil_fleet.image("cat")).label == "cat"
    assert fcil_fleet[1].unlearn_class("cat").other_views_withdrawn == 0
    for n in 0, 1:
        fcil_fleet[n].learn(images[n], "cat")
    fcil_fleet.sync()
    assert (fcil_fleet.status().views, reasons(fcil_fleet[2])) == ({"cat": 12}, {})


def test_a_batch_takes_a_new_label_only_when_all_its_pieces_do(fcil_fleet):
    images = teach(fcil_fleet, "cat")
    assert fcil_fleet[0].correct(images[0], "lynx").other_views_withdrawn == 8
    fcil_fleet.sync()
    assert (fcil_fleet.status().views, reasons(fcil_fleet[0])) == ({}, {("lynx", "withdrawn"): 4})
    for n in 1, 2:
        fcil_fleet[n].correct(images[n], "lynx")
    fcil_fleet.sync()
    assert fcil_fleet.status().views == {"lynx": 12}


def test_a_piece_that_still_waits_follows_a_correction(fcil_fleet):
    wrong = fcil_fleet.images("dog", 4)
    with fcil_fleet.task():
        fcil_fleet[0].learn(wrong, "cat")
    assert fcil_fleet[0].correct(wrong, "dog").other_views_withdrawn == 0
    teach(fcil_fleet, "dog", (1, 2))
    assert fcil_fleet.status().views == {"dog": 12}


def test_a_withdrawn_piece_enters_no_batch(fcil_fleet):
    teach(fcil_fleet, "cat", [3])
    fcil_fleet[3].unlearn_class("cat")
    teach(fcil_fleet, "cat")
    assert fcil_fleet.status().views == {"cat": 12}


def test_drop_takes_whole_batches_and_accept_waits_for_every_dropped_piece(database_url):
    with Fleet(4, privacy="masked", settings={"database": database_url}) as fleet:
        teach(fleet, "cat")
        teach(fleet, "dog", (1, 2, 3))
        teach(fleet, "owl", [0])
        found = fleet.operator.drop("device-0")
        assert {(p.class_name, p.reason, p.views, p.other_views) for p in found} == {
            ("cat", "kept", 4, 8),
            ("owl", "waiting", 4, 0),
        }
        assert fleet.operator.drop("device-1", "cat")[0].other_views == 0
        teach(fleet, "owl", (1, 2))
        assert fleet.status().views == {"dog": 12}
        assert reasons(fleet[0]) == {("cat", "dropped"): 4, ("owl", "dropped"): 4}
        assert reasons(fleet[2]) == {("cat", "withdrawn"): 4, ("owl", "unfilled"): 4}
        fleet.operator.accept("device-0")
        fleet.sync()
        assert fleet.status().views == {"dog": 12, "owl": 12}
        assert fleet.operator.accept(class_name="cat")[0].other_views == 8
        fleet.sync()
        assert fleet.status().views == {"cat": 12, "dog": 12, "owl": 12}


def test_forget_deletes_the_batches_for_good(fcil_fleet):
    images = teach(fcil_fleet, "cat")
    teach(fcil_fleet, "dog", (1, 2, 3))
    teach(fcil_fleet, "secret", [0])
    assert fcil_fleet.operator.forget("device-0").other_views == 8
    fcil_fleet[1].unlearn(images[1])
    fcil_fleet[1].learn(images[1], "cat")
    fcil_fleet.sync()
    assert list(ledger_groups(fcil_fleet.operator)) == ["dog"]
    assert reasons(fcil_fleet[2]) == {("cat", "withdrawn"): 4}
    assert b"secret\0" not in (fcil_fleet.state / "aggregator.db").read_bytes()
    assert fcil_fleet.status().privacy.waiting == {}


def test_classes_are_merged_and_removed_whether_they_wait_or_not(fcil_fleet):
    for label in "cat", "puss", "dog":
        teach(fcil_fleet, label)
    teach(fcil_fleet, "puss", (0, 1))
    teach(fcil_fleet, "cat", [2])
    teach(fcil_fleet, "owl", [0])
    fcil_fleet.operator.merge_classes("puss", "cat")
    for label in "dog", "owl":
        fcil_fleet.operator.remove_class(label)
    eventually(lambda: fcil_fleet.sync() or fcil_fleet.status().views == {"cat": 36})
    assert reasons(fcil_fleet[0]) == {("dog", "removed"): 4, ("owl", "removed"): 4}
    with pytest.raises(InputError, match="no class"):
        fcil_fleet.operator.remove_class("ant")


@pytest.mark.fcil_fleet(3, privacy="masked", settings={"max_classes": 1})
def test_a_batch_waits_for_room_for_its_class(fcil_fleet):
    teach(fcil_fleet, "cat")
    teach(fcil_fleet, "dog")
    assert reasons(fcil_fleet[0]) == {("dog", "full"): 4}
    fcil_fleet.operator.remove_class("cat")
    fcil_fleet.sync()
    assert fcil_fleet[0].head.names == ["dog"]


def test_a_dispute_names_a_batch_which_the_operator_can_accept(fcil_fleet):
    for label in "cat", "dog", "owl":
        teach(fcil_fleet, label, range(4), count=24)
    with fcil_fleet.task():
        for n in range(3):
            fcil_fleet[n].learn(fcil_fleet.images("dog", 4), "cat")
    (dispute,) = fcil_fleet.status().disputes
    assert (dispute.device_name, dispute.looks_like) == (dispute.device, "dog")
    assert reasons(fcil_fleet[0]) == {("cat", dispute.reason): 4}
    assert len(fcil_fleet.operator.accept(dispute.device, "cat")) == 3
    fcil_fleet.sync()
    assert (fcil_fleet.status().views["cat"], reasons(fcil_fleet[0])) == (108, {})


# Faults


def test_a_sync_ends_while_the_helper_is_down_and_the_head_follows_later(fcil_fleet):
    fcil_fleet.stop_helper()
    teach(fcil_fleet, "cat")
    assert reasons(fcil_fleet[0]) == {("cat", "helper"): 4}
    assert "The helper cannot be reached, so 12 views wait" in problems(fcil_fleet)
    assert fcil_fleet.status().privacy.helper.state == "unreachable"
    fcil_fleet.restart_aggregator()
    fcil_fleet.restart_helper()
    eventually(lambda: fcil_fleet[3].classes == ["cat"])
    assert fcil_fleet[0].sync().left_out == ()
    eventually(lambda: fcil_fleet.status().privacy.helper.state == "ok")


@pytest.mark.logs_errors
def test_an_answer_that_was_never_stored_is_asked_for_again(fcil_fleet, monkeypatch):
    record = batches.record

    def fail_once(*_):
        monkeypatch.setattr(batches, "record", record)
        raise StateError("The disk is full.")

    monkeypatch.setattr(batches, "record", fail_once)
    teach(fcil_fleet, "cat", count=8)
    assert (batches.record, fcil_fleet.status().views) == (record, {"cat": 24})


def test_garbage_spoils_only_its_batches(fcil_fleet, monkeypatch):
    teach(fcil_fleet, "cat")
    honest = Sealer.piece

    def garbled(*arguments):
        piece = honest(*arguments)
        return replace(piece, masked=np.random.default_rng(0).bytes(len(piece.masked)))

    with fcil_fleet.task():
        with monkeypatch.context() as patch:
            patch.setattr(Sealer, "piece", garbled)
            fcil_fleet[3].learn(fcil_fleet.images("cat", 4), "cat")
            fcil_fleet[3].share()
        for n in range(3):
            fcil_fleet[n].learn(fcil_fleet.images("cat", 10 if n else 4), "cat")
    assert fcil_fleet.status().views == {"cat": 26}
    assert reasons(fcil_fleet[3]) == {("cat", "impossible"): 4}
    assert "impossible mean" in problems(fcil_fleet)
    assert "device-3" in problems(fcil_fleet)


def test_a_revoked_code_costs_only_its_own_pieces_until_there_is_a_new_one(fcil_fleet):
    fcil_fleet.helper.store.revoke("device-0")
    teach(fcil_fleet, "cat", range(4))
    assert (fcil_fleet.status().views, reasons(fcil_fleet[0])) == (
        {"cat": 12},
        {("cat", "refused"): 4},
    )
    assert "The helper refuses device device-0" in problems(fcil_fleet)
    fcil_fleet.restart_device(0, helper=fcil_fleet.helper.store.invite()[0])
    teach(fcil_fleet, "cat", (1, 2))
    assert fcil_fleet.status().views == {"cat": 24}


# Nothing falls back


def test_a_device_with_no_helper_code_listens_and_shares_nothing(fcil_fleet):
    device = fcil_fleet.add_device(helper=None)
    teach(fcil_fleet, "cat")
    assert device.classes == ["cat"]
    device.learn(fcil_fleet.images("dog", 20), "dog")
    with pytest.raises(RefusedError, match="no helper code"):
        device.sync()
    assert device.traffic.messages.keys().isdisjoint({"contribute", "pool", "claim"})
    device = fcil_fleet.restart_device(4, helper=fcil_fleet.helper.store.invite()[0])
    assert device.sync().shared == 20


def test_the_code_of_another_helper_is_found_out_before_anything_is_sent(fcil_fleet):
    with Fleet(0, privacy="masked") as other:
        (code,) = other.helper.store.invite()
    device = fcil_fleet.add_device(helper=code)
    device.learn(fcil_fleet.images("dog"), "dog")
    with pytest.raises(RefusedError, match="another helper"):
        device.sync()
    fcil_fleet.cut(4)
    teach(fcil_fleet, "cat")
    with pytest.raises(InputError, match="sent pieces to another helper"):
        fcil_fleet.restart_device(0, helper=code)


def test_the_aggregator_takes_no_client_that_cannot_mask_and_no_plain_mean(fcil_fleet):
    raw = RawDevice(fcil_fleet.operator.invite())
    assert raw.ask_once(lambda _: raw.hello, greet=False).code == "masked"
    raw.hello = replace(raw.hello, features=(MASKED_SUMS,))
    assert (
        raw.ask_once(lambda _: contribution(raw.space, made_up_groups("cat"))).code == "malformed"
    )
    assert not hasattr(raw.ask_once(lambda _: Poll()), "code")


# Other kinds of fleet


@pytest.mark.parametrize("epsilon", [None, 8])
def test_plain_vectors_of_any_size_are_summed(tmp_path, epsilon):
    rng = np.random.default_rng(0)
    scales, centres = 10.0 ** np.linspace(-3, 5, 9), 3 * rng.normal(size=(3, 9))

    def rows(label, count):
        return (centres[label] + rng.normal(size=(count, 9))) * scales

    np.save(tmp_path / "public.npy", 3 * rng.normal(size=(200, 9)) * scales)
    options = {"epsilon": epsilon, "public": epsilon and tmp_path / "public.npy"}
    with Fleet(3, features=9, privacy="masked", **options) as fleet:
        with fleet.task():
            for device in fleet.devices:
                for label in range(3):
                    device.learn_features(rows(label, 30), str(label))
        listener = fleet.add_device()
        for label in range(3):
            found = [item.label for item in listener.predict_features(rows(label, 20))]
            assert found.count(str(label)) >= 18


def test_an_upgrade_pairs_new_pieces_and_never_old_ones(fcil_fleet, tmp_path):
    old = teach(fcil_fleet, "cat", count=20)
    (tmp_path / "wide.onnx").write_bytes(tiny_extractor(80))
    before = fcil_fleet.status().space
    fcil_fleet.upgrade(tmp_path / "wide.onnx")
    assert fcil_fleet[0].learn(old[0], "cat").duplicates == 20
    with fcil_fleet.task():
        for n in range(12):
            teach(fcil_fleet, f"class {n}", count=40)
    assert fcil_fleet.status().space != before
    assert all(len(group.means) == 1 for group in ledger_groups(fcil_fleet.operator)["cat"])
    assert fcil_fleet[3].predict(fcil_fleet.image("cat")).label == "cat"


@pytest.mark.fcil_fleet(4, epsilon=3)
def test_with_an_epsilon_a_class_is_one_noisy_sum_that_is_worth_its_noise(fcil_fleet, tmp_path):
    teach(fcil_fleet, "owl", count=3)
    assert reasons(fcil_fleet[0]) == {("owl", "unfilled"): 3}
    for label in "cat", "dog":
        teach(fcil_fleet, label, count=40)
    assert [len(own) for own in ledger_groups(fcil_fleet.operator).values()] == [1, 1]
    for label in "cat", "dog":
        found = list(fcil_fleet[3].predict_all(fcil_fleet.images(label, 20)))
        assert sum(item.label == label and not item.unknown for item in found) >= 18
    assert "whitening" not in fcil_fleet[3].traffic.messages
    assert fcil_fleet[0].traffic.messages["whitening"] == 1
    privacy = fcil_fleet.status().privacy
    assert (privacy.mode, privacy.epsilon, privacy.delta) == ("masked", 3, 1e-5)
    (tmp_path / "wide.onnx").write_bytes(tiny_extractor(80))
    with pytest.raises(InputError, match="each image enters one sum"):
        fcil_fleet.operator.upgrade(tmp_path / "wide.onnx")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"privacy": "masked", "method": "fclpf"}, "runs no rounds"),
        ({"privacy": "floor", "epsilon": 3}, "needs masked"),
        ({"privacy": "secret"}, '"floor" or "masked"'),
        ({"epsilon": 0}, "epsilon"),
        ({"epsilon": 3, "features": 8}, "--public"),
        ({"epsilon": 3, "public": "nowhere.npy"}, "a folder of images"),
        ({"settings": {"epsilon": 3.0, "public": "."}}, "needs --helper"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Fleet(0, **options)
