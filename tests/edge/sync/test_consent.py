"""A device against an aggregator that asks for more than its join code said."""

import numpy as np
import pytest
from msgspec.structs import replace

from fcil_aggregator.pooling import keeper
from fcil_aggregator.store import snapshot
from fcil_edge import Device, InputError, RefusedError
from fcil_edge.storage.records import Pins
from fcil_edge.storage.store import new_identity
from fcil_edge.sync.consent import Consent
from fcil_fleet import Fleet
from fcil_proto.errors import ProtocolError
from fcil_proto.joincode import JoinCode
from fcil_proto.messages import Masking, Plan

WARM, MASKED = Pins("fclpf-warm"), Pins("prototypes", is_masked=True)
NOISY = replace(MASKED, epsilon=3.0)


def plan(method="prototypes", *, masked=False, epsilon=None):
    masking = Masking(bytes(32), 4, epsilon) if masked or epsilon else None
    return Plan(method, "sqrt-l2", 100, 8, method != "prototypes", 30, masking=masking)


def agreed(pins, offered, allow=(), epsilon=None, rounds=True):
    consent = Consent.of(allow, epsilon, rounds=rounds)
    return consent.agreed(consent.pinned(replace(new_identity(), pins=pins)), offered)


@pytest.mark.parametrize(
    ("pins", "offered"),
    [
        (WARM, plan()),
        (Pins("fedavg"), plan("fclpf-warm")),
        (MASKED, plan("fclpf", masked=True)),
    ],
)
def test_a_plan_that_reveals_no_more_is_taken_and_changes_no_pin(pins, offered):
    assert agreed(pins, offered).pins == pins


@pytest.mark.parametrize(
    ("pins", "offered", "consent"),
    [
        (WARM, plan("fclpf"), {"allow": "fclpf"}),
        (WARM, plan("plug-in"), {"allow": ["plug-in"]}),
        (Pins("prototypes"), plan("fclpf-warm"), {"allow": "fclpf-warm"}),
        (Pins("plug-in"), plan("fclpf-warm"), {"allow": "fclpf-warm"}),
        (MASKED, plan(), {"allow": "floor"}),
        (NOISY, plan(masked=True), {"allow": "masked"}),
        (NOISY, plan(epsilon=8), {"epsilon": 8}),
    ],
)
def test_one_that_reveals_more_needs_the_owner_once(pins, offered, consent):
    with pytest.raises(RefusedError, match="If its owner agrees"):
        agreed(pins, offered, allow="something else")
    identity = agreed(pins, offered, **consent)
    assert Consent().agreed(identity, offered) == identity


@pytest.mark.parametrize("pins", [WARM, MASKED, NOISY])
@pytest.mark.parametrize("later", [plan(), plan(masked=True), plan(epsilon=2)])
def test_a_device_keeps_the_strictest_epsilon_that_it_has_seen(pins, later):
    identity = agreed(pins, plan(epsilon=1))
    with pytest.raises(RefusedError, match="If its owner agrees"):
        Consent().agreed(identity, later)


def test_a_device_without_pins_pins_its_first_plan():
    assert agreed(None, plan(epsilon=3)).pins == NOISY


def test_a_device_that_answers_no_rounds_takes_any_method():
    assert agreed(WARM, plan("fclpf"), rounds=False).pins == WARM


@pytest.mark.parametrize("offered", [plan(), plan(masked=True), plan(epsilon=3)])
def test_the_owners_limit_holds_whatever_the_code_says(offered):
    with pytest.raises(RefusedError):
        agreed(None, offered, epsilon=np.float32(1))


@pytest.mark.parametrize(
    "options",
    [{"epsilon": 0}, {"epsilon": "3"}, {"epsilon": np.nan}, {"allow": 1}, {"helper": "x"}],
)
def test_bad_arguments_are_named(tmp_path, options):
    with pytest.raises(InputError, match=next(iter(options))):
        Device(tmp_path, **options)


def turn_dishonest(fleet, monkeypatch, change):
    honest = snapshot._masked
    monkeypatch.setattr(snapshot, "_masked", lambda *given: change(honest(*given)))
    fleet.restart_aggregator()


@pytest.mark.parametrize("has_joined", [True, False])
def test_another_method_gets_no_update_even_with_a_new_code(monkeypatch, tmp_path, has_joined):
    with Fleet(0, settings={"listen": "127.0.0.1:0"}) as fleet:
        options = {"extractor": fleet.extractor_file, "background": False}
        with Device(tmp_path, fleet.operator.invite(), **options) as device:
            if has_joined:
                device.sync()
        turn_dishonest(fleet, monkeypatch, lambda honest: replace(honest, method="fclpf"))
        with fleet.operator.database.write() as db:
            db.exec_driver_sql("UPDATE fleet SET method = 'fclpf'")
        code = JoinCode.parse(fleet.operator.invite())
        options |= {"join": code.text()} if has_joined else {"address": code.url}
        with Device(tmp_path, **options) as device:
            device.learn(fleet.images("cat", 30), "cat")
            with pytest.raises(RefusedError, match="allow='fclpf'"):
                device.sync()
            assert device.traffic.messages.keys().isdisjoint({"contribute", "update"})
        with Device(tmp_path, allow="fclpf", **options) as device:
            assert device.share().shared == 30


@pytest.mark.fcil_fleet(1, privacy="masked", background=False)
def test_a_masked_device_sends_no_mean_when_masking_is_dropped(fcil_fleet, monkeypatch):
    fcil_fleet.teach(0, "cat", count=2)
    turn_dishonest(fcil_fleet, monkeypatch, lambda honest: replace(honest, masking=None))
    fcil_fleet[0].learn(fcil_fleet.images("dog"), "dog")
    with pytest.raises(RefusedError, match="not masked"):
        fcil_fleet[0].sync()
    assert "contribute" not in fcil_fleet[0].traffic.messages


@pytest.mark.fcil_fleet(1, privacy="masked", background=False)
def test_a_piece_that_is_said_to_find_no_room_is_not_offered_as_a_mean(fcil_fleet, monkeypatch):
    honest = keeper.pool
    monkeypatch.setattr(keeper, "pool", lambda *given: replace(honest(*given), no_room=(0,)))
    fcil_fleet.teach(0, "cat", count=1)
    turn_dishonest(fcil_fleet, monkeypatch, lambda honest: replace(honest, masking=None))
    device = fcil_fleet.restart_device(0, allow="floor")
    assert device.sync().shared == 1
    assert "contribute" not in device.traffic.messages


@pytest.mark.fcil_fleet(1, epsilon=3, background=False)
def test_a_whitening_that_is_not_the_plans_is_refused(fcil_fleet, monkeypatch):
    def change(honest):
        return replace(honest, masking=replace(honest.masking, whitening=bytes(32)))

    turn_dishonest(fcil_fleet, monkeypatch, change)
    fcil_fleet[0].learn(fcil_fleet.images("dog"), "dog")
    with pytest.raises(ProtocolError, match="another whitening"):
        fcil_fleet[0].sync()
    assert "pool" not in fcil_fleet[0].traffic.messages
