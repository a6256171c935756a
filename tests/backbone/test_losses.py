"""Each expected value is worked out by hand, or by plain loops over the paper's formula."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, tensor

from fcil_backbone import losses
from fcil_backbone.settings import FcsTraining


def test_classification_divides_logits_by_the_temperature():
    loss = losses.classification(tensor([[0.1, 0.0], [0.2, 0.2]]), tensor([0, 1]), 0.1)
    assert loss.item() == pytest.approx((math.log(1 + math.exp(-1)) + math.log(2)) / 2)


def test_equation_1_is_one_norm_over_the_batch():
    # The differences are (3, 4) and (0, 12): 13 in all, where the mean of the norms is 8.5.
    assert losses.distillation(tensor([[4.0, 5], [1, 13]]), torch.ones(2, 2)).item() == 13


def test_equal_features_give_finite_gradients():
    features = torch.ones(2, 3, requires_grad=True)
    same = torch.ones(2, 3)
    (losses.distillation(features, same) + losses.transport_cost(same, features)).backward()
    assert features.grad.eq(0).all()


def test_prototype_noise_has_the_mean_class_variance():
    generator = torch.Generator().manual_seed(0)
    noisy = losses.augment_prototypes(torch.full((500, 100), 7.0), tensor([1.0, 17.0]), generator)
    assert (noisy.mean().item(), noisy.std().item()) == pytest.approx((7, 3), abs=0.03)


@pytest.fixture
def head():
    """Two class rows that read one feature each, and a mixed-pair row that would always win."""
    head = nn.Linear(2, 3, bias=False)
    head.weight.data = tensor([[1.0, 0], [0, 1], [50, 50]])
    return head


def test_equation_2(head):
    loss = losses.prototype_loss(head, tensor([[0.3, 0.1]]), tensor([0]), 2, 0.1)
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-2)))


def test_equation_7_trains_the_head_but_not_the_calibration(head):
    swap = nn.Linear(2, 2, bias=False)
    swap.weight.data = tensor([[0.0, 1], [1, 0]])
    loss = losses.prototype_loss(head, swap(tensor([[0.3, 0.1]])), tensor([0]), 2, 0.1)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(1 + math.exp(2)))
    assert swap.weight.grad is None
    assert head.weight.grad[:2].ne(0).all()


def test_equations_3_to_6_are_the_mean_distance():
    assert losses.transport_cost(tensor([[4.0, 5], [1, 13]]), torch.ones(2, 2)).item() == 8.5


def test_equations_8_and_9_by_hand():
    axes, labels = torch.eye(2), tensor([0, 1])
    # At tau = 0.5 each query scores 2 with its own key and 0 with the other.
    alone = losses.contrast(3 * axes, 5 * axes, labels, 0.5)
    assert alone.item() == pytest.approx(math.log(1 + math.exp(-2)))
    # A prototype along the first axis scores 2 with the first query and 0 with the second.
    crowded = losses.contrast(3 * axes, 5 * axes, labels, 0.5, tensor([[9.0, 0]]))
    expected = (math.log(2 + math.exp(-2)) + math.log(1 + 2 * math.exp(-2))) / 2
    assert crowded.item() == pytest.approx(expected)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=7), st.integers(0, 3), st.integers(0, 99))
def test_equation_9_against_its_sums(labels, prototypes, seed):
    count = len(labels)
    vectors = np.random.default_rng(seed).normal(size=(2 * count + prototypes, 4))
    unit = [vector / math.hypot(*vector) for vector in vectors]
    expected = 0
    for i in range(count):
        scores = [math.exp(unit[i] @ other / 0.07) for other in unit[count:]]
        positives = [p for p in range(count) if labels[p] == labels[i]]
        expected -= sum(math.log(scores[p] / sum(scores)) for p in positives) / len(positives)
    queries, keys, negatives = tensor(vectors).split([count, count, prototypes])
    loss = losses.contrast(queries, keys, tensor(labels), 0.07, negatives)
    assert loss.item() == pytest.approx(expected / count, abs=1e-9)


def test_equation_10():
    weights = FcsTraining(distillation=10, prototypes=100, calibration=1000, contrast=0.1)
    total = losses.total(losses.Terms(*tensor([1.0, 2, 3, 4, 5])), weights)
    assert total.item() == 4321.5


def test_fedprox_term():
    assert losses.proximal(tensor([4.0, 5]), torch.ones(2), 0.1).item() == pytest.approx(1.25)
