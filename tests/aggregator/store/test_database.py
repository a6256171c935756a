"""Transactions on SQLite and PostgreSQL, and what goes wrong between the server and a database."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import numpy as np
import psycopg
import pytest

from fcil_aggregator.admin.operator import Operator
from fcil_aggregator.store import classes, cluster, fleet, state_folder
from fcil_aggregator.store.database import Database
from fcil_aggregator.store.engines import postgres_engine
from fcil_edge import Device, InputError, StateError
from fcil_fleet import Fleet
from fcil_fleet.testing.child_process import AggregatorProcess
from fcil_fleet.testing.loop_thread import LoopThread
from fcil_fleet.testing.proxy import FaultyProxy
from fcil_fleet.testing.tiny import tiny_extractor, tiny_images
from fcil_proto.joincode import host_and_port
from stored_fleet import StoredFleet
from support import eventually, free_port, samples


def with_address(url, address):
    parts = urlsplit(url)
    return parts._replace(netloc=f"{parts.netloc.rpartition('@')[0]}@{address}").geturl()


def test_a_snapshot_sees_one_moment(stored):
    stored.sender("a")
    with stored.database.snapshot() as db:
        assert classes.rows(db) == {}
        stored.teach("a", "cat")
        assert classes.rows(db) == {}


def test_one_process_holds_the_lease_until_it_stops_renewing(stored):
    with stored.database.write() as db:
        seen = fleet.read(db).lease
        assert not cluster.take_lease(db, "other", None)
        assert cluster.take_lease(db, "process", None)
        assert not cluster.take_lease(db, "other", seen)
        assert cluster.take_lease(db, "other", seen + 1)


def test_a_commit_reaches_the_disk_on_macos_too(tmp_path):
    with StoredFleet(tmp_path) as stored, stored.database.read() as db:
        pragmas = [
            db.exec_driver_sql(f"PRAGMA {name}").scalar() for name in ("fullfsync", "synchronous")
        ]
    assert pragmas == [1, 2]


def test_a_whole_fleet_and_its_operator(database_url, tmp_path):
    (tmp_path / "new.onnx").write_bytes(tiny_extractor(seed=1))
    with Fleet(2, settings={"database": database_url}) as served:
        served.teach(0, "cat", "dog", "owl")
        served.teach(1, "kitten", "cat")
        served.operator.merge_classes("kitten", "cat")
        served.sync()
        served.operator.roll_back()
        served.operator.forget("device-0")
        served.upgrade(tmp_path / "new.onnx")
        served.restart_aggregator()
        served.teach(1, "eel")
        assert samples(served) == {"cat": 20, "eel": 10}
        assert served[1].predict(served.image("eel")).label == "eel"


def test_two_schemas_hold_two_fleets_whatever_the_servers_defaults(postgres, tmp_path):
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute("CREATE SCHEMA one; CREATE SCHEMA two")
    defaults = "%20-cdefault_transaction_isolation%3Dserializable%20-csynchronous_commit%3Doff"
    with ExitStack() as stack:
        one, two = (
            stack.enter_context(
                StoredFleet(tmp_path / name, f"{postgres}?options=-csearch_path%3D{name}{defaults}")
            )
            for name in ("one", "two")
        )
        one.teach("a", "cat")
        two.teach("a", "dog")
        assert (samples(one), samples(two)) == ({"cat": 20}, {"dog": 20})
        with one.database.write() as db:
            names = "transaction_isolation", "synchronous_commit"
            found = [db.exec_driver_sql(f"SHOW {name}").scalar() for name in names]
        assert found == ["read committed", "on"]


def test_a_url_may_name_several_hosts(postgres, tmp_path):
    parts = urlsplit(postgres)
    url = with_address(postgres, f"127.0.0.1:{free_port()},{parts.hostname}:{parts.port or 5432}")
    with StoredFleet(tmp_path, url) as stored:
        stored.teach("a", "cat")
        assert samples(stored) == {"cat": 20}


def test_a_bad_url_is_refused_without_its_password(tmp_path):
    with pytest.raises(InputError) as refusal:
        StoredFleet(tmp_path, "postgresql://me:hunter2@[::1/name")
    assert "hunter2" not in str(refusal.value)


def test_through_pgbouncer_in_transaction_mode(postgres, tmp_path):
    program = shutil.which("pgbouncer") or pytest.skip("pgbouncer is not on PATH")
    parts, port = urlsplit(postgres), free_port()
    (tmp_path / "bouncer.ini").write_text(
        f"[databases]\n* = host={parts.hostname} port={parts.port} user={parts.username}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\n"
    )
    user = ["-u", "nobody"] if os.geteuid() == 0 else []
    with subprocess.Popen([program, "-q", *user, tmp_path / "bouncer.ini"]) as bouncer:
        try:
            with socket.socket() as probe:
                eventually(lambda: probe.connect_ex(("127.0.0.1", port)) == 0)
            with StoredFleet(tmp_path, with_address(postgres, f"127.0.0.1:{port}")) as stored:
                for _ in range(8):
                    stored.teach("a", "cat")
                assert stored.make_head().views.tolist() == [160]
        finally:
            bouncer.kill()


@pytest.mark.logs_errors
def test_a_silent_database_is_given_up_and_reconnected(postgres, monkeypatch):
    monkeypatch.setattr(state_folder, "_SERVING_PATIENCE", 1.0)
    parts = urlsplit(postgres)
    with (
        closing(LoopThread("database")) as loop,
        closing(FaultyProxy(loop, (parts.hostname, parts.port))) as proxy,
        Fleet(1, settings={"database": with_address(postgres, proxy.address)}) as served,
    ):
        served.teach(0, "cat")
        served.operator.close()
        proxy.freeze_open_connections()
        served[0].learn(served.images("dog"), "dog")
        assert served[0].sync(30).classes == 2


def test_a_writer_that_fell_silent_halfway_through_a_batch_loses_its_lock(postgres, tmp_path):
    with StoredFleet(tmp_path, postgres) as stored, psycopg.connect(postgres) as lost:
        lost.execute("SET LOCAL application_name = 'fcil writer 1s'")
        lost.execute("UPDATE fleet SET revision = revision + 1")
        lost.pgconn.enter_pipeline_mode()
        lost.pgconn.send_query_params(b"SELECT 1", None)
        lost.pgconn.send_flush_request()
        lost.pgconn.flush()
        with Database(postgres_engine(postgres, 1), 1) as database:
            with pytest.raises(StateError, match="no answer"), database.write():
                pass
            with database.write() as db:
                fleet.update(db, task=7)
        lost.close()
        assert stored.row().task == 7


def test_after_a_failover_to_an_older_copy_devices_replay_what_it_lacks(postgres, caplog):
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
    with Fleet(1, settings={"database": postgres}) as served, psycopg.connect(postgres) as admin:
        served.teach(0, "cat")
        names = [name for (name,) in admin.execute(tables)]
        admin.execute("LOCK fleet IN EXCLUSIVE MODE")
        for name in names:
            admin.execute(f"CREATE TEMP TABLE old_{name} AS TABLE {name}")
        admin.commit()
        served.teach(0, "cat")
        admin.execute("LOCK fleet IN EXCLUSIVE MODE")
        # Other writes have brought the revision level, so only receipts can show the gap.
        admin.execute("UPDATE old_fleet SET revision = (SELECT revision FROM fleet)")
        for name in names:
            admin.execute(f"DELETE FROM {name}; INSERT INTO {name} TABLE old_{name}")
        admin.commit()
        assert samples(served) == {"cat": 10}
        served.teach(0, "cat")
        assert (samples(served), served[0].sync().shared) == ({"cat": 30}, 30)
        assert served.restart_device(0).sync().shared == 30
        assert served.status().devices == 1


def test_two_processes_serve_one_fleet_and_killing_one_loses_nothing(postgres, tmp_path, tiny_file):
    rng = np.random.default_rng(0)
    settings = {"extractor": tiny_file, "database": postgres, "manual_tasks": True}
    with ExitStack() as stack:
        servers = [
            stack.enter_context(AggregatorProcess(tmp_path / name, **settings)) for name in "ab"
        ]
        operator = stack.enter_context(closing(Operator(servers[1].state)))
        loop = stack.enter_context(closing(LoopThread("balancer")))
        proxies = [
            stack.enter_context(closing(FaultyProxy(loop, host_and_port(s.address))))
            for s in servers
        ]
        devices = [
            stack.enter_context(Device(tmp_path / str(n), operator.invite(proxy.address)))
            for n, proxy in enumerate(proxies)
        ]

        def task(labels, before_close=lambda: None):
            for device, label in zip(devices, labels, strict=True):
                device.learn(tiny_images(label, 30, rng), label)
                device.share()
            operator.close_task()
            before_close()
            return [device.sync(90).classes for device in devices]

        def kill_the_coordinator():
            servers[0].kill()
            proxies[0].target = proxies[1].target

        assert task(["cat", "dog"]) == [2, 2]
        assert all(device.traffic.messages["update"] for device in devices)
        assert task(["owl", "eel"], kill_the_coordinator) == [4, 4]
        with operator.database.snapshot() as db:
            assert [about.images for about in classes.rows(db).values()] == [30] * 4
