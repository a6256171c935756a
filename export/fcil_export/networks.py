"""Pretrained networks from timm, as modules from normalised images to features."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import ResNet, VisionTransformer, load_state_dict, parse_model_name
from torch import Tensor, nn

from fcil_export.normalisation import Normalisation
from fcil_export.settings import FeatureSet, first_line
from fcil_proto.errors import InputError

_WEIGHT_FILES = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".safetensors")


@dataclass(frozen=True)
class Network:
    module: nn.Module
    normalisation: Normalisation


class ResNetFeatures(nn.Module):
    """The pooled output of a timm ResNet's last block.

    `wide` puts before it those of stages 2 and 3 and of stage 4's last block but one, which
    the network computes anyway. `fast` is `wide` without the last block.
    """

    def __init__(self, resnet: Any, features: FeatureSet) -> None:
        super().__init__()
        self.stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)
        *first, last = resnet.layer4
        stages = [nn.Sequential(resnet.layer1, resnet.layer2), resnet.layer3]
        stages += [nn.Sequential(*first)] if first else []
        self.stages = nn.ModuleList(stages if features == "fast" else [*stages, last])
        self.wide = features != "last"

    def forward(self, images: Tensor) -> Tensor:
        maps = self.stem(images)
        pooled = []
        for stage in self.stages:
            maps = stage(maps)
            pooled.append(maps.mean((2, 3)))
        return torch.cat(pooled, 1) if self.wide else pooled[-1]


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
        pooled = [maps.mean((2, 3)) for maps in stages[-3:-1]]
        return torch.cat([*pooled, self.model.forward_head(final)], 1)


def load_network(weights: str, architecture: str, size: int, features: FeatureSet) -> Network:
    """`weights` is a timm name, or a checkpoint file of the timm model `architecture`."""
    if Path(weights).is_file():
        model = _create(architecture, pretrained=False)
        _load_checkpoint(model, weights, architecture)
    elif weights.endswith(_WEIGHT_FILES):
        raise InputError(f"The checkpoint {weights} does not exist. Check the path.")
    else:
        model = _create(weights, pretrained=True)
    if hasattr(model, "set_input_size"):  # Transformers resample their position tables.
        model.set_input_size(img_size=(size, size))
    normalisation = Normalisation.of(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    return Network(_with_features(model, features).eval(), normalisation)


def _with_features(model: Any, features: FeatureSet) -> nn.Module:
    if isinstance(model, ResNet):
        return ResNetFeatures(model, features)
    if features == "last":
        module: nn.Module = model
        return module
    if features == "fast":
        raise InputError("Only a ResNet has fast features. Use --features wide or last.")
    if isinstance(model, VisionTransformer):
        return TokenFeatures(model)
    if not hasattr(model, "forward_intermediates"):
        raise InputError("This model does not expose its earlier stages. Use --features last.")
    return StageFeatures(model)


def _create(name: str, *, pretrained: bool) -> Any:
    name = name.removeprefix("timm/")
    if "/" in name and parse_model_name(name)[0] is None:
        name = f"hf-hub:{name}"
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=0)
    except Exception as error:  # timm, the hub client and its HTTP library each have their own.
        raise InputError(
            f"Cannot load the model {name} ({first_line(error)}). Give a timm name such as "
            "timm/resnet18.tv_in1k and check the network, or give a local file."
        ) from error


def _load_checkpoint(model: Any, path: str, architecture: str) -> None:
    try:
        state = load_state_dict(path, weights_only=True)
    except Exception as error:
        unsafe = isinstance(error, pickle.UnpicklingError)
        reason = "it holds more than tensors, or is no checkpoint" if unsafe else first_line(error)
        raise InputError(
            f"Cannot read {path}: {reason}. Save the model's state_dict() with torch.save "
            "or safetensors."
        ) from error
    needed = model.state_dict()
    wrong = [
        key
        for key, value in needed.items()
        if not key.endswith("num_batches_tracked")
        and getattr(state.get(key), "shape", None) != value.shape
    ]
    if wrong:
        raise InputError(
            f"{path} does not fit {architecture}: {len(wrong)} tensors differ, the first being "
            f"{wrong[0]}. Name its timm model with --architecture."
        )
    model.load_state_dict(state, strict=False)
