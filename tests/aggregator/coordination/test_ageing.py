"""`max_age`, and dropping by age."""

import numpy as np
import pytest

from fcil_aggregator.coordination.ageing import NEWEST_VIEWS
from fcil_aggregator.settings import make_settings
from fcil_proto.errors import InputError
from raw_device import amendment
from stored_fleet import StoredFleet
from support import let_days_pass

ENOUGH = NEWEST_VIEWS // 5
"""Groups."""


def views(stored):
    return {entry.name: entry.views for entry in stored.make_head().classes}


def test_old_groups_expire_but_for_each_classs_newest_views(stored):
    stored.restart(max_age="90d")
    for name in "cat", "dog", "owl":
        stored.teach("a", name, 10)
    stored.make_head()
    let_days_pass(stored.operator, 91)
    newer = stored.teach("b", "cat", ENOUGH)
    stored.teach("b", "dog", ENOUGH - 1)
    everything = {"cat": 50 + NEWEST_VIEWS, "dog": 45 + NEWEST_VIEWS, "owl": 50}
    assert views(stored) == everything | {"cat": NEWEST_VIEWS}
    (shown,) = stored.status().expired
    assert (shown.device_name, shown.class_name, shown.images) == ("a", "cat", 50)

    stored.send("b", amendment(newer, None))
    assert views(stored)["cat"] == 50
    stored.send("b", amendment(newer, "cat", 2))
    assert views(stored)["cat"] == NEWEST_VIEWS
    stored.restart(max_age=None)
    assert views(stored) == everything
    stored.restart(max_age="90d")
    assert views(stored)["cat"] == NEWEST_VIEWS
    assert stored.operator.accept("a", "cat", set_aside=True) == []
    assert [item.reason for item in stored.operator.accept("a", "cat")] == ["expired"]
    assert (views(stored), stored.status().expired) == (everything, [])


def test_a_device_is_told_of_each_expired_group_once(stored):
    stored.restart(max_age="1d")
    mark, taught = b"", []
    for _ in range(4):
        taught.append(stored.teach("a", "cat", ENOUGH))
        stored.make_head()
        let_days_pass(stored.operator, 2)
        standing = stored.standing("a", mark)
        told = [(item.reason, item.cause, set(item.groups)) for item in standing.left_out]
        assert told == [("dropped", "expired", set(old.ids)) for old in taught[-2:-1]]
        mark = standing.mark
    stored.operator.accept(task=0)
    (back,) = stored.standing("a", mark).left_out
    assert (back.reason, set(back.groups)) == ("", set(taught[0].ids))
    (whole,) = stored.standing("a", bytes(10)).left_out
    assert len(whole.groups) == 2 * ENOUGH


def test_drop_and_accept_by_age(stored):
    for name in "cat", "dog", "owl":
        stored.teach("a", name)
        stored.make_head()
        let_days_pass(stored.operator, 10)
    stored.teach("a", "eel")
    for criteria, left in (
        ({"older_than": "15d"}, {"owl", "eel"}),
        ({"older_than": "0s", "before_task": 1}, {"dog", "owl", "eel"}),
        ({"before_task": 3}, {"eel"}),
        ({"older_than": "31d"}, {"cat", "dog", "owl", "eel"}),
    ):
        dropped = stored.operator.drop(**criteria)
        assert (views(stored).keys(), len(dropped)) == (left, 4 - len(left))
        stored.operator.accept(**criteria)
        assert len(views(stored)) == 4
    with pytest.raises(InputError, match="90d"):
        stored.operator.drop(older_than=90)


@pytest.mark.parametrize("seed", range(2))
def test_what_has_expired_does_not_depend_on_when_it_was_looked_for(tmp_path, seed):
    def last_head(folder, max_age):
        rng = np.random.default_rng(seed)
        with StoredFleet(tmp_path / folder, defence=False, max_age=max_age) as stored:
            for task in range(6):
                stored.teach("a", str(rng.choice(["cat", "dog"])), int(rng.integers(2, 9)))
                stored.make_head()
                let_days_pass(stored.operator, int(rng.integers(0, 3)))
                if rng.random() < 0.3:
                    stored.operator.drop(task=task)
            stored.restart(max_age="60h")
            stored.teach("a", "owl")
            return views(stored), [(p.class_name, p.images) for p in stored.status().expired]

    assert last_head("all along", "60h") == last_head("at the end", None)


def test_max_age_needs_a_unit():
    with pytest.raises(InputError, match=r"max_age, 90 is not a time such as .*'90d'"):
        make_settings({"max_age": 90})
