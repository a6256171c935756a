import numpy as np

from fcil_learning.heads import discriminant
from fcil_learning.heads.thin_classes import raised_bias
from made_up_features import World, statistics


def raised_for(counts):
    world = World(len(counts))
    known = statistics({world.names[n]: world.draw(n, count) for n, count in enumerate(counts)})
    shared = discriminant.covariance(known, unit=True)
    head = discriminant.solve(known, shared)
    return raised_bias(known, shared, head.weights, head.bias, unit=True)


def test_classes_of_much_the_same_size_are_left_alone():
    assert not raised_for([100, 60, 80]).any()


def test_the_fewer_views_a_class_has_the_more_it_is_raised():
    raised = raised_for([200, 200, 40, 10, 5])
    assert raised[0] == raised[1] == 0 < raised[2] < raised[3] < raised[4]


def test_a_class_of_five_views_is_recognised_beside_classes_of_270():
    recalls = np.mean(
        [(w := World(5, seed=seed)).recalls(w.head([270] * 4 + [5])) for seed in range(3)], axis=0
    )
    assert recalls[-1] > 50
    assert recalls[:-1].mean() > 90
