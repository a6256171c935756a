"""Teaching as people do it: in bursts, with wrong labels, from few images, and in poor light."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.images import ImageSource, Pixels, prepare
from fcil_fleet.simulation.cache import cached_features
from fcil_fleet.simulation.camera import HAND_HELD, at_dim_site
from fcil_proto.arrays import Floats, Ints
from fcil_proto.errors import InputError

_FRAMES_AT_ONCE = 4096


class Lessons(NamedTuple):
    """Training images: for each device, its rows of `labels` [N], which are classes' numbers."""

    owned: list[Ints]
    labels: Ints


@dataclass(frozen=True)
class Teaching:
    """How a simulation's devices are taught. The defaults are clean data.

    Attributes:
        burst: The frames that a hand-held camera takes of each image.
        wrong_labels: The share of images that get the label of another class of their task.
        thin: The share of classes that have only `thin_images`, all on one device.
        dim_sites: The share of devices, and of test images, that are darker, tinted and blurred.
    """

    burst: int = 1
    wrong_labels: float = 0.0
    thin: float = 0.0
    thin_images: int = 5
    dim_sites: float = 0.0

    def __post_init__(self) -> None:
        if not all(0 <= share <= 1 for share in (self.wrong_labels, self.thin, self.dim_sites)):
            raise InputError("--wrong-labels, --thin and --dim-sites are shares from 0 to 1.")
        if min(self.burst, self.thin_images) < 1:
            raise InputError("--burst and --thin-images are whole numbers from 1 up.")

    def described(self) -> list[str]:
        """Return a phrase for each way in which the teaching is not clean."""
        phrases = {
            f"bursts of {self.burst} frames": self.burst > 1,
            f"{100 * self.wrong_labels:g}% wrong labels": self.wrong_labels,
            f"{100 * self.thin:g}% of classes with {self.thin_images} images": self.thin,
            f"{100 * self.dim_sites:g}% dim sites": self.dim_sites,
        }
        return [phrase for phrase, applies in phrases.items() if applies]

    def lessons(self, clean: Lessons, task_sizes: list[int], rng: np.random.Generator) -> Lessons:
        """Return the `clean` lessons with thin classes and wrong labels.

        Classes are numbered in the order of their tasks.
        """
        owned, labels = list(clean.owned), clean.labels.copy()
        for thin in np.flatnonzero(chosen(sum(task_sizes), self.thin, rng)):
            kept = rng.permutation(np.flatnonzero(labels == thin))[: self.thin_images]
            owned = [rows[labels[rows] != thin] for rows in owned]
            device = rng.integers(len(owned))
            owned[device] = np.concatenate([owned[device], kept])
        wrong = chosen(len(labels), self.wrong_labels, rng)
        firsts = np.repeat(np.cumsum(task_sizes) - task_sizes, task_sizes)[labels[wrong]]
        sizes = np.repeat(task_sizes, task_sizes)[labels[wrong]]
        steps = rng.integers(1, np.maximum(sizes, 2))
        labels[wrong] = firsts + (labels[wrong] - firsts + steps) % sizes
        return Lessons(owned, labels)


def chosen(count: int, share: float, rng: np.random.Generator) -> np.ndarray:
    """Draw [count] booleans, of which `share` are true: at least one, unless `share` is 0."""
    wanted = max(1, round(share * count)) if share else 0
    return rng.permutation(count) < wanted


def filmed(
    extractor: Extractor, images: Sequence[ImageSource], burst: int, *, is_dim: bool
) -> Floats:
    """Return the features [N * burst, D] of each image's frames, which depend on it alone."""

    def frames(index: int) -> list[Pixels]:
        picture = prepare(images[index], extractor.info.size, extractor.info.preprocessing)
        rng = np.random.default_rng(int(picture.sum()))
        picture = at_dim_site(picture) if is_dim else picture
        return [HAND_HELD.frame(picture, rng) for _ in range(burst)] if burst > 1 else [picture]

    features = np.empty((len(images), burst, extractor.info.dim), np.float32)
    step = max(1, _FRAMES_AT_ONCE // burst)
    for start in range(0, len(images), step):
        indices = range(start, min(start + step, len(images)))
        rows = cached_features(extractor, [frame for index in indices for frame in frames(index)])
        features[start : start + step] = rows.reshape(len(indices), burst, -1)
    return features.reshape(-1, extractor.info.dim)
