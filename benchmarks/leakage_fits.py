"""Ways to guess a device's features from its answers to rounds, for leakage.py.

Each gives offsets [N, D] of views from their group means. None sees a feature.
"""

from dataclasses import dataclass

import numpy as np
import torch

from fcil_learning.rounds import gradient
from fcil_learning.rounds.blending import centred
from fcil_proto.head import Head

STEPS, RATE = 100, 0.2
ASSUMED_NOISES = 0.02, 0.4
"""Shares of an update that the fit puts down to noise. It tries each."""
RIDGE = 0.01


class Fleetwide:
    """The prototypes [C, D] and the covariance, from more images than a ledger would give."""

    def __init__(self, by_class):
        self.prototypes = np.array([own.mean(axis=0) for own in by_class])
        residuals = np.vstack([own - own.mean(axis=0) for own in by_class])
        self.covariance = residuals.T @ residuals / len(residuals)
        self.group_offsets = [
            own.reshape(-1, 5, own.shape[1]).mean(axis=1) - own.mean(axis=0) for own in by_class
        ]
        variances, axes = np.linalg.eigh(self.covariance)
        self.axes = axes.T[::-1]
        deviations = np.sqrt(variances + RIDGE * variances.mean())
        self.whiten, self.colour = axes / deviations, (axes * deviations).T


@dataclass
class Ledger:
    """A device's groups: means [G, D], sizes [G], classes [G], and the numbers that order them."""

    means: np.ndarray
    sizes: np.ndarray
    classes: np.ndarray
    numbers: np.ndarray

    def by_view(self, values):
        return np.repeat(values, self.sizes, axis=0)


@dataclass
class Answer:
    """To one round, from the views at `places`, whose rows in the head are `labels`."""

    head: Head
    recipe: dict
    arrays: dict
    places: np.ndarray
    labels: np.ndarray

    def sums(self):
        """The rows [K] that were sent, and their values [K, D]."""
        values = self.arrays["weights"].values() / self.head.columns
        rows = np.flatnonzero(values.any(axis=1))
        return rows, values[rows]


def updates_in(answers):
    return [item for item in answers if "weights" in item.arrays and len(item.sums()[0])]


def tensor(values):
    """In float64, since a crafted head can make gradients too small to square in float32."""
    return torch.tensor(np.asarray(values, np.float64))


def error_weights(answer, logits):
    """As the device has them before it blends them, but differentiable."""
    errors = torch.softmax(logits / answer.recipe.get("temperature", 1), 1)
    errors = errors - torch.nn.functional.one_hot(torch.tensor(answer.labels), logits.shape[1])
    errors = errors / (errors.norm(dim=1, keepdim=True) / gradient.ERROR_LENGTH).clamp(min=1)
    return errors / tensor(answer.head.views[answer.labels, None])


