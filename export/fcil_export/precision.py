"""The int8 and fp16 forms of a float32 graph."""

import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

from fcil_edge.inference.images import Pixels
from fcil_edge.inference.runtime import import_onnxruntime
from fcil_export.onnx_files import has_fp16_weights
from fcil_proto.extractor import INPUT, Precision


def precision_variants(
    graph: onnx.ModelProto, precision: Precision, calibration: Pixels
) -> Iterator[onnx.ModelProto]:
    """Yield forms of `graph` in `precision`, the fastest first.

    Each is made only when asked for.
    """
    import_onnxruntime()
    if precision == "int8":
        yield from _int8(graph, calibration)
    elif precision == "fp16" and not has_fp16_weights(graph):
        yield _fp16(graph)
    else:
        yield graph


def _fp16(graph: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    half: onnx.ModelProto = convert_float_to_float16(copy.deepcopy(graph), keep_io_types=True)
    OnnxModel(half).topological_sort(is_deterministic=True)  # Casts were added at the end.
    return half


def _int8(graph: onnx.ModelProto, calibration: Pixels) -> Iterator[onnx.ModelProto]:
    from onnxruntime import quantization

    # Without VNNI, x86 adds pairs of unsigned x signed products in 16 bits, which overflow
    # with full-range weights. Seven-bit weights cannot overflow and keep the fast kernel.
    # Unsigned weights are safe too, and finer, but slower.
    weight_formats = [
        {"weight_type": quantization.QuantType.QInt8, "reduce_range": True},
        {"weight_type": quantization.QuantType.QUInt8},
    ]
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        onnx.save(graph, source)
        quantization.quant_pre_process(source, source, skip_symbolic_shape=True)
        for weights in weight_formats:
            if _is_mostly_matrices(graph):
                # A transformer's activations have outliers that no fixed range serves.
                quantization.quantize_dynamic(source, target, ["MatMul"], True, **weights)
            else:
                quantization.quantize_static(
                    source,
                    target,
                    _Calibration(calibration),
                    # Normalisation and pooling stay in float, so features are not rounded.
                    op_types_to_quantize=["Conv", "Add", "Relu", "Clip", "MaxPool"],
                    per_channel=True,
                    activation_type=quantization.QuantType.QUInt8,
                    **weights,
                )
            yield onnx.load(target)


def _is_mostly_matrices(model: onnx.ModelProto) -> bool:
    sizes = {tensor.name: tensor.ByteSize() for tensor in model.graph.initializer}
    products = (node for node in model.graph.node if node.op_type == "MatMul")
    return 2 * sum(sizes.get(node.input[1], 0) for node in products) > sum(sizes.values())


class _Calibration:
    """Images in the form of onnxruntime's CalibrationDataReader."""

    def __init__(self, pixels: Pixels) -> None:
        self._feeds = ({INPUT: image[None]} for image in pixels)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._feeds, None)
