"""The fingerprints of a data set's images, without reading files that have not changed."""

import hashlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

from fcil_edge.inference.images import FINGERPRINT_BYTES, ImageSource, fingerprint
from fcil_proto.files import write_atomically

_LEAST_FILES = 1000
"""The fewest files whose fingerprints are cached.

Fewer are read again, so that small lists do not litter the cache.
"""
_SETTLED_SECONDS = 10
"""A file's times are trusted once they are this old.

They are coarse, so a file that has just changed could change again and not show it.
"""


def fingerprints(images: Sequence[ImageSource], folder: Path) -> list[bytes]:
    """Return each image's fingerprint.

    Those of a long list of files are kept in `folder`, until any of the files changes.
    """
    name = _listing_hash(images) if len(images) >= _LEAST_FILES else None
    file = folder / name if name else None
    kept = file.read_bytes() if file and file.exists() else b""
    if len(kept) == FINGERPRINT_BYTES * len(images):
        starts = range(0, len(kept), FINGERPRINT_BYTES)
        return [kept[start : start + FINGERPRINT_BYTES] for start in starts]
    found = [fingerprint(image) for image in images]
    if file:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(file, b"".join(found))
    return found


def _listing_hash(images: Sequence[ImageSource]) -> str | None:
    """Hash each file's path, size and times, as git does.

    Return None if those cannot be relied on.
    """
    digest, settled = hashlib.sha256(), time.time() - _SETTLED_SECONDS
    for image in images:
        if not isinstance(image, str | os.PathLike):
            return None
        path = os.fspath(image)
        try:
            status = os.stat(path)
        except (OSError, ValueError):  # Reading it will say what is wrong.
            return None
        if max(status.st_mtime, status.st_ctime) > settled:
            return None
        facts = path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        digest.update(repr(facts).encode())
    return digest.hexdigest()[:32]
