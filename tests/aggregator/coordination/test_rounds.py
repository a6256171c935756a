"""No member can hold up a round for long."""

import asyncio
import contextlib

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from fcil_aggregator.serving.session import DeviceSession
from fcil_proto import messages as m
from fcil_proto.arrays import Array
from fcil_proto.sockets.link import PROGRESS_BYTES
from raw_device import RawDevice, contribution, made_up_groups

QUICK = {"round_deadline": 0.5, "manual_tasks": True}


@contextlib.asynccontextmanager
async def volunteer(fleet, task=0):
    async with RawDevice(fleet.operator.invite(), "stubborn").connected() as raw:
        await raw.ask(contribution(raw.space, made_up_groups("owl")))
        await raw.ask(m.Ready(task, willing=True))
        yield raw


@pytest.mark.parametrize("answer", [None, {"loss": Array.of(np.zeros(7))}])
@pytest.mark.fcil_fleet(1, settings=QUICK)
def test_a_round_goes_on_without_a_silent_or_misshapen_device(fcil_fleet, answer):
    async def run():
        async with volunteer(fcil_fleet) as raw:
            teaching = asyncio.create_task(asyncio.to_thread(fcil_fleet.teach, 0, "cat", "dog"))
            train = await raw.receive()
            if answer:
                assert "arrays" in (await raw.ask(m.Update(train.token, answer))).reason
            await teaching

    asyncio.run(run())
    assert fcil_fleet[0].predict(fcil_fleet.image("dog")).label == "dog"


@pytest.mark.fcil_fleet(1, settings=QUICK)
def test_a_device_that_only_claims_progress_is_cut_off_named_and_not_asked_again(
    fcil_fleet, caplog
):
    async def claim_progress(raw):
        while True:
            await raw.link.connection.pong(bytes(PROGRESS_BYTES))
            await asyncio.sleep(0.05)

    async def run():
        async with volunteer(fcil_fleet) as raw:
            claiming, asked = asyncio.create_task(claim_progress(raw)), []
            for task in range(3):
                await raw.ask(m.Ready(task, willing=True))
                await asyncio.to_thread(fcil_fleet.teach, 0, f"class {task}")
                asked.append(isinstance(await raw.ask(m.Poll()), m.Train))
                if asked[-1]:
                    await raw.receive()
            claiming.cancel()
            return asked

    assert asyncio.run(run()) == [True, True, False]
    assert fcil_fleet.status().missing_rounds == ["stubborn"]
    assert "not asked for an hour" in caplog.text


@pytest.mark.parametrize("clears", [True, False])
@pytest.mark.fcil_fleet(1, settings=QUICK, rounds=False)
def test_a_round_waits_for_a_full_socket_until_its_deadline(fcil_fleet, monkeypatch, clears):
    begin_round = DeviceSession.begin_round

    def begin_on_a_full_socket(session, *arguments):
        session.link.connection.pause_writing()
        begin_round(session, *arguments)
        if clears:
            asyncio.get_running_loop().call_later(0.05, session.link.connection.resume_writing)

    async def run():
        async with volunteer(fcil_fleet) as raw:
            await asyncio.to_thread(fcil_fleet.teach, 0, "cat", "dog")
            with contextlib.suppress(ConnectionClosed):
                return [type(await raw.ask(m.Poll())), type(await raw.receive())]

    monkeypatch.setattr(DeviceSession, "begin_round", begin_on_a_full_socket)
    assert asyncio.run(run()) == ([m.Train, m.Status] if clears else None)


@pytest.mark.fcil_fleet(1, settings=QUICK)
def test_an_offer_for_a_far_task_is_ignored(fcil_fleet):
    async def run():
        async with volunteer(fcil_fleet, task=10**6) as raw:
            await asyncio.to_thread(fcil_fleet.teach, 0, "cat", "dog")
            return await raw.ask(m.Poll())

    assert asyncio.run(run()) == m.Status()


@pytest.mark.fcil_fleet(
    1, method="fclpf", settings={"task_deadline": 0.2, "rounds": 2}, rounds=False
)
def test_sync_ends_though_no_device_will_train(fcil_fleet):
    fcil_fleet.teach(0, "cat", "dog")
    assert (fcil_fleet.status().held_back, fcil_fleet[0].head) == ("untrained", None)
    fcil_fleet.add_device(rounds=True)
    fcil_fleet.teach(1, "owl")
    assert (fcil_fleet.status().held_back, len(fcil_fleet[0].head.names)) == (None, 3)
