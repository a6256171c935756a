"""Turning a torch module into an ONNX graph."""

from collections.abc import Iterator

import onnx
import torch
from torch import nn

from fcil_export.graphs import OPSET
from fcil_export.settings import first_line, library_warnings_hidden
from fcil_proto.errors import InputError

# A training counter, and tables whose resampling to the input size rounds by processor.
_NOT_HASHED = ("num_batches_tracked", "pos_embed", "relative_position_bias_table")


def trace(module: nn.Module, size: int) -> onnx.ModelProto:
    """Return the module as a graph of float32 [N, 3, size, size], for any N."""
    example = torch.zeros(2, 3, size, size)  # A batch of one would fix the batch size.
    try:
        with library_warnings_hidden():
            program = torch.onnx.export(
                module,
                (example,),
                dynamo=True,
                opset_version=OPSET,
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise InputError(
            f"torch cannot export this network ({cause}). Try another, or pass an ONNX file."
        ) from error
    assert program is not None
    graph: onnx.ModelProto = program.model_proto
    return graph


def weights_of(module: nn.Module) -> Iterator[bytes]:
    """Yield the module's tensors in order. Unlike its graph, they are the same on every export."""
    for key, tensor in module.state_dict().items():
        if not any(part in key for part in _NOT_HASHED):
            yield tensor.numpy().tobytes()
