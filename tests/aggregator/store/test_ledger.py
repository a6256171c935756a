"""One contract for the ledger on SQLite and on PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from fcil_aggregator.store import entries, intake
from fcil_proto import messages as m
from fcil_proto.errors import RefusedError
from raw_device import amendment, contribution, made_up_groups
from stored_fleet import StoredFleet
from support import samples


def offer(fleet, *names, **fields):
    return contribution(fleet.space, *(made_up_groups(name, 2) for name in names), **fields)


def test_a_contribution_counts_once_whatever_the_race(stored):
    name = "'); DROP TABLE classes; --%s 猫"
    messages = [offer(stored, name) for _ in range(5)]
    stored.sender("a")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda message: stored.send("a", message), messages * 4))
    assert samples(stored) == {name: 50}


def test_a_repeat_keeps_its_task(stored):
    first = offer(stored, "cat")
    stored.send("a", first)
    stored.operator.close_task()
    assert (stored.send("a", first).task, stored.send("a", offer(stored, "cat")).task) == (0, 1)


def test_a_group_that_comes_in_two_entries_counts_once(stored):
    groups = stored.teach("a", "cat")
    stored.send("a", contribution(stored.space, groups))
    assert samples(stored) == {"cat": 20}


def test_a_group_is_relabelled_withdrawn_and_brought_back_in_any_order(stored):
    groups = stored.teach("a", "cat")
    stored.send("a", amendment(groups, "dog", 1))
    assert samples(stored) == {"dog": 20}
    stored.send("a", amendment(groups, None, 3))
    stored.send("a", amendment(groups, "owl", 2))
    assert samples(stored) == {}
    stored.send("a", amendment(groups, "eel", 4))
    assert stored.make_head().names == ["eel"]


def test_a_device_cannot_amend_anothers_groups(stored):
    stored.send("b", amendment(stored.teach("a", "cat"), None))
    assert samples(stored) == {"cat": 20}


def test_a_removed_class_is_not_brought_back_by_a_replay_or_an_amendment(stored):
    groups = stored.teach("a", "cat")
    stored.operator.remove_class("cat")
    stored.send("a", contribution(stored.space, groups))
    stored.send("a", amendment(groups, "dog"))
    assert samples(stored) == {}
    (left_out,) = stored.standing("a").left_out
    assert (left_out.reason, set(left_out.groups)) == ("removed", set(groups.ids))


def test_a_receipt_that_the_ledger_lacks_is_a_gap(stored):
    known = offer(stored, "cat")
    receipt = stored.send("a", known).receipt
    stored.send("a", offer(stored, "cat", receipt=receipt))
    with pytest.raises(RefusedError) as refusal:
        stored.send("a", offer(stored, "cat", receipt=receipt[:-1] + bytes([receipt[-1] ^ 1])))
    assert (refusal.value.code, samples(stored)) == ("gap", {"cat": 20})
    with stored.database.snapshot() as db:
        missing = intake.check(db, m.Check((known.id, bytes(16))))
        assert missing.ids == (bytes(16),)
        assert entries.knows(db, missing.receipt)


def test_claims_go_to_one_entry_all_or_none(stored):
    one, two, three = (bytes([n]) * 8 for n in range(3))
    first, second = (
        offer(stored, "cat", claims=(one, two)),
        offer(stored, "cat", claims=(two, three)),
    )
    assert stored.send("a", m.Claim(first.id, first.claims)).taken == ()
    assert stored.send("a", m.Claim(second.id, second.claims)).taken == (two,)
    with pytest.raises(RefusedError, match="copy of this device"):
        stored.send("a", second)
    stored.send("a", first)
    stored.send("a", replace(second, claims=(three,)))
    assert samples(stored) == {"cat": 20}


def test_at_the_class_limit_known_classes_are_still_taken(tmp_path):
    with StoredFleet(tmp_path, max_classes=1) as fleet:
        fleet.teach("a", "cat")
        mixed = offer(fleet, "dog", "cat")
        for ack in fleet.send("a", mixed), fleet.send("a", mixed):
            assert (ack.no_room, "limited to 1 classes" in ack.reason) == ((0,), True)
        assert samples(fleet) == {"cat": 30}


def test_one_device_cannot_take_all_the_room_for_classes(tmp_path):
    with StoredFleet(tmp_path, max_classes=100) as fleet:
        ack = fleet.send("greedy", offer(fleet, *map(str, range(100))))
        assert (len(ack.no_room), "device_classes" in ack.reason) == (25, True)
        assert fleet.send("honest", offer(fleet, "cat", "dog")).no_room == ()


def test_a_device_at_its_quota_can_only_take_back(tmp_path):
    with StoredFleet(tmp_path, device_bytes=500) as fleet:
        groups = fleet.teach("greedy", "cat")
        with pytest.raises(RefusedError, match="device_bytes"):
            fleet.teach("greedy", "cat")
        fleet.teach("honest", "dog")
        fleet.send("greedy", amendment(groups, None))
        assert samples(fleet) == {"dog": 20}


def test_no_statement_needs_a_newer_sqlite_than_3_34(tmp_path):
    statements = []

    def record(connection, cursor, statement, *_):
        statements.append(statement.upper())

    sa.event.listen(sa.Engine, "before_cursor_execute", record)
    try:
        with StoredFleet(tmp_path) as fleet:
            fleet.send("a", amendment(fleet.teach("a", "cat"), "dog"))
            fleet.make_head()
            fleet.operator.pin()
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", record)
    assert any("INSERT INTO HEADS" in statement for statement in statements)
    assert not any("RETURNING" in statement for statement in statements)
