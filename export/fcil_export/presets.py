"""Named choices of network, size and features. Light enough for `--help` to import."""

from collections.abc import Mapping
from typing import Any

from fcil_proto.errors import InputError

PRESETS: Mapping[str, Mapping[str, Any]] = {
    "default": {},
    # Measured by benchmarks/extraction.py. This network fails the export's check in int8.
    "fast": {
        "weights": "timm/mobilenetv4_conv_small.e2400_r224_in1k",
        "size": 160,
        "features": "fast",
        "precision": "float32",
    },
}
"""The presets by name. Each is some arguments of `export_extractor`."""


def with_preset(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options`, with their `preset` replaced by its settings.

    Those stated beside it win.
    """
    stated = dict(options)
    if "preset" in stated and "weights" in stated:
        raise InputError("--preset and --weights each choose the network. Leave one out.")
    return {**PRESETS[stated.pop("preset", "default")], **stated}
