"""What a device answers an aggregator that asks whatever it likes."""

import numpy as np
import pytest
from msgspec.structs import replace

from fcil_edge.sync.events import AnswerRound
from fcil_learning.heads.scaling import Scaling
from fcil_learning.heads.synthetic import made_up_head
from fcil_proto.head import Head
from fcil_proto.messages import Plan, Train

pytestmark = pytest.mark.fcil_fleet(1)
GRADIENT = {"gradient": True}


@pytest.fixture
def fleet(fcil_fleet):
    """Its device has shared the classes "0" and "1" in a task that is still open."""
    with fcil_fleet.task():
        share(fcil_fleet, "0", "1")
        yield fcil_fleet


def share(fleet, *labels):
    fleet.teach(0, *labels, count=45)
    fleet[0].share()


def head_for(fleet, seed=0, classes=3, **changes):
    info = fleet[0].extractor().info
    head = made_up_head(np.random.default_rng(seed), classes, info.dim)
    return Head(replace(head.model, space=info.space, **changes))


def ask(fleet, head, recipe):
    plan = Plan("fclpf-warm", "sqrt-l2", 100, 8, True, 10, spaces=(head.space,))
    return fleet[0]._rounds.answer(AnswerRound(Train(0, head.model, recipe), head, plan)).arrays


def test_a_view_enters_one_gradient_even_across_a_restart(fleet):
    first = ask(fleet, head_for(fleet), GRADIENT)
    assert first["weights"].values().any()
    fleet.restart_device(0)
    assert not ask(fleet, head_for(fleet, seed=1), GRADIENT)
    assert not ask(fleet, head_for(fleet), GRADIENT | {"temperature": 2.0})
    assert not ask(fleet, head_for(fleet, classes=1), GRADIENT)
    assert ask(fleet, head_for(fleet), GRADIENT) == first


def test_later_views_get_a_gradient_of_their_own(fleet):
    ask(fleet, head_for(fleet), GRADIENT)
    share(fleet, "2", "3")
    mass = ask(fleet, head_for(fleet, classes=4), GRADIENT)["mass"].values()
    assert list(mass > 0) == [False, False, True, True]


def test_only_two_scorings_follow_and_say_only_whether_the_loss_fell(fleet):
    head = head_for(fleet)
    assert not ask(fleet, head, {})
    assert ask(fleet, head.rescaled(1e3), GRADIENT)["loss"].values() == [1]
    assert ask(fleet, head, {})["loss"].values() == [0]
    assert ask(fleet, head.rescaled(1e3), {})["loss"].values() == [2]
    assert not ask(fleet, head.rescaled(2), {})
    assert ask(fleet, head, {})["loss"].values() == [0]


def test_a_head_that_reads_features_in_another_way_gets_no_answer(fleet):
    head = head_for(fleet)
    clipping = Scaling(np.zeros(head.dim), np.full(head.dim, 1e-6))
    assert not ask(fleet, clipping.attach(head), GRADIENT)
    assert not ask(fleet, head_for(fleet, transform="none"), GRADIENT)
    assert ask(fleet, head, GRADIENT)


def test_a_sample_of_many_views_keeps_groups_whole_and_classes_even(fleet, monkeypatch):
    share(fleet, "2", "3")
    head = head_for(fleet, classes=4)
    monkeypatch.setattr("fcil_learning.methods.warm.FclpfWarm.example_values", 100 * head.dim)
    assert ask(fleet, head, GRADIENT)["mass"].values() * 500 == pytest.approx([20] * 4, abs=5)
