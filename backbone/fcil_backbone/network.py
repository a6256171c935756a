"""A ResNet with a linear head, and FCS's feature calibration network."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Literal, Self

import numpy as np
import torch
from timm.layers.cbam import CbamModule
from timm.models.resnet import BasicBlock, downsample_conv
from torch import Generator, Tensor, nn

from fcil_backbone.settings import Training
from fcil_export.networks import ResNetFeatures, load_network
from fcil_export.normalisation import Normalisation
from fcil_export.settings import DEFAULT_ARCHITECTURE
from fcil_proto import limits
from fcil_proto.errors import InputError

NORMALISATION = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_EVALUATION_BATCH = 64


class ResNet(nn.Module):
    """A ResNet from images [N, 3, S, S] of 0 to 1 to features [N, 8 x width].

    Layers have timm's names.
    """

    def __init__(self, settings: Training) -> None:
        super().__init__()
        self.depth = settings.depth
        width, stem = settings.width, settings.stem
        self.conv1 = nn.Conv2d(3, width, stem, 1 if stem == 3 else 2, (stem - 1) // 2, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.act1 = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, 2, 1) if stem == 7 else nn.Identity()
        self.layer1 = _stage(width, width, settings)
        self.layer2 = _stage(width, 2 * width, settings)
        self.layer3 = _stage(2 * width, 4 * width, settings)
        self.layer4 = _stage(4 * width, 8 * width, settings)
        for name, values in ("mean", NORMALISATION.mean), ("std", NORMALISATION.std):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        maps: Tensor = (images - self.get_buffer("mean")) / self.get_buffer("std")
        maps = maps.contiguous(memory_format=torch.channels_last)
        maps = self.maxpool(self.act1(self.bn1(self.conv1(maps))))
        last: Tensor = self.layer4(self.layer3(self.layer2(self.layer1(maps))))
        return last.float().mean((2, 3))


def _stage(inputs: int, outputs: int, settings: Training) -> nn.Sequential:
    stride = outputs // inputs
    shortcut = downsample_conv(inputs, outputs, 1, stride) if stride > 1 else None
    blocks = [BasicBlock(inputs, outputs, stride, shortcut)]
    if settings.depth == 18:
        blocks.append(BasicBlock(outputs, outputs))
    if settings.attention:
        for block in blocks:
            block.se = CbamModule(outputs)
    return nn.Sequential(*blocks)


class Network(nn.Module):
    """An extractor and a head for `classes`, of which the last `new` are being learned.

    The head has a row for each class, or four with rotations. With mixes, a row for each pair
    of new classes follows.
    """

    def __init__(self, settings: Training, classes: int, new: int | None = None) -> None:
        super().__init__()
        new = classes if new is None else new
        self.old_classes = classes - new
        self.rows_per_class = 4 if settings.rotations else 1
        self.class_rows = classes * self.rows_per_class
        pairs = new * (new - 1) // 2 if settings.mixes else 0
        self.extractor = ResNet(settings)
        self.head = nn.Linear(8 * settings.width, self.class_rows + pairs)

    def initialise(self, seed: int) -> None:
        """Draw fresh weights on the CPU, without touching torch's shared generator."""
        generator = Generator().manual_seed(seed)
        for name, layer in self.extractor.named_modules():
            if isinstance(layer, nn.Conv2d):
                # Scaled by their outputs, CBAM's narrow layers would start its gates saturated.
                fan: Literal["fan_in", "fan_out"] = "fan_in" if ".se." in name else "fan_out"
                nn.init.kaiming_normal_(layer.weight, mode=fan, generator=generator)
        bound = self.head.in_features**-0.5
        nn.init.uniform_(self.head.weight, -bound, bound, generator)
        nn.init.zeros_(self.head.bias)

    @torch.no_grad()
    def copy_weights_from(self, earlier: "Network") -> None:
        """Take over the extractor and the class rows of the network of the task before."""
        self.extractor.load_state_dict(earlier.extractor.state_dict())
        self.head.weight[: earlier.class_rows] = earlier.head.weight[: earlier.class_rows]
        self.head.bias[: earlier.class_rows] = earlier.head.bias[: earlier.class_rows]

    def move_to(self, processor: torch.device) -> Self:
        """Move to `processor`, in the memory layout that its convolutions are fastest in."""
        self.to(processor, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return self

    @torch.no_grad()
    def embed(self, pixels: Tensor) -> Tensor:
        """Return features [N, D] of uint8 images [N, 3, S, S], in float32 as from an export."""
        self.eval()
        parts = torch.split(pixels, _EVALUATION_BATCH)
        return torch.cat([self.extractor(part / 255) for part in parts])

    @torch.no_grad()
    def predict(self, pixels: Tensor) -> Tensor:
        """Return each image's class [N], chosen among the rows of upright, unmixed classes."""
        logits: Tensor = self.head(self.embed(pixels))
        return logits[:, : self.class_rows : self.rows_per_class].argmax(1)

    def shared_state(self) -> dict[str, Tensor]:
        """Return what a fleet averages: weights and batch-norm statistics, but no counters."""
        return {name: x for name, x in self.state_dict().items() if x.is_floating_point()}

    def weights(self) -> Tensor:
        """Return all trainable values as one vector."""
        return torch.cat([parameter.flatten() for parameter in self.parameters()])

    def has_diverged(self) -> bool:
        """Return whether some value is NaN, or larger than an aggregator accepts."""
        largest = torch.stack([x.abs().max() for x in self.shared_state().values()]).max()
        return not largest <= limits.MAGNITUDE

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: x.cpu().numpy().copy() for name, x in self.shared_state().items()}

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, np.ndarray], settings: Training, classes: int
    ) -> "Network":
        # The shapes are compared first, so that a recipe cannot ask for more memory than came.
        with torch.device("meta"):
            needed = cls(settings, classes).shared_state()
        for name in sorted(needed.keys() | arrays.keys()):
            fits = name in needed and name in arrays and arrays[name].shape == needed[name].shape
            if not fits or arrays[name].dtype != np.float32 or not np.isfinite(arrays[name]).all():
                raise InputError(
                    f"The network's array {name[:80]!r} is missing, not finite or not what its "
                    "recipe describes. Write the network again with fcil-backbone start."
                )
        network = cls(settings, classes)
        for name, tensor in network.shared_state().items():
            tensor.copy_(torch.tensor(arrays[name]))
        return network


