"""The protocol's core, driven by hand: no socket, no clock and no randomness."""

import numpy as np
import pytest
from msgspec.structs import replace

from fcil_edge.cli.bench import made_up_head
from fcil_edge.sync import events as e
from fcil_edge.sync.session import ClientSession, ClientSessionState, Preferences
from fcil_fleet.capacity.light_device import MemoryMember
from fcil_proto import messages as m
from fcil_proto.errors import ProtocolError, RefusedError
from fcil_proto.joincode import JoinCode
from raw_device import contribution, made_up_groups

FILE = m.ExtractorFile("0" * 64, 1, "space", 64)
PLAN = m.Plan("prototypes", "sqrt-l2", 100, 8, False, 30, FILE, spaces=("space",))
HEAD = replace(made_up_head(np.random.default_rng(0), 2, 64).model, space="space")


@pytest.fixture
def member():
    return MemoryMember(JoinCode("wss://aggregator.invalid", bytes(16)).text())


@pytest.fixture
def session(member):
    session = ClientSession(member, Preferences(pace=60), b"", bytes(range(48)))
    session.start()
    assert told(session, m.Welcome(bytes(32), PLAN, m.Notice())) == []
    return session


def told(session, message, now=0):
    """The actions that follow, with each `Send` as its message."""
    event = e.Received(message) if isinstance(message, m.Message) else message
    return [a.message if isinstance(a, e.SendRequest) else a for a in session.handle(event, now)]


def test_a_sync_shares_then_waits_for_its_task_and_then_for_the_head(member, session):
    entry, request = contribution("space", made_up_groups("cat")), e.SyncRequest(e.Goal.SYNC)
    member.outbox.unsent.append(entry)
    assert told(session, e.Requested(request)) == [entry]
    assert told(session, m.Ack(3, b"receipt")) == [m.Ready(3)]
    assert told(session, m.Status()) == []
    assert told(session, m.Notice(tasks=3)) == []
    assert told(session, m.Notice(tag=7, tasks=4, edition=9)) == [m.Review()]
    assert told(session, m.Standing(9)) == [m.Pull()]
    announced, finished = told(session, replace(HEAD, tag=7, tasks=4))
    assert (announced.head.model.tag, finished) == (7, e.Finish(request))
    assert told(session, e.Requested(request)) == [m.Poll(b"receipt")]
    assert (told(session, m.Status()), session.state) == (
        [e.Finish(request)],
        ClientSessionState.IDLE,
    )


def test_a_sync_ends_when_its_task_closes_with_no_head(member, session):
    request = e.SyncRequest(e.Goal.SYNC)
    member.outbox.unsent.append(contribution("space", made_up_groups("cat")))
    for event in e.Requested(request), m.Ack(0, b"receipt"), m.Status():
        told(session, event)
    assert told(session, m.Notice(tasks=1, held_back="untrained")) == [e.Finish(request)]


def test_heads_that_nobody_waits_for_come_at_the_devices_pace(session):
    assert told(session, m.Notice(tag=11, tasks=1), now=100) == [m.Pull()]
    told(session, replace(HEAD, tag=11), now=100)
    assert told(session, m.Notice(tag=12, tasks=2), now=110) == [e.WakeAt(160)]
    assert told(session, e.TimePassed(), now=160) == [m.Pull()]


def test_retry_pauses_for_longer_each_time_and_keeps_the_link(member, session):
    entry = contribution("space", made_up_groups("cat"))
    member.outbox.unsent.append(entry)
    assert told(session, e.SomethingTaught()) == [entry]
    assert told(session, m.Refusal("retry", "busy"), now=10) == [e.WakeAt(10.1)]
    assert (told(session, e.SomethingTaught(), now=10.05), session.state) == (
        [],
        ClientSessionState.PAUSED,
    )
    assert told(session, e.TimePassed(), now=10.1) == [entry]
    assert told(session, m.Refusal("retry", "busy"), now=11) == [e.WakeAt(11.2)]


def test_a_refused_entry_is_kept_holds_up_no_other_and_is_tried_with_a_new_plan(member, session):
    first, second = (contribution("space", made_up_groups(name)) for name in ("cat", "dog"))
    member.outbox.unsent += [first, second]
    assert told(session, e.Requested(e.SyncRequest(e.Goal.SHARE))) == [first]
    assert told(session, m.Refusal("extractor", "Repeat the upgrade.")) == [second]
    told(session, m.Ack(0, b""))
    (finished,) = told(session, m.Status())
    assert (finished.error.code, str(finished.error)) == ("extractor", "Repeat the upgrade.")
    assert told(session, replace(PLAN, spaces=("space", "other"))) == [first]


def test_a_round_is_answered_while_a_request_is_open(session):
    told(session, e.Requested(e.SyncRequest(e.Goal.SYNC)))
    (asked,) = told(session, m.Train(5, HEAD, {}))
    assert (asked.request.token, asked.head.names) == (5, ["0", "1"])
    assert told(session, e.RoundAnswered(m.Update(5))) == [m.Update(5)]
    assert session.state is ClientSessionState.ASKING


@pytest.mark.parametrize("message", [m.Status(), m.Ack(0, b""), m.Chunk(b"x"), m.Poll()])
def test_an_answer_to_nothing_ends_the_link(session, message):
    with pytest.raises(ProtocolError, match="unasked"):
        told(session, message)


def test_a_copy_takes_a_credential_of_its_own_from_the_entropy(member, session):
    original, again = (
        member.identity.credential,
        ClientSession(member, Preferences(), b"", bytes(48)),
    )
    again.start()
    with pytest.raises(RefusedError):
        told(again, m.Refusal("cloned", ""))
    assert (member.identity.credential.secret, member.identity.parent) == (bytes(32), original)
