"""A device's folder of format 1 opens whole. The keys in these files belong to no real fleet."""

import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from device_support import images, places, stored
from fcil_edge import ChangeError, Device, Predictor
from fcil_edge.storage import format_1
from fcil_fleet.testing.in_process import InProcessAggregator


@pytest.fixture
def folder(tmp_path):
    """Its device-0 has shared 50 images. It holds 10 owls in an unsent contribution, 6 bees and 2
    eels. Made-up images were then as alike as a burst, so the bees and the eels are a view each."""
    with tarfile.open(Path(__file__).with_name("format-1-sqlite.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def aggregator(folder):
    with closing(InProcessAggregator(folder / "fleet", {"task_quiet": 0.05})) as host:
        yield host


@pytest.fixture
def given(folder):
    """The cats that device-0 has shared, and the eels that it holds."""
    return np.load(folder / "images.npz")


def opened(folder, aggregator=None, **options):
    address = aggregator and aggregator.aggregator.address
    extractor = folder / "extractor.onnx"
    return Device(
        folder / "device-0", extractor=extractor, address=address, background=False, **options
    )


def samples(aggregator):
    return {name: about["samples"] for name, about in aggregator.status().classes.items()}


def test_it_predicts_and_counts_as_before_with_no_link(folder, given):
    with opened(folder) as device:
        assert places(device) == (50, 18, 0)
        assert {"owl", "bee", "eel"} < set(device.classes)
        assert [device.predict(given[label][0]).label for label in ("cat", "eel")] == ["cat", "eel"]
        assert (
            device.learn([*given["cat"], *given["eel"]], ["cat"] * 20 + ["eel"] * 2).duplicates
            == 22
        )
    assert stored(folder / "device-0", "PRAGMA user_version") == [(4,)]


def test_it_goes_on_in_its_fleet_with_every_image_counted_once(folder, aggregator):
    before, devices = samples(aggregator), aggregator.status().devices
    with opened(folder, aggregator) as device:
        device.sync()
        assert places(device) == (60, 8, 0)
        assert device.traffic.messages["check"] == device.traffic.messages["contribute"] == 1
        assert device.progress()["bee"].needed == 4
        # This extractor has no scale, so some made-up images are one view.
        for image in images("bee", 20):
            device.learn([image], "bee")
            if device.progress()["bee"].held_views in (0, 5):
                break
        bees = device.progress()["bee"].images
        assert device.sync().shared == 60 + bees >= 70
    assert samples(aggregator) == before | {"owl": 10, "bee": bees}
    assert aggregator.status().devices == devices


def test_its_shared_images_are_taken_back_only_by_their_class(folder, aggregator, given):
    with opened(folder, aggregator) as device:
        cats = samples(aggregator)["cat"]
        for call in (
            lambda: device.correct(given["cat"], "lynx"),
            lambda: device.unlearn(given["cat"]),
        ):
            with pytest.raises(ChangeError, match="unlearn_class") as raised:
                call()
            assert raised.value.result.changed == 0
        assert device.correct(given["eel"], "snake").changed == 2
        taken = device.unlearn_class("cat").changed
        assert device.learn(given["cat"], "lynx").learned == 20
        device.learn(images("lynx", 5), "lynx")
        device.sync()
    assert taken >= 20
    assert (samples(aggregator).get("cat", 0), samples(aggregator)["lynx"]) == (cats - taken, 5)


def test_a_reader_leaves_it_as_it_is_and_follows_its_migration(folder, given):
    file, extractor = folder / "device-0" / "device.db", folder / "extractor.onnx"
    before = file.read_bytes()
    with Predictor(file.parent, extractor=extractor) as predictor:
        assert predictor.predict(given["eel"][0]).label == "eel"
        assert file.read_bytes() == before
        with opened(folder) as device:
            device.learn(images("new", 1), "new")
        assert "new" in predictor.classes


KILLED_AT_THE_END = f"""
import os, sys
from fcil_edge import Device
import {format_1.__name__} as format_1
move = format_1.move_contents
format_1.move_contents = lambda db: (db.execute("PRAGMA cache_size = 0"), move(db), os._exit(9))
Device(sys.argv[1])
"""


def test_a_kill_during_the_migration_loses_nothing(folder):
    state = folder / "device-0"
    assert subprocess.run([sys.executable, "-c", KILLED_AT_THE_END, state]).returncode == 9
    assert stored(state, "PRAGMA user_version") == [(1,)]
    with opened(folder) as device:
        assert places(device) == (50, 18, 0)


def test_a_damaged_head_does_not_stop_the_migration(folder, aggregator):
    with closing(sqlite3.connect(folder / "device-0" / "device.db")) as db, db:
        db.execute("UPDATE blobs SET data = substr(data, 1, 99) WHERE name = 'head'")
    with opened(folder, aggregator) as device:
        assert device.head is None
        assert device.sync().classes == len(samples(aggregator))
