"""The newest frame of a camera or a network stream, across cuts.

A thread receives packets and does not decode them. A key frame makes all before it needless, so
however slow the caller or the decoder is, it is never further behind than the last key frame.
"""

import errno
import logging
import ssl
import sys
import threading
import time
from collections.abc import Callable, Generator
from typing import NamedTuple, cast

import av
from av.container import InputContainer
from av.device import enumerate_input_devices

from fcil_edge.inference.images import Pixels
from fcil_edge.inference.video.decoder import DECODER_OPTIONS, Converter, video_stream
from fcil_edge.inference.video.sources import Address, Camera
from fcil_proto.errors import ImageError, InputError

log = logging.getLogger(__name__)

_OPENING_SECONDS = 10.0
_SILENCE_SECONDS = 5.0
"""The silence after which a stream counts as cut. RTSP waits twice."""
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 5.0
_CLOSING_SECONDS = 1.0
"""How long to wait for the thread to let go of a camera. It ends by itself if that is too short."""
_MOST_WAITING_BYTES = 32 * 2**20
"""The bytes of waiting packets past which they are dropped.

Some streams have no key frames. Their packets are dropped once so many wait.
"""
_NETWORK_OPTIONS = {
    "protocol_whitelist": "rtsp,rtsps,rtp,http,https,tls,tcp",
    "format_whitelist": "rtsp,mpjpeg,mpegts",  # Those that are live, and are no playlists.
    "rtsp_transport": "tcp",  # UDP loses parts of frames, and seldom passes a firewall.
    "allowed_media_types": "video",
    "tls_verify": "1",
    "http_proxy": "none",  # A proxy from the environment would be told the password.
}


class _Decoder:
    """The decoder of one connection. It outlives the container, which another thread closes."""

    def __init__(self, stream: av.VideoStream) -> None:
        given = stream.codec_context
        self._codec = codec = cast(av.VideoCodecContext, av.CodecContext.create(given.codec, "r"))
        codec.options, codec.extradata = dict(DECODER_OPTIONS), given.extradata
        if given.pix_fmt:  # A camera's raw frames do not describe themselves.
            codec.width, codec.height, codec.pix_fmt = given.width, given.height, given.pix_fmt
        self._converter = Converter(stream)

    def newest(self, packets: list[bytes], *, follows_gap: bool) -> Pixels | None:
        if follows_gap:
            self._codec.flush_buffers()
        newest = None
        for content in packets:
            packet = cast("av.Packet[av.VideoStream]", av.Packet(len(content)))
            packet.update(content)
            try:
                *_, newest = newest, *self._codec.decode(packet)
            except av.FFmpegError as error:  # The next key frame mends the picture.
                log.debug("Skipped a damaged packet: %s", error.strerror)
        return None if newest is None else self._converter.pixels(newest)


class _Waiting(NamedTuple):
    """Packets that have not been decoded. They are copies, since a camera reuses its buffers."""

    decoder: _Decoder
    packets: list[bytes]
    follows_gap: bool


