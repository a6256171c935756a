"""Class names: how they are cleaned, and when two are the same class."""

import functools
import re
import unicodedata
from typing import Any

from fcil_proto.errors import InputError

MAX_NAME_LENGTH = 200
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def clean_name(name: object) -> str:
    """Return a class name as it is stored and shown: NFC, without outer spaces.

    The labels 0 and 0.0 both become "0".
    """
    if not isinstance(name, str):
        name = _as_text(name)
    cleaned = unicodedata.normalize("NFC", str(name)).strip()
    if not 0 < len(cleaned) <= MAX_NAME_LENGTH:
        raise InputError(
            f"A class name must have 1 to {MAX_NAME_LENGTH} characters: {name[:40]!r} has "
            f"{len(cleaned)}."
        )
    if _CONTROL.search(cleaned):
        raise InputError(f"The class name {name!r} holds a control or non-UTF-8 character.")
    return cleaned


def _as_text(label: Any) -> str:
    if getattr(label, "shape", None) in ((), (1,)) and hasattr(label, "item"):
        label = label.item()  # One value of an array or of a tensor.
    if isinstance(label, bytes):
        return label.decode(errors="surrogateescape")
    if isinstance(label, str | bool):
        return str(label)
    if isinstance(label, int | float) and abs(label) < 2**64 and label == int(label):
        return str(int(label))
    shown = repr(label) if isinstance(label, float | None) else type(label).__name__
    raise InputError(f"A label must be text or a whole number, not {shown}.")


@functools.lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    """Return a key for a class name that ignores letter case, outer spaces and Unicode form."""
    return unicodedata.normalize("NFC", clean_name(name).casefold())
