"""Edits to ONNX graphs that do not change what a network computes."""

from typing import Literal

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fcil_export.settings import Normalisation
from fcil_proto.extractor import INPUT, OUTPUT

OPSET = 18

Layout = Literal["nchw", "nhwc"]


def with_pixel_input(
    network: onnx.ModelProto,
    size: int,
    normalisation: Normalisation,
    layout: Layout = "nchw",
    bgr: bool = False,
) -> onnx.ModelProto:
    """`network`, which takes normalised floats, behind an extractor's input and output."""
    model = onnx.compose.add_prefix(network, "net/")
    graph = model.graph
    shape = (1, 3, 1, 1)
    constants = {
        "mean": (255 * np.reshape(normalisation.mean, shape)).astype(np.float32),
        "gain": (1 / (255 * np.reshape(normalisation.std, shape))).astype(np.float32),
    }
    # Channels go first at once: broadcasting over a last axis of three is slow.
    steps: list[tuple[str, list[str], dict[str, object]]] = [
        ("Transpose", [], {"perm": [0, 3, 1, 2]}),
        ("Cast", [], {"to": TensorProto.FLOAT}),
        ("Sub", ["mean"], {}),
        ("Mul", ["gain"], {}),
    ]
    if bgr:
        constants["bgr"] = np.array([2, 1, 0])
        steps.append(("Gather", ["bgr"], {"axis": 1}))
    if layout == "nhwc":
        steps.append(("Transpose", [], {"perm": [0, 2, 3, 1]}))
    names = [INPUT, *(f"pixels/{i}" for i in range(1, len(steps))), graph.input[0].name]
    nodes = [
        helper.make_node(op, [names[i], *inputs], [names[i + 1]], f"pixels/{op}{i}", **attributes)  # type: ignore[arg-type]
        for i, (op, inputs, attributes) in enumerate(steps)
    ]
    nodes += [*graph.node, helper.make_node("Flatten", [graph.output[0].name], [OUTPUT], "flat")]
    wrapped = helper.make_graph(
        nodes,
        "extractor",
        [helper.make_tensor_value_info(INPUT, TensorProto.UINT8, ["N", size, size, 3])],
        [helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["N", "dim"])],
        [*graph.initializer, *(numpy_helper.from_array(v, k) for k, v in constants.items())],
    )
    for node in wrapped.node:  # torch leaves stack traces with local paths here.
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    return helper.make_model(
        wrapped,
        ir_version=10,
        opset_imports=model.opset_import,
        functions=model.functions,
        producer_name="fcil",
    )
