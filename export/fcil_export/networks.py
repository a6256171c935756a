"""Pretrained networks from timm, as modules from normalised images to features."""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.models import MobileNetV3, ResNet, VisionTransformer
from torch import Tensor, nn

from fcil_export.checkpoints import load_checkpoint
from fcil_export.normalisation import Normalisation
from fcil_export.settings import DEFAULT_WEIGHTS, FeatureSet, first_line
from fcil_proto.errors import InputError

_WEIGHT_FILES = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".safetensors")
# NAME or PUBLISHER/NAME, or anything after one of timm's own prefixes, such as hf-hub:.
_MODEL_NAME = re.compile(r"\w[\w.-]*(/[\w.@-]+)?|[\w-]{2,}:.+")


@dataclass(frozen=True)
class PretrainedNetwork:
    module: nn.Module
    normalisation: Normalisation


def _pool(maps: Tensor, *, in_halves: bool = False) -> Tensor:
    """Pool [N, C, H, W] to [N, C], with weights that fall as a parabola to zero at the edges.

    Cells at an edge see mostly padding and background. `in_halves` gives [N, 2C]: one mean whose
    weights lean to the top, and one whose weights lean to the bottom.
    """
    height, width = maps.shape[2:]
    rows, columns = ([(i + 0.5) * (n - i - 0.5) for i in range(n)] for n in (height, width))
    downwards = (np.arange(height) + 0.5) ** 2
    leanings = [downwards[::-1], downwards] if in_halves else [np.ones(height)]
    windows = np.array([np.outer(leaning * rows, columns).ravel() for leaning in leanings])
    # A row times a matrix: onnxruntime is many times slower at a matrix times a column.
    weights = maps.new_tensor(windows / windows.sum(1, keepdims=True))
    return (weights @ maps.flatten(2).mT).flatten(1)


def _join(parts: list[Tensor]) -> Tensor:
    """Join features side by side.

    Each gets a root mean square of 1, or the largest would dominate.
    """
    sizes = (part.norm(dim=1, keepdim=True) / part.shape[1] ** 0.5 for part in parts)
    return torch.cat([x / size.clamp_min(1e-4) for x, size in zip(parts, sizes, strict=True)], 1)


class ResNetFeatures(nn.Module):
    """Pooled maps of a timm ResNet, which the network computes anyway.

    `last` is the plain mean of the last block. `wide` joins stages 2 and 3 and the last two
    blocks of stage 4. `fast` never runs the last block, and takes more of stage 3 instead.
    `halves` is for a narrow network, whose maps give too few values: it pools the top and the
    bottom of five maps apart, and takes the mean over the image and its mirror image.
    """

    def __init__(self, resnet: Any, features: FeatureSet) -> None:
        super().__init__()
        stem = [resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool]
        third, fourth = list(resnet.layer3), list(resnet.layer4)
        self.pooled_layers: list[nn.Module] = []
        if features == "wide":
            self.pooled_layers = [resnet.layer2, third[-1], *fourth[-2:]]
        elif features == "fast":
            fourth.pop()
            self.pooled_layers = [resnet.layer2, *third[-2:], third[-1].act1, *fourth[-1:]]
        elif features == "halves":
            inner = [third[-1].act1, third[-1], fourth[-1].act1, fourth[-1]]
            self.pooled_layers = [resnet.layer2, *inner]
        self.in_halves = features == "halves"
        self.layers = nn.Sequential(*stem, resnet.layer1, resnet.layer2, *third, *fourth)

    def forward(self, images: Tensor) -> Tensor:
        pooled: list[Tensor] = []

        def keep(layer: nn.Module, inputs: object, maps: Tensor) -> None:
            values = _pool(maps, in_halves=self.in_halves)
            pooled.append(torch.unflatten(values, 0, (2, -1)).mean(0) if self.in_halves else values)

        with ExitStack() as hooks:  # They do not stay, since the layers may be another model's.
            for layer in self.pooled_layers:
                hooks.enter_context(layer.register_forward_hook(keep))
            views = torch.cat([images, images.flip(3)]) if self.in_halves else images
            final: Tensor = self.layers(views)
        return _join(pooled) if pooled else final.mean((2, 3))


