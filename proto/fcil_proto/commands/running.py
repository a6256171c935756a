"""How every fcil command runs and fails."""

import argparse
import io
import sys
from collections.abc import Sequence

from fcil_proto.errors import FcilError, MissingExtraError

_EXTRA_OF_MODULE = {
    "onnxruntime": "cpu",
    "psycopg": "postgres",
    "ray": "ray",
    "aiohttp": "service",
    "openvino": "openvino",
    "opendp": "helper",
} | dict.fromkeys(["torch", "torchvision", "timm", "onnxscript", "huggingface_hub"], "export")


def run(parser: argparse.ArgumentParser, extra: str, argv: Sequence[str] | None = None) -> None:
    """Parse `argv` and call the `run` default that the (sub)parser set, with the arguments.

    A failure becomes one message on stderr. `extra` is the extra that the command needs.
    Handlers import their heavy modules themselves, which keeps `--help` quick.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on stderr, a character that the encoding lacks is printed as an escape.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        missing = MissingExtraError(module, _EXTRA_OF_MODULE.get(module, extra))
        sys.exit(f"{parser.prog}: {missing}")
    except (FcilError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def positive(text: str) -> int:
    """An argparse type: a whole number from 1 up."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)
