"""Network streams, from a camera that the test serves on loopback."""

import threading
import time
import traceback

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcil_edge import FcilError, InputError
from fcil_edge.inference.video import live
from fcil_edge.inference.video.live import LiveStream
from fcil_edge.inference.video.sources import source_named
from support import eventually
from video_support import NetworkCamera, scene, teach


@pytest.fixture
def camera():
    with NetworkCamera("cat") as server:
        yield server
    eventually(lambda: all(thread.name != "fcil-stream" for thread in threading.enumerate()))


@pytest.fixture
def everything_logged(caplog):
    caplog.set_level(1)
    av.logging.set_level(av.logging.TRACE)
    yield caplog
    av.logging.set_level(None)


def test_it_comes_back_after_a_cut_and_logs_no_password(alone, camera, everything_logged):
    teach(alone, "cat", "dog")
    events = alone.watch(camera.address())
    assert next(events).label == "cat"
    camera.is_up = False
    eventually(lambda: "Lost http://127.0.0.1" in everything_logged.text)
    camera.label, camera.is_up = "dog", True
    assert next(events).label == "dog"
    threading.Timer(0.1, alone.close).start()
    assert list(events) == []
    eventually(lambda: not camera.viewers)
    assert "is back." in everything_logged.text
    assert camera.PASSWORD not in everything_logged.text
    assert "Authorization" not in everything_logged.text


def test_a_slow_caller_gets_the_newest_frame(alone, camera):
    teach(alone, "cat", "dog")
    frames = LiveStream(source_named(camera.address("/h264")), lambda: False).frames(0.2)
    began, first = next(frames)
    camera.label = "dog"
    time.sleep(0.8)
    now, second = next(frames)
    assert [alone.predict(frame).label for frame in (first, second)] == ["cat", "dog"]
    assert now - began >= 0.8
    frames.close()
    eventually(lambda: not camera.viewers)


def test_a_cameras_raw_frames_are_decoded(tmp_path, monkeypatch):
    """A file stands in for the driver. As with a camera, no packet gives its layout."""
    raw = av.VideoFrame.from_ndarray(scene("cat")[:48], "rgb24").reformat(format="yuyv422")
    (file := tmp_path / "frames").write_bytes(raw.to_ndarray().tobytes())
    driver = str(file), "rawvideo", {"pixel_format": "yuyv422", "video_size": "64x48"}
    monkeypatch.setattr(live, "_camera_input", lambda number: driver)
    _, pixels = next(LiveStream(source_named(0), lambda: False).frames(0.2))
    assert np.abs(pixels.astype(int) - scene("cat")[:48]).mean() < 5


def test_errors_name_the_cause_and_no_password(alone, camera):
    teach(alone, "cat")
    secret, host = "s3" + "cret", f"127.0.0.1:{camera.server_port}"
    cases = [
        (camera.address(f"/?key={secret}", secret), f"http://{host}: it refuses the user or the"),
        (f"rtsp://admin:{secret}@{host}/", f"Cannot open rtsp://{host}: "),
        (f"rtsp://admin:1/{secret}@{host}/", "write @ as %40"),
        (f"ftp://admin:{secret}@{host}/a.mp4", "not with ftp"),
        (f"admin:{secret}@{host}/live", "taken for a file's path"),
    ]
    for address, cause in cases:
        for call in (lambda a: list(alone.watch(a))), (lambda a: alone.learn(a, "cat")):
            with pytest.raises(FcilError) as raised:
                call(address)
            assert secret not in "".join(traceback.format_exception(raised.value, chain=False))
        with pytest.raises(InputError, match=cause) as raised:
            list(alone.watch(address))
        assert raised.value.__context__ is None


@given(st.text(":/@?#%1a[] ", max_size=5), st.text(":/@?#%1a[] ", max_size=5), st.booleans())
def test_no_password_passes_for_a_host(before, after, is_in_query):
    password = f"{before}secret{after}"
    address = f"rtsp://cam/?pw={password}" if is_in_query else f"rtsp://me:{password}@cam/live"
    try:
        shown = "{0} {0!r}".format(source_named(address))
    except InputError as error:
        shown = str(error)
    assert "secret" not in shown
