"""Class names: how they are cleaned, and when two are the same class."""

import functools
import re
import unicodedata

from fcil_proto.errors import InputError

MAX_NAME_LENGTH = 200
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def clean_name(name: object) -> str:
    """The name as it is stored and shown: NFC, without outer spaces."""
    if not isinstance(name, str):
        raise InputError(f"A label must be text, not {type(name).__name__}: use str(label).")
    cleaned = unicodedata.normalize("NFC", str(name)).strip()
    if not 0 < len(cleaned) <= MAX_NAME_LENGTH:
        raise InputError(
            f"A class name must have 1 to {MAX_NAME_LENGTH} characters: {name[:40]!r} has "
            f"{len(cleaned)}."
        )
    if _CONTROL.search(cleaned):
        raise InputError(f"The class name {name!r} holds a control or non-UTF-8 character.")
    return cleaned


@functools.lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    """Equal for names that differ only in letter case, outer spaces or Unicode form."""
    return unicodedata.normalize("NFC", clean_name(name).casefold())
