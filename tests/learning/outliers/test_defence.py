import numpy as np
import pytest

from fcil_learning.heads.statistics import summarise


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
