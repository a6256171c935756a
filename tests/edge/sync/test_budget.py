from contextlib import closing

import pytest

from device_support import stored
from fcil_edge import Budget, BudgetError
from fcil_edge.storage.store import DeviceStore
from fcil_edge.sync.budget import Account
from fcil_proto.messages import Pull
from support import samples

DAY = 86400
TODAY = 1_800_000_000


def test_a_budget_is_kept_across_restarts_and_loses_nothing(fcil_fleet):
    fcil_fleet.add_device(budget=Budget(30_000))
    with pytest.raises(BudgetError, match="Nothing is lost"):  # noqa: PT012
        for number in range(50):
            fcil_fleet[3].learn(fcil_fleet.images(f"c{number}", 50), f"c{number}")
            fcil_fleet[3].sync()
    assert number > 3
    with pytest.raises(BudgetError):
        fcil_fleet.restart_device(3).sync()
    assert fcil_fleet.wires[3].bytes.total <= 30_000
    fcil_fleet.restart_device(3, budget=None).sync()
    assert sum(samples(fcil_fleet).values()) == 50 * (number + 1)
    assert stored(fcil_fleet.device_state(3), "SELECT count(*) FROM groups WHERE has_features") == [
        (0,)
    ]


def test_a_kill_during_a_pull_charges_about_the_true_bytes(state):
    with closing(DeviceStore(state)) as store:
        account = Account(Budget(5_000_000), store)
        assert account.within_budget(Pull()).limit > 4_900_000
        for _ in range(100):
            account.count_bytes(False, 1400)
    with closing(DeviceStore(state)) as store:
        assert 140_000 <= store.spending.spent <= 140_000 + 5_000_000 // 200


def can_spend_all(state, now):
    """Boot with this clock, and spend what is left."""
    with closing(DeviceStore(state)) as store:
        account = Account(Budget(100_000), store, lambda: now)
        try:
            account.afford(90_000)
        except BudgetError:
            return False
        account.count_bytes(True, 90_000)
        return True


def test_it_renews_after_one_boot_with_the_clock_far_ahead(state):
    days = 0, 300, 1, 29, 32, 33, 63
    outcomes = [can_spend_all(state, TODAY + day * DAY) for day in days]
    assert outcomes == [True, True, False, False, True, False, True]


def test_a_clock_that_starts_in_1970_at_each_boot_renews_nothing(state):
    times = TODAY, 10, TODAY + DAY, 10, TODAY + 2 * DAY, 10, TODAY + 31 * DAY
    assert [can_spend_all(state, now) for now in times] == [True, *[False] * 5, True]