def matched_gradients(fleet, ledger, answers):
    """The likeliest Gaussian features whose gradients are those that were sent.

    They lie in the span of the sent rows and the head's, so the search is held to that.
    """
    updates = updates_in(answers)
    if not updates:
        return
    sums = [item.sums() for item in updates]
    spanning = [values @ fleet.whiten for _, values in sums]
    spanning += [
        item.head.weights[rows] @ fleet.colour.T
        for item, (rows, _) in zip(updates, sums, strict=True)
    ]
    basis = np.linalg.qr(np.vstack(spanning).T)[0].T
    to_offsets, means = basis @ fleet.colour, ledger.by_view(ledger.means)
    terms = [
        (
            item,
            rows,
            tensor(means[item.places] @ item.head.weights.T + item.head.bias),
            tensor(to_offsets @ item.head.weights.T),
            tensor(whitened @ basis.T),
            float(np.square(whitened).mean()),
        )
        for item, (rows, _), whitened in zip(updates, sums, spanning, strict=False)
    ]
    centring = tensor(centred(np.eye(len(means)), ledger.sizes))
    for noise in ASSUMED_NOISES:
        start = np.random.default_rng(0).normal(size=(len(means), len(basis)))
        free = tensor(0.3 * start).requires_grad_()
        optimiser = torch.optim.Adam([free], RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
        for _ in range(STEPS):
            latent = centring @ free
            cost = latent.square().sum()
            for item, rows, at_means, to_logits, sent, size in terms:
                own = latent[item.places]
                weights = error_weights(item, at_means + own @ to_logits)[:, rows]
                cost = cost + ((weights.T @ own - sent) / size**0.5).square().sum() / noise
            optimiser.zero_grad()
            cost.backward()
            optimiser.step()
            schedule.step()
        yield (centring @ free).detach().numpy() @ to_offsets


def without_rounds(fleet, ledger):
    """Each group's views are spread along ways in which other devices' groups of its class vary.

    Matching rewards any such spread, so this is what a fit with rounds must be compared with.
    """
    by_class = {label: fleet.group_offsets[label] for label in np.unique(ledger.classes)}
    axes = {label: np.linalg.svd(own, full_matrices=False).Vh for label, own in by_class.items()}
    for choices in {label: own[:3] for label, own in axes.items()}, by_class:
        groups = zip(ledger.means, ledger.classes, ledger.sizes, strict=True)
        yield np.vstack([_most_alike(fleet, choices[group[1]], *group) for group in groups])


def _most_alike(fleet, rows, mean, label, size):
    """`size` of `rows` or their opposites, each as long as a view's usual offset."""
    rows = np.vstack([unit(rows), -unit(rows), np.zeros((size, rows.shape[1]))])
    chosen = np.argsort(rows @ (fleet.prototypes[label] - mean))[:size]
    return rows[chosen] * np.sqrt(np.trace(fleet.covariance))


def nearest_rows(fleet, ledger, answers):
    """Each group's views are taken to be the rows that are most like its mean."""
    found = [item.sums()[1] for item in updates_in(answers)]
    if found:
        rows, groups = (
            np.vstack(found),
            zip(ledger.means, ledger.classes, ledger.sizes, strict=True),
        )
        yield np.vstack([_most_alike(fleet, rows, *group) for group in groups])


def probed_view(fleet, ledger, answers):
    """For the heads of `leakage.probing_losses`, whose losses are projections of one view."""
    probes = [item for item in answers if item.head.names[-1] == "probe"]
    if not probes:
        return
    group = most_exposed(fleet, ledger)
    directions = np.array([item.head.weights[-1] for item in probes])
    losses = np.array([item.arrays["loss"].values()[0] for item in probes], float)
    logits = np.log(np.expm1(losses.clip(1e-9, 100)))
    surprises = logits - [item.head.bias[-1] for item in probes] - directions @ ledger.means[group]
    reach = directions @ fleet.covariance
    offsets = np.zeros((ledger.sizes.sum(), len(fleet.covariance)))
    offsets[ledger.sizes[:group].sum()] = (
        np.linalg.lstsq(reach @ directions.T, surprises)[0] @ reach
    )
    yield offsets


def most_exposed(fleet, ledger):
    """The group that is furthest from its prototype."""
    return np.linalg.norm(ledger.means - fleet.prototypes[ledger.classes], axis=1).argmax()


def told_weights(ledger, answers, blends):
    """The best linear estimate for someone who is told each view's weights, but not their noise.

    `blends` has those weights [n, K], and the noise that was added to them, for each update.
    """
    weights, noises, sums = [], [], []
    for item, (rows, clean, noise) in zip(answers, blends, strict=True):
        weights.append(np.zeros((ledger.sizes.sum(), len(rows))))
        scale = max(np.linalg.norm(clean), 1e-300)
        weights[-1][item.places] = clean / scale
        noises += [np.square(noise / scale).sum() / len(rows)] * len(rows)
        sums.append((item.arrays["weights"].values() / item.head.columns)[rows] / scale)
    if weights:
        known = np.hstack(weights)
        gram = known.T @ known + np.diag(noises) + 1e-3 * np.eye(len(noises)) / len(noises)
        yield known @ np.linalg.solve(gram, np.vstack(sums))


def unit(rows):
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-30)
