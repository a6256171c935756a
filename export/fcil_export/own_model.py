"""An extractor from a user's own ONNX feature model. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from fcil_edge.inference.images import ImageSource, Pixels
from fcil_edge.inference.runtime import Features, import_onnxruntime
from fcil_export import onnx_files
from fcil_export.build import ExportPlan, ExportReport, build
from fcil_export.graphs import with_pixel_input
from fcil_export.normalisation import Normalisation
from fcil_export.package import DEFAULT_PREPROCESSING, space_id
from fcil_export.settings import Layout, first_line
from fcil_proto.errors import InputError
from fcil_proto.extractor import Precision, Preprocessing

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
# The batch size changes only rounding, which in fp16 reaches a few parts in a thousand.
_BATCH_TOLERANCE = 0.01


def export_onnx(
    source: Path,
    output: Path,
    *,
    size: int,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    layout: Layout = "nchw",
    bgr: bool = False,
    calibration: Sequence[ImageSource] | None = None,
    precision: Precision | None = None,
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING,
) -> ExportReport:
    """Export a model that takes (pixel / 255 - mean) / std and whose first output is features.

    `mean` and `std` are in RGB order, even if the model takes `bgr`. A model with uint8 input
    takes the pixels themselves, and needs neither.
    """
    name = f"{source.stem} {size}px"
    plan = ExportPlan.checked(output, name, size, preprocessing, calibration, precision)
    if plan.output.resolve() == source.resolve():
        raise InputError(f"The extractor would overwrite {source}. Choose another output.")
    network = onnx_files.read_model(source)
    _check_types(network, source)
    if onnx_files.has_fp16_weights(network):
        if precision not in (None, "fp16"):
            raise InputError(
                f"{source} has fp16 weights. For {precision}, give the float32 model that it was "
                "made from, or leave out --precision."
            )
        plan = replace(plan, precision="fp16")
    normalisation = _normalisation(network, source, mean, std)
    content = [network.graph.SerializeToString()]
    space = space_id(content, size, plan.preprocessing, normalisation, layout, bgr)

    reference = _SourceModel(network, source, normalisation, layout, bgr)
    network = _for_single_images(reference, plan.pixels[:1])
    network = onnx_files.with_supported_opset(network, source)
    graph = with_pixel_input(network, size, normalisation, layout, bgr)
    return build(graph, space, plan, reference.features)


def _check_types(network: onnx.ModelProto, source: Path) -> None:
    if onnx_files.is_quantised(network):
        raise InputError(
            f"{source} is quantised already, and may give other features on other processors. "
            "Give the float model that it was made from, with --calibration for int8."
        )
    taken = network.graph.input[0].type.tensor_type.elem_type
    if taken not in (*_FLOATS, TensorProto.UINT8):
        raise InputError(f"{source} takes {_type_name(taken)}. Save it with float or uint8 input.")
    given = network.graph.output[0].type.tensor_type.elem_type if network.graph.output else 0
    if given not in _FLOATS:
        raise InputError(
            f"The first output of {source} is {_type_name(given)}, and features are floats. Save "
            "it without the step that rounds them or picks a class."
        )


def _type_name(element_type: int) -> str:
    return str(TensorProto.DataType.Name(element_type)).lower()


def _normalisation(
    network: onnx.ModelProto,
    source: Path,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
) -> Normalisation | None:
    if network.graph.input[0].type.tensor_type.elem_type == TensorProto.UINT8:
        if mean is not None or std is not None:
            raise InputError(
                f"{source} takes uint8 pixels, which it scales itself. Leave out --mean and --std."
            )
        return None
    if mean is None or std is None:
        raise InputError("State the ONNX model's preprocessing with --size, --mean and --std.")
    return Normalisation.of(mean, std)


@dataclass
class _SourceModel:
    """The user's model as it is, fed by NumPy. The extractor is checked against it."""

    network: onnx.ModelProto
    source: Path
    normalisation: Normalisation | None
    layout: Layout
    bgr: bool

    def __post_init__(self) -> None:
        runtime = import_onnxruntime()
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        try:
            self._session: Any = runtime.InferenceSession(
                self.network.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # onnxruntime's errors share no base class.
            raise InputError(
                f"onnxruntime cannot load {self.source}: {first_line(error)}."
            ) from error

    def features(self, image: Pixels) -> Features:
        """Return the features [1, dim] of one image [1, size, size, 3]."""
        declared = self.network.graph.input[0]
        dtype = helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
        scaled = image if self.normalisation is None else self.normalisation.apply(image)
        scaled = scaled[..., ::-1] if self.bgr else scaled
        scaled = scaled.transpose(0, 3, 1, 2) if self.layout == "nchw" else scaled
        batch = scaled.astype(dtype).repeat(onnx_files.fixed_batch(self.network) or 1, axis=0)
        try:
            rows = self._session.run(None, {declared.name: batch})[0]
        except Exception as error:
            raise InputError(
                f"{self.source} takes {self._session.get_inputs()[0].shape}, and failed on "
                f"{list(batch.shape)}. Check --size and --layout."
            ) from error
        if rows.ndim < 2 or rows.size != len(batch) * max(rows.shape[1:]):
            raise InputError(
                f"{self.source} gives {list(rows.shape)} for {list(batch.shape)}, not a row of "
                "features an image. Pool its output."
            )
        return np.asarray(rows.reshape(len(batch), -1)[:1], np.float32)


def _for_single_images(model: _SourceModel, image: Pixels) -> onnx.ModelProto:
    """Return the network in a form that takes one image, and gives the features of `model`."""
    expected, batch = model.features(image), onnx_files.fixed_batch(model.network)
    if batch is None or batch == 1:
        return model.network
    for network in (
        onnx_files.with_free_batch(model.network),
        onnx_files.with_shapes_for_one_image(model.network, batch),
    ):
        try:
            found = replace(model, network=network).features(image)
        except InputError:
            continue
        tolerance = _BATCH_TOLERANCE * np.abs(expected).max()
        if found.shape == expected.shape and np.allclose(found, expected, atol=tolerance):
            return network
    raise InputError(
        f"{model.source} has its batch of {batch} built into its operators, and a device embeds "
        "single images. Save it with a dynamic batch, or a batch of 1."
    )
