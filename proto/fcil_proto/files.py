"""Files and folders: atomic, private and verified."""

import contextlib
import hashlib
import os
import secrets
import sys
from pathlib import Path


def write_atomically(path: Path, data: bytes, *, private: bool = False) -> None:
    """Replace `path` with `data`, or leave it whole. A private file is for its owner alone."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        mode = 0o600 if private else 0o666
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def raise_descriptor_limit() -> int:
    """Raise the process's limit on open files as far as it may go, and return the limit.

    This is for a process that holds a socket for each of thousands of devices.
    """
    if sys.platform == "win32":
        return 512  # What its `select` can watch.
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, 10_240 if hard == resource.RLIM_INFINITY else hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def private_folder(path: Path) -> Path:
    """Create `path` if need be, closed to other users. One with files in it is left as it is."""
    path.mkdir(0o700, parents=True, exist_ok=True)  # On Windows, only this mode sets an ACL.
    if next(path.iterdir(), None) is None:
        # Only its owner may close it, and a container's volume often belongs to another user.
        with contextlib.suppress(PermissionError):
            path.chmod(0o700)
    return path
