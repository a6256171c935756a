"""What central and federated training share: batches, the optimizer and one forward pass."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from fcil_backbone import losses
from fcil_backbone.augment import IGNORED, augment, key_view, mixed_pairs, quarter_turns
from fcil_backbone.hardware import Hardware
from fcil_backbone.network import Network
from fcil_backbone.settings import Training


class ForwardPass(NamedTuple):
    """A batch after label augmentation, its features, and the losses that need no old task."""

    images: Tensor
    features: Tensor
    classification: Tensor
    contrast: Tensor


def shuffled_batches(count: int, batch: int, generator: Generator) -> tuple[Tensor, ...]:
    """Return one epoch's indices, in even batches: a last batch of one image breaks batch norm."""
    order = torch.randperm(count, generator=generator, device=generator.device)
    return order.tensor_split(math.ceil(count / batch))


class Descent:
    """An optimizer over `parameters`, of which `head`'s may have a higher rate."""

    def __init__(self, parameters: Iterable[nn.Parameter], head: nn.Module, settings: Training):
        self._parameters, self._settings = list(parameters), settings
        # A boost of 1 leaves one group, as the optimizer in a checkpoint of format 1 has.
        boosted = {*head.parameters()} if settings.head_boost != 1 else set()
        groups = [{"params": [x for x in self._parameters if x not in boosted]}]
        if boosted:
            groups.append({"params": list(head.parameters())})
        rate, decay, momentum = settings.rate, settings.weight_decay, settings.momentum
        self.optimizer: torch.optim.Optimizer
        if settings.optimizer == "adam":
            self.optimizer = torch.optim.Adam(groups, rate, weight_decay=decay, fused=True)
        else:
            nesterov = settings.nesterov and momentum > 0
            self.optimizer = torch.optim.SGD(
                groups, rate, momentum, weight_decay=decay, nesterov=nesterov, fused=True
            )

    def step(self, loss: Tensor, rate: float) -> None:
        """Lower `loss` by one step at the learning rate `rate`."""
        rates = rate, rate * self._settings.head_boost
        for group, group_rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = group_rate
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        if self._settings.clip:
            nn.utils.clip_grad_norm_(self._parameters, self._settings.clip, foreach=True)
        self.optimizer.step()


def balancing_offsets(network: Network, labels: Tensor) -> Tensor:
    """Return for each row of the head the log of its class's count over an even share.

    With these in the logits (Menon et al., ICLR 2021), the network need not learn which classes
    this device happens to have. Every count is raised by one, so that none is zero.
    """
    counts = labels.bincount(minlength=network.class_rows // network.rows_per_class) + 1.0
    offsets = (counts / counts.mean()).log().repeat_interleave(network.rows_per_class)
    return nn.functional.pad(offsets, (0, network.head.out_features - network.class_rows))


def forward(
    network: Network,
    pixels: Tensor,
    labels: Tensor,
    settings: Training,
    hardware: Hardware,
    generator: Generator,
    negatives: Tensor | None = None,
    offsets: Tensor | None = None,
) -> ForwardPass:
    """Run uint8 images [N, 3, S, S] of classes [N]. `negatives` [P, D] are eq. 9's prototypes.

    `offsets` are added to the logits, one for each row of the head.
    Only the extractor runs in mixed precision: the temperatures would magnify its rounding.
    """
    originals = pixels / 255
    upright = augment(originals, settings.augmentation, generator)
    turned, turned_rows = (
        quarter_turns(upright, labels) if settings.rotations else (upright, labels)
    )
    parts, rows = [turned], [turned_rows]
    for _ in range(settings.mixes):
        blends, pairs = mixed_pairs(upright, labels - network.old_classes, generator)
        parts.append(blends)
        rows.append(pairs.where(pairs == IGNORED, network.class_rows + pairs))
    images = torch.cat(parts)
    with hardware.autocast():
        features = network.extractor(images)
    logits = network.head(features)
    if offsets is not None:
        logits = logits + settings.temperature * offsets
    classification = losses.classification(logits, torch.cat(rows), settings.temperature)
    contrast = features.new_zeros(())
    if settings.contrast:
        views = key_view(originals, generator)
        views = quarter_turns(views, labels)[0] if settings.rotations else views
        # Key views are distorted, so they must not move the batch-norm statistics that are kept.
        buffer_copies = {name: buffer.clone() for name, buffer in network.extractor.named_buffers()}
        with torch.no_grad(), hardware.autocast():
            keys = torch.func.functional_call(network.extractor, buffer_copies, views)
        queries = features[: len(keys)]
        tau = settings.contrast_temperature
        contrast = losses.contrast(queries, keys, turned_rows, tau, negatives)
    return ForwardPass(images, features, classification, contrast)
