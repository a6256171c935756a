import subprocess
import sys
from pathlib import Path

import pytest

from support import write_classes
from video_support import story, write_video

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def app(fcil_fleet, tmp_path, monkeypatch):
    fcil_fleet.teach(0, "dog")
    monkeypatch.setenv("FCIL_JOIN", fcil_fleet.operator.invite())

    def run(name, *arguments):
        command = [sys.executable, EXAMPLES / name, tmp_path / "state", *arguments]
        return subprocess.check_output(command, text=True, timeout=120).splitlines()

    return run


def test_camera(app, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", story(("dog", 2), ("owl", 2)))
    assert app("camera.py", clip) == ["0.8 s: dog", "2.8 s: something new"]


def test_asyncio_app(app, tmp_path):
    folder = write_classes(tmp_path / "images", {"cat": 6, "dog": 1})
    said = app(
        "asyncio_app.py", folder / "cat", folder / "dog" / "0-0.png", folder / "cat" / "0-0.png"
    )
    assert said[0].startswith("6 images shared")
    assert [line[-3:] for line in said[1:]] == ["dog", "cat"]
