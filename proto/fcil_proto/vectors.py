"""Spaces of plain vectors, which have a name and a length, and no extractor."""

import hashlib
import re

from fcil_proto.errors import InputError
from fcil_proto.messages import ExtractorFile, Transform

_PREFIX = "vectors:"
"""The start of a vector space's id. An extractor's space is hexadecimal, so it never has this."""
_NAME_LENGTH = 56


def vector_space_id(name: object) -> str:
    """Return the id of the space that people call `name`. Raises InputError for a bad name."""
    if not isinstance(name, str) or not re.fullmatch(rf"[!-~]{{1,{_NAME_LENGTH}}}", name):
        raise InputError(
            f"A space's name is 1 to {_NAME_LENGTH} ASCII letters, digits or signs with no blank, "
            f"such as 'my-embedding', not {name!r:.70}."
        )
    return _PREFIX + name


def vector_name(space: str | None) -> str | None:
    """Return what people call a space of plain vectors, or None for any other space."""
    return space.removeprefix(_PREFIX) if space and space.startswith(_PREFIX) else None


def is_standardised(space: str | None, transform: Transform) -> bool:
    """Return whether heads for this space and transform carry a scaling."""
    return vector_name(space) is not None and transform == "none"


def vector_file(name: str, features: int) -> tuple[ExtractorFile, bytes]:
    """Return what stands for the extractor in a vector fleet's plan and store, and its content."""
    space = vector_space_id(name)
    content = f"{space} {features}".encode()
    digest = hashlib.sha256(content).hexdigest()
    return ExtractorFile(digest, len(content), space, features), content
