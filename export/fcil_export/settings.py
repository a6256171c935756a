"""What an export can be asked for, and how it refuses. Light enough for `--help` to import."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from fcil_proto.errors import InputError

FeatureSet = Literal["last", "wide", "fast", "halves"]
Layout = Literal["nchw", "nhwc"]

DEFAULT_WEIGHTS = "timm/resnet18.tv_in1k"
DEFAULT_ARCHITECTURE = "resnet18.tv_in1k"
DEFAULT_SIZE = 128
COMPARED_IMAGES = 1500


def check_output(output: Path) -> None:
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"Cannot write {output}. Name a file in a folder that exists.")


@contextmanager
def library_warnings_hidden() -> Iterator[None]:
    """Hide libraries' warnings about their own internals. The result is checked instead."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)


def first_line(error: BaseException) -> str:
    """Return the gist of a library's error, which may run to pages."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
