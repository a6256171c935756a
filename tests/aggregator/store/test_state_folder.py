"""A state folder that is in use, too new, emptied, damaged, or not the user's own."""

import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st

from fcil_aggregator.admin import backup
from fcil_aggregator.cli import main
from fcil_aggregator.store import schema
from fcil_fleet.testing.in_process import InProcessAggregator
from fcil_proto.errors import FcilError, StateError
from stored_fleet import StoredFleet
from support import command, samples


def serve(state, **settings):
    return contextlib.closing(InProcessAggregator(state, settings))


@pytest.mark.fcil_fleet(0)
def test_a_second_aggregator_and_newer_state_are_refused(fcil_fleet, run):
    second = command("aggregator", "serve", "--state", fcil_fleet.state, check=False)
    assert "in use" in second.stderr
    fcil_fleet.stop_aggregator()
    with fcil_fleet.operator.database.write() as db:
        db.execute(sa.update(schema.fleet).values(format=99))
    with pytest.raises(SystemExit, match="newer fcil"):
        run("status")


@pytest.mark.parametrize("lose", [lambda file: file.write_bytes(b""), Path.unlink])
def test_a_lost_database_is_not_silently_replaced_by_a_new_fleet(tmp_path, tiny_file, lose):
    state = tmp_path / "state"
    with serve(state, extractor=str(tiny_file)):
        backup.back_up(state, tmp_path / "backup")
    lose(state / "aggregator.db")
    for _ in range(2):
        with pytest.raises(StateError, match="aggregator restore"):
            serve(state, extractor=str(tiny_file))
    backup.restore(tmp_path / "backup", state)
    with serve(state) as aggregator:
        assert aggregator.status().space


def test_a_restore_that_was_cut_short_must_be_repeated(
    tmp_path, tiny_file, database_url, monkeypatch
):
    with StoredFleet(tmp_path) as stored:
        stored.teach("a", "cat")
        backup.back_up(stored.state, tmp_path / "backup")
    with monkeypatch.context() as patch, contextlib.suppress(ZeroDivisionError):
        patch.setattr(backup.fleet, "new_stamp", lambda: 1 / 0)
        backup.restore(tmp_path / "backup", tmp_path / "new", database_url)
    with pytest.raises(StateError, match="cut short"):
        serve(tmp_path / "new", extractor=str(tiny_file), database=database_url)
    backup.restore(tmp_path / "backup", tmp_path / "new", database_url)
    with serve(tmp_path / "new", tls=False) as aggregator:
        assert samples(aggregator) == {"cat": 20}


def test_a_first_start_that_failed_can_be_repeated(tmp_path, tiny_file):
    with pytest.raises(OSError, match="missing"):
        serve(tmp_path / "state", extractor=str(tmp_path / "missing"))
    with serve(tmp_path / "state", extractor=str(tiny_file)) as aggregator:
        assert aggregator.status().space


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="needs root, to be another")
def test_a_folder_of_another_user_works_if_it_is_writable(tmp_path):
    with serve(tmp_path / "modules-are-loaded-as-root") as aggregator:
        aggregator.status()
    with tempfile.TemporaryDirectory() as folder:
        writable, closed = Path(folder, "writable"), Path(folder, "closed")
        for path, mode in (Path(folder), 0o755), (writable, 0o777), (closed, 0o555):
            path.mkdir(exist_ok=True)
            path.chmod(mode)
        os.seteuid(65534)
        try:
            with serve(writable) as aggregator:
                assert aggregator.status().serving == 1
            with pytest.raises(StateError, match="can write"):
                serve(closed)
        finally:
            os.seteuid(0)


@pytest.fixture(scope="module")
def sound_database(tmp_path_factory):
    with StoredFleet(tmp_path_factory.mktemp("sound")) as stored:
        for task in range(2):
            for device in "abc":
                for name in "cat", "dog":
                    stored.teach(device, name, guessed=name if task else None)
            stored.make_head()
        backup.back_up(stored.state, stored.state / "copy")
    return stored.state / "copy"


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6), is_cut=st.sampled_from([False] * 7 + [True]), bit=st.integers(0, 7)
)
def test_a_damaged_file_never_ends_a_command_in_a_traceback(sound_database, seed, is_cut, bit):
    damaged = bytearray(sound_database.read_bytes())
    used = np.flatnonzero(damaged)
    place = int(np.random.default_rng(seed).choice(used))
    damaged[place] ^= 1 << bit
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "aggregator.db")
        file.write_bytes(damaged[:place] if is_cut else damaged)
        commands = ["status"], ["devices"], ["heads"], ["log"], ["rollback"], ["forget", "a"]
        for words in (["restore", str(file)], *commands):
            state = Path(folder, "restored") if words[0] == "restore" else folder
            try:
                main([*words, "--state", str(state)])
            except SystemExit as failure:
                assert isinstance(failure.__context__, FcilError)  # noqa: PT017
