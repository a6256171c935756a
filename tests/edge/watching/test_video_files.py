"""Video files, in `watch` and in `learn`."""

import io
import os
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from device_support import images, places
from fcil_edge import ImageError, LearnError, MissingExtraError
from fcil_edge.inference.video.files import VideoFile
from video_support import answers, scene, story, teach, write_video

CAT_THEN_DOG = story(("cat", 1.5), ("dog", 1.5))
FAST_START = {"options": {"movflags": "faststart"}}


@pytest.fixture(autouse=True)
def _in_a_folder_and_silent(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    yield
    assert capfd.readouterr() == ("", "")


def turning(label, count=30):
    """Frames that all differ, as if the thing were turned in the hand."""
    return [scene(label, seed) for seed in range(count)]


def first_frame(file):
    return next(VideoFile(file).frames(1))[1].astype(int)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("clip.mp4", {}),
        ("clip.mkv", {"codec": "ffv1", "pixels": "yuv444p10le"}),
        ("clip.avi", {"codec": "mjpeg", "pixels": "yuvj422p"}),
        ("clip.ts", {}),
        ("clip.h264", {}),
        ("clip.gif", {"codec": "gif", "pixels": "rgb8"}),
    ],
)
def test_a_file_is_watched_in_its_own_time(alone, name, options):
    teach(alone, "cat", "dog")
    events = list(alone.watch(write_video(name, CAT_THEN_DOG, **options), fps=1000))
    assert [(event.label, event.time) for event in events] == [("cat", 0.8), ("dog", 2.4)]


def test_a_frame_lasts_until_the_next_however_long_that_is(alone):
    teach(alone, "cat", "dog")
    frames = [scene(label) for label in ("dog", "cat", "dog", "dog")]
    file = write_video("screen.mkv", frames, times=[7, 7.05, 10**6, 10**6 + 1])
    assert answers(alone.watch(file)) == ["cat", "dog"]


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_phones_video_is_turned_upright(turns):
    upright = scene("cat")[:32]
    stored = [np.rot90(upright, -turns)]
    write_video("phone.mp4", stored, prepare=lambda s: s.set_display_rotation(90 * turns))
    assert np.abs(first_frame("phone.mp4") - upright).mean() < 8


def test_pixels_become_square_and_keep_their_colours():
    def describe(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.codec_context.colorspace = 1  # BT.709, in which these samples are pure red.

    with av.open("wide.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, width=32, height=32)
        describe(stream)
        samples = np.repeat(np.uint8([63, 102, 240]), [32, 8, 8])[:, None].repeat(32, axis=1)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(samples, "yuv420p")))
        container.mux(stream.encode())
    assert first_frame("wide.mp4").shape == (32, 64, 3)
    assert np.abs(first_frame("wide.mp4") - [255, 0, 0]).max() < 6


def test_a_file_is_one_recording_however_often_it_is_learned(fcil_fleet):
    device, clips = fcil_fleet[0], [write_video(f"{n}.MOV", turning(n)) for n in ("mug", "cup")]
    assert device.learn(clips[0], "mug").learned == 30
    assert device.predict(scene("mug", 99)).label == "mug"
    assert device.learn(Path(clips[0]).read_bytes(), "mug").duplicates == 30
    assert device.learn(clips[0], "mug", region=(0, 0, 0.9, 1)).learned == 30
    assert (device.progress()["mug"].views, device.sync().shared) == (1, 0)
    with pytest.raises(LearnError) as raised:
        device.learn(clips[0], "cup")
    assert len(raised.value.result.failed) == 1

    device.learn([clips[1], *images("mug", 3, seed=50)], "mug")
    assert device.sync().shared > 0
    assert device.progress()["mug"].views == 5


