"""Putting ONNX steps before and after a network."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from fcil_export.normalisation import Normalisation
from fcil_export.settings import Layout
from fcil_proto.extractor import INPUT, OUTPUT

OPSET = 18
_IR_VERSION = 10  # Old enough for every supported onnxruntime.


class Steps:
    """Nodes and their constants, with names made under one prefix."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, op: str, *inputs: str | NDArray[Any], output: str = "", **attributes: Any) -> str:
        """Append a node, whose inputs are tensor names or constants. Returns its output's name."""
        name = f"{self._prefix}/{op}{len(self.nodes)}"
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [output or name], name, **attributes))
        return output or name

    def _constant(self, value: NDArray[Any]) -> str:
        name = f"{self._prefix}/constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(value, name))
        return name


def with_pixel_input(
    network: onnx.ModelProto,
    size: int,
    normalisation: Normalisation | None,
    layout: Layout = "nchw",
    bgr: bool = False,
) -> onnx.ModelProto:
    """Return `network` behind an extractor's input and output.

    With no `normalisation` it takes uint8.
    """
    model = onnx.compose.add_prefix(network, "net/")
    inner = model.graph
    before = Steps("pixels")
    x = INPUT
    if normalisation is not None:
        # Whole rows are normalised at once: broadcasting over an axis of three is far slower.
        x = before.add("Reshape", x, np.array([0, size, size * 3]))
        x = before.add("Cast", x, to=TensorProto.FLOAT)
        x = before.add("Sub", x, np.tile(normalisation.mean, size).astype(np.float32) * 255)
        x = before.add("Mul", x, 1 / (np.tile(normalisation.std, size).astype(np.float32) * 255))
        x = before.add("Reshape", x, np.array([0, size, size, 3]))
        if (taken := inner.input[0].type.tensor_type.elem_type) != TensorProto.FLOAT:
            x = before.add("Cast", x, to=taken)
    if bgr:
        x = before.add("Gather", x, np.array([2, 1, 0]), axis=3)
    order = [0, 3, 1, 2] if layout == "nchw" else [0, 1, 2, 3]
    before.add("Transpose", x, perm=order, output=inner.input[0].name)
    after = Steps("pooled")
    x = inner.output[0].name
    if inner.output[0].type.tensor_type.elem_type != TensorProto.FLOAT:
        x = after.add("Cast", x, to=TensorProto.FLOAT)
    after.add("Flatten", x, output=OUTPUT)
    graph = helper.make_graph(
        [*before.nodes, *inner.node, *after.nodes],
        "extractor",
        [helper.make_tensor_value_info(INPUT, TensorProto.UINT8, ["N", size, size, 3])],
        [helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["N", "dim"])],
        [*before.constants, *inner.initializer],
    )
    parts: list[onnx.NodeProto | onnx.TensorProto] = [*graph.node, *graph.initializer]
    for part in parts:  # torch leaves stack traces with local paths here.
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    return helper.make_model(
        graph,
        ir_version=_IR_VERSION,
        opset_imports=model.opset_import,
        functions=model.functions,
        producer_name="fcil",
    )
