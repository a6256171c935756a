import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fcil_learning.heads import discriminant
from fcil_learning.heads.statistics import statistics_of
from fcil_learning.methods.base import Job
from fcil_learning.methods.prototypes import HeadTraining
from fcil_proto.head import softmax
from made_up_features import statistics


def test_group_means_give_the_covariance_and_the_pooled_discriminant():
    rng = np.random.default_rng(0)
    centres, mixing = rng.normal(size=(6, 1, 10)), np.eye(10) + rng.random((10, 10)) / 3
    train, test = (centres + rng.normal(size=(6, n, 10)) @ mixing for n in (2000, 500))
    known = statistics(dict(zip("abcdef", train.astype("f4"), strict=True)), "none")
    shared = discriminant.covariance(known, unit=False)
    assert shared.estimate.matrix() == pytest.approx(mixing.T @ mixing, abs=0.5)

    test, labels = test.reshape(-1, 10), np.repeat(range(6), 500)
    pooled = LinearDiscriminantAnalysis().fit(train.reshape(-1, 10), np.repeat(range(6), 2000))
    scores = softmax(discriminant.calibrated(known, shared, unit=False).logits(test))
    accuracy = np.mean(scores.argmax(axis=1) == labels)
    assert accuracy > pooled.score(test, labels) - 0.03
    assert scores.max(axis=1).mean() == pytest.approx(accuracy, abs=0.05)


def test_the_temperature_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(5000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert discriminant.temperature(8 * logits, labels) == pytest.approx(1 / 8, rel=0.06)


def test_a_far_class_does_not_hide_the_one_column_that_tells_two_others_apart():
    rng, places = np.random.default_rng(0), {"idle": 600, "off": 0, "worn": 606}

    def rows(name, count):
        return ((rng.normal(size=(count, 16)) + places[name] * np.eye(16)[0]) / units).astype("f4")

    units = np.where(np.arange(16), 1, 300)  # As a scaling leaves them.
    sizes = np.full(20, 5, "f4")
    known = statistics_of({k: (rows(k, 100).reshape(20, 5, 16).mean(1), sizes) for k in places})
    head = HeadTraining(Job(known, "", "none"), 32, exact=True).without_rounds()
    for row, name in enumerate(places):
        scores = softmax(rows(name, 500) @ head.weights.T + head.bias)
        assert np.mean(scores.argmax(axis=1) == row) > 0.95
        assert scores[:, row].mean() > 0.7
