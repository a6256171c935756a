"""Video files and a network camera, made of the tiny extractor's images."""

import base64
import contextlib
import io
import threading
import time
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
from PIL import Image

from device_support import images


def scene(label, seed=25):
    """A 64 x 64 picture of a class. The default is a typical one for "cat" and "dog"."""
    return images(label, 1, seed)[0].repeat(4, axis=0).repeat(4, axis=1)


def teach(device, *labels):
    for label in labels:
        device.learn(images(label, 20), label)


def story(*parts, fps=10):
    """The frames of scenes, each given as a class and its seconds."""
    return [frame for label, seconds in parts for frame in [scene(label)] * round(seconds * fps)]


def answers(events):
    return [None if event.unknown else event.label for event in events]


def write_video(
    file, frames, *, times=None, codec="libx264", pixels="yuv420p", prepare=None, **options
):
    """At 10 frames a second, or at `times` in seconds. `prepare` is called with the stream."""
    with av.open(file if isinstance(file, io.IOBase) else str(file), "w", **options) as container:
        stream = container.add_stream(codec, 10)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt, encoder.time_base = pixels, Fraction(1, 10 if times is None else 1000)
        if prepare:
            prepare(stream)
        for number, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(array), "rgb24")
            frame.pts = number if times is None else round(1000 * times[number])
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


class NetworkCamera(ThreadingHTTPServer):
    """Serves `label`'s scene on loopback, behind a password, at 50 frames a second.

    The path /mjpeg has Motion JPEG, and any other has H.264 in MPEG-TS.
    """

    PASSWORD = "hunter2"

    def __init__(self, label):
        super().__init__(("127.0.0.1", 0), _CameraRequest)
        self.label, self.is_up, self.viewers = label, True, set()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def address(self, path="/mjpeg", password=PASSWORD):
        return f"http://admin:{password}@127.0.0.1:{self.server_port}{path}"

    def __exit__(self, *_):
        self.is_up = False
        self.shutdown()
        self.server_close()


class _CameraRequest(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        right = "Basic " + base64.b64encode(f"admin:{self.server.PASSWORD}".encode()).decode()
        is_allowed = self.headers["Authorization"] == right
        self.send_response((200 if self.server.is_up else 503) if is_allowed else 401)
        self.send_header("WWW-Authenticate", 'Basic realm="camera"')
        self.end_headers()
        if is_allowed and self.server.is_up:
            self.server.viewers.add(self)
            with contextlib.suppress(OSError, av.FFmpegError):
                (self._send_jpegs if self.path == "/mjpeg" else self._send_h264)()
            self.server.viewers.remove(self)

    def _frames(self):
        while self.server.is_up:
            yield scene(self.server.label)
            time.sleep(0.02)

    def _send_jpegs(self):
        for pixels in self._frames():
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
            head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
            self.wfile.write(head % file.tell() + file.getvalue() + b"\r\n")

    def _send_h264(self):
        with av.open(file := io.BytesIO(), "w", "mpegts", {"flush_packets": "1"}) as container:
            stream = container.add_stream("libx264", 50, {"tune": "zerolatency", "g": "20"})
            stream.codec_context.width = stream.codec_context.height = 64
            for pixels in self._frames():
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
                self.wfile.write(file.getvalue())
                file.seek(0)
                file.truncate()
