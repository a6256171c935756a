"""What the aggregator sets aside by itself, and what it leaves alone."""

import pytest

from fcil_aggregator.coordination import class_reading
from raw_device import amendment
from stored_fleet import StoredFleet
from support import samples

SWAP = {"cat": "dog", "dog": "cat"}


@pytest.fixture
def fleet(tmp_path):
    with StoredFleet(tmp_path) as stored:
        yield stored


def teach(fleet, devices, count=6, like=None):
    return [
        fleet.teach(device, name, count, like=(like or {}).get(name))
        for device in devices
        for name in ("cat", "dog", "owl")
    ]


def listed(fleet):
    return {(d.device_name, d.class_name, d.looks_like, d.reason) for d in fleet.status().disputes}


@pytest.mark.parametrize("order", ["together", "bad first", "bad last"])
def test_swapped_labels_are_set_aside_however_much_data_they_have(stored, order):
    steps = [lambda: teach(stored, "x", 30, SWAP), lambda: teach(stored, "abc")]
    for step in reversed(steps) if order == "bad last" else steps:
        step()
        if order != "together":
            stored.make_head()
    stored.make_head()
    assert listed(stored) == {("x", "cat", "dog", "disputed"), ("x", "dog", "cat", "disputed")}
    assert samples(stored) == {"cat": 90, "dog": 90, "owl": 240}
    assert {item.looks_like for item in stored.standing("x").left_out} == {"cat", "dog"}
    assert stored.standing("a").left_out == ()


def test_honest_devices_that_come_one_at_a_time_outvote_an_earlier_one(fleet):
    teach(fleet, "x", like=SWAP)
    for device in "abc":
        fleet.make_head()
        teach(fleet, device)
    fleet.make_head()
    assert {entry[0] for entry in listed(fleet)} == {"x"}
    assert samples(fleet)["cat"] == 90


def test_only_the_task_with_wrong_labels_is_set_aside(fleet):
    teach(fleet, "abcx")
    fleet.make_head()
    teach(fleet, "x", 30, SWAP)
    fleet.make_head()
    assert {(d.first_task, d.images) for d in fleet.status().disputes} == {(1, 150)}


def test_a_correction_or_the_operator_ends_a_dispute(fleet):
    teach(fleet, "abc")
    cats, dogs, _ = teach(fleet, "x", like=SWAP)
    fleet.make_head()
    fleet.send("x", amendment(cats, "dog"))
    fleet.send("x", amendment(dogs, "cat"))
    teach(fleet, "y", like=SWAP)
    fleet.make_head()
    assert {entry[0] for entry in listed(fleet)} == {"y"}
    fleet.operator.accept("y")
    fleet.make_head()
    assert (listed(fleet), samples(fleet)["cat"]) == (set(), 150)


def test_a_mistyped_name_is_set_aside_and_its_merge_is_suggested(fleet):
    teach(fleet, "abc")
    fleet.teach("x", "catt", like="cat")
    assert "catt" not in fleet.make_head().names
    (merge,) = fleet.status().suggested_merges
    assert (merge.class_name, merge.into) == ("catt", "cat")
    fleet.operator.merge_classes("catt", "cat")
    fleet.make_head()
    assert (listed(fleet), fleet.status().suggested_merges, samples(fleet)["cat"]) == (
        set(),
        [],
        110,
    )


def test_two_names_that_several_devices_use_are_only_a_suggestion(fleet):
    teach(fleet, "abc", 20)
    for device in "xy":
        fleet.teach(device, "feline", 20, like="cat")
    fleet.make_head()
    assert listed(fleet) == set()
    assert [(m.class_name, m.into) for m in fleet.status().suggested_merges] == [("feline", "cat")]


def test_honest_differences_are_no_disputes(fleet):
    for device in "abcd":
        teach(fleet, device)
        fleet.teach(device, "none", 20, like=f"the wall behind {device}")
        fleet.make_head()
    for device, like in ("a", {}), ("b", {"up": "down", "down": "up"}):
        for name in "up", "down":
            fleet.teach(device, name, 10, like=like.get(name))
    fleet.make_head()
    assert (listed(fleet), fleet.status().suggested_merges) == (set(), [])


