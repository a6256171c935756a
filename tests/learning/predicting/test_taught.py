import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcil_learning.predicting.taught import RunningStatistics, TaughtRows, even_share


@given(st.integers(0, 1000), st.integers(1, 40), st.sampled_from([8, 200]))
def test_statistics_do_not_depend_on_how_the_rows_are_paged(seed, page, dim):
    rng, running = np.random.default_rng(seed), RunningStatistics()
    means, views = rng.normal(size=(2, 30, dim)).astype("f4"), rng.integers(1, 9, (2, 30))
    for start in range(0, 30, page):
        for name, own, sizes in zip("ab", means, views.astype("f4"), strict=True):
            part = slice(start, start + page)
            running.add(TaughtRows(name, own[part], sizes[part], sizes[part]))
    known = running.statistics(running.totals)
    prototypes = np.einsum("cg,cgd->cd", views, means) / views.sum(axis=1, keepdims=True)
    residuals = ((means - prototypes[:, None]) * np.sqrt(views[..., None])).reshape(60, dim)
    assert np.allclose(known.means, prototypes, atol=1e-5)
    assert np.allclose(known.scatter.matrix(), residuals.T @ residuals, atol=1e-2)
    assert (known.views.tolist(), known.degrees_of_freedom) == (views.sum(axis=1).tolist(), 58)


def test_the_sums_of_a_view_are_put_together_and_uncounted_frames_weigh_nothing():
    means = np.array([[1], [2], [6], [0], [3], [6], [50], [9]], "f4")
    views = np.array([1, 3 / 4, 1 / 4, 1 / 3, 1 / 3, 1 / 3, 5, 0], "f4")
    together, sizes = TaughtRows("a", means, views, np.ones(8)).by_view()
    assert together[:, 0] == pytest.approx([1, 3, 3, 50], abs=0.01)
    assert sizes == pytest.approx([1, 1, 1, 5], abs=0.01)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=9), st.integers(1, 200))
def test_an_even_share_is_the_largest_that_fits(counts, room):
    share = even_share(counts, room)
    assert np.minimum(counts, share).sum() <= room
    assert share == max(counts) or np.minimum(counts, share + 1).sum() > room
