"""Finding a method by its name: among the built-in ones, and then among entry points."""

from importlib import import_module
from typing import TYPE_CHECKING

from fcil_proto.errors import InputError, MethodError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from fcil_learning.methods.base import Method

ENTRY_POINT_GROUP = "fcil.methods"
_BUILT_IN = {
    "fclpf-warm": "warm:FclpfWarm",
    "prototypes": "prototypes:Prototypes",
    "fclpf": "paper:Fclpf",
    "fedavg": "paper:FedAvg",
    "fedprox": "paper:FedProx",
}
METHOD_NAMES = tuple(_BUILT_IN)
"""The names of the built-in methods. No package can replace them."""
DEFAULT_METHOD = METHOD_NAMES[0]
MASKED_METHOD = "prototypes"
"""The default method of a masked fleet, which runs no rounds."""
METHOD_HELP = f"{', '.join(METHOD_NAMES)}, or one that you have installed"


def method_named(name: str) -> "Method":
    """Return the built-in or installed method that is called `name`.

    A name may come from the network, so it is only ever looked up, and never imported.

    Raises:
        InputError: No method of that name is installed.
        MethodError: One is, but it cannot be used.
    """
    if name not in _BUILT_IN:
        return _load(_entry_point(name))
    module, _, attribute = _BUILT_IN[name].partition(":")
    method: Method = getattr(import_module(f"{__package__}.{module}"), attribute)()
    return method


def _entry_point(name: str) -> "EntryPoint":
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINT_GROUP)
    found = {entry.value: entry for entry in installed if entry.name == name}
    if not found:
        choices = ", ".join(dict.fromkeys([*METHOD_NAMES, *sorted(installed.names)]))
        raise InputError(
            f"{name!r} is not a method. Choose from {choices}; or install the package that "
            f"registers it under the entry point {ENTRY_POINT_GROUP!r}."
        )
    if len(found) > 1:
        raise MethodError(
            f"The method {name!r} is registered as both {' and '.join(sorted(found))}. Uninstall "
            "one of those packages."
        )
    return found.popitem()[1]


def _load(entry: "EntryPoint") -> "Method":
    from fcil_learning.methods.base import Method

    try:
        loaded = entry.load()
        if not (isinstance(loaded, type) and issubclass(loaded, Method)):
            raise TypeError("it is not a subclass of fcil_learning.methods.Method")
        method: Method = loaded()
        method.check()
    except (Exception, SystemExit) as error:  # It is someone else's code, and may raise anything.
        raise MethodError(
            f"The method {entry.name!r} ({entry.value}) cannot be loaded: "
            f"{type(error).__name__}: {error}. Mend or reinstall its package."
        ) from error
    return method
