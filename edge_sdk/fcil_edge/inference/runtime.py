"""onnxruntime, set up as a guest in someone else's process."""

import os
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from fcil_edge.inference.providers import Provider as Provider
from fcil_proto.errors import ExtractorError, MissingExtraError
from fcil_proto.extractor import INPUT, OUTPUT

Features = NDArray[np.float32]

_CUDA = "CUDAExecutionProvider"
_CUDA_REMEDY = (
    "Uninstall onnxruntime, install fcil with the 'gpu' extra and check the driver with "
    "nvidia-smi, or use the 'cpu' provider."
)


def import_onnxruntime(extra: str = "cpu") -> ModuleType:
    """Return the onnxruntime module, with its telemetry off unless the host app has chosen."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ModuleNotFoundError:
        raise MissingExtraError("onnxruntime", extra) from None
    module: ModuleType = onnxruntime
    return module


class Session:
    """A loaded graph from `images` to `features`. Each call computes on its caller's thread."""

    def __init__(self, model: bytes, provider: Provider = "cpu") -> None:
        self._cuda = provider == "cuda"
        runtime = import_onnxruntime("gpu" if self._cuda else "cpu")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1  # No thread pool, so nothing spins between calls.
        # The arena keeps its peak, which callers bound with small batches. Without it, the
        # heap fragments and the process ends up larger.
        options.enable_cpu_mem_arena = True
        options.log_severity_level = 4  # Errors are raised; they need not be printed too.
        providers: list[object] = ["CPUExecutionProvider"]
        if self._cuda:
            if _CUDA not in runtime.get_available_providers():
                raise ExtractorError(f"This onnxruntime has no CUDA provider. {_CUDA_REMEDY}")
            runtime.preload_dlls()
            # TF32 would move features away from those of the fleet's CPU devices, and the
            # default search would time every convolution again for each new batch size.
            providers = [(_CUDA, {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"})]
        try:
            self._session = runtime.InferenceSession(model, options, providers, enable_fallback=0)
        except Exception as error:  # onnxruntime's errors share no base class.
            remedy = _CUDA_REMEDY if self._cuda else "Export it again, or upgrade onnxruntime."
            raise ExtractorError(f"Cannot load the extractor: {error}. {remedy}") from error
        # When CUDA's libraries are missing, onnxruntime only warns and takes the CPU.
        if self._cuda and _CUDA not in self._session.get_providers():
            raise ExtractorError(f"The CUDA provider could not start. {_CUDA_REMEDY}")
        # Kept only to rebuild the session on another provider, at the cost of the file's size.
        self._session._model_bytes = None

    def run(self, images: NDArray[np.uint8]) -> Features:
        """Return the features, float32 [N, dim], of uint8 images [N, size, size, 3]."""
        try:
            if self._cuda:
                binding = self._session.io_binding()  # One a call, since threads share a session.
                binding.bind_cpu_input(INPUT, images)
                binding.bind_output(OUTPUT)
                self._session.run_with_iobinding(binding)
                outputs = binding.copy_outputs_to_cpu()
            else:
                outputs = self._session.run([OUTPUT], {INPUT: images})
        except Exception as error:
            raise ExtractorError(f"The extractor failed to run: {error}") from error
        return np.asarray(outputs[0])
