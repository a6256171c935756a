import pytest

from fcil_proto.errors import InputError
from raw_device import amendment


def names(stored):
    return sorted(stored.make_head().names)


def test_a_block_holds_whoever_teaches_and_ends_with_nothing_lost(stored):
    operator = stored.operator
    stored.teach("a", "cola")
    stored.teach("wrong", "cola")
    cats = stored.teach("a", "cat")
    operator.drop("wrong")
    operator.rename_class("cola", "Old cola")
    assert operator.block_class("COLA")
    stored.teach("a", "owl")
    later = stored.teach("b", "old cola", like="cola")
    stored.send("a", amendment(cats, "cola"))
    assert (names(stored), stored.status().blocked) == (["owl"], {"Old cola": 60})
    told = stored.standing("b")
    assert told.blocked == ("cola", "old cola")
    assert [(item.cause, set(item.groups)) for item in told.left_out] == [("blocked", {*later.ids})]
    for refused in (
        lambda: operator.accept(class_name="cola"),
        lambda: operator.merge_classes("cola", "owl"),
        lambda: operator.rename_class("owl", "old cola"),
    ):
        with pytest.raises(InputError, match="unblock"):
            refused()
    assert operator.accept("b") == []

    stored.send("a", amendment(cats, "cat", 2))
    assert names(stored) == ["cat", "owl"]
    operator.unblock_class("old cola")
    assert names(stored) == ["Old cola", "cat", "owl"]
    assert (stored.status().views["Old cola"], stored.status().blocked) == (40, {})
    with pytest.raises(InputError, match="not blocked"):
        operator.unblock_class("cola")


def test_a_block_outlasts_a_removal_and_reaches_a_pinned_head(stored):
    stored.teach("a", "cola")
    stored.teach("a", "cat")
    stored.make_head()
    stored.operator.pin()
    stored.operator.block_class("cola")
    assert names(stored) == ["cat"]
    stored.operator.unpin()
    stored.operator.remove_class("cola")
    assert not stored.operator.block_class("never taught")
    for name in "cola", "never taught":
        stored.teach("b", name)
    assert names(stored) == ["cat"]
