"""The service's token, which it makes once and keeps in the state folder."""

import contextlib
import re
import secrets
from pathlib import Path

from fcil_proto.errors import StateError
from fcil_proto.files import write_atomically

TOKEN_FILE = "service-token"
_TOKEN = re.compile(rb"[A-Za-z0-9_-]{32,256}")


def load_token(state: Path) -> str:
    """Return the service's token, which is made if the state folder has none.

    Call this while the device is open, so that no other process makes one at the same time.
    """
    file = state / TOKEN_FILE
    if not file.exists():
        write_atomically(file, f"{secrets.token_hex(24)}\n".encode(), private=True)
    token = file.read_bytes().strip()
    if not _TOKEN.fullmatch(token):
        raise StateError(
            f"{file} must hold 32 to 256 letters, digits, '-' or '_'. Delete it for a new token."
        )
    # A copy of the folder may have opened it up. One that is mounted cannot be changed.
    with contextlib.suppress(OSError):
        file.chmod(0o600)
    return token.decode()