def load_pretrained(extractor: ResNet, weights: str) -> None:
    """Start from a published ResNet-18. A smaller stem and attention keep their fresh weights."""
    source = load_network(weights, DEFAULT_ARCHITECTURE, 224, "last")
    view = ResNetFeatures(extractor, "last")  # It shares the extractor's layers.
    ours, theirs = view.state_dict(), source.module.state_dict()
    for name, tensor in ours.items():
        if ".se." in name or tensor.shape[1:] in ((3, 3, 3), (3, 4, 4)):
            theirs[name] = tensor
    same = {name: x.shape for name, x in ours.items()} == {n: x.shape for n, x in theirs.items()}
    if not same or source.normalisation != NORMALISATION:
        raise InputError(
            f"{weights} does not fit. Fine-tuning needs a plain ResNet-18 with ImageNet's "
            "normalisation, such as timm/resnet18.tv_in1k, --width 64 and --depth 18."
        )
    view.load_state_dict(theirs)


def calibration_network(features: int, hidden: int, seed: int) -> nn.Sequential:
    """Return FCS's transport plan: [D, D], or its Table 4's two linear layers [D, hidden, D].

    It starts as the identity, as far as `hidden` allows.
    """
    sizes = [features, hidden, features] if hidden else [features, features]
    layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
    for layer in layers:
        nn.init.eye_(layer.weight)
        nn.init.zeros_(layer.bias)
    # Spare hidden units with zeros both in and out would never get a gradient.
    spare = layers[0].weight[features:]
    nn.init.normal_(spare, std=features**-0.5, generator=Generator().manual_seed(seed))
    return nn.Sequential(*layers)
