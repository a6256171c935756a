"""What real devices put into masked sums, and the terms that they and the helper hold to."""

import shlex

import numpy as np
import onnx
import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from fcil_aggregator.cli import main
from fcil_aggregator.helper.noise import SENSITIVITY
from fcil_aggregator.store import schema, snapshot
from fcil_edge import Device, Extractor, InputError, RefusedError
from fcil_fleet import Fleet
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_proto.masking.codes import DeviceCode
from fcil_proto.masking.pieces import read_label
from fcil_proto.masking.seals import mask_of, open_seal
from fcil_proto.messages import Seal
from masked_support import reasons, teach
from support import eventually


def sent_pieces(fleet, device):
    """The label and the sum of each of a device's waiting pieces, as both servers can see."""
    pieces, devices = schema.pieces.c, schema.devices.c
    query = sa.select(pieces.label, pieces.box, pieces.masked).order_by(pieces.seq)
    query = query.where(pieces.device == devices.id, devices.name == f"device-{device}")
    with fleet.operator.database.snapshot() as db:
        rows = db.execute(query).all()
    found = []
    for packed, box, masked in rows:
        label, opened = read_label(packed), open_seal(Seal(packed, box), fleet.helper.store.key)
        found.append((label, label.layout.read(masked) - mask_of(opened.seed, label.layout)))
    return found


def distance(fleet):
    """Between all that the first two devices have sent."""
    first, second = (np.array([total for _, total in sent_pieces(fleet, n)]) for n in (0, 1))
    return np.linalg.norm(first.astype(float) - second)


@pytest.fixture
def single_view_pieces(monkeypatch):
    """The aggregator asks for the smallest pieces."""
    honest = snapshot._masked

    def masked(*given):
        plan = honest(*given)
        return replace(plan, masking=replace(plan.masking, piece_views=1))

    monkeypatch.setattr(snapshot, "_masked", masked)


@pytest.mark.usefixtures("single_view_pieces")
def test_devices_with_neighbouring_data_differ_by_at_most_the_sensitivity(tmp_path):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "public.npy", public := rng.normal(size=(200, 9)).astype("f4"))
    rows = rng.normal(size=(1200, 9))
    with Fleet(2, features=9, epsilon=1, public=tmp_path / "public.npy") as fleet:
        with fleet.task():
            # The public images' mean is whitened to nothing.
            for n, row in enumerate([np.full(9, 1e5), np.unique(public, axis=0).mean(axis=0)]):
                fleet[n].learn_features(np.vstack([rows[:100], row, rows[100:]]), "a")
        assert 0.99 * SENSITIVITY < distance(fleet) <= SENSITIVITY


def mixing_extractor():
    """It calls itself batchable, and gives each image the greatest features of its batch."""
    model = onnx.load_from_string(tiny_extractor())
    output, make = model.graph.output[0].name, onnx.helper.make_node
    model.graph.node[-1].output[0] = "own"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([0]), "batch axis"))
    model.graph.node.append(make("ReduceSum", ["own", "batch axis"], ["all"]))
    model.graph.node.append(make("Max", ["own", "all"], [output]))
    return model.SerializeToString()


def test_a_fetched_extractor_cannot_mix_one_image_into_the_others(tmp_path):
    (tmp_path / "mixing.onnx").write_bytes(mixing_extractor())
    with Fleet(0, extractor=tmp_path / "mixing.onnx", privacy="masked") as fleet:
        images, honest = fleet.images("cat", 8), Extractor(tiny_extractor())
        assert not np.allclose(Extractor(mixing_extractor()).embed(images), honest.embed(images))
        fetched = fleet.add_device(extractor=None).extractor()
        assert fetched.embed(images) == pytest.approx(honest.embed(images), abs=1e-4)


@pytest.mark.fcil_fleet(1, epsilon=3)
def test_with_an_epsilon_a_subject_enters_one_sum_under_any_labels(fcil_fleet):
    for labels in ["cat", "dog"], ["owl"]:
        with fcil_fleet.task():
            for label in labels:
                fcil_fleet[0].learn(fcil_fleet.images(label, 3), label, subject="Rex")
    teach(fcil_fleet, "dog", [0], count=2)
    assert [(label.name, label.views) for label, _ in sent_pieces(fcil_fleet, 0)] == [
        ("cat", 1),
        ("dog", 2),
    ]
    assert (fcil_fleet[0].counts.local, fcil_fleet[0].epsilon) == (6, 3)


@pytest.mark.usefixtures("single_view_pieces")
def test_pieces_keep_to_the_floor_where_the_device_has_the_views():
    with Fleet(1, privacy="masked", floor=50) as fleet:
        teach(fleet, "cat", [0], count=120)
        teach(fleet, "dog", [0], count=7)
        assert [label.views for label, _ in sent_pieces(fleet, 0)] == [60, 60, 7]
        assert fleet[0].epsilon is None


