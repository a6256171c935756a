import numpy as np
import pytest

from fcil_learning.heads.statistics import summarise
from fcil_learning.outliers.class_model import ClassGroups, believed_views, fit


@pytest.mark.parametrize(
    ("lie", "size"), [(lambda x: 1e5 * x, 5), (lambda x: -x, 5), (lambda x: x + 0.5, 100_000)]
)
def test_a_minority_cannot_move_a_prototype_far(lie, size):
    means = (3 + np.random.default_rng(0).normal(size=(50, 200)) / 5**0.5).astype("f4")
    sizes, devices = np.full(50, 5, "f4"), list(range(50))
    clean = summarise(means, sizes, devices, defend=True)
    assert clean.mean == pytest.approx(means.mean(axis=0), abs=1e-4)
    means[:5], sizes[:5] = lie(means[:5]), size
    defended, undefended = (
        np.linalg.norm(summarise(means, sizes, devices, defend=defend).mean - clean.mean)
        for defend in (True, False)
    )
    assert defended < min(1.6, undefended / 4)


def groups(*batches):
    """Each batch is a device, a task, where its views lie, and its number of groups."""
    rng = np.random.default_rng(0)
    rows = [row[:3] for row in batches for _ in range(row[3])]
    devices, tasks, places = zip(*rows, strict=True)
    means = np.array(places)[:, None] + rng.normal(size=(len(rows), 16)) / 5**0.5
    return ClassGroups(means.astype("f4"), np.full(len(rows), 5, "f4"), devices, np.array(tasks))


@pytest.mark.parametrize(("movers", "least", "most"), [("a", 0, 0.05), ("ab", 0.95, 1)])
def test_new_data_far_from_its_class_counts_only_if_most_devices_have_it(movers, least, most):
    table = groups(*((device, 0, 0, 20) for device in "abc"), *((d, 1, 10, 4) for d in movers))
    shares = believed_views(table) / table.views
    assert least <= shares[table.tasks == 1].mean() <= most
    assert shares[table.tasks == 0].mean() > 0.95


def test_many_small_batches_show_what_none_shows_alone():
    honest = ((device, 0, 0, 40) for device in "abc")
    model = fit(groups(*honest, *(("x", task, 0.3, 1) for task in range(30))))
    assert model.suspects[0].device == "x"
    assert len(model.suspects[0].tasks) > 25
