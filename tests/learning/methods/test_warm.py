"""The rounds of `fclpf-warm`, with no sockets."""

import numpy as np
import pytest

from fcil_learning.methods import method_named
from fcil_learning.methods.base import Examples, Job, Round, resume
from fcil_proto.arrays import Array
from made_up_features import statistics

CLASSES, FEATURES = 6, 10
METHOD = method_named("fclpf-warm")
_rng = np.random.default_rng(0)
CENTRES = _rng.normal(size=(CLASSES, FEATURES))
MIXING = np.eye(FEATURES) + _rng.random((FEATURES, FEATURES)) / 3


def draw(count, seed):
    """[classes, count, features] from Gaussians that share one covariance."""
    noise = np.random.default_rng(seed).normal(size=(CLASSES, count, FEATURES))
    return (CENTRES[:, None] + noise @ MIXING).astype("f4")


def build(answer):
    """The outcome, and the heads that were sent for rounds."""
    known = statistics(dict(zip("abcdef", draw(100, 1), strict=True)), "none")
    building, sent = METHOD.build(Job(known, "", "none", has_rounds=True)), []
    step = resume(building, None)
    while isinstance(step, Round):
        sent.append(step.head)
        step = resume(building, answer(step))
    return step, sent


def honest(step):
    features, labels = draw(100, 1).reshape(-1, FEATURES), np.repeat(np.arange(CLASSES), 100)
    by_device = features.reshape(-1, 5, 5, FEATURES).swapaxes(0, 1)
    own_labels, sizes = labels[::5], np.full(CLASSES * 4, 5)
    return {
        str(n): METHOD.answer(step.recipe, step.head, Examples(list(own), own_labels, sizes), 5)
        for n, own in enumerate(by_device)
    }


def accuracy(head):
    guesses = (draw(500, 2) @ head.weights.T + head.bias).argmax(axis=-1)
    return np.mean(guesses == np.arange(CLASSES)[:, None])


def test_a_round_is_kept_if_devices_score_it_better():
    outcome, sent = build(honest)
    assert (outcome.rounds, outcome.head.model.digest) == (1, sent[1].model.digest)
    assert outcome.residual is not None


def test_a_round_is_dropped_if_devices_score_it_worse():
    def worse(step):
        loss = {"loss": Array.of(np.array([1.0 + step.index]))}
        return {name: arrays | loss for name, arrays in honest(step).items()}

    outcome, sent = build(worse)
    assert (outcome.rounds, outcome.residual) == (0, None)
    assert outcome.head.model.digest == sent[0].model.digest


@pytest.mark.parametrize("scale", [1, 1e5])
def test_a_liar_who_is_alone_in_a_round_cannot_wreck_the_head(scale):
    def liar(step):
        noise = scale * np.random.default_rng(3).normal(size=(CLASSES, FEATURES))
        lies = {"loss": Array.of(np.array([1 / (1 + step.index)])), "weights": Array.of(noise)}
        return {"liar": honest(step)["0"] | lies}

    outcome, sent = build(liar)
    assert accuracy(outcome.head) > accuracy(sent[0]) - 0.03


def test_one_gradient_is_asked_for_and_no_more_scorings_than_a_device_gives():
    recipes = []

    def never_better(step):
        recipes.append(step.recipe)
        loss = {"loss": Array.of(np.array([1.0]))}
        return {name: arrays | loss for name, arrays in honest(step).items()}

    build(never_better)
    assert list(map(METHOD.is_scoring, recipes)) == [False] + [True] * METHOD.most_scorings


@pytest.mark.parametrize("temperature", [0.0, float("nan"), "hot", None])
def test_a_device_sits_out_at_a_temperature_that_makes_no_sense(temperature):
    head = build(lambda _: {})[0].head
    examples = Examples([draw(100, 1)[0]], np.zeros(100, int))
    assert METHOD.answer({"gradient": True, "temperature": temperature}, head, examples, 5) == {}
