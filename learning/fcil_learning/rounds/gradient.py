"""A round of `fclpf-warm`: a device's loss and gradient, and the gradient that was expected.

The gradient is only the part that group means cannot give: how errors vary with features inside
each group. docs/explanation/privacy.md says what it reveals.
"""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np

from fcil_learning.heads.statistics import Statistics
from fcil_learning.heads.surrogate import view_residuals
from fcil_learning.heads.thin_classes import excess_noise
from fcil_learning.rounds.blending import SecretNoise, blend, group_means
from fcil_learning.rounds.pseudo import TrainingSet
from fcil_proto.arrays import Array, Floats, Ints
from fcil_proto.head import Head, softmax

PSEUDO_WEIGHT = 0.1
"""In the loss, a pseudo feature counts for this much of the real one that it was made from."""
ERROR_LENGTH = 0.3
"""A view's errors are clipped to this length, so that many views share the gradient evenly."""
# The next three trade accuracy, on validation splits, against the fits of benchmarks/leakage.py.
_LEVERAGE_FLOORS = 4
"""No view has more leverage than one in a plain mean of this many floors of views.

A lower leverage hides a view better, at a cost in accuracy.
"""
_LEAST_DEGREES_FLOORS = 12
"""A gradient needs this many floors of *free views*: the views, less one for each group.

With fewer it is all zeros, since even a random sum of so few is near one of them.
"""
_ROWS_PER_DEGREE = 0.1
"""The rows of a gradient that are sent, for each free view. More would come to span the views."""
_ROW_TEMPERATURE = 3.0
"""The temperature at which rows are chosen.

Group means are classified more surely than single views, so their logits are softened.
"""
_BATCH_LOGITS = 2**18
_LOSS_LOGITS = 2**15
"""A device works on this many logits at a time, which bounds its memory."""


def loss(head: Head, pages: Iterable[Floats], labels: Ints) -> float:
    """Return the cross-entropy on real and pseudo features.

    `pages` are the features [N, D] in slices.

    `labels` [N] are rows of the head, in order. A view weighs 1 / (its class's views in the
    fleet). Every feature, real or pseudo, is a prototype plus a real image's residual, so logits
    are sums of two small tables, and no pseudo feature is ever built.
    """
    data = TrainingSet(np.empty((len(labels), 0)), labels, head.prototypes)
    of_prototypes = head.prototypes @ head.weights.T
    of_residuals = np.vstack([page @ head.weights.T for page in pages]) - of_prototypes[labels]
    of_prototypes += head.bias
    weights = 1 / head.views[labels[data.sources]]
    weights[len(labels) :] *= PSEUDO_WEIGHT
    total, batch = 0.0, max(1, _LOSS_LOGITS // len(head.names))
    for start in range(0, len(data), batch):
        part = slice(start, start + batch)
        own = data.labels[part]
        chances = softmax(of_prototypes[own] + of_residuals[data.sources[part]])
        total -= float(weights[part] @ np.log(chances[np.arange(len(own)), own] + 1e-12))
    return total


def gradient(
    head: Head,
    pages: Iterable[Floats],
    labels: Ints,
    sizes: Ints,
    *,
    temperature: float,
    floor: int,
    step: float,
) -> dict[str, Array]:
    """Return an update's `weights` [C, D] and `mass` [C], with errors taken at `temperature`.

    Groups are runs of `sizes` [G] views. Values are rounded to `step` times their typical size.
    `pages` are read twice.
    """
    sums = np.zeros(head.weights.shape)
    if (sizes - 1).sum() < _LEAST_DEGREES_FLOORS * floor:
        return {"weights": Array.in_steps(sums, 1), "mass": Array.of(np.zeros(len(sums)))}
    # Only this device knows its features, so they seed noise that is both secret and repeatable.
    secret = hashlib.sha256(head.weights.tobytes() + head.bias.tobytes())
    group_logits, group_lengths = [], []
    for group in _groups(pages, sizes):
        secret.update(group.tobytes())
        group_logits.append(group @ head.weights.T + head.bias)
        group_lengths.append(np.linalg.norm(group - group.mean(axis=0), axis=1))
    logits, lengths = np.vstack(group_logits), np.concatenate(group_lengths)
    # A thin class's few views would otherwise be most of the gradient, and set all of its noise.
    shares = (1 / head.views - excess_noise(head.views, head.views.max()))[labels]
    rows = _rows_to_send(logits, sizes)
    errors = clipped_errors(logits / temperature, labels)[:, rows] * shares[:, None]
    noise = SecretNoise(secret.digest())
    weights = blend(errors, lengths, sizes, 1 / (_LEVERAGE_FLOORS * floor), noise)
    for page in pages:
        sums[rows] += weights[: len(page)].T @ page
        weights = weights[len(page) :]
    sums *= head.columns
    mass = np.bincount(labels, shares * np.repeat(1 - 1 / sizes, sizes), len(head.names))
    return {
        "weights": Array.in_steps(sums, step * float(np.sqrt(np.square(sums[rows]).mean()))),
        "mass": Array.of(mass.astype(np.float32)),
    }


def expected_gradient(known: Statistics, head: Head, masses: Floats, temperature: float) -> Floats:
    """Return what `gradient` would sum to, [C, D], if views were like the aggregator's own.

    The aggregator's own views are its pseudo features.

    `masses` [C, C] is the mass of each class that went into each row.
    """
    sample_rows = known.sample.rows
    counts, centres = np.bincount(sample_rows), known.means @ head.weights.T + head.bias
    sources = np.flatnonzero(masses.sum(axis=1)[sample_rows])
    total, batch = np.zeros_like(head.weights), max(1, _BATCH_LOGITS // max(head.weights.shape))
    for start in range(0, len(sources), batch):
        part = sources[start : start + batch]
        labels, residuals = sample_rows[part], view_residuals(known, part)
        offsets = residuals @ head.weights.T
        errors = clipped_errors((centres[labels] + offsets) / temperature, labels)
        errors -= clipped_errors((centres[labels] - offsets) / temperature, labels)
        errors *= masses[labels] / (2 * counts[labels, None])
        total += errors.T @ residuals
    return total


def clipped_errors(logits: Floats, labels: Ints) -> Floats:
    """Return the cross-entropy's gradient [N, C] in the logits, with each view's clipped."""
    errors = softmax(logits)
    errors[np.arange(len(labels)), labels] -= 1
    errors /= np.maximum(np.linalg.norm(errors, axis=1, keepdims=True) / ERROR_LENGTH, 1)
    return errors


def _rows_to_send(logits: Floats, sizes: Ints) -> Ints:
    """Choose the classes that the group means are most like. That tells nothing of single views."""
    count = max(1, int(_ROWS_PER_DEGREE * (sizes - 1).sum()))
    likeness = sizes @ softmax(group_means(logits, sizes) / _ROW_TEMPERATURE)
    return np.argsort(-likeness, kind="stable")[:count]


def _groups(pages: Iterable[Floats], sizes: Ints) -> Iterator[Floats]:
    views = chain.from_iterable(pages)
    return (np.array(list(islice(views, size))) for size in sizes)
