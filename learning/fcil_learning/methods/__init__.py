"""The methods, and all that a method of your own needs. docs/guides/own-method.md builds one.

Each name is loaded when it is first used, so that `--help` can list the methods without numpy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fcil_learning.methods.registry import DEFAULT_METHOD, METHOD_NAMES, method_named

if TYPE_CHECKING:
    from fcil_learning.methods.base import (
        Arrays,
        Building,
        Examples,
        Job,
        Method,
        Outcome,
        Round,
        Updates,
    )
    from fcil_proto.arrays import Array
    from fcil_proto.head import Head
    from fcil_proto.messages import Recipe

__all__ = [
    "DEFAULT_METHOD",
    "METHOD_NAMES",
    "Array",
    "Arrays",
    "Building",
    "Examples",
    "Head",
    "Job",
    "Method",
    "Outcome",
    "Recipe",
    "Round",
    "Updates",
    "method_named",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("fcil_learning.methods.base"), name)
