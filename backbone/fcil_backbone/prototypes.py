"""What FCS keeps of the classes whose images are gone."""

import json
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from fcil_backbone.settings import MIN_GROUP
from fcil_proto.files import write_atomically

MAX_GROUPS = 32


class GroupMeans(NamedTuple):
    """The means of disjoint groups of each class's features. Their weighted mean is its prototype.

    The calibration network is affine, so calibrating the groups calibrates their prototype too.
    """

    means: Tensor  # [G, D]
    counts: Tensor  # [G]
    labels: Tensor  # [G]
    variances: Tensor  # [C], each averaged over the dimensions

    @classmethod
    def of(cls, features: Tensor, labels: Tensor) -> "GroupMeans":
        """Return FCS's omega, from features [N, D] of classes [N].

        Each class has at least MIN_GROUP images.
        """
        groups, owners, variances = [], [], []
        for label in sorted(set(labels.tolist())):
            own = features[labels == label]
            number = min(MAX_GROUPS, len(own) // MIN_GROUP)
            # Interleaved, since neighbouring files are often near copies.
            groups += [own[start::number] for start in range(number)]
            owners += [label] * number
            variances.append(own.var(0).mean())
        return cls(
            torch.stack([group.mean(0) for group in groups]),
            labels.new_tensor([len(group) for group in groups]),
            labels.new_tensor(owners),
            torch.stack(variances),
        )

    def prototypes(self) -> Tensor:
        """Return the classes' prototypes [C, D]."""
        weights = nn.functional.one_hot(self.labels).T * self.counts
        return weights / weights.sum(1, keepdim=True) @ self.means

    @torch.no_grad()
    def calibrated_and_extended(self, calibration: nn.Module, new: "GroupMeans") -> "GroupMeans":
        """Return the calibrated old classes and then the new ones, as in FCS section 4.1."""
        old = self._replace(means=calibration(self.means))
        return GroupMeans(*(torch.cat(pair) for pair in zip(old, new, strict=True)))

    def write(self, path: Path, classes: list[str], space: str) -> None:
        """Write the file that `aggregator serve --prototypes` starts a fleet from."""
        tensors = {"means": self.means, "counts": self.counts, "labels": self.labels}
        metadata = {"classes": json.dumps(classes), "space": space}
        write_atomically(path, safetensors.torch.save(tensors, metadata))
