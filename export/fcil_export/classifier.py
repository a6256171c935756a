"""An extractor and a head as one ONNX classifier, for apps with no Python. Needs no torch."""

import contextlib
import json
from pathlib import Path

import msgspec
import onnx
from onnx import TensorProto, helper

from fcil_edge.storage.extractor_cache import read_extractor
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching.live_classifier import LiveClassifier, at_this_site
from fcil_export.graphs import Steps
from fcil_export.settings import check_output
from fcil_learning.predicting.classifier import Classifier
from fcil_proto.errors import ExtractorError, NoClassesError
from fcil_proto.extractor import OUTPUT, read_info
from fcil_proto.files import write_atomically

PROBABILITIES, UNKNOWN = "probabilities", "unknown"


def export_classifier(state: Path, output: Path, *, own: bool = False) -> list[str]:
    """Write the classifier of the device whose state folder is `state`. Returns its classes.

    It has the fleet's head or, with `own`, the device's, which holds its private data too.
    """
    check_output(output)
    with contextlib.closing(DeviceStore(state, read_only=True)) as store:
        if own:
            space, head = LiveClassifier(store).current()
            if not head.names:
                raise NoClassesError(f"{state} knows no class yet. Run `fcil-edge learn` first.")
        elif store.head and store.head.names:
            space, head = store.head.space, at_this_site(store, Classifier.of(store.head))
        else:
            raise NoClassesError(
                f"{state} holds no head yet. Run `fcil-edge sync` first, or export the device's "
                "own with --own."
            )
        write_atomically(output, classifier(read_extractor(store, space), space, head))
    return head.names


def classifier(extractor: bytes, space: str, head: Classifier) -> bytes:
    """Return an ONNX model from the extractor's `images` to `probabilities`, float32 [N, classes].

    A second output, `unknown`, is bool [N]. Its metadata holds `classes`, a JSON list of names, and
    `preprocessing`, a JSON object.
    """
    info = read_info(extractor)
    if (info.space, info.dim) != (space, head.dim):
        raise ExtractorError(
            "The head was learned with another extractor. Run `fcil-edge sync`, then try again."
        )
    steps = Steps("head")
    x = OUTPUT
    if head.transform == "sqrt-l2":
        x = steps.add("Mul", steps.add("Sign", x), steps.add("Sqrt", steps.add("Abs", x)))
        x = steps.add("LpNormalization", x, axis=1, p=2)
    logits = steps.add("Gemm", x, head.weights.astype("f4"), head.bias.astype("f4"), transB=1)
    steps.add("Softmax", logits, axis=1, output=PROBABILITIES)
    best, limits = steps.add("ArgMax", logits, axis=1, keepdims=0), head.limits
    offsets = steps.add("Sub", x, steps.add("Gather", head.prototypes.astype("f4"), best))
    distances = steps.add("MatMul", steps.add("Mul", offsets, offsets), limits.weights.astype("f4"))
    steps.add("Greater", distances, steps.add("Gather", limits.limits, best), output=UNKNOWN)

    model = onnx.load_from_string(extractor)
    model.graph.node.extend(steps.nodes)
    model.graph.initializer.extend(steps.constants)
    del model.graph.output[:]
    shape: list[str | int] = ["N", len(head.names)]
    model.graph.output.append(
        helper.make_tensor_value_info(PROBABILITIES, TensorProto.FLOAT, shape)
    )
    model.graph.output.append(helper.make_tensor_value_info(UNKNOWN, TensorProto.BOOL, ["N"]))
    preprocessing = {"size": info.size, **msgspec.structs.asdict(info.preprocessing)}
    metadata = {"classes": head.names, "preprocessing": preprocessing}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    content: bytes = model.SerializeToString()
    return content
