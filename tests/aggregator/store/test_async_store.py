"""Calls that wait together give what they would have given one after another."""

import asyncio
import secrets

import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from fcil_aggregator.store import async_store, entries, fleet, ledger, state_folder
from fcil_aggregator.store.async_store import AsyncStore
from fcil_proto.errors import RefusedError, StateError
from raw_device import contribution, made_up_groups
from support import samples


@pytest.fixture
def run(stored):
    """Runs a coroutine function on the store, and counts its statements in `run.statements`."""

    async def with_store(work):
        store = AsyncStore(state_folder.open_for_serving(stored.state))
        sa.event.listen(
            store.database.engine, "before_cursor_execute", lambda *_: run.statements.append(1)
        )
        try:
            return await work(store)
        finally:
            await store.close()

    def run(work):
        run.statements = []
        return asyncio.run(with_store(work))

    return run


def together(stored, run, offers, quotas=None):
    """Each (device, contribution)'s ack, or the code of its refusal."""
    calls = [(stored.sender(name), message, quotas or stored.quotas) for name, message in offers]

    async def work(store):
        writes = (store.write(ledger.contribute, *call) for call in calls)
        return await asyncio.gather(*writes, return_exceptions=True)

    return [item.code if isinstance(item, RefusedError) else item for item in run(work)]


def offer(stored, name="cat", **fields):
    return contribution(stored.space, made_up_groups(name, 2), **fields)


def test_many_contributions_take_the_statements_of_one(stored, run):
    receipt = stored.send("a", offer(stored)).receipt

    def statements(devices):
        offers = [
            (f"{devices}-{n}", offer(stored, receipt=receipt, claims=(secrets.token_bytes(8),)))
            for n in range(devices)
        ]
        acks = together(stored, run, offers)
        assert len({ack.receipt for ack in acks}) == devices
        with stored.database.snapshot() as db:
            assert not entries.unknown_receipts(db, [ack.receipt for ack in acks])
        return len(run.statements)

    assert statements(1) == statements(20)
    assert samples(stored) == {"cat": 220}


def test_each_contribution_of_a_batch_sees_those_before_it(stored, run):
    first = offer(stored, claims=(bytes(8),))
    answers = together(
        stored,
        run,
        [
            ("a", first),
            ("a", first),
            ("a", contribution(stored.space, *first.classes)),
            ("a", offer(stored, "owl", claims=(bytes(8), b"\1" * 8))),
            ("a", offer(stored, "dog", claims=(b"\1" * 8,))),
            ("b", offer(stored, "eel", receipt=bytes(10))),
            ("b", replace(first, id=secrets.token_bytes(16))),
        ],
    )
    assert answers[0] == answers[1]
    assert [n for n, answer in enumerate(answers) if isinstance(answer, str)] == [3, 5]
    assert (answers[3], answers[5]) == ("cloned", "gap")
    assert samples(stored) == {"cat": 20, "dog": 10}


def test_a_batch_is_no_way_round_a_quota(stored, run):
    offers = [(name, offer(stored)) for name in "aab"]
    answers = together(stored, run, offers, stored.quotas._replace(device_bytes=1))
    assert [answer == "limit" for answer in answers] == [False, True, False]
    assert samples(stored) == {"cat": 20}


def test_more_claims_than_one_statement_looks_up(stored, run):
    claims = tuple(n.to_bytes(8) for n in range(1200))
    stored.send("a", offer(stored, claims=claims[-1:]))
    answers = together(stored, run, [(name, offer(stored, claims=claims)) for name in "ab"])
    assert [answer == "cloned" for answer in answers] == [True, False]


def test_nothing_is_acknowledged_from_a_commit_that_fails(stored, run):
    call = stored.sender("a"), offer(stored), stored.quotas

    async def work(store):
        failing = store.write(lambda db: db.exec_driver_sql("SELECT * FROM nowhere"))
        return await asyncio.gather(
            store.write(ledger.contribute, *call), failing, return_exceptions=True
        )

    assert [type(result) for result in run(work)] == [StateError, StateError]
    assert samples(stored) == {}


def test_receipts_that_are_checked_together_are_each_judged(stored, run):
    known = stored.send("a", offer(stored)).receipt

    async def work(store):
        reads = (store.read(entries.require, receipt) for receipt in (known, bytes(10), b""))
        return await asyncio.gather(*reads, return_exceptions=True)

    assert [result and result.code for result in run(work)] == [None, "gap", None]


def test_everyone_who_waits_for_room_gets_a_turn_in_order(run, monkeypatch):
    monkeypatch.setattr(async_store, "_BATCH", 2)
    monkeypatch.setattr(async_store, "_BACKLOG", 4)
    order, waited = [], []

    async def request(store, number):
        if turn := store.room():
            waited.append(number)
            await turn
        order.append(number)
        if number < 10:  # The rest write nothing, so no commit follows them.
            await store.write(fleet.read)

    async def work(store):
        requests = [asyncio.create_task(request(store, number)) for number in range(30)]
        await asyncio.sleep(0)
        requests.pop(20).cancel()
        async with asyncio.timeout(30):
            await asyncio.gather(*requests)
        return store.room()

    assert run(work) is None
    assert (waited, order) == (list(range(4, 30)), [n for n in range(30) if n != 20])