class MobileNetFeatures(nn.Module):
    """Pooled maps of a MobileNetV3 or V4: four late blocks, three apart, and the last one.

    The layer after the model's own pooling, which holds many of its weights, is never run. The
    blocks were chosen on validation images, and benchmarks/extraction_accuracy.py measures them.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.stem = nn.Sequential(model.conv_stem, model.bn1)
        self.blocks = nn.ModuleList(block for stage in model.blocks for block in stage)

    def forward(self, images: Tensor) -> Tensor:
        maps = [self.stem(images)]
        for block in self.blocks:
            maps.append(block(maps[-1]))
        return _join([*map(_pool, maps[-11:-1:3]), _pool(maps[-1])])


class TokenFeatures(nn.Module):
    """A vision transformer's own features, then the mean of its patch tokens."""

    def __init__(self, model: VisionTransformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.model.forward_features(images)
        patches = tokens[:, self.model.num_prefix_tokens :].mean(1)
        return torch.cat([self.model.forward_head(tokens), patches], 1)


class StageFeatures(nn.Module):
    """The pooled output of two earlier stages of a timm model, then its own features."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        final, stages = self.model.forward_intermediates(images)
        return _join([*map(_pool, stages[-3:-1]), self.model.forward_head(final)])


def load_network(
    weights: str, architecture: str, size: int, features: FeatureSet
) -> PretrainedNetwork:
    """Load a pretrained network.

    `weights` is a timm name, or a checkpoint file of the timm model `architecture`.
    """
    if Path(weights).is_file():
        model = _untrained(architecture)
        load_checkpoint(model, weights, architecture)
    else:
        model = _download(weights)
    if hasattr(model, "set_input_size"):  # Transformers resample their position tables.
        try:
            model.set_input_size(img_size=(size, size))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise wrong_size(size, error) from error
    normalisation = Normalisation.of(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    return PretrainedNetwork(_with_features(model, features).eval(), normalisation)


def wrong_size(size: int, error: Exception) -> InputError:
    return InputError(
        f"The network cannot run at {size} px ({first_line(error)}). Choose another size."
    )


def _with_features(model: Any, features: FeatureSet) -> nn.Module:
    if isinstance(model, ResNet):
        return ResNetFeatures(model, features)
    if features == "last":
        module: nn.Module = model
        return module
    if features == "halves":
        raise InputError("Only a ResNet has features in halves. Use --features wide or last.")
    if features == "fast":
        if isinstance(model, MobileNetV3):  # timm builds MobileNetV4 with this class too.
            return MobileNetFeatures(model)
        raise InputError(
            "Only a ResNet or a MobileNetV3 or V4 has fast features. Use --features wide or last."
        )
    if isinstance(model, VisionTransformer):
        return TokenFeatures(model)
    if not hasattr(model, "forward_intermediates"):
        raise InputError("This model does not expose its earlier stages. Use --features last.")
    return StageFeatures(model)


def _download(weights: str) -> Any:
    """Download the pretrained model of a name that is no file."""
    if Path(weights).is_dir():
        raise InputError(f"{weights} is a folder. Give the checkpoint or .onnx file in it.")
    if weights.endswith(_WEIGHT_FILES) or not _MODEL_NAME.fullmatch(weights):
        raise InputError(f"The checkpoint {weights} does not exist. Check the path.")
    try:
        return timm.create_model(_timm_name(weights), pretrained=True, num_classes=0)
    except Exception as error:  # timm, the hub client and its HTTP library each have their own.
        if isinstance(error, KeyError):  # timm found a configuration, but not its own fields.
            raise InputError(
                f"{weights} is not a timm model. Give a timm name such as {DEFAULT_WEIGHTS}, or "
                "save this model as ONNX and give that file."
            ) from error
        raise InputError(
            f"{weights} is not a file, nor a timm model that can be fetched ({first_line(error)}). "
            f"Give a timm name such as {DEFAULT_WEIGHTS} and check the network, or check the path."
        ) from error


def _untrained(architecture: str) -> Any:
    try:
        return timm.create_model(_timm_name(architecture), num_classes=0)
    except Exception as error:
        raise InputError(
            f"{architecture} is not a timm model ({first_line(error)}). Give --architecture a name "
            "such as resnet50."
        ) from error


def _timm_name(name: str) -> str:
    """Return the name that timm needs for a model.

    timm knows its own models by name, and needs another publisher's to be marked as such.
    """
    name = name.removeprefix("timm/")
    return f"hf-hub:{name}" if "/" in name and ":" not in name else name
