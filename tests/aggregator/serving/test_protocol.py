"""The aggregator's side of a link, with no socket."""

import pytest
from msgspec.structs import replace

from fcil_aggregator.serving.protocol import (
    Admit,
    Deliver,
    RoundRequest,
    ServerSessionState,
    SessionCore,
)
from fcil_aggregator.serving.recent_heads import RecentHeads
from fcil_aggregator.store.access import Admission
from fcil_aggregator.store.snapshot import read_snapshot
from fcil_proto import messages as m
from fcil_proto.codec import decode
from fcil_proto.errors import RefusedError, StateError
from fcil_proto.head import Head
from stored_fleet import StoredFleet

HELLO = m.Hello(m.Credential(bytes(32)), bytes(16), bytes(16), features=("future", "train-network"))


@pytest.fixture(scope="module")
def snapshots(tmp_path_factory):
    """With a head of one class, and then of two."""
    found = []
    with StoredFleet(tmp_path_factory.mktemp("protocol")) as fleet:
        for name in "cat", "dog":
            fleet.teach("a", name)
            fleet.make_head()
            with fleet.database.snapshot() as db:
                found.append(read_snapshot(db, fleet.settings, None))
    return found


@pytest.fixture
def core(snapshots):
    core = SessionCore(RecentHeads())
    assert core.received(HELLO, snapshots[0]) == [Admit(HELLO)]
    ((welcome, _),) = core.admitted(Admission(None, bytes(32), False, False), snapshots[0])
    assert (welcome.features, core.state) == (("train-network",), ServerSessionState.IDLE)
    return core


def test_nothing_comes_before_hello(snapshots):
    core = SessionCore(RecentHeads())
    ((refusal, _),) = core.received(m.Pull(), snapshots[0])
    assert (refusal.code, core.state, core.changed(snapshots[1])) == (
        "malformed",
        ServerSessionState.CLOSED,
        [],
    )


def test_a_head_follows_its_notice_and_leaves_out_what_the_device_has(core, snapshots):
    ((first, _),) = core.received(m.Pull(), snapshots[0])
    (notice, _), (second, _) = core.received(m.Pull(), snapshots[1])
    assert (notice.tag, second.classes[0]) == (second.tag, 0)
    assert Head(second, Head(first)).names == ["cat", "dog"]


def test_only_a_malformed_request_ends_the_link(core, snapshots):
    for error, code in (StateError("full"), "retry"), (RefusedError("limit", "no"), "limit"):
        core.received(m.Poll(), snapshots[0])
        assert (core.failed(error)[0].message.code, core.state) == (code, ServerSessionState.IDLE)
    core.received(m.Status(), snapshots[0])
    assert core.state is ServerSessionState.CLOSED


def test_a_round_sends_its_request_and_takes_one_update(core, snapshots):
    head = snapshots[0].head
    request = m.Train(0, head.model, {})
    message, data = core.begin_round(RoundRequest(7, request, head, {"loss": (1,)}))
    assert message == decode(data) == replace(request, token=7)
    update = m.Update(7)
    assert [core.received(update, snapshots[0]) for _ in range(2)] == [[Deliver(update)], []]


def test_links_that_hold_the_same_head_share_a_rounds_bytes(snapshots):
    old, new = (snapshot.head for snapshot in snapshots)
    cores = [SessionCore(RecentHeads()) for _ in range(3)]
    for core, held in zip(cores, (old.digests, old.digests, b""), strict=True):
        core.received(replace(HELLO, have=held), snapshots[1])
    request = RoundRequest(1, m.Train(0, new.model, {}), new, {})
    first, second, newcomer = (core.begin_round(request).data for core in cores)
    assert first is second
    assert Head(decode(first).model, old).model == Head(decode(newcomer).model).model
