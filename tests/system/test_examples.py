import subprocess
import sys
from pathlib import Path

import pytest

from support import samples, write_classes

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def app(fcil_fleet, tmp_path, monkeypatch):
    fcil_fleet.teach(0, "dog")
    monkeypatch.setenv("FCIL_JOIN", fcil_fleet.operator.invite())

    def run(name, *arguments, **options):
        command = [sys.executable, EXAMPLES / name, tmp_path / "state", *arguments]
        return subprocess.check_output(command, text=True, timeout=120, **options).splitlines()

    return run


def test_camera(app, fcil_fleet, tmp_path):
    frames = sorted(write_classes(tmp_path / "frames", {"cat": 7}).glob("cat/*"))
    lines = [frames[0], *(f"{frame}\tcat" for frame in frames[:6]), "missing.png", frames[6]]
    said = app("camera.py", input="".join(f"{line}\n" for line in lines))
    assert said[0].endswith("something new")
    assert ": cat (" in said[-1]
    assert samples(fcil_fleet)["cat"] >= 5


def test_asyncio_app(app, tmp_path):
    folder = write_classes(tmp_path / "images", {"cat": 6, "dog": 1})
    said = app(
        "asyncio_app.py", folder / "cat", folder / "dog" / "0-0.png", folder / "cat" / "0-0.png"
    )
    assert said[0].startswith("6 images shared")
    assert [line[-3:] for line in said[1:]] == ["dog", "cat"]
