"""The methods' arithmetic, with no sockets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fcil_aggregator.methods import discriminant, paper, warm
from fcil_aggregator.methods.base import GroupSample, Job, Statistics
from fcil_aggregator.schedule import Schedule
from fcil_aggregator.settings import Settings
from fcil_aggregator.tally import summarise
from fcil_edge.refine import refine
from fcil_proto.arrays import Array
from fcil_proto.head import softmax
from fcil_proto.messages import Update

CLASSES, FEATURES = 6, 10
_rng = np.random.default_rng(0)
CENTRES, MIXING = (
    _rng.normal(size=(CLASSES, FEATURES)),
    np.eye(FEATURES) + _rng.random((FEATURES, FEATURES)) / 3,
)


def draw(count, seed):
    """[classes, count, features] from Gaussians that share one covariance."""
    noise = np.random.default_rng(seed).normal(size=(CLASSES, count, FEATURES))
    return (CENTRES[:, None] + noise @ MIXING).astype("f4")


def statistics(images):
    groups = images.reshape(CLASSES, -1, 5, FEATURES).mean(axis=2)
    count = groups.shape[1]
    classes = [
        summarise(own, np.full(count, 5, "f4"), ["a"] * count, defend=True) for own in groups
    ]
    residuals = np.vstack([item.residuals() for item in classes])
    rows = np.repeat(np.arange(CLASSES), count)
    return Statistics(
        list(range(CLASSES)),
        list("abcdef"),
        np.array([item.mean for item in classes]),
        np.full(CLASSES, 5 * count, "f4"),
        np.zeros(CLASSES, "f4"),
        residuals.T @ residuals,
        CLASSES * (count - 1),
        GroupSample(
            np.vstack([item.groups for item in classes]), np.full(len(rows), 5, "f4"), rows
        ),
        1.0,
    )


def test_group_means_give_the_covariance_and_the_pooled_discriminant():
    images = draw(2000, 1)
    known = statistics(images)
    spread = discriminant.covariance(known, unit=False)
    assert spread.estimate == pytest.approx(MIXING.T @ MIXING, abs=0.5)
    test, labels = draw(500, 2).reshape(-1, FEATURES), np.repeat(np.arange(CLASSES), 500)
    pooled = LinearDiscriminantAnalysis().fit(
        images.reshape(-1, FEATURES), np.repeat(range(6), 2000)
    )
    scores = softmax(discriminant.calibrated(known, spread, unit=False).logits(test))
    accuracy = np.mean(scores.argmax(axis=1) == labels)
    assert accuracy > pooled.score(test, labels) - 0.03
    assert scores.max(axis=1).mean() == pytest.approx(accuracy, abs=0.05)


def test_the_temperature_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(5000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert discriminant.temperature(8 * logits, labels) == pytest.approx(1 / 8, rel=0.06)


def learn(answer):
    """The outcome of `fclpf-warm`, and the heads that it sent."""
    job = Job(statistics(draw(100, 1)), "s", "none", Settings(), None, None, True, True)
    learning, sent, updates = warm.learn(job, rounds=True), [], None
    try:
        while True:
            step = learning.send(updates)
            sent.append(step.head)
            updates = {name: Update(0, arrays) for name, arrays in answer(step).items()}
    except StopIteration as finished:
        return finished.value, sent


def honest(step):
    images, labels = draw(100, 1).reshape(-1, FEATURES), np.repeat(np.arange(CLASSES), 100)
    return {
        str(n): refine(step.head, [images[n::5]], labels[n::5], 5, step.recipe(0).bits)
        for n in range(5)
    }


def accuracy(head):
    guesses = (draw(500, 2) @ head.weights.T + head.bias).argmax(axis=-1)
    return np.mean(guesses == np.arange(CLASSES)[:, None])


def test_a_round_is_kept_if_devices_score_it_better_and_dropped_if_worse():
    outcome, sent = learn(honest)
    assert (outcome.rounds, outcome.head.model.digest) == (1, sent[1].model.digest)

    def worse(step):
        loss = {"loss": Array.of(np.array([1.0 + step.index]))}
        return {name: arrays | loss for name, arrays in honest(step).items()}

    outcome, sent = learn(worse)
    assert (outcome.rounds, outcome.residual) == (0, None)
    assert outcome.head.model.digest == sent[0].model.digest


@pytest.mark.parametrize("scale", [1, 1e5])
def test_a_liar_who_is_alone_in_a_round_cannot_wreck_the_head(scale):
    def liar(step):
        noise = scale * np.random.default_rng(3).normal(size=(CLASSES, FEATURES))
        lies = {"loss": Array.of(np.array([1 / (1 + step.index)])), "weights": Array.of(noise)}
        return {"liar": honest(step)["0"] | lies}

    outcome, sent = learn(liar)
    assert accuracy(outcome.head) > accuracy(sent[0]) - 0.03


@given(st.permutations(range(12)))
def test_a_class_does_not_depend_on_the_order_of_its_groups(order):
    means, sizes, devices = draw(12, 0)[0], np.arange(5, 17, dtype="f4"), np.array(list("abcd" * 3))
    one = summarise(means, sizes, list(devices), defend=True)
    other = summarise(means[order], sizes[order], list(devices[order]), defend=True)
    assert np.array_equal(one.mean, other.mean)
    assert np.array_equal(one.residuals(), other.residuals())


@pytest.mark.parametrize(
    ("value", "size"), [(lambda x: 1e5 * x, 5), (lambda x: -x, 5), (lambda x: x + 0.5, 100_000)]
)
def test_a_minority_cannot_move_a_prototype_far(value, size):
    means = (3 + np.random.default_rng(0).normal(size=(50, 200)) / 5**0.5).astype("f4")
    sizes, devices = np.full(50, 5, "f4"), list(map(str, range(50)))
    clean = summarise(means, sizes, devices, defend=True)
    assert clean.mean == pytest.approx(means.mean(axis=0), abs=1e-4)
    means[:5], sizes[:5] = value(means[:5]), size
    error = np.linalg.norm(summarise(means, sizes, devices, defend=True).mean - clean.mean)
    undefended = np.linalg.norm(summarise(means, sizes, devices, defend=False).mean - clean.mean)
    assert error < min(1.6, undefended / 4)


def test_the_papers_rate_and_unweighted_average():
    assert [paper.rate(n, 100) for n in (0, 50, 100)] == pytest.approx([0.1, 0.1**1.5, 0.01])
    updates = [Update(0, {"w": Array.of(np.array([value]))}) for value in (1.0, 2.0, 6.0)]
    assert paper.average(updates)["w"].tolist() == [3]


def test_a_task_closes_on_a_quorum_on_quiet_or_at_its_deadline():
    assert Schedule(Settings()).is_due(0, 0, arrivals=1, online=1, ready=1)
    assert not Schedule(Settings()).is_due(1e9, 0, arrivals=0, online=1, ready=1)
    quiet = Schedule(Settings())
    assert [quiet.is_due(now, 0, 1, 10, 1) for now in (0, 1, 2)] == [False, False, True]
    assert [quiet.is_due(now, 1, 1, 10, 1) for now in (3, 6, 13)] == [False, False, True]
    trickle = Schedule(Settings())
    assert [now for now in range(31) if trickle.is_due(now, 0, now + 1, 10, 1)] == [30]
