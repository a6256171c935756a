import shlex

import msgspec
import numpy as np
import onnx
import pytest

from fcil_aggregator.cli import main
from fcil_edge import ExtractorError, InputError
from fcil_fleet import Fleet
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_learning.heads import feature_map
from fcil_proto.extractor import Probe, read_info
from support import ledger_groups, samples

OLD = [f"old {n}" for n in range(4)]
NEW = [f"new {n}" for n in range(100)]


@pytest.fixture
def new_file(tmp_path):
    """Of another size, so no feature is known to be the same."""
    (tmp_path / "new.onnx").write_bytes(tiny_extractor(80))
    return tmp_path / "new.onnx"


def dim(device):
    return device.extractor().info.dim


def teach_at_once(fleet, device, labels):
    with fleet.task():
        for label in labels:
            fleet[device].learn(fleet.images(label, 5), label)


def names_all(fleet, device, labels):
    right = [fleet[device].predict(x).label == name for name in labels for x in fleet.images(name)]
    return np.mean(right) > 0.85


def test_a_linear_map_is_recovered_from_group_means():
    rng = np.random.default_rng(0)
    source = (rng.normal(size=(400, 8)) + rng.normal(size=(4, 8))[np.arange(400) % 4]).astype("f4")
    matrix = rng.normal(size=(8, 5)).astype("f4")
    fitted = feature_map.fit(source, source @ matrix + 3, np.full(400, 5, "f4"), np.arange(400) % 4)
    assert fitted.matrix == pytest.approx(matrix, abs=0.01)
    assert fitted.offset == pytest.approx(np.full(5, 3), abs=0.01)
    noise = feature_map.fit(source, rng.normal(size=(400, 5)), np.full(400, 5), np.arange(400) % 4)
    assert (fitted.is_sound(400), noise.is_sound(400), fitted.is_sound(10)) == (True, False, False)


def test_old_classes_cross_a_restart_a_sleeper_and_a_rollback(fcil_fleet, new_file):
    fleet = fcil_fleet
    fleet.teach(0, *OLD, count=20)
    fleet.cut(2)
    fleet.teach(2, "asleep")
    fleet.teach(2, "too few", count=3)
    fleet.upgrade(new_file)

    fleet.teach(1, *NEW[:3])
    assert dim(fleet[0]) == 64
    assert "6 of the 52 paired groups" in fleet.status().upgrade
    fleet.restart_aggregator()
    teach_at_once(fleet, 1, NEW[3:])
    assert (dim(fleet[0]), dim(fleet[2])) == (80, 64)
    assert names_all(fleet, 0, OLD + NEW[:4])
    assert min(group.views for group in ledger_groups(fleet.operator)["new 5"]) >= 5

    fleet.restore(2)
    fleet.sync()
    assert dim(fleet[2]) == 80
    assert "too few" in fleet[2].classes
    fleet.teach(2, "too few", count=2)
    assert (samples(fleet)["asleep"], samples(fleet)["too few"]) == (10, 5)

    assert "refining" in fleet.status().upgrade
    fleet.teach(1, "more", "and more", count=400)
    assert fleet.status().upgrade is None
    fleet.teach(1, "latest", count=20)
    fleet.operator.roll_back_upgrade()
    fleet.sync()
    assert dim(fleet[0]) == 64
    assert names_all(fleet, 0, [*OLD, "asleep", "latest"])


@pytest.mark.parametrize("groups", [1, 2, 5])
def test_a_map_from_very_few_groups_is_rough_but_in_range(groups):
    rng = np.random.default_rng(groups)
    source, target = (rng.random((groups, dim), "f4") for dim in (8, 5))
    for classes in np.zeros(groups, int), np.arange(groups):
        fitted = feature_map.fit(source, target, np.full(groups, 5, "f4"), classes)
        assert np.abs(rng.random((20, 8)) @ fitted.matrix + fitted.offset).max() < 10
        assert not fitted.is_sound(groups)


