"""Turning a trained network into the extractor file that a fleet runs."""

from collections.abc import Sequence
from pathlib import Path

from fcil_backbone.network import NORMALISATION, Network
from fcil_edge.inference.images import ImageSource
from fcil_export.build import ExportReport
from fcil_export.export import export_module
from fcil_export.networks import ResNetFeatures
from fcil_export.settings import FeatureSet


def freeze(
    network: Network,
    size: int,
    output: Path,
    *,
    origin: str,
    features: FeatureSet = "last",
    calibration: Sequence[ImageSource] | None = None,
) -> ExportReport:
    """Export without the head: in int8 if there are `calibration` images, else in float32."""
    return export_module(
        ResNetFeatures(network.extractor, features),
        output,
        name=f"{origin} resnet{network.extractor.depth} {features} {size}px",
        size=size,
        mean=NORMALISATION.mean,
        std=NORMALISATION.std,
        calibration=calibration,
    )
