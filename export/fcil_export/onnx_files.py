"""Reading a user's ONNX model, and bringing it to a form that every device can run."""

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import Message
from onnx import TensorProto, external_data_helper, numpy_helper, version_converter

from fcil_export.graphs import OPSET
from fcil_export.settings import first_line
from fcil_proto.errors import InputError
from fcil_proto.extractor import METADATA_KEY

NEWEST_OPSET = 22  # Of onnxruntime 1.22, the oldest that a device may have.

_STANDARD_DOMAINS = ("", "ai.onnx")
_QUANTISED_OPERATORS = ("Quantize", "Dequantize", "DynamicQuantize", "QLinear", "QGemm")
_QUANTISED_SUFFIXES = ("Integer", "IntegerToFloat", "NBits")


def read_model(source: Path) -> onnx.ModelProto:
    """Read the model with its weights inside it, and the images as its only input."""
    try:
        model = onnx.load(source, format="protobuf", load_external_data=False)
    except Exception as error:  # The file system, protobuf and onnx each have their own.
        raise InputError(f"Cannot read {source} as an ONNX model: {first_line(error)}.") from error
    if any(entry.key == METADATA_KEY for entry in model.metadata_props):
        raise InputError(f"{source} is an extractor already. Use it as it is.")
    for tensor in _tensors(model):
        if external_data_helper.uses_external_data(tensor):
            _read_weights(tensor, source)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1:
        raise InputError(f"{source} has {len(inputs)} inputs. Give a model that takes images only.")
    del model.graph.input[:]  # Old exporters list the weights as inputs too.
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # The first that lets them be left out.
    return model


def _tensors(part: Message) -> Iterator[TensorProto]:
    """Yield every tensor at any depth: weights, and constants in nodes, subgraphs and functions."""
    if isinstance(part, TensorProto):
        yield part
        return
    for field, value in part.ListFields():
        if field.message_type is not None:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _tensors(inner)


def _read_weights(tensor: TensorProto, source: Path) -> None:
    """Read a tensor's weights from their own file.

    onnx follows no link, but in the hub's cache each file is a link into one folder.
    """
    entries = [entry for entry in tensor.external_data if entry.key == "location"]
    named = source.parent / (entries[0].value if entries else "")
    file = named.resolve()
    if not file.is_file():
        raise InputError(
            f"{source} keeps its weights in {named}, which is missing. Copy that file too."
        )
    # Otherwise a model could have any file on this machine copied into the extractor.
    if not file.is_relative_to(source.parent.resolve()) and file.parent != source.resolve().parent:
        raise InputError(
            f"{source} keeps its weights in {file}, outside its own folder. Copy both files into "
            "one folder."
        )
    entries[0].value = file.name
    try:
        external_data_helper.load_external_data_for_tensor(tensor, str(file.parent))
    except (onnx.checker.ValidationError, ValueError) as error:
        raise InputError(
            f"Cannot read the weights in {named}: {first_line(error)}. Copy the file again."
        ) from error
    # Older versions of onnx leave these to its caller.
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def is_quantised(model: onnx.ModelProto) -> bool:
    return any(
        node.op_type.startswith(_QUANTISED_OPERATORS) or node.op_type.endswith(_QUANTISED_SUFFIXES)
        for node in model.graph.node
    )


def has_fp16_weights(model: onnx.ModelProto) -> bool:
    return any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)


def fixed_batch(model: onnx.ModelProto) -> int | None:
    """Return the number of images that the model's input declares, if it does."""
    sizes = model.graph.input[0].type.tensor_type.shape.dim
    return sizes[0].dim_value if sizes and sizes[0].dim_value > 0 else None


def with_free_batch(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy that declares no batch size. Its operators may still assume one."""
    free = onnx.ModelProto()
    free.CopyFrom(model)
    free.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    del free.graph.value_info[:]
    for output in free.graph.output:
        output.type.tensor_type.ClearField("shape")
    return free


def with_shapes_for_one_image(model: onnx.ModelProto, batch: int) -> onnx.ModelProto:
    """Return a copy in which the constant shapes that start with `batch` start with 1."""
    single = with_free_batch(model)
    nodes = single.graph.node
    shapes = {node.input[1] for node in nodes if node.op_type in ("Reshape", "Expand")}
    constants = {tensor.name: tensor for tensor in single.graph.initializer}
    for node in nodes:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
    for name in shapes & constants.keys():
        shape = numpy_helper.to_array(constants[name]).copy()
        if shape.size and shape[0] == batch:
            shape[0] = 1
            constants[name].CopyFrom(numpy_helper.from_array(shape, constants[name].name))
    return single


def with_supported_opset(model: onnx.ModelProto, source: Path) -> onnx.ModelProto:
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    opset = max(versions, default=OPSET)
    target = min(max(opset, OPSET), NEWEST_OPSET)
    if target == opset:
        return model
    try:
        # The converter does not look inside functions.
        return version_converter.convert_version(onnx.inliner.inline_local_functions(model), target)
    except (RuntimeError, version_converter.ConvertError) as error:
        cause = first_line(error).rpartition("failed: ")[2]
        raise InputError(
            f"{source} has opset {opset}, and cannot be converted to opset {target}, which every "
            f"device runs ({cause}). Save it with an opset from {OPSET} to {NEWEST_OPSET}."
        ) from error
