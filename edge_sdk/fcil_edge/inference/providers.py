"""The names of the ways to run an extractor. Light enough for `--help` to import."""

from typing import Literal, get_args

Provider = Literal["cpu", "cuda", "openvino", "openvino-bfloat16"]
"""The ways to run an extractor.

`cpu` and `cuda` are onnxruntime's. The other two run on the CPU too.
"""
PROVIDERS: tuple[Provider, ...] = get_args(Provider)