@pytest.mark.fcil_fleet(2)
def test_a_small_fleet_moves_once_no_class_depends_on_the_map(fcil_fleet, new_file, run, tmp_path):
    fleet, photos = fcil_fleet, {name: fcil_fleet.images(name) for name in OLD}

    def learn_all():
        with fleet.task():
            for name, own in photos.items():
                fleet[0].learn(own, name)

    learn_all()
    fleet.teach(1, "lost")
    fleet.upgrade(new_file)
    assert len(fleet.status().unpaired) == 5
    learn_all()
    (waiting,) = fleet.status().unpaired
    assert (waiting.device_name, waiting.class_name, dim(fleet[0])) == ("device-1", "lost", 64)
    problem, remedy = run("status").splitlines()[-2:]
    assert "depend on it: lost." in problem
    assert problem.endswith("again: device-1.")
    main(shlex.split(remedy.partition(": aggregator ")[2]))
    fleet.sync()
    assert (dim(fleet[1]), fleet.status().upgrade, fleet.status().unpaired) == (80, None, [])
    assert names_all(fleet, 1, OLD)

    (tmp_path / "third.onnx").write_bytes(tiny_extractor(72))
    fleet.upgrade(tmp_path / "third.onnx")
    learn_all()
    assert dim(fleet[1]) == 72
    assert names_all(fleet, 1, OLD)
    assert fleet.operator.forget("device-1").is_whole


def test_a_map_that_would_lose_the_old_classes_is_not_used(new_file, tmp_path):
    (tmp_path / "poor.onnx").write_bytes(tiny_extractor(16))
    with Fleet(1, extractor=tmp_path / "poor.onnx") as fleet:
        fleet.teach(0, *OLD)
        fleet.upgrade(new_file)
        fleet.teach(0, *NEW[:4], count=100)
        assert "too little" in fleet.status().upgrade
        assert dim(fleet[0]) == 16


@pytest.mark.fcil_fleet(1)
def test_a_file_with_too_many_features_is_refused_at_once(fcil_fleet, tmp_path):
    data = tiny_extractor()
    wide = msgspec.structs.replace(
        read_info(data), dim=8193, probe=Probe(bytes(3072), bytes(4 * 8193))
    )
    model = onnx.load_from_string(data)
    onnx.helper.set_model_props(model, {"fcil": msgspec.json.encode(wide).decode()})
    onnx.save(model, tmp_path / "wide.onnx")
    with pytest.raises(ExtractorError, match="8192"):
        fcil_fleet.upgrade(tmp_path / "wide.onnx")
    assert fcil_fleet.status().upgrade is None


def test_an_upgrade_can_be_called_off(fcil_fleet, new_file, tmp_path):
    fcil_fleet.teach(0, "cat")
    fcil_fleet.upgrade(new_file)
    fcil_fleet.teach(0, "dog", count=3)
    (tmp_path / "third.onnx").write_bytes(tiny_extractor(seed=2))
    with pytest.raises(InputError, match="under way"):
        fcil_fleet.upgrade(tmp_path / "third.onnx")
    fcil_fleet.operator.roll_back_upgrade()
    fcil_fleet.sync()
    fcil_fleet.teach(0, "dog", count=2)
    assert (samples(fcil_fleet), dim(fcil_fleet[0])) == ({"cat": 10, "dog": 5}, 64)


@pytest.mark.fcil_fleet(2, extractor=None)
def test_a_fleet_with_no_extractor_takes_one_at_once(fcil_fleet, new_file):
    fcil_fleet.upgrade(new_file)
    fcil_fleet.teach(0, "cat")
    assert (dim(fcil_fleet[1]), fcil_fleet[1].classes) == (80, ["cat"])


@pytest.mark.fcil_fleet(2, method="fclpf", settings={"rounds": 3})
def test_the_papers_method_upgrades_too(fcil_fleet, new_file):
    fcil_fleet.teach(0, *OLD)
    fcil_fleet.upgrade(new_file)
    teach_at_once(fcil_fleet, 1, NEW)
    assert dim(fcil_fleet[0]) == 80, fcil_fleet.status().upgrade
    assert names_all(fcil_fleet, 0, OLD + NEW[:4])
