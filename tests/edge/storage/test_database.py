"""A state folder: its owner, its permissions, its disk and its damage."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from device_support import images
from fcil_edge import Device, NoClassesError, StateError
from fcil_edge.storage.database import DeviceDatabase, throwaway_state
from fcil_fleet import Fleet
from fcil_fleet.testing.tiny import tiny_extractor
from support import samples

NOBODY = 65534
as_root = pytest.mark.skipif(getattr(os, "getuid", int)() != 0, reason="needs to change its user")


def test_a_state_folder_has_one_owner_and_is_private(alone, state):
    with pytest.raises(StateError, match="in use"):
        Device(state)
    assert state.stat().st_mode & 0o077 == 0
    assert (state / "device.db").stat().st_mode & 0o077 == 0


def test_a_state_folder_with_the_users_files_in_it_is_left_alone(fcil_fleet, tmp_path):
    (tmp_path / "extractor-v2.onnx").write_text("mine")
    tmp_path.chmod(0o755)
    with Device(tmp_path, fcil_fleet.operator.invite()) as device:
        device.sync()
    assert (tmp_path / "extractor-v2.onnx").read_text() == "mine"
    assert tmp_path.stat().st_mode & 0o777 == 0o755
    assert (tmp_path / "device.db").stat().st_mode & 0o077 == 0


def test_state_from_a_newer_version_is_refused(alone, state):
    alone.close()
    with closing(sqlite3.connect(state / "device.db")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(StateError, match="newer fcil"):
        Device(state)


def test_a_commit_is_flushed_to_the_disk_itself(state):
    with closing(DeviceDatabase(state)) as database, database.transaction() as db:
        settings = [
            db.execute(f"PRAGMA {name}").fetchone() for name in ("fullfsync", "synchronous")
        ]
    assert settings == [(1,), (2,)]


AS_ANOTHER_USER = f"""
import os, sys, numpy
from fcil_edge import Device, Extractor, StateError
extractor = Extractor(sys.argv[2])
os.setuid({NOBODY})
try:
    for _ in range(2):
        with Device(sys.argv[1], extractor=extractor) as device:
            device.learn_features(numpy.ones(64), "cat")
    print("it works")
except StateError as error:
    print(error)
"""


@as_root
@pytest.mark.parametrize(("mode", "outcome"), [(0o777, "it works"), (0o555, "read and write")])
def test_a_folder_of_another_user(tiny_file, mode, outcome):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(mode)
        arguments = [sys.executable, "-c", AS_ANOTHER_USER, folder, tiny_file]
        assert outcome in subprocess.check_output(arguments, text=True)


def test_a_file_in_place_of_the_folder_is_a_state_error(state):
    state.write_text("mine")
    with pytest.raises(StateError, match="must be a folder"):
        Device(state)


@pytest.mark.parametrize("length", [0, 50, 40_000])
def test_a_damaged_database_is_called_damaged(alone, state, length):
    alone.learn(images("cat", 5), "cat")
    alone.close()
    os.truncate(state / "device.db", length)
    with pytest.raises(StateError, match="is damaged") as raised:
        Device(state)
    assert "full" not in str(raised.value)


def test_a_damaged_head_is_fetched_again(fcil_fleet):
    fcil_fleet.teach(1, "cat", "dog")
    fcil_fleet[0].close()
    with closing(sqlite3.connect(fcil_fleet.device_state(0) / "device.db")) as db, db:
        db.execute("UPDATE records SET data = substr(data, 1, 99) WHERE name = 'head'")
    device = fcil_fleet.restart_device(0, background=False)
    with pytest.raises(NoClassesError):
        device.predict(fcil_fleet.image("cat"))
    assert device.sync().classes == 2
    assert device.predict(fcil_fleet.image("cat")).label == "cat"


def test_a_full_disk_is_reported_and_nothing_is_lost(fcil_fleet):
    device, cats = fcil_fleet[0], fcil_fleet.images("cat", 400)
    fcil_fleet.teach(0, "dog")
    with device._store.transaction() as db:  # SQLite then fails as it does on a full disk.
        db.execute("PRAGMA max_page_count = 1")
    with pytest.raises(StateError, match="disk is full"):
        device.learn(cats, "cat")
    device = fcil_fleet.restart_device(0)
    assert device.learn(cats, "cat").learned == 400
    device.sync()
    assert samples(fcil_fleet) == {"dog": 10, "cat": 400}


FILL_AND_DRAIN = """
import contextlib, sys, numpy
from fcil_edge import Device, StateError
folder, code, file = sys.argv[1:]
rng, labels = numpy.random.default_rng(0), [f"class {n % 20}" for n in range(100)]
with Device(f"{folder}/state", code, extractor=file, background=False) as device:
    with contextlib.suppress(StateError):
        while True:
            device.learn_features(rng.random((100, 512)), labels)
    with contextlib.suppress(OSError), open(f"{folder}/log", "wb", 0) as other:
        while other.write(bytes(4096)):
            pass
with Device(f"{folder}/state", extractor=file, background=False) as device:
    held = device.counts.held
    synced = device.sync(120)
    print(held, synced.shared, synced.held, device.learn_features(rng.random(512), "new").learned)
"""


@pytest.mark.parametrize(("size", "least"), [("3m", 400), ("6m", 1000)])
def test_a_disk_that_held_images_have_filled_drains_in_the_room_that_it_has(tmp_path, size, least):
    disk, file = tmp_path / "disk", tmp_path / "wide.onnx"
    disk.mkdir()
    file.write_bytes(tiny_extractor(512))
    mount = f'mount -t tmpfs -o size={size} none "$0" && "$@"'
    mounting = ["unshare", "-rm", "sh", "-c", mount, disk]
    if not shutil.which("unshare") or subprocess.run([*mounting, "true"]).returncode:
        pytest.skip("needs to mount a small file system")
    with Fleet(0, extractor=file, settings={"request_rate": 10_000}) as fleet:
        script = [sys.executable, "-c", FILL_AND_DRAIN, disk, fleet.operator.invite(), file]
        held, *after = map(int, subprocess.check_output([*mounting, *script], text=True).split())
        assert held >= least
        assert after == [held, 0, 1]
        assert sum(samples(fleet).values()) == held


def test_only_throwaway_state_does_not_wait_for_the_disk(tmp_path):
    def waits(name):
        with (
            contextlib.closing(DeviceDatabase(tmp_path / name)) as store,
            store.transaction() as db,
        ):
            return db.execute("PRAGMA synchronous").fetchone() == (2,)

    with throwaway_state():
        assert not waits("simulated")
    assert waits("after it")
