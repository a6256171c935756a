"""Turning PyAV's packets into upright RGB pixels, alike for files and for live streams."""

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from fcil_edge.inference.decoding.limits import MAX_PIXELS, check_area
from fcil_edge.inference.images import Pixels
from fcil_proto.errors import ImageError

DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS), "threads": "1"}


def video_stream(container: InputContainer) -> av.VideoStream:
    """Return the first stream of moving pictures. Raises ImageError with a reason if none is."""
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic:
            if stream.codec_context is None:
                raise ImageError("PyAV has no decoder for its video. Convert it to H.264.")
            stream.codec_context.options = dict(DECODER_OPTIONS)
            return stream
    raise ImageError("it has no video.")


class Converter:
    """A converter of one stream's frames into what a player would show."""

    def __init__(self, stream: av.VideoStream) -> None:
        self._pixel_shape = float(stream.sample_aspect_ratio or 1)
        self._reformatter = VideoReformatter()

    def pixels(self, frame: av.VideoFrame) -> Pixels:
        """Return a frame's RGB pixels [height, width, 3], upright and with square pixels."""
        width = round(frame.width * self._pixel_shape)
        check_area(width, frame.height)
        rgb = self._reformatter.reformat(frame, width, frame.height, "rgb24", threads=1)
        return np.rot90(np.asarray(rgb.to_ndarray(), np.uint8), round(frame.rotation / 90))
