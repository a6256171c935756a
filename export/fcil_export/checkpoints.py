"""Finding a timm model's weights in a checkpoint, however it was wrapped when it was saved."""

import argparse
import pickle
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fcil_export.settings import first_line
from fcil_proto.errors import InputError

# Training scripts save their options and NumPy scores beside the weights. These only hold data.
_HARMLESS_TYPES: list[Any] = [
    argparse.Namespace,
    np.float64(0).__reduce__()[0],
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")),
]
# Of several copies of a network, timm takes the first under these keys, and so do we.
_PREFERRED_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model")
# Layers that features never pass through: classifiers, and the token of masked pre-training.
_UNUSED_LAYERS = ("fc", "head", "classifier", "AuxLogits", "mask_token")
_COUNTER = "num_batches_tracked"


@dataclass(frozen=True)
class _CheckpointTensors:
    """Tensors under the keys `path` of a checkpoint, with `prefix` taken off their names."""

    path: tuple[str, ...]
    prefix: str
    tensors: dict[str, Tensor]

    def __str__(self) -> str:
        return "".join(f"[{key!r}]" for key in self.path) + f"{self.prefix}*"


def load_checkpoint(model: Any, file: str, architecture: str) -> None:
    """Give `model` the weights in `file`, which must hold all of them and no further layer."""
    needed = {name: x for name, x in model.state_dict().items() if not name.endswith(_COUNTER)}
    first = next(iter(needed))
    groups = list(_tensor_groups(_read(file), ()))
    found = [weights for group in groups for weights in _at_each_prefix(group, first)]
    fitting = [weights for weights in found if not _differing(weights, needed)]
    if not fitting:
        is_named = any(weights.tensors[first].shape == needed[first].shape for weights in found)
        if not is_named and any(_is_numbered(group, needed[first]) for group in groups):
            raise InputError(
                f"{file} was saved from an nn.Sequential, which numbers the layers in place of "
                "naming them. Save the state_dict() of the model that they came from, or pass "
                "the Sequential to fcil_export.export.export_module."
            )
        wrong = min((_differing(weights, needed) for weights in found), key=len, default=[*needed])
        raise InputError(
            f"{file} does not fit {architecture}: {len(wrong)} tensors differ, the first being "
            f"{wrong[0]}. Name its timm model with --architecture."
        )
    chosen = _choose(fitting, file)
    if extra := _left_over(chosen, model):
        raise InputError(
            f"{file} has {len(extra)} tensors that {architecture} has no place for, the first "
            f"being {extra[0]}. Name its timm model with --architecture."
        )
    model.load_state_dict({name: chosen.tensors[name] for name in needed}, strict=False)


def _read(file: str) -> object:
    try:
        if file.endswith(".safetensors"):
            return safetensors.torch.load_file(file)
        with torch.serialization.safe_globals(_HARMLESS_TYPES):
            return torch.load(file, "cpu", weights_only=True)
    except Exception as error:  # The file system, zip, pickle and safetensors each have their own.
        unsafe = isinstance(error, pickle.UnpicklingError)
        reason = "it holds more than tensors, or is no checkpoint" if unsafe else first_line(error)
        raise InputError(
            f"Cannot read {file}: {reason}. Save the model's state_dict() with torch.save "
            "or safetensors."
        ) from error


def _tensor_groups(saved: object, path: tuple[str, ...]) -> Iterator[_CheckpointTensors]:
    """Yield the tensors of each dictionary, at any depth."""
    if isinstance(saved, list | tuple):
        saved = dict(enumerate(saved))
    if isinstance(saved, Mapping):
        yield _CheckpointTensors(
            path, "", {str(k): x for k, x in saved.items() if isinstance(x, Tensor)}
        )
        for key, value in saved.items():
            yield from _tensor_groups(value, (*path, str(key)))


def _at_each_prefix(group: _CheckpointTensors, first: str) -> Iterator[_CheckpointTensors]:
    """Yield each part of `group` that could be a network whose first tensor is called `first`."""
    for name in group.tensors:
        if name == first or name.endswith(f".{first}"):
            prefix = name.removesuffix(first)
            inner = {
                key.removeprefix(prefix): tensor
                for key, tensor in group.tensors.items()
                if key.startswith(prefix)
            }
            yield _CheckpointTensors(group.path, prefix, inner)


def _differing(weights: _CheckpointTensors, needed: Mapping[str, Tensor]) -> list[str]:
    shapes = {name: tensor.shape for name, tensor in weights.tensors.items()}
    return [name for name, tensor in needed.items() if shapes.get(name) != tensor.shape]


def _is_numbered(group: _CheckpointTensors, first: Tensor) -> bool:
    return any(
        re.search(r"(^|\.)0\.weight$", name) and tensor.shape == first.shape
        for name, tensor in group.tensors.items()
    )


def _choose(fitting: list[_CheckpointTensors], file: str) -> _CheckpointTensors:
    for key in _PREFERRED_KEYS:
        if preferred := [weights for weights in fitting if weights.path == (key,)]:
            fitting = preferred
            break
    if len(fitting) > 1:
        raise InputError(
            f"{file} holds {len(fitting)} such networks, among them {fitting[0]} and "
            f"{fitting[1]}. Save the state_dict() of the one to export by itself."
        )
    return fitting[0]


def _left_over(weights: _CheckpointTensors, model: Any) -> list[str]:
    # Buffers too, since older versions of timm saved tables that it now computes.
    known = {*model.state_dict(), *dict(model.named_buffers())}
    classifier = model.pretrained_cfg.get("classifier") or ()
    unused = [classifier] if isinstance(classifier, str) else list(classifier)
    used_layers = {name.partition(".")[0] for name in known}
    unused += [layer for layer in _UNUSED_LAYERS if layer not in used_layers]
    starts = tuple(f"{layer}." for layer in unused)
    return [
        name
        for name in weights.tensors
        if name not in known and not name.endswith(_COUNTER) and not f"{name}.".startswith(starts)
    ]
