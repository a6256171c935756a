"""What each release stored still opens, whole. The keys in these files belong to no real fleet."""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from fcil_aggregator.admin import backup
from fcil_aggregator.helper.store import HelperStore
from fcil_edge import Device
from fcil_fleet.testing.in_process import InProcessAggregator, InProcessHelper
from fcil_fleet.testing.tiny import tiny_images
from support import samples


def test_a_fleet_of_format_1_goes_on(tmp_path):
    """Its device has shared cats and dogs, and holds ten near-identical owls and two eels."""
    archive = Path(__file__).with_name("format-1.tar.gz")
    with tarfile.open(archive) as opened:
        for name, folder in (
            ("aggregator.db", "fleet"),
            ("device.db", "device"),
            ("extractor.onnx", "."),
        ):
            opened.extract(name, tmp_path / folder, filter="data")
    with closing(InProcessAggregator(tmp_path / "fleet", {})) as host:
        options = {"extractor": tmp_path / "extractor.onnx", "address": host.aggregator.address}
        with Device(tmp_path / "device", **options) as device:
            synced = device.sync()
            assert (synced.shared, synced.held, host.status().devices) == (40, 12, 1)
            for label in "cat", "dog", "owl", "eel":
                assert (
                    device.predict(tiny_images(label, 1, np.random.default_rng(9))[0]).label
                    == label
                )


@pytest.mark.parametrize("source", ["fleet", "fleet.backup"])
def test_a_fleet_of_format_2_goes_on(source, tmp_path):
    """Dogs are renamed and rats dropped. The device's ants came after the backup. It has ten owls
    to send, two eels that it holds, and six private images."""
    with tarfile.open(Path(__file__).with_name("format-2.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    state = tmp_path / source
    if state.is_file():
        backup.restore(state, state := tmp_path / "restored")
    with closing(InProcessAggregator(state, {"task_quiet": 0.05})) as host:
        options = {"extractor": tmp_path / "extractor.onnx", "address": host.aggregator.address}
        with Device(tmp_path / "device-0", **options) as device:
            assert device.correct(np.load(tmp_path / "images.npz")["cat"], "lynx").changed == 20
            assert device.sync().held == 2
            assert {"eel", "secret", "hound"} < set(device.classes)
        assert samples(host) == {"cat": 10, "lynx": 20, "hound": 20, "ant": 10, "owl": 10}


@pytest.mark.parametrize("source", ["fleet", "fleet.backup"])
def test_a_masked_fleet_of_format_3_goes_on(source, tmp_path):
    """Its ε is 20. Three devices have a batch of cats and, after the backup, one of dogs. Two have
    sent a piece of owls, and the third has not yet."""
    with tarfile.open(Path(__file__).with_name("format-3.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    state = tmp_path / source
    if state.is_file():
        backup.restore(state, state := tmp_path / "restored")
    with closing(sqlite3.connect(tmp_path / "helper" / "helper.db")) as db:
        secrets = db.execute("SELECT noise FROM batches UNION SELECT hash FROM pieces").fetchall()
    with closing(HelperStore(tmp_path / "helper")):
        stored = b"".join(file.read_bytes() for file in (tmp_path / "helper").glob("helper.db*"))
    assert [secret in stored for (secret,) in secrets] == [False] * 8
    with (
        closing(InProcessHelper(tmp_path / "helper")) as helper,
        closing(InProcessAggregator(state, {"task_quiet": 0.05} | helper.settings())) as host,
    ):
        options = {"extractor": tmp_path / "extractor.onnx", "address": host.aggregator.address}
        for number in 2, 1, 0:
            with Device(tmp_path / f"device-{number}", **options) as device:
                device.sync()
        assert samples(host) == {"cat": 60, "dog": 60, "owl": 60}
        assert helper.store.terms()[0].epsilon == 20
        with Device(tmp_path / "device-0", **options) as device:
            assert device.unlearn_class("cat").other_views_withdrawn == 40
