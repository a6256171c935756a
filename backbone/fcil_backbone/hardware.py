"""Where training runs, and how images and random numbers get there."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fcil_datasets.splits import Split
from fcil_edge.inference.images import prepare
from fcil_export.settings import first_line
from fcil_proto.errors import InputError

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    """A processor, and whether it trains in mixed precision."""

    processor: torch.device
    mixed: bool = False

    @classmethod
    def choose(cls, processor: str | None = None, precision: str | None = None) -> "Hardware":
        """Choose the hardware.

        The default is CUDA if a GPU works, and bfloat16 if the processor computes in it.
        """
        gpus = torch.cuda.device_count()
        name = processor or ("cuda" if gpus else "cpu")
        match = re.fullmatch(r"cpu|cuda(?::(0|[1-9][0-9]*))?", name)
        if match is None:
            raise InputError(f"{name!r} is not a processor. Give cpu, cuda or cuda:N.")
        if name != "cpu" and int(match[1] or 0) >= gpus:
            raise InputError(
                f"There is no {name}: torch sees {gpus} GPUs. Check the driver and that torch is "
                "a CUDA build, or use --processor cpu."
            )
        if name != "cpu" and (problem := _gpu_problem(name)):
            advice = "Update the driver, or install a torch that is built for this driver and GPU."
            if processor:
                raise InputError(f"torch cannot use {name} ({problem}). {advice}")
            _log.warning("Using the CPU, since torch cannot use the GPU (%s). %s", problem, advice)
            name = "cpu"
        mixed = precision == "bfloat16" if precision else name != "cpu" or _cpu_has_bfloat16()
        return cls(torch.device(name), mixed)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.processor.type, torch.bfloat16, enabled=self.mixed)

    def generator(self, *seeds: int) -> torch.Generator:
        """Return random numbers on the processor that depend on `seeds` alone."""
        return torch.Generator(self.processor).manual_seed(mix_seeds(*seeds))

    def load(self, split: Split, classes: list[str], size: int) -> tuple[Tensor, Tensor]:
        """Load pixels (uint8 [N, 3, size, size]) and indices into `classes` [N] on the processor.

        Images are prepared exactly as an exported extractor prepares them.
        """
        pixels = np.empty((len(split), size, size, 3), np.uint8)

        def decode(index: int) -> None:
            pixels[index] = prepare(split.images[index], size)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(decode, range(len(split))))
        index_of = {name: index for index, name in enumerate(classes)}
        labels = torch.tensor([index_of[label] for label in split.labels], dtype=torch.int64)
        images = torch.from_numpy(pixels).to(self.processor).permute(0, 3, 1, 2)
        return images, labels.to(self.processor)


def _cpu_has_bfloat16() -> bool:
    """Return whether the CPU computes in bfloat16.

    Others emulate it, which is slower than float32.
    """
    return torch.cpu._is_avx512_bf16_supported()


def _gpu_problem(name: str) -> str | None:
    """Return why a GPU does not work, or None.

    torch also counts GPUs that its driver is too old for, or that it has no kernels for.
    """
    try:
        torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return first_line(error).partition(". ")[0]
    return None


def mix_seeds(*seeds: int) -> int:
    """Return one seed from several, such that neighbouring inputs give unrelated streams."""
    return int(np.random.SeedSequence(seeds).generate_state(1)[0])