def test_a_file_is_corrected_and_unlearned(alone):
    clip = write_video("clip.mkv", turning("mug", 28), times=np.arange(28) / 30)
    assert alone.learn(clip, "mgu").learned == 10
    assert alone.correct(clip, "mug").changed == 10
    assert alone.progress()["mug"].views == 1
    assert alone.unlearn(clip).changed == 10
    assert alone.classes == []


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("b.mp4", FAST_START), ("c.mkv", {}), ("d.avi", {"codec": "mpeg4"})],
)
def test_a_file_that_is_cut_short_teaches_nothing(alone, name, options):
    content = Path(write_video(name, turning("mug"), **options)).read_bytes()
    for share in 0, 0.3, 0.5, 0.8, 0.999:
        Path(name).write_bytes(content[: int(share * len(content))])
        with pytest.raises(LearnError, match=f"{name}: it is.* cut short"):
            alone.learn([name, scene("cat")], ["mug", "cat"])
        assert places(alone) == (0, 1, 0)
        with pytest.raises(ImageError, match="cut short"):
            list(alone.watch(name))


def test_a_file_that_does_not_know_its_length_or_has_a_trailer_is_whole():
    live = write_video(io.BytesIO(), turning("mug", 3), format="matroska", options={"live": "1"})
    trailed = write_video(io.BytesIO(), turning("mug", 3), format="mp4").getvalue() + b"camera data"
    for content in live.getvalue(), trailed:
        assert len(list(VideoFile(content).frames(0.1))) == 3


def test_sound_is_not_video_and_may_outlast_it(alone):
    for name, frames in ("sound.mp4", 0), ("both.mp4", 5):
        with av.open(name, "w") as container:
            video = frames and container.add_stream("libx264", 10, width=64, height=64)
            sound = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.float32), "fltp", "mono")
            silence.sample_rate = 8000
            container.mux([*sound.encode(silence), *sound.encode()])
            for pixels in [*turning("mug", frames), None] if video else []:
                frame = None if pixels is None else av.VideoFrame.from_ndarray(pixels, "rgb24")
                container.mux(video.encode(frame))
    with pytest.raises(LearnError, match=r"sound\.mp4: it has no video"):
        alone.learn("sound.mp4", "mug")
    assert alone.learn("both.mp4", "mug").learned == 5


@pytest.mark.skipif(os.name == "nt", reason="needs these characters in names, and pipes")
def test_a_name_is_only_a_name_and_no_file_opens_another(alone):
    teach(alone, "cat", "dog")
    write_video("other.ts", CAT_THEN_DOG)
    for name in "concat:other.ts|other.ts", "pipe:0", "%03d.png", "12:30.ts":
        with pytest.raises(ImageError, match="No such file"):
            list(alone.watch(name))
        Path(name).write_bytes(Path("other.ts").read_bytes())
        assert answers(alone.watch(name)) == ["cat", "dog"]
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nother.ts\n#EXT-X-ENDLIST\n"
    Path("list.m3u8").write_text(playlist)
    Path("script.mp4").write_text("ffconcat version 1.0\nfile other.ts\n")
    os.mkfifo("pipe.mp4")
    for name in "list.m3u8", "script.mp4", "pipe.mp4", ".":
        with pytest.raises(ImageError, match=r"not a video|special file"):
            list(alone.watch(name))


def test_damaged_files_raise_only_image_errors():
    rng = np.random.default_rng(0)
    for kind in "mp4", "matroska", "avi":
        whole = write_video(io.BytesIO(), turning("mug", 5), format=kind).getvalue()
        refused = 0
        for _ in range(25):
            content = np.frombuffer(whole, np.uint8).copy()
            content[rng.integers(len(content), size=40)] = rng.integers(256, size=40)
            try:
                assert all(frame.ndim == 3 for _, frame in VideoFile(bytes(content)).frames(0.1))
            except ImageError:
                refused += 1
        assert refused


def test_a_missing_extra_gives_the_command(alone, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    for call in lambda: alone.watch("clip.mp4"), lambda: alone.learn("clip.mp4", "mug"):
        with pytest.raises(MissingExtraError, match=r"\[video\]"):
            call()
