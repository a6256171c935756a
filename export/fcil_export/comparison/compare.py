"""Exporting each candidate, and measuring it on a sample of the user's images."""

import shlex
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.providers import Provider
from fcil_export.comparison.learning import cross_validated_accuracy, new_classes, task_bytes
from fcil_export.comparison.report import Comparison, Measured, Skipped
from fcil_export.comparison.sample import Sample, sample_folder
from fcil_export.comparison.timing import speeds
from fcil_export.export import export_extractor
from fcil_export.package import DEFAULT_PREPROCESSING
from fcil_export.presets import with_preset
from fcil_export.settings import COMPARED_IMAGES
from fcil_proto.commands.display import track
from fcil_proto.errors import ExtractorError, ImageError, InputError
from fcil_proto.extractor import Preprocessing

CANDIDATES: Mapping[str, Mapping[str, Any]] = {
    "ResNet-18 128 px (default)": {},
    "ResNet-18 96 px": {"size": 96, "features": "fast"},
    "ResNet-18 192 px": {"size": 192},
    "MobileNetV4 160 px (fast)": {"preset": "fast"},
    "MobileNetV4 96 px": {"preset": "fast", "size": 96},
    "DINOv2-small 112 px": {"weights": "timm/vit_small_patch14_dinov2.lvd142m", "size": 112},
}
"""The options of `fcil-export` that give each candidate."""
_TIMED_IMAGES = 32
_TIMED_TURNS = 3


def compare(
    folder: Path,
    *,
    images: int = COMPARED_IMAGES,
    provider: Provider = "cpu",
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING,
    candidates: Mapping[str, Mapping[str, Any]] = CANDIDATES,
) -> Comparison:
    """Measure `candidates` on up to `images` of `folder`/CLASS/, run by `provider`.

    A candidate that cannot be fetched, exported or run is listed as skipped.

    Raises:
        InputError: The folder has too few classes or images.
        ExtractorError: Every candidate was skipped.
    """
    sample = sample_folder(folder, images, preprocessing)
    extractors, file_bytes, features, skipped = {}, {}, {}, []
    for name in track(list(candidates), "Exporting and embedding"):
        try:
            content = _exported(candidates[name], sample)
            extractor = Extractor(content, provider=provider)
            features[name] = {label: extractor.embed(own) for label, own in sample.classes.items()}
        except (InputError, ExtractorError, ImageError) as error:
            skipped.append(Skipped(name, str(error)))
        else:
            extractors[name], file_bytes[name] = extractor, len(content)
    if not extractors:
        raise ExtractorError(f"No extractor could be tried. {skipped[0].name}: {skipped[0].reason}")
    timed = sample.images[:: max(1, len(sample.images) // _TIMED_IMAGES)]
    speed = speeds({name: item.embed for name, item in extractors.items()}, timed, _TIMED_TURNS)
    measured = []
    for name in track(list(extractors), "Learning"):
        info = extractors[name].info
        up, down = task_bytes(features[name], info.space)
        measured.append(
            Measured(
                name=name,
                command=_command(candidates[name], folder, sample.preprocessing),
                precision=info.precision,
                features=info.dim,
                accuracy=cross_validated_accuracy(features[name], info.space),
                images_per_second=speed[name],
                file_bytes=file_bytes[name],
                bytes_up=up,
                bytes_down=down,
                bytes_per_task=up + down,
            )
        )
    counts = len(sample.images), len(sample.classes), len(new_classes(list(sample.classes)))
    return Comparison(*counts, provider, measured, skipped, sample.notes)


def _exported(options: Mapping[str, Any], sample: Sample) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        report = export_extractor(
            Path(folder, "extractor.onnx"),
            calibration=sample.images,
            preprocessing=sample.preprocessing,
            **with_preset(options),
        )
        return report.path.read_bytes()


def _command(options: Mapping[str, Any], folder: Path, preprocessing: Preprocessing) -> str:
    """Return the command line that exports a candidate into the space that was measured."""
    stated = {
        key: value
        for key, value in msgspec.structs.asdict(preprocessing).items()
        if value != getattr(DEFAULT_PREPROCESSING, key)
    }
    words = ["fcil-export"]
    for key, value in {**options, **stated, "calibration": folder}.items():
        values = value if isinstance(value, tuple) else [value]
        words += [f"--{key.replace('_', '-')}", *map(str, values)]
    return shlex.join([*words, "-o", "extractor.onnx"])
