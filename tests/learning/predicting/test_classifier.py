import numpy as np
import pytest

from fcil_learning.predicting.classifier import Classifier
from fcil_proto.errors import InputError
from made_up_features import World

WORLD = World(separation=0.25)
CLASSIFIER = Classifier.of(WORLD.head([100] * 6))


def test_a_batch_is_predicted_as_its_rows_are_and_as_it_is_scored():
    features = np.vstack([WORLD.draw(n, 50) for n in range(6)])
    together = CLASSIFIER.predict(features, top=9)
    alone = [CLASSIFIER.predict(feature[None])[0] for feature in features]
    rows, scores = CLASSIFIER.best(features)
    assert [p.label for p in together] == [p.label for p in alone] == [f"{n:02}" for n in rows]
    assert [p.score for p in together] == pytest.approx(scores, abs=1e-3)
    assert [p.novelty for p in together] == pytest.approx([p.novelty for p in alone], abs=1e-2)
    odds = [score for _, score in together[0].top]
    assert (len(odds), sum(odds)) == (6, pytest.approx(1))
    assert odds == sorted(odds, reverse=True)


def test_classes_limit_the_choice():
    for prediction in CLASSIFIER.predict(WORLD.draw(0, 5), classes=[" 02", "04", "02"]):
        assert sorted(name for name, _ in prediction.top) == ["02", "04"]
        assert sum(score for _, score in prediction.top) == pytest.approx(1)
    assert CLASSIFIER.predict(WORLD.draw(0, 1), classes="03")[0].top == [("03", 1)]


@pytest.mark.parametrize(("classes", "cause"), [([], "empty"), (["cat"], "'cat'"), ([3.5], "text")])
def test_classes_that_cannot_be_chosen_are_refused(classes, cause):
    with pytest.raises(InputError, match=cause):
        CLASSIFIER.predict(WORLD.draw(0, 1), classes=classes)


def test_wrong_labels_are_doubted_and_right_or_new_ones_are_not():
    features = WORLD.draw(1, 100)
    assert CLASSIFIER.doubted(features, ["00"] * 100).count("01") > 80
    assert CLASSIFIER.doubted(features, ["01"] * 100).count(None) > 95
    assert CLASSIFIER.doubted(features[:2], ["new", "new"]) == [None, None]
    assert Classifier.empty("sqrt-l2").doubted(features[:1], ["00"]) == [None]
