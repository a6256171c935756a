"""The int8 and fp16 forms of a float32 graph."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

from fcil_edge.images import Pixels
from fcil_edge.runtime import import_onnxruntime
from fcil_proto.extractor import INPUT


class _Reader:
    """onnxruntime's CalibrationDataReader."""

    def __init__(self, pixels: Pixels) -> None:
        self._images = iter(pixels)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(({INPUT: image[None]} for image in self._images), None)


def int8_candidates(graph: onnx.ModelProto, pixels: Pixels) -> Iterator[onnx.ModelProto]:
    import_onnxruntime()
    from onnxruntime import quantization as q

    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(graph, source)
        q.quantize_static(
            source,
            target,
            _Reader(pixels),
            op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool"],
            per_channel=True,
            reduce_range=True,
            activation_type=q.QuantType.QUInt8,
        )
        yield onnx.load(target)
