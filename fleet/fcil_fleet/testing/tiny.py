"""A tiny extractor that needs no torch and no download, and images that it can tell apart."""

import functools
import hashlib

import numpy as np
from onnx import TensorProto, helper

from fcil_edge.inference.images import Pixels
from fcil_export.graphs import Steps
from fcil_export.package import package
from fcil_proto.extractor import INPUT, OUTPUT
from fcil_proto.names import name_key

SIZE = 16
_VARIATION = 42
"""Grey levels by which each block of an image differs from its class's pattern. That keeps two
images of a class about as alike as two photos of one, and far less alike than two frames."""
_SCALE = 0.3
"""The tiny extractor's scale.

It is less than the usual squared distance within a class, so that no two images are one view.
"""


@functools.cache
def tiny_extractor(features: int = 64, seed: int = 0) -> bytes:
    """Return the content of an extractor file that gives `features` values for an image.

    The network is a random layer, drawn from `seed`, over an image's 4 x 4 colour layout. With more
    features, the first ones stay the same.
    """
    weights = np.random.default_rng(seed).normal(size=(features, 4 * 4 * 3)).T / 500
    steps = Steps("tiny")
    x = steps.add("Transpose", steps.add("Cast", INPUT, to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
    x = steps.add("Flatten", steps.add("AveragePool", x, kernel_shape=[4, 4], strides=[4, 4]))
    x = steps.add("Sub", x, np.array(127.5, np.float32))
    steps.add("Relu", steps.add("MatMul", x, weights.astype(np.float32)), output=OUTPUT)
    graph = helper.make_graph(
        steps.nodes,
        "tiny",
        [helper.make_tensor_value_info(INPUT, TensorProto.UINT8, ["N", SIZE, SIZE, 3])],
        [helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["N", features])],
        steps.constants,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return package(model, name="tiny", size=SIZE, scale=_SCALE)


def tiny_images(label: str, count: int, rng: np.random.Generator) -> list[Pixels]:
    """Return `count` images of the class `label`, drawn with `rng`. Each is a distinct view.

    They are variations on a pattern that depends on the class's name alone.
    """
    seed = hashlib.sha256(name_key(label).encode()).digest()
    pattern = np.random.default_rng(list(seed)).uniform(30, 225, (4, 4, 3))
    # Whole blocks vary, since the extractor would average noise in single pixels away.
    blocks = pattern + rng.choice([-_VARIATION, _VARIATION], (count, *pattern.shape))
    return list(blocks.repeat(4, axis=1).repeat(4, axis=2).clip(0, 255).astype(np.uint8))
