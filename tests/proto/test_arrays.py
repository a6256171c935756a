import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from fcil_proto.arrays import Array
from fcil_proto.errors import ProtocolError

values = arrays(np.float32, array_shapes(max_dims=3), elements=st.floats(-1e4, 1e4, width=32))


@given(values)
def test_32_bits_are_exact(array):
    assert np.array_equal(Array.of(array).values(), array)


@given(values)
def test_8_bits_are_within_half_a_step(array):
    step = np.ptp(array, axis=-1, keepdims=True) / 255
    assert (np.abs(Array.of(array, 8).values() - array) <= step / 2 + 1e-2).all()


@given(values)
def test_4_bits_keep_the_shape_and_the_range(array):
    decoded = Array.of(array, 4).values()
    assert decoded.shape == array.shape
    assert array.min() - 1e-2 <= decoded.min() <= decoded.max() <= array.max() + 1e-2


def test_4_bits_cost_under_half_a_byte_and_lose_little():
    array = np.random.default_rng(0).normal(size=(100, 511))
    packed = Array.of(array, 4)
    assert len(packed.data) < 0.47 * array.size
    assert np.std(packed.values() - array) < 0.12


def test_a_constant_array_survives_4_bits():
    assert np.array_equal(Array.of(np.full((50, 4000), 3.0), 4).values(), np.full((50, 4000), 3.0))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1.0001e6, -3e38])
@pytest.mark.parametrize("others", [[1], [1] * 100, [-1e6] * 100])
def test_wild_values_are_refused(bad, others):
    assert Array.of(np.array(others)).values().tolist() == others
    with pytest.raises(ValueError, match="NaN, infinity"):
        Array.of(np.array([*others, bad]))


def test_bytes_must_fit_the_shape():
    with pytest.raises(ValueError, match="do not fit"):
        Array((2, 3), 32, bytes(20))
    with pytest.raises(ProtocolError, match=r"\(2,\) where \(3,\)"):
        Array.of(np.zeros(2)).values(3)


def test_codes_that_inflate_too_far_are_refused():
    bomb = zlib.compress(bytes(10**7), wbits=-15)
    with pytest.raises(ValueError, match="do not fit"):
        Array((2 * 10**7,), 4, bomb, bytes(8))
