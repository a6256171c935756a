"""Accuracy from the guesses that come with groups."""

import pytest

from fcil_aggregator.admin.advice import Advice
from fcil_aggregator.cli import main
from raw_device import amendment
from stored_fleet import StoredFleet


@pytest.fixture
def fleet(tmp_path):
    with StoredFleet(tmp_path, defence=False) as stored:
        for name in "cat", "dog":
            stored.teach("a", name)
        stored.make_head()
        yield stored


def scored(fleet, device, name, right, wrong):
    other = "dog" if name == "cat" else "cat"
    for guessed, count in (name, right), (other, wrong):
        if count:
            groups = fleet.teach(device, name, count, guessed=guessed)
    return groups


def quality(fleet):
    fleet.make_head()
    return fleet.status().quality


def test_too_few_views_are_not_a_measurement(fleet):
    scored(fleet, "a", "cat", 3, 0)
    assert (quality(fleet).accuracy, quality(fleet).views) == (None, 15)


def test_accuracy_confusions_and_trend(fleet):
    scored(fleet, "a", "cat", 40, 0)
    scored(fleet, "b", "dog", 30, 10)
    found = quality(fleet)
    assert (found.accuracy, found.views, found.classes["dog"].accuracy) == (87.5, 400, 75)
    assert found.low < 87.5 < found.high < found.low + 7
    assert [(c.label, c.taken_for, c.share) for c in found.confusions] == [("dog", "cat", 25)]
    for name in "cat", "dog":
        scored(fleet, "a", name, 24, 16)
    found = quality(fleet)
    assert (found.accuracy, found.trend) == (60, "falling")
    assert [point.estimate.accuracy for point in found.history] == [87.5, 60]


def test_a_devices_own_wrong_labels_are_not_the_heads(fleet):
    for device in "ab":
        scored(fleet, device, "cat", 9, 1)
    scored(fleet, "x", "cat", 0, 50)
    found = quality(fleet)
    assert (found.accuracy, found.devices[fleet.sender("x").device].accuracy) == (90, 0)


def test_counts_follow_a_group_that_is_corrected_dropped_or_merged(fleet):
    scored(fleet, "a", "dog", 5, 5)
    wrong = scored(fleet, "b", "cat", 0, 10)
    assert quality(fleet).accuracy == 25
    fleet.send("b", amendment(wrong, "dog"))
    assert quality(fleet).accuracy == 75
    fleet.operator.drop("b")
    assert quality(fleet).accuracy == 50
    fleet.operator.merge_classes("cat", "dog")
    assert quality(fleet).accuracy == 100


def score_task(fleet, right, wrong):
    for name in "cat", "dog":
        scored(fleet, "a", name, right, wrong)
    return quality(fleet)


def problems(fleet):
    return [problem.text for problem in Advice(fleet.state).problems(fleet.status())]


def test_a_fall_belongs_to_the_task_that_made_the_head(fleet, capsys):
    for _ in range(4):
        found = score_task(fleet, 19, 1)
    assert (found.trend, found.measured_task, found.unmeasured_task) == ("steady", 3, 4)
    main(["status", "--state", str(fleet.state)])
    assert "The head of task 4: not measured yet" in capsys.readouterr().out
    for _ in range(2):  # Tasks 5 and 6 are good, and show what task 4 did.
        found = score_task(fleet, 16, 4)
        assert (found.trend, found.changed_by) == ("falling", [4, 4])
        assert problems(fleet) == ["Accuracy fell with task 4."]
    fleet.operator.drop(task=4)
    assert problems(fleet) == []


def test_a_fall_after_tasks_that_scored_nothing_names_them_all(fleet):
    score_task(fleet, 19, 1)
    fleet.teach("a", "owl")
    fleet.make_head()
    score_task(fleet, 14, 6)
    assert problems(fleet) == ["Accuracy fell with one of tasks 1 to 2."]


def test_scores_under_a_pin_belong_to_the_pinned_head(fleet):
    fleet.operator.pin()
    for _ in range(3):
        found = score_task(fleet, 19, 1)
    assert [(point.task, point.estimate.views) for point in found.history] == [(0, 600)]
    assert (found.trend, found.unmeasured_task) == (None, None)


def test_three_tasks_give_a_trend_whatever_their_sizes(fleet):
    for right, wrong in (43, 3), (9, 1), (14, 1):
        found = score_task(fleet, right, wrong)
    assert found.trend == "steady"


def test_views_that_are_set_aside_count_against_their_device_alone(stored):
    for device in "abx":
        for name in "cat", "dog":
            stored.teach(device, name)
    stored.make_head()
    for device in "abx":
        stored.teach(device, "dog", 8, guessed="dog")
    stored.teach("x", "cat", 4, like="dog", guessed="dog")
    found = quality(stored)
    assert len(stored.status().disputes) == 1
    assert (found.accuracy, found.devices[stored.sender("x").device].accuracy) == (100, 66.7)
