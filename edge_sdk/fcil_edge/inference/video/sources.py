"""Telling video files, cameras and addresses apart, and naming them without their passwords."""

import os
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from fcil_edge.inference.images import ImageSource, file_content
from fcil_proto.errors import InputError, MissingExtraError

SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".h264", ".h265", ".hevc", ".y4m"}
)
_SIGNATURE = re.compile(
    rb"....ftyp(?:iso.|mp4.|qt  |M4V |avc1|3g..)|\x1a\x45\xdf\xa3|RIFF....AVI ", re.DOTALL
)
"""How MP4, QuickTime, Matroska, WebM and AVI files start. HEIC and AVIF have other brands."""
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_HOST = re.compile(r"(?:[^/?#]*@)?((?:[\w.-]+|\[[0-9a-f:.]+\])(?::\d+)?)(?:[/?][^@]*)?", re.I)
"""A pattern for an address's host and port.

It does not match if a password with an unescaped `/`, `?`, `#` or `@` could pass for a host.
"""
_STREAM_SCHEMES = "rtsp", "rtsps", "http", "https"


@dataclass(frozen=True)
class Address:
    """A network stream. Only `secret_url` may hold a password, so it is never shown."""

    scheme: str
    host: str
    secret_url: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}"


@dataclass(frozen=True)
class Camera:
    """A camera of this machine, by its number or, on Linux, by its device file."""

    device: int | str

    def __str__(self) -> str:
        return f"camera {self.device}"


def source_named(name: int | str | os.PathLike[str]) -> Address | Camera | Path:
    """Return the stream, camera or file that a user means. Raises InputError for a bad address."""
    if isinstance(name, int):
        return Camera(name)
    if isinstance(name, str) and (start := _SCHEME.match(name)):
        return _address(start[1].lower(), name[start.end() :])
    path = Path(os.fsdecode(name))
    if os.path.realpath(str(path).replace("\0", "")).startswith("/dev/video"):
        return Camera(str(path))
    return path


def _address(scheme: str, rest: str) -> Address:
    if scheme not in _STREAM_SCHEMES:
        raise InputError(
            f"A stream's address starts with {', '.join(_STREAM_SCHEMES)}, not with {scheme}. "
            "Give a file by its path."
        )
    if not (host := _HOST.fullmatch(rest)) or not rest.isprintable():
        raise InputError(
            f"The address is not of the form {scheme}://USER:PASSWORD@HOST:PORT/PATH. In a "
            "password, write @ as %40, / as %2F, ? as %3F and # as %23."
        )
    return Address(scheme, host[1], f"{scheme}://{rest}")


def is_video(source: ImageSource) -> bool:
    """Return whether `source` is a video file: a path by its name, or else by its bytes."""
    if isinstance(source, str | os.PathLike):
        return os.path.splitext(os.fsdecode(source))[1].lower() in SUFFIXES
    return bool(_SIGNATURE.match(file_content(source) or b""))


def check_extra() -> None:
    """Raise MissingExtraError unless the other modules here can be imported."""
    if find_spec("av") is None:
        raise MissingExtraError("PyAV, which reads video,", "video")
