"""The terms of FCS (Li, Peng and Zhou, CVPR 2024) and of FedProx (Li et al., MLSys 2020)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fcil_backbone.settings import FcsTraining


class Terms(NamedTuple):
    """The five scalars of FCS eq. 10, before their weights."""

    classification: Tensor
    distillation: Tensor
    prototypes: Tensor
    calibration: Tensor
    contrast: Tensor


def classification(logits: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Return the mean cross-entropy of logits [N, C] divided by `temperature`, for labels [N]."""
    return functional.cross_entropy(logits / temperature, labels)


def distillation(features: Tensor, old_features: Tensor) -> Tensor:
    """Return the distillation loss of FCS eq. 1, for features [N, D].

    As in the authors' code, one norm spans the batch.
    """
    norm: Tensor = torch.linalg.vector_norm(features - old_features)
    return norm


def augment_prototypes(prototypes: Tensor, variances: Tensor, generator: torch.Generator) -> Tensor:
    """Return prototypes [P, D] plus Gaussian noise: Aug in FCS eq. 2 and 7.

    The noise's variance is the mean of `variances` [C], each class's variance averaged over
    dimensions.
    """
    noise = torch.empty_like(prototypes).normal_(generator=generator)
    return prototypes + noise * variances.mean().sqrt()


def prototype_loss(
    head: nn.Module, prototypes: Tensor, labels: Tensor, outputs: int, temperature: float
) -> Tensor:
    """Compute FCS eq. 2 for augmented prototypes [P, D], or eq. 7 when they are also calibrated.

    Only the head learns from it, and only its first `outputs` rows compete: not the mixed pairs.
    """
    return classification(head(prototypes.detach())[:, :outputs], labels, temperature)


def transport_cost(calibrated: Tensor, features: Tensor) -> Tensor:
    """Compute FCS eq. 6: the cost of eq. 3, taken over a batch (eq. 4) with eq. 5's distance.

    `calibrated` [N, D] is the old extractor's features after the calibration network.
    """
    distances: Tensor = torch.linalg.vector_norm(calibrated - features, dim=1)
    return distances.mean()


def contrast(
    queries: Tensor,
    keys: Tensor,
    labels: Tensor,
    temperature: float,
    prototypes: Tensor | None = None,
) -> Tensor:
    """Compute FCS eq. 8, or eq. 9 when `prototypes` [P, D] join the negatives.

    The result is averaged over the batch.

    `queries` and `keys` [N, D] are two views of the images with `labels` [N].
    """
    others = keys if prototypes is None else torch.cat([keys, prototypes])
    similarity = functional.normalize(queries) @ functional.normalize(others.detach()).T
    log_shares = (similarity / temperature).log_softmax(1)[:, : len(keys)]
    positive = labels[:, None] == labels
    return -((log_shares * positive).sum(1) / positive.sum(1)).mean()


def total(terms: Terms, weights: FcsTraining) -> Tensor:
    """Return the weighted sum of the terms: FCS eq. 10."""
    return (
        terms.classification
        + weights.distillation * terms.distillation
        + weights.prototypes * terms.prototypes
        + weights.calibration * terms.calibration
        + weights.contrast * terms.contrast
    )


def proximal(weights: Tensor, start: Tensor, mu: float) -> Tensor:
    """Return FedProx's term: mu/2 times the squared distance of weights [W] from `start`.

    `start` has the weights with which the round began.
    """
    return mu / 2 * (weights - start).square().sum()
