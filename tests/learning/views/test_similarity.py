import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcil_learning.views.similarity import HASH_BITS, differing_bits, similarity_hashes


@given(st.integers(0, 1000), st.sampled_from([64, 512, 1408, 8192]), st.floats(0.05, 3))
def test_the_share_of_bits_that_differ_is_the_angle_over_pi(seed, dim, angle):
    one, across = np.linalg.qr(np.random.default_rng(seed).normal(size=(dim, 2)))[0].T
    hashes = similarity_hashes(np.array([one, np.cos(angle) * one + np.sin(angle) * across]))
    share = differing_bits(hashes, hashes)[0, 1] / HASH_BITS
    assert share == pytest.approx(angle / np.pi, abs=0.07)


def test_hashes_are_those_that_devices_have_stored():
    # Sums of small whole numbers are exact, so no processor rounds them otherwise.
    feature = (np.arange(1408) * 7 % 11).astype("f4")
    assert similarity_hashes(feature[None]).tobytes()[:8].hex() == "5e294154555f0eb7"
