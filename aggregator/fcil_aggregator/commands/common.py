"""What the subcommands share."""

import contextlib
import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator

import msgspec

from fcil_aggregator.admin.operator import Operator

_HEAD_SECONDS = 600


def database_url(arguments: Namespace) -> str | None:
    return arguments.database or os.environ.get("FCIL_DATABASE")


@contextlib.contextmanager
def operating(arguments: Namespace, *, changes_head: bool = False) -> Iterator[Operator]:
    with contextlib.closing(Operator(arguments.state)) as operator:
        yield operator
        if changes_head and not operator.await_head(_HEAD_SECONDS):
            print("The head will follow when the aggregator next serves.", file=sys.stderr)


def print_json(content: object) -> None:
    """Print JSON in ASCII, which every console's encoding keeps whole."""
    print(json.dumps(msgspec.to_builtins(content), separators=(",", ":")))


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
