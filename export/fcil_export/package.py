"""Turning a finished graph into an extractor file. Needs no torch."""

import hashlib
from collections.abc import Iterable

import msgspec
import numpy as np
import onnx

from fcil_edge.inference.images import Pixels, prepare
from fcil_edge.inference.runtime import Session
from fcil_proto.errors import ExtractorError
from fcil_proto.extractor import (
    METADATA_KEY,
    PROBE_SIZE,
    ExtractorInfo,
    Precision,
    Preprocessing,
    Probe,
    encode_info,
    read_info,
)
from fcil_proto.limits import FEATURES

DEFAULT_PREPROCESSING = Preprocessing()


def package(
    graph: onnx.ModelProto,
    *,
    name: str,
    size: int,
    precision: Precision = "float32",
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING,
    space: str | None = None,
    scale: float | None = None,
) -> bytes:
    """Return the file's content: `graph` with its description and probe.

    `graph` maps `images`, uint8 [N, size, size, 3], to `features`, float32 [N, dim]. Without a
    `space`, the graph has a feature space of its own. Without a `scale`, each device measures one.
    """
    pixels = probe_image()
    prepared = prepare(pixels, size, preprocessing)
    session = Session(graph.SerializeToString())
    features = session.run(prepared[None])
    if features.ndim != 2 or features.dtype != np.float32 or not np.isfinite(features).all():
        raise ExtractorError(
            "The network must give one row of finite float32 features an image, and gives "
            f"{features.dtype} {features.shape}. Pool its output, and check its weights for NaN."
        )
    if features.shape[1] > FEATURES:
        raise ExtractorError(
            f"The network gives {features.shape[1]} features, and a fleet takes up to {FEATURES}. "
            "Pool its output further."
        )
    info = ExtractorInfo(
        name=name,
        space=space or space_id([graph.graph.SerializeToString()], size, preprocessing),
        dim=features.shape[1],
        size=size,
        precision=precision,
        preprocessing=preprocessing,
        probe=Probe(pixels.tobytes(), features[0].astype("<f4").tobytes()),
        batchable=_is_batchable(session, prepared),
        scale=scale,
    )
    described = onnx.ModelProto()
    described.CopyFrom(graph)
    onnx.helper.set_model_props(described, {METADATA_KEY: encode_info(info)})
    model: bytes = described.SerializeToString()
    read_info(model)  # Limits are checked on reading.
    return model


def _is_batchable(session: Session, image: Pixels) -> bool:
    """Return whether the graph takes a batch, and gives each image what it would get alone."""
    images = np.array([image, 255 - image, image // 8])
    alone = np.concatenate([session.run(one[None]) for one in images])
    try:
        together = session.run(images)
    except ExtractorError:
        return False
    tolerance = 1e-4 * np.abs(alone).max()
    return together.shape == alone.shape and np.allclose(together, alone, rtol=0, atol=tolerance)


def space_id(
    network: Iterable[bytes], size: int, preprocessing: Preprocessing, *settings: object
) -> str:
    """Return a feature space's id, from the network's content and all else that shapes features."""
    digest = hashlib.sha256(msgspec.json.encode([size, preprocessing.as_stored(), *settings]))
    for part in network:
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:32]


def probe_image() -> Pixels:
    """Return the probe's image.

    It has rings, stripes and squares at full contrast, which drive a network's sums to extremes.
    """
    y, x = np.mgrid[:PROBE_SIZE, :PROBE_SIZE]
    rings = ((x - 12) ** 2 + (y - 18) ** 2) * 3 % 256
    stripes = (2 * x + y) * 13 % 256
    squares = (x // 6 + y // 5) % 2 * 255
    return np.stack([rings, stripes, squares], axis=-1).astype(np.uint8)
