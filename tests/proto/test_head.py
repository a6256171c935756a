import numpy as np
import pytest
from msgspec.structs import replace

from fcil_learning.heads.synthetic import made_up_head
from fcil_proto.arrays import Array
from fcil_proto.codec import encode
from fcil_proto.errors import ProtocolError
from fcil_proto.head import Head, digest, softmax, transform
from fcil_proto.messages import Weights


def head(classes):
    made = made_up_head(np.random.default_rng(0), classes, 256)
    return Head(replace(made.model, digest=digest(made.model.weights)))


def test_the_transform_keeps_signs_and_gives_unit_length():
    assert transform(np.array([9.0, -16, 0]), "sqrt-l2") == pytest.approx([0.6, -0.8, 0])
    assert transform(np.array([9.0, 16, 0]), "sqrt-l2") == pytest.approx([0.6, 0.8, 0])
    assert transform(np.zeros(3), "sqrt-l2").tolist() == [0, 0, 0]


def test_softmax_does_not_overflow():
    assert softmax(np.array([1e4, 1e4 + np.log(3)])) == pytest.approx([0.25, 0.75])


def test_nothing_that_a_device_has_is_sent_again():
    old, new = head(10), head(12)
    message = new.without(old.digests)
    assert message.classes[:10] == tuple(range(10))
    assert Head(message, old).model == new.model
    warmer = new.rescaled(0.5).without(new.digests)
    assert len(encode(warmer)) < 250
    assert Head(warmer, new).weights == pytest.approx(new.weights / 2)


def test_a_head_that_refers_to_what_the_device_lacks_is_refused():
    with pytest.raises(ProtocolError, match="does not have"):
        Head(head(12).without(head(10).digests), head(3))


def in_steps(classes, numbers):
    weights = Weights(Array.of_integers(np.asarray(numbers, np.int16)))
    return Head(replace(head(classes).model, weights=weights, digest=digest(weights)))


def test_a_head_made_from_a_decoded_one_is_the_same_as_a_fresh_one():
    numbers = np.random.default_rng(0).integers(-9, 9, (12, 256))
    old, new = in_steps(10, numbers[:10]), in_steps(12, numbers + (numbers == 3))
    assert old.prototypes.shape == old.weights.shape
    message = new.without(old.digests, old)
    assert message.relative
    followed = Head(message, old)
    for made in followed, Head(new.without(new.digests), followed):
        assert made.model == new.model
        for part in "centre", "prototypes", "weights":
            assert np.array_equal(getattr(made, part), getattr(new, part))


def test_a_change_that_takes_weights_out_of_range_is_refused():
    held = in_steps(2, 1500 * np.eye(2, 256))
    with pytest.raises(ProtocolError, match="out of range"):
        Head(replace(held.model, relative=True), held)