class LiveStream:
    """A camera or a network stream.

    Iterate over `frames` once. `is_stopped` is asked a few times a second, on two threads.
    """

    def __init__(self, source: Address | Camera, is_stopped: Callable[[], bool]) -> None:
        self._source, self._is_stopped = source, is_stopped
        self._changed, self._closing = threading.Condition(), threading.Event()
        self._waiting: _Waiting | None = None
        self._waiting_bytes = 0
        self._failure: Exception | None = None
        self._cuts, self._is_receiving = 0, False

    def frames(self, interval: float) -> Generator[tuple[float, Pixels], None, None]:
        """Yield the newest frame at most every `interval` seconds, with the time since the start.

        Raises InputError if the source cannot be opened at first. After that it keeps trying.
        """
        began = time.monotonic()
        receiver = threading.Thread(target=self._receive, name="fcil-stream", daemon=True)
        receiver.start()
        try:
            while not self._is_stopped():
                with self._changed:
                    self._changed.wait_for(lambda: self._waiting or self._failure, interval)
                    waiting, self._waiting = self._waiting, None
                if self._failure:
                    raise self._failure
                if waiting is None:
                    continue
                taken = time.monotonic()
                pixels = waiting.decoder.newest(waiting.packets, follows_gap=waiting.follows_gap)
                if pixels is not None:
                    yield taken - began, pixels
                    time.sleep(max(taken + interval - time.monotonic(), 0))
        finally:
            self._closing.set()
            if receiver is not threading.current_thread():  # The collector may run on any thread.
                receiver.join(_CLOSING_SECONDS)

    def _receive(self) -> None:
        try:
            self._keep_connecting()
        except Exception as error:
            with self._changed:
                self._failure = error
                self._changed.notify()

    def _keep_connecting(self) -> None:
        pause = _FIRST_RETRY_SECONDS
        while True:
            reason = self._receive_until_cut()
            if self._closing.is_set() or self._is_stopped():
                return
            if self._is_receiving:
                log.warning("Lost %s: %s Trying again until it is back.", self._source, reason)
                self._cuts, self._is_receiving, pause = self._cuts + 1, False, _FIRST_RETRY_SECONDS
            elif not self._cuts:
                raise InputError(f"Cannot open {self._source}: {reason}")
            if self._closing.wait(pause):
                return
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    def _receive_until_cut(self) -> str:
        """Receive packets until the stream is cut, and return the reason.

        PyAV's errors and FFmpeg's log hold the password, and stay here.
        """
        try:
            with av.logging.Capture() as ffmpeg_log, _open(self._source) as container:
                stream = video_stream(container)
                decoder = _Decoder(stream)
                for packet in container.demux(stream):
                    ffmpeg_log.clear()
                    if self._closing.is_set() or self._is_stopped():
                        break
                    if packet.size:
                        self._keep(decoder, bytes(packet), is_key=packet.is_keyframe)
        except ImageError as error:
            return str(error)
        except av.FFmpegError as error:
            return _explained(error, self._source)
        return "it has ended."

    def _keep(self, decoder: _Decoder, packet: bytes, *, is_key: bool) -> None:
        if self._cuts and not self._is_receiving:
            log.warning("%s is back.", self._source)
        self._is_receiving = True
        with self._changed:
            waiting = self._waiting
            is_full = self._waiting_bytes > _MOST_WAITING_BYTES
            if waiting is None or waiting.decoder is not decoder or is_key or is_full:
                waiting = self._waiting = _Waiting(decoder, [], follows_gap=waiting is not None)
                self._waiting_bytes = 0
            waiting.packets.append(packet)
            self._waiting_bytes += len(packet)
            self._changed.notify()


def _open(source: Address | Camera) -> InputContainer:
    if isinstance(source, Address):
        name, driver, options = source.secret_url, None, dict(_NETWORK_OPTIONS)
        if authorities := ssl.get_default_verify_paths().cafile:  # PyAV's own TLS may know none.
            options["ca_file"] = authorities
    else:
        name, driver, options = _camera_input(source.device)
    timeout = _OPENING_SECONDS, _SILENCE_SECONDS
    return av.open(name, "r", driver, DECODER_OPTIONS | options, timeout=timeout)


def _camera_input(device: int | str) -> tuple[str, str, dict[str, str]]:
    """Return FFmpeg's name for a camera, its driver on this system, and that driver's options."""
    if sys.platform == "darwin":
        return f"{device}:none", "avfoundation", {"framerate": "30"}  # Few have its default, 29.97.
    if sys.platform == "win32":
        names = [own.name for own in enumerate_input_devices("dshow") if "video" in own.media_types]
        if int(device) >= len(names):
            raise ImageError(f"this machine has {len(names)} cameras.")
        return f"video={names[int(device)]}", "dshow", {}
    return f"/dev/video{device}" if isinstance(device, int) else device, "v4l2", {}


def _explained(error: av.FFmpegError, source: Address | Camera) -> str:
    if isinstance(error, av.error.ContainerTimeoutError):
        return "it does not answer."
    if isinstance(error, av.HTTPUnauthorizedError):
        return "it refuses the user or the password."
    if isinstance(error, av.InvalidDataError | av.ArgumentError):
        return "it is not a live stream of RTSP, Motion JPEG or MPEG-TS, or a camera."
    if error.errno == errno.EIO and isinstance(source, Address) and source.scheme.endswith("s"):
        return "TLS failed. If it signs its own certificate, name that file in SSL_CERT_FILE."
    return f"{error.strerror}."
