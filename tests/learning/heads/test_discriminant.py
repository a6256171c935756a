import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fcil_learning.heads import discriminant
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
