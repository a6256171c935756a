"""The last steps of every export: lower the precision, check the features, write the file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, get_args

import numpy as np
import onnx

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.images import ImageSource, Pixels, is_single_image
from fcil_edge.inference.runtime import Features
from fcil_export.calibration import prepare_sample, sample_photos, with_value_range
from fcil_export.package import package
from fcil_export.precision import precision_variants
from fcil_export.settings import check_output, library_warnings_hidden
from fcil_learning.views.scale import scale_of
from fcil_proto.errors import ExtractorError, InputError
from fcil_proto.extractor import MAX_SIZE, ExtractorInfo, Precision, Preprocessing, read_info
from fcil_proto.files import write_atomically

_REQUIRED_COSINE = {"float32": 0.9999, "fp16": 0.999, "int8": 0.98}


@dataclass(frozen=True)
class ExportReport:
    """What was written, and how well its features agree with the source network's."""

    path: Path
    info: ExtractorInfo
    file_bytes: int
    mean_cosine: float
    min_cosine: float
    checked_images: int
    unreadable: list[str]  # Why each skipped calibration image was skipped.

    def __str__(self) -> str:
        info = self.info
        lines = [
            *(f"Skipped: {reason}" for reason in self.unreadable),
            f"Wrote {self.path}: {info.name}, {info.precision}, {info.dim} features, "
            f"{self.file_bytes / 1e6:.1f} MB, feature space {info.space}.",
            f"Cosine to the source network on {self.checked_images} images: "
            f"mean {self.mean_cosine:.4f}, lowest {self.min_cosine:.4f}.",
        ]
        if info.preprocessing.value_range is not None:
            low, high = info.preprocessing.value_range
            lines.append(
                "Images of more than 8 bits are scaled to a range that is part of the feature "
                f"space. To export into it again, give --value-range {low:.17g} {high:.17g}"
            )
        return "\n".join(lines)


@dataclass(frozen=True)
class ExportPlan:
    """What to write, and the prepared images to calibrate and check it with."""

    output: Path
    name: str
    size: int
    preprocessing: Preprocessing
    precision: Precision
    pixels: Pixels
    unreadable: list[str]
    has_own_images: bool

    @classmethod
    def checked(
        cls,
        output: Path,
        name: str,
        size: int,
        preprocessing: Preprocessing,
        calibration: Sequence[ImageSource] | None,
        precision: Precision | None,
    ) -> Self:
        """Refuse what cannot work before any slow step starts."""
        output = Path(output)
        precision = precision or ("float32" if calibration is None else "int8")
        if precision not in get_args(Precision):
            raise InputError(f"The precision must be float32, fp16 or int8, not {precision!r}.")
        if precision == "int8" and calibration is None:
            raise InputError("int8 needs images like the fleet's. Give --calibration FOLDER.")
        if not 1 <= size <= MAX_SIZE:
            raise InputError(f"The size must be from 1 to {MAX_SIZE} pixels, not {size}.")
        check_output(output)
        if is_single_image(calibration):
            raise InputError("calibration takes a list of images, such as image_files(folder).")
        images = sample_photos() if calibration is None else calibration
        preprocessing = with_value_range(preprocessing, images)
        pixels, unreadable = prepare_sample(images, size, preprocessing)
        sample = pixels, unreadable, calibration is not None
        return cls(output, name[:200], size, preprocessing, precision, *sample)


@library_warnings_hidden()
def build(
    graph: onnx.ModelProto, space: str, plan: ExportPlan, reference: Callable[[Pixels], Features]
) -> ExportReport:
    """Write the fastest form of `graph` whose features agree with `reference`."""
    held_out = len(plan.pixels) // 4
    checking, calibrating = plan.pixels[:held_out], plan.pixels[held_out:]
    expected = np.concatenate([reference(image[None]) for image in checking])
    required, best = _REQUIRED_COSINE[plan.precision], -1.0
    for candidate in precision_variants(graph, plan.precision, calibrating):
        described = partial(
            package,
            candidate,
            name=plan.name,
            size=plan.size,
            precision=plan.precision,
            preprocessing=plan.preprocessing,
            space=space,
        )
        extractor = Extractor(described())
        cosines = _cosines(extractor.embed(checking), expected)
        mean, worst = float(cosines.mean()), float(cosines.min())
        if mean >= required:
            model = described(scale=_scale(extractor, plan))
            write_atomically(plan.output, model)
            return ExportReport(
                plan.output, read_info(model), len(model), mean, worst, held_out, plan.unreadable
            )
        best = max(best, mean)
    remedy = "Export in float32." if plan.precision != "float32" else "Try another network."
    raise ExtractorError(
        f"In {plan.precision}, the features' mean cosine to the source network's is {best:.4f}, "
        f"under the required {required}, so nothing was written. {remedy}"
    )


def _scale(extractor: Extractor, plan: ExportPlan) -> float:
    """Return the scale of the calibration images, within bounds.

    They may be of one scene, or have nothing in common.
    """
    unrelated = extractor.scale
    measured = scale_of(extractor.embed(plan.pixels)) if plan.has_own_images else unrelated
    return min(max(measured, unrelated / 2), unrelated)


def _cosines(first: Features, second: Features) -> Features:
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    cosines: Features = (first * second).sum(axis=1) / np.maximum(lengths, 1e-30)
    return cosines