def test_a_sole_devices_swapped_task_is_set_aside_and_the_rest_is_published(stored):
    teach(stored, "a", 20)
    stored.make_head()
    teach(stored, "a", 20, SWAP)
    stored.teach("a", "eel")
    assert "eel" in stored.make_head().names
    assert listed(stored) == {("a", "cat", "dog", "harmful"), ("a", "dog", "cat", "harmful")}
    teach(stored, "a", 20)
    stored.make_head()
    assert stored.status().suggested_merges == []
    assert samples(stored) == {"cat": 200, "dog": 200, "owl": 300, "eel": 20}


def test_a_correction_is_never_held_back(fleet):
    cats, dogs, _ = teach(fleet, "a", 20, SWAP)
    before = fleet.make_head().prototypes
    fleet.send("a", amendment(cats, "dog"))
    fleet.send("a", amendment(dogs, "cat"))
    teach(fleet, "a")
    after = fleet.make_head().prototypes
    assert listed(fleet) == set()
    assert after[0] == pytest.approx(before[1], abs=0.02)


@pytest.mark.parametrize("devices", ["ab", "abc", "abcde"])
def test_what_most_devices_agree_on_is_change(fleet, devices):
    teach(fleet, devices, 12)
    fleet.make_head()
    *first, last = devices[: len(devices) // 2 + 1]
    teach(fleet, first, 3, SWAP)
    fleet.make_head()
    assert {entry[0] for entry in listed(fleet)} == set(first)
    teach(fleet, last, 3, SWAP)
    fleet.make_head()
    assert listed(fleet) == set()


@pytest.mark.parametrize("earlier", ["abx", "ab"])
@pytest.mark.parametrize(("first", "second"), [("cat", "dog"), ("dog", "cat")])
def test_dropping_one_half_of_a_swap_leaves_the_other_set_aside(fleet, earlier, first, second):
    teach(fleet, earlier)
    fleet.teach("d", "eel")
    fleet.make_head()
    teach(fleet, "x", 3, SWAP)
    fleet.make_head()
    fleet.operator.drop("x", first, 1)
    for _ in range(2):
        fleet.make_head()
        assert listed(fleet) == {("x", second, first, "disputed")}
        teach(fleet, "a")


@pytest.mark.parametrize("other", ["a shelf", "owl"])
def test_a_catch_all_class_that_is_a_real_class_at_one_site_is_no_dispute(fleet, other):
    teach(fleet, "abcde")
    for device, thing in zip("abcde", ["a wall"] * 3 + [other, "cat"], strict=True):
        fleet.teach(device, "none", 8, like=thing)
    fleet.make_head()
    assert (listed(fleet), fleet.status().suggested_merges) == (set(), [])


def test_once_a_sole_devices_change_is_accepted_more_of_it_is_taken_in(fleet):
    teach(fleet, "a", 60)
    fleet.make_head()
    teach(fleet, "a", like=SWAP)
    fleet.make_head()
    assert len(fleet.operator.accept("a")) == 2
    teach(fleet, "a", like=SWAP)
    fleet.make_head()
    assert listed(fleet) == set()


def test_dropping_a_first_task_that_was_the_mistake_takes_the_rest_in(fleet):
    teach(fleet, "a", like=SWAP)
    fleet.make_head()
    teach(fleet, "a")
    fleet.make_head()
    assert {entry[3] for entry in listed(fleet)} == {"harmful"}
    fleet.operator.drop(task=0)
    fleet.make_head()
    assert (listed(fleet), samples(fleet)["cat"]) == (set(), 30)


def test_a_long_history_does_not_make_an_old_swap_the_first_word(fleet, monkeypatch):
    monkeypatch.setattr(class_reading, "CLASS_SAMPLE", 8)
    monkeypatch.setattr(class_reading, "_NEWEST_SAMPLE", 8)
    for count, like in (3, None), (6, SWAP), (200, None), (3, None):
        teach(fleet, "a", count, like)
        fleet.make_head()
    assert {(d.first_task, d.last_task, d.images) for d in fleet.status().disputes} == {(1, 1, 30)}
