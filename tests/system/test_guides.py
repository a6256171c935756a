"""Every `sh` and `python` block of the guides runs, in order, in a folder with these things in it:

extractor.onnx, better.onnx, photo.jpg, and photos/ and data/ with class folders.
test_manual.py checks the commands in `bash` blocks, which need more than a test has.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from fcil_fleet.testing.tiny import tiny_extractor
from support import SCRIPTS, free_port, write_classes
from support import guide_blocks as blocks
from video_support import scene, story, write_video


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("FCIL_CACHE", str(tmp_path / "cache"))
    Path("extractor.onnx").write_bytes(tiny_extractor())
    Path("better.onnx").write_bytes(tiny_extractor(80))
    classes = ["cat", "dog", "kitten", "owl"]
    write_classes(Path("photos"), dict.fromkeys(classes, 10))
    write_classes(Path("data/train"), dict.fromkeys(classes, 30))
    write_classes(Path("data/test"), dict.fromkeys(classes, 5), seed=1)
    Image.open("data/test/cat/1-0.png").save("photo.jpg", quality=95)


def run(*command):
    with open("output", "w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            process.wait(240)
        finally:
            if process.returncode != 0:  # It may have left a server behind.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, Path("output").read_text()
    return Path("output").read_text()


def test_the_tutorial():
    Path("app.py").write_text(blocks("tutorial.md", "python"))
    script = blocks("tutorial.md", "sh").replace("8765", str(free_port()))
    said = run("bash", "-ec", script.replace("kill %1", "python app.py; kill %1"))
    assert re.search(r"zero/0.png: zero.*\n.*four/0.png: (?!four)", said)
    for shown in blocks("tutorial.md", "text").splitlines():
        assert re.sub(r" \d+%", "", shown) in said
    assert "five/0.png: fife" in said
    assert "['five', 'four', 'one', 'three', 'two', 'zero']\nfive\n" in said
    assert float(re.search(r"All\W+60\W+([\d.]+)%", said)[1]) >= 90


def test_the_readmes_app(fcil_fleet, monkeypatch):
    monkeypatch.setenv("FCIL_JOIN", fcil_fleet.operator.invite())
    assert run(sys.executable, "-c", blocks("../README.md", "python")).startswith("cat ")


def test_embedding(fcil_fleet, monkeypatch):
    monkeypatch.setenv("FCIL_JOIN", fcil_fleet.operator.invite())
    assert "cat" in run(sys.executable, "-c", blocks("guides/embed.md", "python"))
    run("bash", "-ec", blocks("guides/embed.md", "sh"))
    assert Path("classifier.onnx").exists()


def test_teaching(fcil_fleet, monkeypatch):
    monkeypatch.setenv("FCIL_JOIN", fcil_fleet.operator.invite())
    said = run(sys.executable, "-c", blocks("guides/teach.md", "python"))
    assert "4 more owls, please\n10 images are dogs now\n4 other cats" in said
    assert "private data" in run("bash", "-ec", blocks("guides/teach.md", "sh"))


def test_watching():
    for name in "empty", "mug", "box", "tin":
        write_video(f"{name}.mp4", [scene(name, seed) for seed in range(20, 40)])
    write_video("belt.mp4", story(("empty", 2), ("mug", 2), ("tin", 2)))
    said = run(sys.executable, "-c", blocks("guides/watch.md", "python"))
    assert re.match(r"0.8 s: empty .*\n2.8 s: mug .*\n4.8 s: something new\n", said)
    assert "On the right: mug" in said
    assert "Now in view: empty" in said
    said = run("bash", "-ec", blocks("guides/watch.md", "sh"))
    assert "4.8 s: tin" in said
    assert '{"label": "mug", "unknown": false' in said


def test_deploying_repairing_and_changing_the_extractor():
    settings = blocks("guides/deploy.md", "toml")
    Path("fleet.toml").write_text(settings.replace("8765", str(free_port())))
    while_serving = blocks("guides/extractor.md", "sh") + blocks("guides/repair.md", "sh")
    backup = "aggregator backup"
    script = blocks("guides/deploy.md", "sh").replace(backup, while_serving + backup, 1)
    said = run("bash", "-ec", script)
    assert "Stopped." in said
    assert "Dropped 10 images" in said
    assert Path("restored/aggregator.db").exists()


@pytest.mark.parametrize("noise", ["", "--epsilon 20 --public data/train"])
def test_privacy(noise):
    for seed, site in enumerate(["porch", "gate", "yard"], 2):
        write_classes(Path("sites", site), {"cat": 4, "dog": 4}, seed)
    script = blocks("guides/mask.md", "sh").replace("8767", str(free_port()))
    said = run("bash", "-ec", script.replace("8765", f"{free_port()} {noise}"))
    assert "cat: 4 images are waiting for other devices" in said
    assert "The fleet has 2 classes and 8 images from here." in said
    assert f"Privacy: masked sums{', with ε = 20' * bool(noise)}" in said
    assert said.count("Stopped.") == 2
    if not noise:
        assert "{'cat': 10}" in run(sys.executable, "-c", blocks("guides/mask.md", "python"))


def test_replacing_a_device(fcil_fleet):
    script = blocks("guides/replace.md", "sh").replace("8765", str(free_port()))
    script = script.replace("8766", str(free_port()))
    Path("moving.py").write_text(blocks("guides/replace.md", "python"))
    code = fcil_fleet.operator.invite()
    app = f"aggregator status --state shop; FCIL_JOIN={code} {sys.executable} moving.py; kill"
    said = run("bash", "-ec", script.replace("kill", app))
    assert said.count("The fleet has 4 classes and 40 images from here.") == 4
    assert re.search(r"cat\W+10\W+10", said)
    assert "40 images have left the old fleet" in said
    assert "40 images are in the new one" in said


def test_measuring():
    assert "full-model FedAvg" in run("bash", "-ec", blocks("guides/measure.md", "sh"))
    assert Path("results/report.html").exists()


def test_testing():
    Path("test_guide.py").write_text(blocks("guides/test.md", "python"))
    assert "3 passed" in run("pytest", "test_guide.py")
