"""Ageing and blocking, from the operator's command to the devices' predictions."""

import shlex

import numpy as np
import pytest

from fcil_aggregator.cli import main
from fcil_fleet import Fleet
from fcil_fleet.testing.tiny import tiny_extractor
from masked_support import reasons, teach
from support import eventually, let_days_pass, samples

pytestmark = pytest.mark.parametrize("privacy", ["floor", "masked"])
LEVELS = {"low": 100, "middle": 130, "high": 160}


@pytest.fixture
def run(capsys):
    def run(fleet, line):
        main([*shlex.split(line), "--state", str(fleet.state)])
        fleet.sync()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("how", ["--before-task 1", "max_age"])
def test_drift_is_mended_by_leaving_the_old_tasks_out(privacy, how, run):
    rng = np.random.default_rng(0)

    def readings(level, count):
        return rng.normal(level, 5, (count, 4))

    def teach_all(shift):
        with fleet.task():
            for device in fleet.devices:
                for name, level in LEVELS.items():
                    device.learn_features(readings(level + shift, 30), name)

    def worst_recall():
        return min(
            np.mean([p.label == name for p in device.predict_features(readings(level + 30, 100))])
            for device in fleet.devices
            for name, level in LEVELS.items()
        )

    settings = {"max_age": "90d"} if how == "max_age" else {}
    with Fleet(3, features=4, privacy=privacy, settings=settings) as fleet:
        teach_all(0)
        let_days_pass(fleet.operator, 60)
        teach_all(30)
        assert worst_recall() < 0.8
        let_days_pass(fleet.operator, 60)
        if settings:
            fleet.restart_aggregator()  # It looks at once, and otherwise only after many hours.
            eventually(lambda: fleet.status().expired)
            assert "Aged out by max_age: 270 images" in run(fleet, "status")
        else:
            assert "Dropped 270 images" in run(fleet, f"drop {how}")
        assert worst_recall() >= 0.95
        reason = "expired" if settings else "dropped"
        assert reasons(fleet[0]) == {(name, reason): 30 for name in LEVELS}
        assert "Accepted 270 images" in run(fleet, "accept --older-than 90d")
        assert (samples(fleet), reasons(fleet[0])) == (dict.fromkeys(LEVELS, 180), {})


def test_no_device_predicts_a_blocked_class_until_it_is_unblocked(privacy, run):
    with Fleet(4, privacy=privacy) as fleet:
        for name in "cat", "cola":
            teach(fleet, name, count=5)
        assert fleet[3].classes == ["cat", "cola"]
        run(fleet, "class block cola")
        assert "check the spelling" in run(fleet, "class block mine")
        teach(fleet, "cola", count=5)
        fleet[3].learn(fleet.images("cola", 2), "cola")
        fleet[3].set_sharing("mine", "private")
        fleet[3].learn(fleet.images("mine", 2), "mine")
        assert [fleet[0].classes, fleet[3].classes] == [["cat"], ["cat", "mine"]]
        assert reasons(fleet[0]) == {("cola", "blocked"): 10}
        assert fleet[3].progress()["cola"].blocked
        assert "Blocked: cola, with 30 images." in run(fleet, "status")
        run(fleet, "class unblock cola")
        assert (fleet[0].classes, reasons(fleet[0])) == (["cat", "cola"], {})
        assert samples(fleet) == {"cat": 15, "cola": 30}


def test_an_upgrade_ends_once_the_unpaired_tasks_are_dropped(privacy, run, tmp_path):
    (tmp_path / "new.onnx").write_bytes(tiny_extractor(80))
    with Fleet(3, privacy=privacy) as fleet:
        teach(fleet, "cat", count=5)
        teach(fleet, "dog", count=5)
        fleet.upgrade(tmp_path / "new.onnx")
        teach(fleet, "cat", count=5)
        assert "depend on it: cat, dog." in run(fleet, "status")
        assert "with nothing of: dog." in run(fleet, "drop --before-task 2 --dry-run")
        teach(fleet, "dog", count=5)
        assert "nothing of" not in run(fleet, "drop --before-task 2")
        assert (fleet[0].extractor().info.dim, fleet.status().upgrade) == (80, None)
        assert fleet[0].predict(fleet.image("dog")).label == "dog"
