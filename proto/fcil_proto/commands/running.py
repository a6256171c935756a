"""How every fcil command runs and fails."""

import argparse
import io
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, TypeAlias

from fcil_proto.errors import FcilError, MissingExtraError

_EXTRA_OF_MODULE = {
    "onnxruntime": "cpu",
    "psycopg": "postgres",
    "ray": "ray",
    "aiohttp": "service",
    "openvino": "openvino",
    "opendp": "helper",
} | dict.fromkeys(["torch", "torchvision", "timm", "onnxscript", "huggingface_hub"], "export")


Handler: TypeAlias = Callable[[argparse.Namespace], None]


class CommandParser(argparse.ArgumentParser):
    """A parser that has `--version`, as each of its subcommands then does."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_argument(
            "--version",
            action=_PrintVersion,
            nargs=0,
            dest=argparse.SUPPRESS,
            help="print fcil's version and exit",
        )


class _PrintVersion(argparse.Action):
    """Looks the version up only when it is asked for, since that would slow every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"fcil {version('fcil')}")
        parser.exit()


class LazyHandlers:
    """Stands for a module of handlers, which is imported when one of them is called.

    `--help` then waits for no heavy library. Import the real module under `TYPE_CHECKING`, so
    that mypy checks each handler's name and type.
    """

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Handler:
        return lambda arguments: getattr(import_module(self._module), name)(arguments)


def run(parser: argparse.ArgumentParser, extra: str, argv: Sequence[str] | None = None) -> None:
    """Parse `argv` and call the `run` default that the (sub)parser set, with the arguments.

    A failure becomes one message on stderr. `extra` is the extra that the command needs.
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
