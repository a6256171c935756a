"""Prototypes and pseudo features: equations 1 to 6 of FCLPF (Yoo and Park, 2024)."""

import numpy as np

from fcil_proto.arrays import Floats, Ints


def prototype(features: Floats) -> Floats:
    """FCLPF equation 1: the mean feature. [N, D] -> [D]."""
    mean: Floats = features.mean(axis=0)
    return mean


def closest(lacked: Floats, held: Floats) -> Ints:
    """FCLPF equation 2: each lacked prototype's most cosine-similar held one.

    [L, D], [H, D] -> [L] rows of `held`.
    """
    directions = held / np.maximum(np.linalg.norm(held, axis=1, keepdims=True), 1e-12)
    rows: Ints = (lacked @ directions.T).argmax(axis=1)
    return rows


def difference(lacked: Floats, nearest: Floats) -> Floats:
    """FCLPF equation 3. [..., D], [..., D] -> [..., D]."""
    return lacked - nearest


def principal_axes(lacked: Floats, held: Floats, components: int) -> Floats:
    """FCLPF equation 4: PCA of one lacked prototype and the held ones. [D], [H, D] -> [k, D]."""
    points = np.vstack([lacked, held])
    axes: Floats = np.linalg.svd(points - points.mean(axis=0), full_matrices=False).Vh
    return axes[: min(components, len(held))]


def project(offset: Floats, axes: Floats) -> Floats:
    """FCLPF equation 5. [D], [k, D] -> [D]."""
    return offset @ axes.T @ axes


def translate(features: Floats, offsets: Floats) -> Floats:
    """FCLPF equation 6: pseudo features from real ones. [N, D], [N, D] -> [N, D]."""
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
        """Features [B, D] and labels [B]."""
        features, labels = self._features[self.sources[indices]], self.labels[indices]
        if self._offsets is None:
            return features, labels
        return translate(features, self._offsets[labels]), labels
