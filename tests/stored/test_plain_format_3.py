"""Plain fleets of format 3 go on. The keys in these files belong to no real fleet."""

import os
import subprocess
import sys
import tarfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from device_support import images, places
from fcil_aggregator.admin import backup
from fcil_edge import Device
from fcil_fleet.testing.fleet import Fleet
from fcil_fleet.testing.in_process import InProcessAggregator
from support import samples

RELEASE = "bff2e76"


@pytest.fixture
def stored_fleets(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-3-plain.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@contextmanager
def opened(folder, source="fleet"):
    state = folder / source
    if state.is_file():
        backup.restore(state, state := folder / "restored")
    with closing(InProcessAggregator(state, {"task_quiet": 0.05, "task_spacing": 0.05})) as host:
        options = {"extractor": sorted(folder.glob("*.onnx")), "address": host.aggregator.address}
        with Device(folder / "device-0", background=False, **options) as device:
            yield host, device


@pytest.mark.parametrize("source", ["fleet", "fleet.backup"])
def test_every_image_counts_once_and_nothing_private_is_shared(stored_fleets, source):
    """The operator has renamed wolves and dropped rats. The device has unlearned one of five bees,
    and holds three eels and a subject. Its ants came after the backup. With no link, it has learned
    owls and corrected its dogs. Another device has taught dogs and foxes."""
    with opened(stored_fleets / "plain", source) as (host, device):
        assert sum(places(device)) == 59
        assert device.sync().shared == 40
        others = {"cat": 10, "pup": 5, "dog": 10, "hound": 5, "fox": 10, "ant": 5, "owl": 10}
        assert samples(host) == others
        assert set(device.classes) == {*others, "bee", "eel", "me", "diary"}
        device.set_sharing("diary", "open")
        assert device.learn(images("diary", 6), "diary").duplicates == 6
        device.learn(images("bee", 5), "bee")
        device.learn(images("eel", 4, seed=1), "eel")
        device.learn(images("me", 6, seed=1), "me", subject="me")
        assert device.correct(images("cat", 10), "lynx").changed == 10
        assert device.unlearn_class("hound").changed == 5
        device.sync()
        del others["cat"], others["hound"]
        assert samples(host) == others | {"bee": 5, "eel": 7, "lynx": 10}


def test_a_fleet_that_has_changed_its_extractor_goes_on(stored_fleets):
    """The device shared cats, and kept eels and a private diary, under the first extractor."""
    with opened(stored_fleets / "moved") as (host, device):
        before = samples(host)
        device.sync()
        assert (places(device), device.extractor().info.dim) == ((5, 4, 6), 24)
        own = ["cat", "eel", "diary"]
        for label in own:
            named = [best.label for best in device.predict_all(images(label, 9), classes=own)]
            assert named.count(label) >= 5
        assert device.correct(images("cat", 5), "lynx").changed == 5
        device.sync()
        assert samples(host) == {("lynx" if k == "cat" else k): n for k, n in before.items()}


@pytest.mark.parametrize("name", ["removed-1", "removed-3"])
def test_a_class_that_was_removed_in_format_1_stays_removed(stored_fleets, name):
    """Rats were removed. The second sample is the first after a sync in format 3."""
    with opened(stored_fleets / name) as (host, device):
        assert [(item.name, item.reason) for item in device.sync().left_out] == [("rat", "removed")]
        assert sorted(device.classes) == sorted(samples(host)) == ["cat", "dog"]


RELEASED_APP = """
import sys
import numpy as np
import fcil_edge
from fcil_fleet.testing.tiny import tiny_images

source, state, code, helper = sys.argv[1:]
assert fcil_edge.__file__.startswith(source)
cats, dogs, owls = (tiny_images(own, 10, np.random.default_rng(1)) for own in ("cat", "dog", "owl"))
with fcil_edge.Device(state, code, helper=helper) as device:
    device.learn(cats + dogs + owls, ["cat"] * 10 + ["wolf"] * 10 + ["owl"] * 10)
    device.sync()
    device.correct(dogs, "dog")
    device.unlearn_class("owl")
    assert device.sync().shared == 20
    assert device.predict(tiny_images("fox", 1, np.random.default_rng(1))[0]).label == "fox"
"""


@pytest.mark.parametrize("privacy", ["floor", "masked"])
def test_a_device_of_the_last_release_works_with_this_aggregator(privacy, tmp_path):
    command = ["git", "archive", "-o", tmp_path / "release.tar", RELEASE]
    if subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True).returncode:
        pytest.skip("it needs the repository's history")
    with tarfile.open(tmp_path / "release.tar") as archive:
        archive.extractall(tmp_path / "release", filter="data")
    packages = os.pathsep.join(str(path.parent) for path in tmp_path.glob("release/*/fcil_*"))
    with Fleet(3, privacy=privacy) as fleet:
        with fleet.task():
            for device in range(3):
                fleet.teach(device, "fox")
        helper = fleet.helper.store.invite("released")[0] if fleet.helper else ""
        arguments = tmp_path / "release", tmp_path / "device", fleet.operator.invite(), helper
        environment = os.environ | {"PYTHONPATH": packages}
        subprocess.run(
            [sys.executable, "-c", RELEASED_APP, *arguments], env=environment, check=True
        )
        with fleet.task():
            for device in range(3):
                fleet.teach(device, "cat", "dog")
        assert samples(fleet) == {"fox": 30, "cat": 40, "dog": 40}
