import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcil_learning.heads.linalg import Symmetric


@given(st.integers(0, 1000), st.sampled_from([7, 128, 300]), st.integers(1, 200), st.booleans())
def test_every_form_of_a_matrix_divides_as_numpy_solves(seed, dim, count, is_dense):
    rng = np.random.default_rng(seed)
    rows, vectors = (rng.normal(size=(n, dim)).astype("f4") for n in (count, 3))
    ridge, removed = rng.uniform(1, 3, dim).astype("f4"), rows[: count // 3]
    matrix = Symmetric.of_dense(rows.T @ rows) if is_dense else Symmetric.of_rows(rows)
    matrix = matrix.plus(removed, -1).times(0.1)
    plain = 0.1 * (rows.T @ rows - removed.T @ removed).astype(float)
    assert np.allclose(matrix.matrix(), plain, atol=1e-3)
    assert np.allclose(matrix.diagonal(), plain.diagonal(), atol=1e-3)
    assert matrix.quadratic(vectors) == pytest.approx(np.vdot(vectors @ plain, vectors), rel=1e-3)
    solved = np.linalg.solve(plain + np.diag(ridge), vectors.T).T
    assert np.allclose(matrix.divider(ridge)(vectors), solved, atol=1e-3)
