"""An extractor and a head as one ONNX classifier, for apps with no Python. Needs no torch."""

import json
from pathlib import Path

import msgspec
import onnx
from onnx import TensorProto, helper

from fcil_edge.state import read_model
from fcil_export.graphs import Steps
from fcil_export.settings import check_output
from fcil_proto.errors import ExtractorError
from fcil_proto.extractor import OUTPUT, read_info
from fcil_proto.files import write_atomically
from fcil_proto.head import Head

PROBABILITIES = "probabilities"


def export_classifier(state: Path, output: Path) -> list[str]:
    """Write the classifier of the device whose state folder is `state`. Returns its classes."""
    check_output(output)
    extractor, head = read_model(state)
    write_atomically(output, classifier(extractor, head))
    return head.names


def classifier(extractor: bytes, head: Head) -> bytes:
    """An ONNX model from the extractor's `images` to `probabilities`, float32 [N, classes].

    Its metadata holds `classes`, a JSON list of names, and `preprocessing`, a JSON object.
    """
    info = read_info(extractor)
    if (info.space, info.dim) != (head.space, head.dim):
        raise ExtractorError(
            "The head was learned with another extractor. Run `fcil-edge sync`, then try again."
        )
    steps = Steps("head")
    x = OUTPUT
    if head.transform == "sqrt-l2":
        x = steps.add("Mul", steps.add("Sign", x), steps.add("Sqrt", steps.add("Abs", x)))
        x = steps.add("LpNormalization", x, axis=1, p=2)
    logits = steps.add("Gemm", x, head.weights, head.bias, transB=1)
    steps.add("Softmax", logits, axis=1, output=PROBABILITIES)

    model = onnx.load_from_string(extractor)
    model.graph.node.extend(steps.nodes)
    model.graph.initializer.extend(steps.constants)
    del model.graph.output[:]
    shape: list[str | int] = ["N", len(head.names)]
    model.graph.output.append(
        helper.make_tensor_value_info(PROBABILITIES, TensorProto.FLOAT, shape)
    )
    preprocessing = {"size": info.size, **msgspec.structs.asdict(info.preprocessing)}
    metadata = {"classes": head.names, "preprocessing": preprocessing}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    content: bytes = model.SerializeToString()
    return content
