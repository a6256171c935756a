"""OpenVINO on the CPU, set up as a guest in someone else's process."""

import os
from collections import deque
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fcil_edge.inference.runtime import Features
from fcil_proto.errors import ExtractorError, MissingExtraError
from fcil_proto.extractor import INPUT, OUTPUT

_SETTINGS = {
    # With no stream it starts no thread. A forked child would wait for ever to join one.
    "NUM_STREAMS": 0,
    "INFERENCE_NUM_THREADS": 1,
    "ENABLE_CPU_PINNING": False,
    # Some processors default to 16 bits, which would move features away from the fleet's.
    "EXECUTION_MODE_HINT": "ACCURACY",
}
_BFLOAT16 = {"INFERENCE_PRECISION_HINT": "bf16"}


def import_openvino() -> ModuleType:
    """Return the openvino module, with its telemetry off unless the host app has chosen."""
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # The import itself would report.
    try:
        import openvino
    except ModuleNotFoundError:
        raise MissingExtraError("openvino", "openvino") from None
    module: ModuleType = openvino
    return module


class OpenVinoSession:
    """A loaded graph from `images` to `features`. Each call computes on its caller's thread.

    A compiled graph serves one call at a time, so calls that overlap get one each.
    With `bfloat16`, it computes in 16 bits if the processor can: `is_bfloat16` says if it does.
    """

    def __init__(self, model: bytes, *, bfloat16: bool = False) -> None:
        self._core = import_openvino().Core()
        capabilities = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self.is_bfloat16 = bfloat16 and "BF16" in capabilities
        self._settings = _SETTINGS | (_BFLOAT16 if self.is_bfloat16 else {})
        try:
            self._graph = self._core.read_model(model)
            self._idle_requests = deque([self._new_request()])
        except RuntimeError as error:
            raise ExtractorError(
                f"OpenVINO cannot load the extractor: {error}. Export it again, upgrade "
                "openvino, or use the 'cpu' provider."
            ) from error

    def run(self, images: NDArray[np.uint8]) -> Features:
        """Return the features, float32 [N, dim], of uint8 images [N, size, size, 3]."""
        try:
            request = self._take_request()
            features: Features = request.infer({INPUT: images})[OUTPUT]
        except RuntimeError as error:
            raise ExtractorError(f"The extractor failed to run: {error}") from error
        self._idle_requests.append(request)
        return features

    def _take_request(self) -> Any:
        try:
            return self._idle_requests.pop()
        except IndexError:
            return self._new_request()

    def _new_request(self) -> Any:
        return self._core.compile_model(self._graph, "CPU", self._settings).create_infer_request()
