"""Prototypes and pseudo features: equations 1 to 6 of FCLPF (Yoo and Park, 2024).

For each class that it lacks, a device takes its most cosine-similar class, and moves that class's
features by the difference of the two prototypes.
"""

import numpy as np

from fcil_proto.arrays import Floats, Ints


def prototype(features: Floats) -> Floats:
    """Return the mean feature, [N, D] -> [D] (FCLPF equation 1)."""
    mean: Floats = features.mean(axis=0)
    return mean


def closest(lacked: Floats, held: Floats) -> Ints:
    """Find each lacked prototype's most cosine-similar held one (FCLPF equation 2).

    [L, D], [H, D] -> [L] rows of `held`.
    """
    directions = held / np.maximum(np.linalg.norm(held, axis=1, keepdims=True), 1e-12)
    rows: Ints = (lacked @ directions.T).argmax(axis=1)
    return rows


def difference(lacked: Floats, nearest: Floats) -> Floats:
    """Return the offset [..., D] of a lacked prototype from its nearest (FCLPF equation 3)."""
    return lacked - nearest


def principal_axes(lacked: Floats, held: Floats, components: int) -> Floats:
    """Return the principal axes of one lacked prototype and the held ones (FCLPF equation 4).

    [D], [H, D] -> [k, D].
    """
    points = np.vstack([lacked, held])
    axes: Floats = np.linalg.svd(points - points.mean(axis=0), full_matrices=False).Vh
    return axes[: min(components, len(held))]


def project(offset: Floats, axes: Floats) -> Floats:
    """Project an `offset` [D] on the span of `axes` [k, D], giving [D] (FCLPF equation 5)."""
    return offset @ axes.T @ axes


def translate(features: Floats, offsets: Floats) -> Floats:
    """Make pseudo features [N, D] from real ones and `offsets` [N, D] (FCLPF equation 6)."""
    return features + offsets


class TrainingSet:
    """A device's real features and, if asked, pseudo features for every class that it lacks.

    Pseudo features are made batch by batch, so they take no memory. `labels` are rows of
    `prototypes` [C, D]. With `components` None, PCA keeps every axis; the difference lies in
    their span, so equations 4 and 5 change nothing and are skipped.
    """

    def __init__(
        self,
        features: Floats,
        labels: Ints,
        prototypes: Floats | None = None,
        components: int | None = None,
    ) -> None:
        self._features = features
        self._offsets: Floats | None = None
        self.sources: Ints = np.arange(len(features))
        """The real feature that each item is, or is made from."""
        self.labels = labels
        if prototypes is None:
            return
        counts = np.bincount(labels, minlength=len(prototypes))
        held, lacked = np.flatnonzero(counts), np.flatnonzero(counts == 0)
        nearest = held[closest(prototypes[lacked], prototypes[held])]
        self._offsets = np.zeros_like(prototypes)
        self._offsets[lacked] = difference(prototypes[lacked], prototypes[nearest])
        if components is not None:
            for row in lacked:
                axes = principal_axes(prototypes[row], prototypes[held], components)
                self._offsets[row] = project(self._offsets[row], axes)
        members = [np.flatnonzero(labels == row) for row in nearest]
        self.sources = np.concatenate([self.sources, *members])
        self.labels = np.concatenate([labels, np.repeat(lacked, [len(m) for m in members])])

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, indices: Ints) -> tuple[Floats, Ints]:
        """Return the features [B, D] and the labels [B] of the items at `indices`."""
        features, labels = self._features[self.sources[indices]], self.labels[indices]
        if self._offsets is None:
            return features, labels
        return translate(features, self._offsets[labels]), labels
