"""Format 1's stores and backups open whole, on both databases. Their keys are no real fleet's."""

import contextlib
import sqlite3
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from fcil_aggregator.admin import backup, status
from fcil_aggregator.admin.operator import Operator
from fcil_aggregator.store import fleet, heads, schema, state_folder
from fcil_edge import Device
from fcil_fleet.testing.in_process import InProcessAggregator
from fcil_proto.errors import StateError
from support import let_days_pass, samples

STORED = Path(__file__).parents[2] / "stored"
SAMPLES = {"cat": 40, "hound": 20, "ant": 10, "fox": 10}


def unpack(folder, kind="sqlite"):
    with tarfile.open(STORED / f"format-1-{kind}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "fleet"


@pytest.fixture
def state(database_url, tmp_path):
    state = unpack(tmp_path, "postgres" if database_url else "sqlite")
    if database_url:
        with psycopg.connect(database_url) as connection:
            connection.execute((tmp_path / "postgres.sql").read_text())
        state.mkdir(exist_ok=True)
        (state / "database-url").write_text(database_url)
    return state


def test_a_migrated_store_has_the_tables_of_a_new_one_and_all_its_content(state):
    with state_folder.open_fleet(state) as database, database.snapshot() as db:
        assert compare_metadata(MigrationContext.configure(db), schema.metadata) == []
        found, row = status.read(db), fleet.read(db)
        assert {name: about["samples"] for name, about in found.classes.items()} == SAMPLES
        assert "calibrating" in found.upgrade
        assert row.is_decided
        assert all(heads.load(db, head.tag).model.tag == head.tag for head in heads.rows(db))
        assert sorted(heads.load(db, row.head).names) == sorted(SAMPLES)


def test_the_age_of_migrated_groups_counts_from_the_migration(state):
    with contextlib.closing(Operator(state)) as operator:
        assert operator.drop(older_than="1d", dry_run=True) == []
        let_days_pass(operator, 2)
        assert {item.class_name for item in operator.drop(older_than="1d")} == SAMPLES.keys()


def go_on(state, folder, code=None):
    """The first device still has ten owls to send. The bees that it holds are all one view."""
    with contextlib.closing(InProcessAggregator(state, {"task_quiet": 0.05})) as aggregator:
        address = aggregator.aggregator.address
        for name in "device-0", "device-1":
            options = {"extractor": folder / "extractor.onnx", "address": address}
            with Device(folder / name, **options) as device:
                device.sync()
        with Device(folder / "new", (folder / "join-code").read_text(), address=address) as device:
            device.sync()
            cat = np.load(folder / "images.npz")["cat"][0]
            assert device.predict(cat).label == "cat"
        return samples(aggregator)


def test_a_fleet_its_devices_and_its_join_code_go_on(state, tmp_path):
    assert go_on(state, tmp_path) == SAMPLES | {"owl": 10}


def test_a_backup_is_restored_and_devices_replay_what_it_lacks(database_url, tmp_path):
    unpack(tmp_path)
    before = (tmp_path / "fleet.backup").read_bytes()
    backup.restore(tmp_path / "fleet.backup", tmp_path / "restored", database_url)
    assert (tmp_path / "fleet.backup").read_bytes() == before
    assert go_on(tmp_path / "restored", tmp_path) == SAMPLES | {"owl": 10}


def test_a_kill_during_the_migration_loses_nothing(state):
    script = (
        "import os, sys, pathlib\n"
        "from fcil_proto.stored import format_1\n"
        "from fcil_aggregator.store import state_folder\n"
        "format_1.migrated_head = lambda data: os._exit(9)\n"
        "state_folder.open_fleet(pathlib.Path(sys.argv[1]))"
    )
    assert subprocess.run([sys.executable, "-c", script, state]).returncode == 9
    with state_folder.open_fleet(state) as database, database.snapshot() as db:
        assert sum(status.read(db).views.values()) == sum(SAMPLES.values())


def test_a_store_is_not_migrated_under_an_older_aggregator(tmp_path):
    state = unpack(tmp_path)
    with state_folder.exclusive(state), pytest.raises(StateError, match="Stop it"):
        state_folder.open_fleet(state)
    with contextlib.closing(sqlite3.connect(state / "aggregator.db")) as connection:
        assert connection.execute("SELECT format FROM fleet").fetchall() == [(1,)]
