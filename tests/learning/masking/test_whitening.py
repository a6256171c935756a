import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcil_learning.masking.whitening import PublicImages, Whitener, digest_of
from fcil_proto.arrays import Array
from fcil_proto.errors import InputError, ProtocolError
from fcil_proto.masking.pieces import UNITS, to_words
from fcil_proto.messages import Whitening

FEATURES = np.random.default_rng(0).gamma(2, size=(300, 12)).astype(np.float32)


@given(st.integers(0, 2**32), st.lists(st.integers(-30, 5), min_size=4, max_size=4))
def test_no_whitening_makes_a_view_longer_than_the_noise_allows_for(seed, powers):
    rng = np.random.default_rng(seed)
    shapes = (12,), (12,), (int(rng.integers(1, 9)), 12), (50, 12)
    *arrays, views = (
        (rng.normal(size=shape) * 10.0**power).astype(np.float32)
        for shape, power in zip(shapes, powers, strict=True)
    )
    words = to_words(Whitener(Whitening(*map(Array.of, arrays)))(views), 4)
    assert max(sum(n * n for n in row) for row in words.tolist()) <= UNITS[4] ** 2


@pytest.mark.parametrize("transform", ["none", "sqrt-l2"])
def test_a_mean_goes_back_to_a_feature_that_projects_to_it(transform):
    public = PublicImages.measure(FEATURES * np.arange(1, 13, dtype=np.float32), transform, 3)
    mean = np.random.default_rng(1).normal(size=12) / 10
    assert public.whitener.project(public.unwhitened(mean)[None])[0] == pytest.approx(
        mean, abs=5e-3
    )


def test_what_is_stored_gives_the_same_whitening():
    public = PublicImages.measure(FEATURES, "sqrt-l2", 1)
    assert digest_of(PublicImages.load(public.stored()).whitening) == digest_of(public.whitening)


def test_copies_of_a_few_images_are_too_few():
    with pytest.raises(InputError, match="There are 10"):
        PublicImages.measure(np.tile(FEATURES[:10], (30, 1)), "sqrt-l2", 1)


@pytest.mark.parametrize("shape", [(), (12,), (3, 11), (2, 3, 12)])
def test_arrays_that_do_not_fit_are_refused(shape):
    with pytest.raises(ProtocolError):
        Whitener(Whitening(*map(Array.of, (FEATURES[0], FEATURES[1], np.ones(shape)))))
