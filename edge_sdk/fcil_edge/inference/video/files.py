"""The frames of a video file, with their times."""

import hashlib
import io
import math
import os
import stat
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import av
from av.container import InputContainer

from fcil_edge.inference.images import ImageSource, Pixels, file_content, shown_name
from fcil_edge.inference.video.decoder import DECODER_OPTIONS, Converter, video_stream
from fcil_edge.inference.video.lengths import SeekableFile, is_cut_short
from fcil_proto.errors import ImageError

_Packets: TypeAlias = Iterator["av.Packet[av.VideoStream]"]
_OPTIONS = DECODER_OPTIONS | {
    # FFmpeg also knows playlists and scripts, which would open other files and addresses.
    "format_whitelist": "mov,matroska,avi,asf,flv,ogg,mpeg,mpegts,h264,hevc,yuv4mpegpipe,gif",
    "protocol_whitelist": "none",
}
_ROUNDING_SECONDS = 0.002
"""The allowance for rounded times, since Matroska keeps them in milliseconds."""
_MOST_REPEATS = 8
"""The most times that a frame is given if a file shows it for long, which bounds the work."""


class VideoFile:
    """A video file, given as a path, or a file's content.

    Any failure is an ImageError that names the file.
    """

    def __init__(self, source: ImageSource) -> None:
        self._source = source

    def frames(self, interval: float) -> Generator[tuple[float, Pixels], None, None]:
        """Yield what a player shows every `interval` seconds, with that time, from 0.

        If the file is cut short, the error comes after the frames that it has.
        """
        with self._opened() as (packets, stream):
            converter, tick = Converter(stream), 0
            for frame, start, end in _shown(packets, stream):
                tick = max(tick, math.ceil((start - _ROUNDING_SECONDS) / interval))
                pixels = None
                while (
                    tick * interval < min(end, start + _MOST_REPEATS * interval) - _ROUNDING_SECONDS
                ):
                    pixels = converter.pixels(frame) if pixels is None else pixels
                    yield round(tick * interval, 6), pixels
                    tick += 1
            if not tick:
                raise ImageError("it has no frame that can be decoded.")

    def check_whole(self) -> None:
        """Raise now if the file is cut short. Nothing is decoded."""
        with self._opened() as (packets, _):
            deque(packets, maxlen=0)

    def digest(self) -> str:
        """Return a hash of the file's content."""
        with self._file() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @contextmanager
    def _opened(self) -> Iterator[tuple[_Packets, av.VideoStream]]:
        # FFmpeg is given an open file, since it would obey a name such as `concat:a|b`.
        with self._file() as file:
            is_cut = is_cut_short(file)
            try:
                container = av.open(file, "r", options=_OPTIONS)
            except (av.FFmpegError, OSError):
                raise ImageError(
                    "it is cut short, or is not a video such as MP4, MOV, MKV, WebM or AVI."
                ) from None
            with container:
                stream = video_stream(container)
                yield _packets(container, stream, is_cut=is_cut), stream

    @contextmanager
    def _file(self) -> Iterator[SeekableFile]:
        source = self._source
        try:
            if not isinstance(source, str | os.PathLike):
                yield io.BytesIO(file_content(source) or b"")
                return
            if not stat.S_ISREG(os.stat(source).st_mode):  # A named pipe would wait for ever.
                raise ImageError("it is a folder or a special file. Pass a video file's path.")
            with io.FileIO(source) as file:
                file.name = ""  # FFmpeg would guess the format from it, and not the content.
                yield file
        except av.FFmpegError as error:
            reason = f"it is damaged or cut short ({error.strerror})."
        except OSError as error:
            reason = f"{error.strerror}."
        except ValueError as error:  # An ImageError, or a name that no file can have.
            reason = str(error)
        else:
            return
        raise ImageError(f"Cannot read {shown_name(source)}: {reason}")


def _packets(container: InputContainer, stream: av.VideoStream, *, is_cut: bool) -> _Packets:
    """Yield the stream's whole packets, and then raise if the file is cut short."""
    is_torn = False
    for packet in container.demux(stream):
        is_torn = packet.is_corrupt if packet.size else is_torn  # An empty one ends each stream.
        if not packet.is_corrupt:
            yield packet
    if is_cut or is_torn:
        raise ImageError("it is cut short. Copy it again.")


def _shown(
    packets: _Packets, stream: av.VideoStream
) -> Iterator[tuple[av.VideoFrame, float, float]]:
    """Yield each frame with the times between which it is shown. They never run backwards."""
    usual = 1 / float(stream.guessed_rate or 25)
    last, start = None, 0.0
    for frame in (frame for packet in packets for frame in packet.decode()):
        if last is not None:
            gap = 0 if frame.time is None or last.time is None else frame.time - last.time
            end = start + (gap if gap > 0 else usual)
            yield last, start, end
            start = end
        last = frame
    if last is not None:
        lasts = float(last.duration * last.time_base) if last.duration and last.time_base else usual
        yield last, start, start + max(lasts, usual)
