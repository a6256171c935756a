"""One verified extractor file from a pretrained network, a torch module or an ONNX model."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import torch
from torch import nn

from fcil_edge.inference.images import ImageSource, Pixels
from fcil_edge.inference.runtime import Features
from fcil_export.build import ExportPlan, ExportReport, build
from fcil_export.graphs import with_pixel_input
from fcil_export.networks import load_network, wrong_size
from fcil_export.normalisation import Normalisation
from fcil_export.package import DEFAULT_PREPROCESSING, space_id
from fcil_export.settings import (
    DEFAULT_ARCHITECTURE,
    DEFAULT_SIZE,
    DEFAULT_WEIGHTS,
    FeatureSet,
)
from fcil_export.tracing import trace, weights_of
from fcil_proto.errors import InputError
from fcil_proto.extractor import Precision, Preprocessing


def export_extractor(
    output: Path,
    *,
    weights: str = DEFAULT_WEIGHTS,
    size: int = DEFAULT_SIZE,
    features: FeatureSet = "wide",
    calibration: Sequence[ImageSource] | None = None,
    precision: Precision | None = None,
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING,
    architecture: str = DEFAULT_ARCHITECTURE,
) -> ExportReport:
    """Export a timm model by name, or a checkpoint file of the timm model `architecture`.

    The precision is int8 if there are `calibration` images, and float32 if not.
    """
    if features not in get_args(FeatureSet):
        raise InputError(f"The features must be last, wide, fast or halves, not {features!r}.")
    name = f"{Path(weights).name} {features} {size}px"
    plan = ExportPlan.checked(output, name, size, preprocessing, calibration, precision)
    network = load_network(weights, architecture, size, features)
    return _export(network.module, network.normalisation, plan)


def export_module(
    module: nn.Module,
    output: Path,
    *,
    name: str,
    size: int,
    mean: Sequence[float],
    std: Sequence[float],
    calibration: Sequence[ImageSource] | None = None,
    precision: Precision | None = None,
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING,
) -> ExportReport:
    """Export a module that maps (pixel / 255 - mean) / std, [N, 3, size, size], to [N, dim].

    A copy is exported in evaluation mode, so `module` keeps its mode and its device.
    """
    plan = ExportPlan.checked(output, name, size, preprocessing, calibration, precision)
    normalisation = Normalisation.of(mean, std)
    return _export(copy.deepcopy(module).cpu().float().eval(), normalisation, plan)


def _export(module: nn.Module, normalisation: Normalisation, plan: ExportPlan) -> ExportReport:
    @torch.no_grad()
    def reference(pixels: Pixels) -> Features:
        images = torch.from_numpy(normalisation.apply(pixels)).permute(0, 3, 1, 2).contiguous()
        try:
            features = module(images)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise wrong_size(plan.size, error) from error
        if not isinstance(features, torch.Tensor) or features.ndim != 2:
            raise InputError("The module must return one tensor [N, dim]. Pool its output.")
        return features.numpy()

    dim = reference(plan.pixels[:1]).shape[1]
    space = space_id(weights_of(module), plan.size, plan.preprocessing, normalisation, dim)
    graph = with_pixel_input(trace(module, plan.size), plan.size, normalisation)
    return build(graph, space, plan, reference)