def test_vectors_too_small_for_a_piece_are_refused_and_right_once_scaled():
    rng = np.random.default_rng(0)
    rows = {
        label: (centre + rng.normal(size=(30, 4))) * 1e-11 for label, centre in ((0, 0), (1, 9))
    }
    with Fleet(3, features=4, privacy="masked") as fleet:
        for given in rows[0], rows[0][:1], rows[0] * [1e11, 1e11, 1e11, 1]:
            with pytest.raises(InputError, match="too small for masked sums"):
                fleet[0].learn_features(given, "0")
        with fleet.task():
            for n, device in enumerate(fleet.devices):
                for label, own in rows.items():
                    device.learn_features(own[n::3] * 1e11, str(label))
        listener = fleet.add_device()
        for label, own in rows.items():
            assert {item.label for item in listener.predict_features(own * 1e11)} == {str(label)}


def test_vectors_too_small_are_refused_when_their_device_becomes_masked(tmp_path):
    rows = np.random.default_rng(0).normal(size=(30, 4)) * 1e-11
    with Fleet(1, features=4, privacy="masked") as fleet:
        alone = {"state": tmp_path, "space": "vectors"}
        masked = alone | {"join": fleet.operator.invite(), "helper": fleet.helper.store.invite()[0]}
        with Device(**alone) as device:
            device.learn_features(rows, "idle")
        with pytest.raises(InputError, match=r"too small for masked sums.*unlearn_class"):
            Device(**masked)
        with Device(**alone) as device:
            device.unlearn_class("idle")
        with Device(**masked) as device:
            device.learn_features(rows * 1e11, "idle")
            assert [item.images for item in device.sync().left_out] == [30]


def test_with_an_epsilon_tiny_vectors_are_right(tmp_path):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "public.npy", 5e-11 * rng.normal(size=(200, 4)))
    rows = {str(centre): (centre + rng.normal(size=(90, 4))) * 1e-11 for centre in (-5, 5)}
    with Fleet(3, features=4, epsilon=8, public=tmp_path / "public.npy") as fleet:
        with fleet.task():
            for n, device in enumerate(fleet.devices):
                for label, own in rows.items():
                    device.learn_features(own[n::3], label)
        listener = fleet.add_device()
        for label, own in rows.items():
            assert {item.label for item in listener.predict_features(own)} == {label}


# The helper's terms


@pytest.mark.fcil_fleet(3, privacy="masked")
def test_another_extractor_waits_for_the_helpers_operator(fcil_fleet, tmp_path, capsys):
    teach(fcil_fleet, "dog")
    fcil_fleet.helper.approves_all = False
    fcil_fleet.restart_helper()
    (tmp_path / "wide.onnx").write_bytes(tiny_extractor(80))
    fcil_fleet.upgrade(tmp_path / "wide.onnx")
    teach(fcil_fleet, "cat")
    assert reasons(fcil_fleet[0]) == {("cat", "helper"): 4}
    assert fcil_fleet.status().privacy.helper.state == "unapproved"
    main(["helper", "terms", "--state", str(fcil_fleet.helper.state)])
    main(shlex.split(capsys.readouterr().out.splitlines()[-1])[1:])
    fcil_fleet.sync()
    eventually(lambda: fcil_fleet.status().views == {"cat": 12, "dog": 12})


@pytest.mark.fcil_fleet(0, privacy="masked")
def test_a_device_holds_the_fleet_to_the_terms_in_its_helper_code(fcil_fleet):
    eventually(lambda: fcil_fleet.status().privacy.helper.state == "ok")
    code = DeviceCode.parse(*fcil_fleet.helper.store.invite())
    assert (len(code.fleet), code.spaces) == (8, (fcil_fleet.status().space,))
    for terms, problem in ({"fleet": bytes(8)}, "fleet"), ({"spaces": ("x",)}, "extractor"):
        device = fcil_fleet.add_device(helper=replace(code, **terms).text())
        device.learn(fcil_fleet.images("cat"), "cat")
        with pytest.raises(RefusedError, match=f"for another {problem}"):
            device.sync()
        (new,) = fcil_fleet.helper.store.invite()
        assert fcil_fleet.restart_device(len(fcil_fleet) - 1, helper=new).share().shared == 10
    with pytest.raises(RefusedError, match="no noise"):
        fcil_fleet.add_device(helper=replace(code, epsilon=1.0).text())


@pytest.mark.fcil_fleet(0, privacy="masked")
def test_the_helper_serves_one_fleet(fcil_fleet):
    eventually(lambda: fcil_fleet.status().privacy.helper.state == "ok")
    fcil_fleet.helper.approves_all = False
    fcil_fleet.restart_helper()
    with Fleet(0, settings=fcil_fleet.helper.settings()) as other:
        eventually(lambda: other.status().privacy.helper.state == "unapproved")
