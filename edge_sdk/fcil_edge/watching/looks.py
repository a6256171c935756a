"""The frames of any source that are looked at: a few a second, each with its time."""

import math
import numbers
import os
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any, TypeAlias

from fcil_edge.inference.images import ImageSource, as_image, is_single_image
from fcil_edge.inference.video import sources
from fcil_edge.teaching import arguments
from fcil_proto.errors import InputError

_ROUNDING = 1e-6

TimedFrame: TypeAlias = tuple[float, ImageSource]
Looks: TypeAlias = Generator[TimedFrame, None, None]
WatchSource: TypeAlias = Iterable[ImageSource | TimedFrame] | str | os.PathLike[str] | int


def looks_at(
    source: object, fps: object, bgr: object, interval: float, is_stopped: Callable[[], bool]
) -> Looks:
    """Return the frames of `source` to look at, having checked the arguments now.

    Nothing is opened or read before the first frame is asked for.
    """
    rate, is_bgr = arguments.frame_rate(fps), arguments.flag("bgr", bgr)
    if isinstance(source, numbers.Integral) and not isinstance(source, bool):
        return _decoded(arguments.whole_number("A camera", source, 0, 999), interval, is_stopped)
    if isinstance(source, str | os.PathLike):
        return _decoded(source, interval, is_stopped)
    if not isinstance(source, Iterable) or is_single_image(source):
        raise InputError(
            "watch takes an iterable of frames, a video file's path, a camera's number or a "
            f"stream's address, not a {type(source).__name__}. For one image, use `predict`."
        )
    return _thinned(source, rate, is_bgr, interval)


def _decoded(
    name: int | str | os.PathLike[str], interval: float, is_stopped: Callable[[], bool]
) -> Looks:
    source = sources.source_named(name)
    sources.check_extra()
    from fcil_edge.inference.video.files import VideoFile
    from fcil_edge.inference.video.live import LiveStream

    video = VideoFile(source) if isinstance(source, Path) else LiveStream(source, is_stopped)
    return video.frames(interval)


def _thinned(frames: Iterable[Any], fps: float, bgr: bool, interval: float) -> Looks:
    """Yield the first frame of each `interval`. The others are not read."""
    previous, looked = -math.inf, -math.inf
    for number, frame in enumerate(frames):
        time, image = frame if _has_time(frame) else (number / fps, frame)
        if not previous <= time or not abs(time) < 1e15:
            raise InputError(f"Frame {number}'s time is not a number, or is before the last one's.")
        previous, tick = time, math.floor(time / interval + _ROUNDING)
        if tick > looked:
            looked = tick
            yield float(time), as_image(image, bgr=bgr)


def _has_time(frame: object) -> bool:
    return isinstance(frame, tuple) and len(frame) == 2 and isinstance(frame[0], numbers.Real)
