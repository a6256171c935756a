"""What a masked fleet's batches cost their members, and what a restore gets back of them."""

import shutil
import sqlite3
from contextlib import closing

import psycopg
import pytest

from device_support import losing_what_follows
from fcil_aggregator.admin import backup
from fcil_aggregator.admin.operator import Operator
from fcil_aggregator.cli import main
from fcil_aggregator.pooling import pieces
from fcil_edge.sync.sealing import Sealer
from fcil_fleet import Fleet
from fcil_proto.masking.codes import DeviceCode
from masked_support import reasons, teach
from support import eventually, ledger_groups

pytestmark = pytest.mark.fcil_fleet(4, privacy="masked")


def means(fleet):
    return {name: {g.mean for g in own} for name, own in ledger_groups(fleet.operator).items()}


def copies_at_helper(fleet):
    with closing(sqlite3.connect(fleet.helper.state / "helper.db")) as db:
        return [content for (content,) in db.execute("SELECT content FROM copies ORDER BY number")]


def test_a_small_device_can_take_only_a_small_batch_with_it(fcil_fleet, capsys):
    teach(fcil_fleet, "cat", [0], count=200)
    images = teach(fcil_fleet, "cat", (1, 2))
    assert fcil_fleet.status().views == {"cat": 38}
    main(["forget", "device-1", "--dry-run", "--state", str(fcil_fleet.state)])
    said = capsys.readouterr().out
    assert "its 4 images" in said
    assert "34 views of other devices" in said
    assert fcil_fleet[1].sync().classes == 1
    assert fcil_fleet[1].unlearn(images[1][:1]).other_views_withdrawn == 34
    fcil_fleet.sync()
    assert reasons(fcil_fleet[0]) == {("cat", "unfilled"): 170, ("cat", "withdrawn"): 30}
    assert [(d.counts.shared, d.counts.local) for d in fcil_fleet.devices[:3:2]] == [
        (170, 30),
        (0, 4),
    ]
    assert not fcil_fleet[2].progress()["cat"].shared
    teach(fcil_fleet, "cat", (2, 3), count=25)
    assert fcil_fleet.status().views == {"cat": 200}


def test_what_is_dropped_is_listed_under_its_device(fcil_fleet):
    teach(fcil_fleet, "cat")
    fcil_fleet.operator.drop("device-1")
    (dropped,) = fcil_fleet.status().dropped
    assert (dropped.device_name, dropped.views, dropped.other_views) == ("device-1", 4, 8)


def test_huge_pieces_with_no_valid_code_are_set_aside_and_named(fcil_fleet, monkeypatch):
    key = DeviceCode.parse(*fcil_fleet.helper.store.invite()).key
    device = fcil_fleet.add_device(helper=DeviceCode(key, bytes(32)).text())
    seal = Sealer.seal
    with monkeypatch.context() as patch:
        patch.setattr(Sealer, "seal", lambda s, g, p: seal(s, g._replace(views=100_000), p))
        teach(fcil_fleet, "cat", [4], count=40)
    teach(fcil_fleet, "cat")
    status = fcil_fleet.status()
    assert (status.views, reasons(device)) == ({"cat": 12}, {("cat", "refused"): 40})
    assert [(item.device_name, item.refused) for item in status.privacy.trouble] == [
        ("device-4", 8)
    ]


def test_a_task_costs_no_more_for_the_pieces_that_wait(fcil_fleet, monkeypatch):
    def cost_of_a_task():
        read.clear()
        before = fcil_fleet[0].traffic.total
        teach(fcil_fleet, "owl", [0], count=1)
        teach(fcil_fleet, "cat", [0], count=1)
        after = fcil_fleet[0].traffic.total
        return after.up + after.down - before.up - before.down, len(read)

    read, make = [], pieces.PieceRow._make
    monkeypatch.setattr(pieces.PieceRow, "_make", lambda row: read.append(row) or make(row))
    fcil_fleet.restart_device(0, floor=1)
    cost_of_a_task()
    few_bytes, few_rows = cost_of_a_task()
    teach(fcil_fleet, "cat", [0], count=600)
    many_bytes, many_rows = cost_of_a_task()
    assert many_bytes < few_bytes + 1000  # Listing the 150 pieces would take 6,000.
    assert many_rows == few_rows
    assert reasons(fcil_fleet[0]) == {("cat", "unfilled"): 603, ("owl", "unfilled"): 3}


# Restores


@pytest.mark.parametrize("epsilon", [None, 20])
def test_a_restore_gets_the_same_batches_back_with_no_device(tmp_path, database_url, epsilon):
    with Fleet(4, privacy="masked", epsilon=epsilon, settings={"database": database_url}) as fleet:
        backup.back_up(fleet.state, tmp_path / "backup")
        fleet.add_device()
        teach(fleet, "cat", (0, 1, 2))
        images = teach(fleet, "cat", (1, 3, 4))
        before = means(fleet)
        for n in range(5):
            fleet.cut(n)
        fleet.stop_aggregator()
        fleet.operator.close()
        shutil.rmtree(fleet.state)
        if database_url:
            with psycopg.connect(database_url) as admin:
                admin.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        backup.restore(tmp_path / "backup", fleet.state, database_url)
        fleet.operator.database = Operator(fleet.state).database
        fleet.restart_aggregator()
        eventually(lambda: fleet.status().heads and means(fleet) == before)
        assert len(before["cat"]) == 2
        for n in 1, 0, 3:
            fleet.restore(n)
            assert fleet[n].sync().left_out == ()
        assert (means(fleet), fleet[0].head.views.tolist()) == (before, [24])
        assert fleet.operator.forget("device-4", dry_run=True).other_views == 8
        assert fleet[3].unlearn(images[3]).other_views_withdrawn == 8
        fleet.sync()
        assert fleet.status().views == {"cat": 12}


def test_a_restore_keeps_the_withdrawals_of_a_device_that_is_gone(fcil_fleet):
    teach(fcil_fleet, "cat")
    teach(fcil_fleet, "owl", [0])
    with losing_what_follows(fcil_fleet):
        teach(fcil_fleet, "dog")
        teach(fcil_fleet, "owl", (1, 2))
        for label in "cat", "dog":
            fcil_fleet[0].unlearn_class(label)
        fcil_fleet.sync()
        fcil_fleet.cut(0)
    eventually(lambda: fcil_fleet.sync() or fcil_fleet.status().views == {"owl": 12})
    assert reasons(fcil_fleet[1]) == {("cat", "withdrawn"): 4, ("dog", "withdrawn"): 4}


def test_forget_and_class_remove_delete_the_helpers_copies(fcil_fleet):
    with losing_what_follows(fcil_fleet):
        teach(fcil_fleet, "kingfisher")
        teach(fcil_fleet, "dog", (1, 2, 3))
        stored = copies_at_helper(fcil_fleet)
        assert [b"kingfisher" in copy for copy in stored] == [False, False]
        fcil_fleet[1].unlearn_class("dog")
        fcil_fleet.sync()
        fcil_fleet.operator.forget("device-0")
        fcil_fleet.operator.remove_class("dog")
        fcil_fleet.sync()
        with fcil_fleet.operator.database.snapshot() as db:
            assert db.exec_driver_sql("SELECT count(*) FROM means").scalar() == 0
        assert max(map(len, copies_at_helper(fcil_fleet))) < min(map(len, stored)) - 4 * 64
        for n in 0, 1, 3:
            fcil_fleet.cut(n)
    fcil_fleet.sync()
    assert means(fcil_fleet) == {}
    assert reasons(fcil_fleet[2])["kingfisher", "withdrawn"] == 4
