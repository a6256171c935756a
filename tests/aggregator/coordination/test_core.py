import numpy as np
import pytest
from msgspec.structs import replace

from fcil_aggregator.coordination.core import Action, BuildResult, CoordinatorCore, CoordinatorState
from fcil_aggregator.coordination.panel import Panel
from fcil_aggregator.coordination.schedule import Attendance
from fcil_aggregator.settings import Settings
from fcil_aggregator.store.presence import Volunteer
from stored_fleet import StoredFleet


@pytest.fixture(scope="module")
def row(tmp_path_factory):
    with StoredFleet(tmp_path_factory.mktemp("core")) as fleet:
        return fleet.row()


def test_a_task_closes_at_its_quorum_after_quiet_or_at_its_deadline(row):
    def closing_time(attendance_at):
        core = CoordinatorCore(Settings())
        return next(now for now in range(99) if core.tick(now, row, attendance_at(now)))

    assert closing_time(lambda now: Attendance(1, 5, 4)) == 0
    assert closing_time(lambda now: Attendance(1, 5, 1)) == 2
    assert closing_time(lambda now: Attendance(1 + now, 5, 1)) == 30


def test_one_head_is_made_at_a_time_and_a_failure_is_tried_again(row):
    core, closed = CoordinatorCore(Settings()), replace(row, task=1)
    assert core.tick(0, closed, None) == [Action.MAKE_HEAD]
    assert (core.tick(1, closed, None), core.state) == ([], CoordinatorState.BUILDING)
    core.finished(2, BuildResult.FAILED)
    assert (core.tick(2, closed, None), core.tick(3, closed, None)) == ([], [Action.MAKE_HEAD])


def test_a_task_with_nobody_to_train_it_is_decided_at_the_deadline(row):
    core, closed = CoordinatorCore(Settings()), replace(row, task=1)
    for now in range(99):
        if Action.POSTPONE in core.tick(now, closed, None):
            break
        core.finished(now, BuildResult.NO_DEVICES)
    assert now == 30


@pytest.mark.parametrize(("is_essential", "alone"), [(False, 0), (True, 1)])
def test_a_device_that_keeps_missing_rounds_is_left_out_for_an_hour(is_essential, alone):
    good, bad = Volunteer("good", "", 1, 100.0), Volunteer("bad", "", 2, 100.0)
    panel = Panel(np.random.default_rng(0), 100, is_essential=is_essential)
    assert panel.draw([good, bad], 1, 1, 200) == [good]
    assert len(panel.draw([bad], 1, 1, 200)) == alone
    assert len(panel.draw([good, bad], 1, 1, 4000)) == 2
