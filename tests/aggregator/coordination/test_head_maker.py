"""The head depends on what the ledger holds, and on nothing else."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st

from fcil_aggregator.coordination import class_reading
from fcil_aggregator.store import groups, schema, sums
from raw_device import amendment
from stored_fleet import StoredFleet

NAMES = st.sampled_from(["cat", "dog", "owl"])
STEPS = st.lists(
    st.tuples(
        st.sampled_from(["teach", "teach", "mislabel", "relabel", "withdraw", "drop", "accept"]),
        st.sampled_from("abcd"),
        NAMES,
        st.integers(1, 12),
        st.booleans(),
    ),
    min_size=2,
    max_size=12,
)


def play(folder, steps, *, restart):
    with StoredFleet(folder) as fleet:
        taught = {device: fleet.teach(device, "eel") for device in "abcd"}
        for revision, (kind, device, name, count, ends_task) in enumerate(steps, 1):
            if kind in ("teach", "mislabel"):
                like = "eel" if kind == "mislabel" else None
                taught[device] = fleet.teach(device, name, count, like=like)
            elif kind in ("relabel", "withdraw"):
                label = name if kind == "relabel" else None
                fleet.send(device, amendment(taught[device], label, revision))
            else:
                getattr(fleet.operator, kind)(device)
            if ends_task:
                fleet.make_head()
                if restart:
                    fleet.restart()
        return fleet.make_head().model, fleet.status().views


@settings(max_examples=12)
@given(STEPS, st.sampled_from([8, 1024]))
def test_restarts_change_nothing(steps, sample):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(class_reading, "CLASS_SAMPLE", sample)
        (steady, views), (restarted, same_views) = (
            play(Path(folder, str(restart)), steps, restart=restart) for restart in (False, True)
        )
    assert (steady.weights, steady.bias, views) == (restarted.weights, restarted.bias, same_views)


def test_taking_groups_out_leaves_no_trace(stored, tmp_path):
    def totals(fleet):
        with fleet.database.snapshot() as db:
            return db.scalars(sa.select(schema.sums.c.total).order_by("class_id")).all()

    with StoredFleet(tmp_path / "clean") as clean:
        for fleet in stored, clean:
            for name in "cat", "dog":
                fleet.teach("a", name, 40)
            fleet.make_head()
        extra = stored.teach("b", "cat", 30)
        stored.teach("c", "dog", 30)
        stored.make_head()
        stored.send("b", amendment(extra, None))
        stored.operator.drop("c")
        assert stored.make_head().classes == clean.make_head().classes
        assert totals(stored) == totals(clean)


def test_a_task_reads_no_more_of_a_long_history(tmp_path, monkeypatch):
    fetch, read = groups.fetch, []

    def counting(*arguments, **options):
        read.append(len(found := fetch(*arguments, **options)))
        return found

    monkeypatch.setattr(groups, "fetch", counting)
    counts = []
    with StoredFleet(tmp_path) as fleet:
        fleet.teach("a", "dog")
        for more in 8, 40:
            for _ in range(more):
                fleet.teach("a", "cat", 250)
            fleet.make_head()
            read.clear()
            fleet.teach("a", "cat", 2)
            head = fleet.make_head()
            counts.append(sum(read))
        assert counts[0] == counts[1]
        assert head.views[0] == pytest.approx(5 * (48 * 250 + 4), rel=0.01)
        with fleet.database.snapshot() as db:
            (total,) = sums.totals(db, head.classes[0].id)
    assert np.allclose(head.prototypes[0], total.means[fleet.space], atol=1e-3)
