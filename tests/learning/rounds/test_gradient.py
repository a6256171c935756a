from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from fcil_learning.heads.statistics import statistics_of
from fcil_learning.heads.synthetic import made_up_head
from fcil_learning.rounds import gradient, pseudo
from fcil_learning.rounds.blending import centred
from fcil_proto.head import transform

LABELS, SIZES = np.repeat([1, 3], 50), np.full(20, 5)


def case(classes=5, dim=12, seed=2):
    rng = np.random.default_rng(seed)
    features = transform(rng.normal(size=(len(LABELS), dim)).astype(np.float32), "sqrt-l2")
    return made_up_head(rng, classes, dim), features


def update(head, features, labels=LABELS, sizes=SIZES):
    pages = np.split(features, [7])
    arrays = gradient.gradient(head, pages, labels, sizes, temperature=1.0, floor=5, step=0.05)
    return arrays["weights"].values(), arrays["mass"].values()


def test_the_loss_agrees_with_torch_on_built_pseudo_features():
    head, features = case()
    data = pseudo.TrainingSet(features, LABELS, head.prototypes)
    x, y = data.batch(np.arange(len(data)))
    losses = cross_entropy(
        torch.tensor(x @ head.weights.T + head.bias), torch.tensor(y), reduction="none"
    )
    shares = np.where(np.arange(len(y)) < len(LABELS), 1, gradient.PSEUDO_WEIGHT) / 500
    found = gradient.loss(head, np.split(features, [7]), LABELS)
    assert found == pytest.approx(shares @ losses.numpy(), rel=1e-4)


def test_before_clipping_and_noise_it_is_autograds_gradient_inside_groups():
    head, features = case()
    logits = torch.tensor(features @ head.weights.T + head.bias, requires_grad=True)
    (cross_entropy(logits, torch.tensor(LABELS), reduction="sum") / 500).backward()
    with (
        mock.patch.object(gradient, "ERROR_LENGTH", 2),
        mock.patch.object(gradient, "blend", lambda errors, *_: centred(errors, SIZES)),
    ):
        weights, mass = update(head, features)
    assert weights == pytest.approx(logits.grad.numpy().T @ centred(features, SIZES), abs=5e-5)
    assert mass == pytest.approx([0, 40 / 500, 0, 40 / 500, 0])


def test_the_aggregator_expects_what_views_like_its_own_give_on_average():
    head, rng = case()[0], np.random.default_rng(3)
    views = (head.prototypes[:, None] + 0.5 * rng.normal(size=(5, 1000, 12))).astype("f4")
    means, fives = views.reshape(5, 200, 5, 12).mean(axis=2), np.full(200, 5, "f4")
    known = statistics_of({name: (own, fives) for name, own in zip(head.names, means, strict=True)})
    labels = np.repeat(np.arange(5), 1000)
    weights, mass = update(head, np.vstack(views), labels, np.full(1000, 5))
    expected = gradient.expected_gradient(known, head, np.outer(mass, np.ones(5)), 1.0)
    assert np.linalg.norm(weights - expected) < 0.4 * np.linalg.norm(weights)


def test_the_noise_is_repeatable_but_needs_every_feature_to_predict():
    head, features = case()
    other = features.copy()
    other[-1, -1] += 1e-6
    first = update(head, features)[0]
    assert np.array_equal(update(head, features)[0], first)
    assert np.linalg.norm(update(head, other)[0] - first) > 0.2 * np.linalg.norm(first)


def test_however_many_classes_there_are_the_rows_hold_little_of_any_view():
    head, features = case(classes=300, dim=1000)
    weights = update(head.rescaled(300), features)[0]
    span = np.linalg.qr(weights[weights.any(axis=1)].T)[0]
    offsets = centred(features, SIZES)
    assert span.shape[1] == 8
    assert (np.square(offsets @ span).sum(axis=1) / np.square(offsets).sum(axis=1)).max() < 0.35


def test_too_few_views_give_no_gradient():
    head, features = case()
    weights, mass = update(head, features[:70], LABELS[:70], SIZES[:14])
    assert not weights.any()
    assert not mass.any()


def test_a_thin_classs_views_weigh_at_most_twice_as_much_as_others():
    head, features = case()
    head.views[1] = 15
    _, mass = update(head, features)
    assert mass[1] == pytest.approx(2 * mass[3])
