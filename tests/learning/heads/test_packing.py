"""Heads that follow one another: few bytes, and no error that builds up."""

import numpy as np
import pytest

from fcil_learning.heads.packing import Packer, makes_no_difference
from fcil_learning.heads.statistics import statistics_of
from fcil_learning.methods import method_named
from fcil_learning.methods.base import Job, build_alone
from fcil_proto.arrays import WHOLE
from fcil_proto.codec import decode, encode
from fcil_proto.errors import ProtocolError
from fcil_proto.head import Head, transform

CLASSES, FEATURES = 40, 256


class Growing:
    def __init__(self, groups):
        self.rng = np.random.default_rng(0)
        self.centres = self.rng.gamma(40, size=(CLASSES + 1, FEATURES))
        self.groups = {label: self.means(label, groups) for label in range(CLASSES)}
        self.head = None

    def views(self, label, count):
        raw = self.centres[label] * self.rng.gamma(2, size=(count, FEATURES))
        return transform(raw, "sqrt-l2").astype(np.float32)

    def means(self, label, count):
        return self.views(label, 5 * count).reshape(count, 5, -1).mean(axis=1)

    def add(self, label, count):
        earlier = self.groups.get(label, np.zeros((0, FEATURES), np.float32))
        self.groups[label] = np.vstack([earlier, self.means(label, count)])

    def build(self, previous):
        known = statistics_of(
            {str(k): (v, np.full(len(v), 5, "f4")) for k, v in self.groups.items()}
        )
        return build_alone(
            method_named("prototypes"), Job(known, "", "sqrt-l2", previous=previous)
        ).head


def test_a_device_that_took_every_step_has_the_head_of_one_that_joined_today():
    fleet = Growing(40)
    head = held = fleet.build(None)
    whole, sizes = len(head.packed_weights.matrix.data), []
    for label in [*range(12), CLASSES]:
        fleet.add(label, 2)
        last, head = head, fleet.build(head)
        message = decode(encode(head.without(held.digests, last)))
        held = Head(message, held)
        sizes.append(len(message.weights.matrix.data) if message.weights else 0)
    assert message.relative
    assert held.model == head.model
    assert max(sizes) < whole / 5
    test = np.vstack([fleet.views(label, 50) for label in range(CLASSES)])

    def accuracy(head):
        guesses = np.array(head.names)[(test @ head.weights.T + head.bias).argmax(axis=1)]
        return np.mean(guesses.astype(int) == np.repeat(range(CLASSES), 50))

    assert accuracy(held) > accuracy(fleet.build(None)) - 0.02
    with pytest.raises(ProtocolError, match="does not have"):
        Head(message)


def test_a_head_goes_whole_if_the_held_one_is_not_kept():
    fleet = Growing(10)
    old = fleet.build(None)
    fleet.add(0, 10)
    new = fleet.build(old)
    assert Head(new.without(old.digests), old).model == new.model
    assert not new.without(old.digests).relative
    assert not makes_no_difference(old, new)


def test_a_class_that_has_gone_leaves_no_trace_in_the_weights():
    fleet = Growing(10)
    old = fleet.build(None)
    del fleet.groups[0]
    assert fleet.build(old).model == fleet.build(None).model


def test_the_same_ledger_makes_no_difference():
    fleet = Growing(10)
    old = fleet.build(None)
    assert makes_no_difference(old, fleet.build(old))


def far_and_near(gap):
    """Three classes on a line, two of them `gap` apart, with their exact head."""
    rng, direction = np.random.default_rng(0), np.linspace(0.2, 1, 16)
    places = {"idle": 1, "off": -1, "worn": 1 + gap}
    sizes = np.full(40, 5, "f4")
    means = {k: v * direction + rng.normal(0, gap / 40, (40, 16)) for k, v in places.items()}
    known = statistics_of({name: (rows.astype("f4"), sizes) for name, rows in means.items()})
    weights = known.means - known.means.mean(axis=0)
    return known, weights, -np.vecdot(weights, known.means + known.means.mean(axis=0)) / 2


def test_the_step_and_the_prototypes_are_as_fine_as_the_nearest_classes_need():
    known, weights, bias = far_and_near(0.002)
    head = Packer(known, "", "none", 4).quantised(weights, bias, np.ones(16, "f4"))
    views = known.means[known.sample.rows] * (1 - 5**0.5) + 5**0.5 * known.sample.means
    assert ((views @ head.weights.T + head.bias).argmax(axis=1) == known.sample.rows).all()
    assert (head.prototypes @ head.weights.T + head.bias).argmax(axis=1).tolist() == [0, 1, 2]
    assert head.packed_weights.matrix.bits == WHOLE
    again = Packer(known, "", "none", 4, previous=head).quantised(weights, bias, np.ones(16, "f4"))
    assert makes_no_difference(head, again)
