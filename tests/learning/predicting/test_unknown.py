import numpy as np
import pytest

from fcil_learning.predicting.classifier import Classifier
from made_up_features import World, fleet_head


def unknown_share(head, features):
    return np.mean([prediction.unknown for prediction in Classifier.of(head).predict(features)])


@pytest.mark.parametrize("classes", [1, 2, 30])
@pytest.mark.parametrize(("views", "unrelated"), [(5, 3), (100, 1.2)])
def test_unrelated_images_are_unknown_and_known_ones_seldom_at_any_size(classes, views, unrelated):
    """One group of each class does not show that distances vary less here than those of photos."""
    world = World(classes, separation=0.3)
    head = world.head([views] * classes)
    assert unknown_share(head, np.vstack([world.draw(n, 50) for n in range(classes)])) < 0.1
    assert unknown_share(head, World(separation=unrelated, seed=1).draw(0, 100)) > 0.9


def test_a_class_that_varies_far_more_than_the_others_is_judged_by_its_own_spread():
    tight, loose = World(noise=0.3), World(seed=1)
    head = fleet_head({str(n): tight.draw(n, 50) for n in range(4)} | {"z": loose.draw(0, 50)})
    assert unknown_share(head, loose.draw(0, 100)) < 0.3
