"""What the extraction benchmarks share: samples, exports and tables."""

import platform
import random
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from fcil_datasets.splits import Split
from fcil_export.export import export_extractor


def start(*libraries: str) -> None:
    """Keep every library to one thread, and say what is being measured."""
    torch.set_num_threads(1)
    threadpool_limits(1)
    cpuinfo = Path("/proc/cpuinfo")
    about = cpuinfo.read_text() if cpuinfo.exists() else ""
    named = re.search(r"model name\s*: (.*)", about)
    processor = (named[1] if named else platform.machine()) + " with VNNI" * ("_vnni" in about)
    versions = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", *libraries))
    print(f"{processor}, one thread; {versions}")


def sample(split: Split, per_class: int) -> Split:
    """A fixed random choice from each class. Its first files may all be of one kind."""
    order = random.Random(0).sample(range(len(split)), len(split))
    return split.take(order).limited(per_class)


def exported(folder: Path, **settings: Any) -> Path:
    """A new extractor file in `folder`."""
    return export_extractor(folder / f"{len(list(folder.iterdir()))}.onnx", **settings).path


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print()
    for row in cells:
        print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)
