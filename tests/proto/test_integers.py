import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fcil_proto import integers
from fcil_proto.arrays import Array
from fcil_proto.errors import ProtocolError


@given(
    arrays(np.int16, st.integers(0, 300), elements=st.integers(-20, 20)), st.integers(-2047, 2047)
)
def test_numbers_come_back_exactly(numbers, outlier):
    numbers[:1] = outlier
    assert np.array_equal(integers.unpack(integers.pack(numbers), len(numbers)), numbers)


@pytest.mark.parametrize("deviation", [0.25, 0.5, 3])
def test_they_cost_little_more_than_their_entropy(deviation):
    numbers = np.rint(np.random.default_rng(0).normal(0, deviation, 100_000)).astype(np.int16)
    shares = np.unique(numbers, return_counts=True)[1] / len(numbers)
    entropy = -shares @ np.log2(shares)
    assert 8 * len(integers.pack(numbers)) / len(numbers) < 1.03 * entropy + 0.03


def test_what_does_not_fit_its_shape_is_refused():
    data = integers.pack(np.arange(-20, 20, dtype=np.int16))
    endless = zlib.compress(b"\xff" * 10**6, wbits=-15)
    for given_data, count in (data, 400), (data, 8), (data[:-9], 40), (b"\xff", 1), (endless, 8):
        with pytest.raises(ProtocolError):
            integers.unpack(given_data, count)


@given(arrays(np.float32, (3, 20), elements=st.floats(-1e3, 1e3, width=32)), st.floats(0, 10))
def test_steps_grow_to_suit_the_values(values, step):
    packed = Array.in_steps(values, step)
    (used,) = np.frombuffer(packed.ranges, "<f4")
    assert np.abs(packed.values() - values).max() <= 0.501 * used + 1e-30


def test_a_number_past_the_largest_is_refused():
    with pytest.raises(ProtocolError):
        integers.unpack(integers.pack(np.array([0, integers.LARGEST + 1], np.int16)), 2)


def test_the_bytes_are_those_that_devices_have_stored():
    numbers, rows = np.array([0, 3, -1, 0, 2], np.int16), [0b01101000, 64, 0b10100000, 128, 0]
    assert list(zlib.decompress(integers.pack(numbers), wbits=-15)) == rows
