"""Large images give the same pixels as ever, in bounded memory."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from fcil_edge.inference.decoding import picture
from fcil_edge.inference.images import prepare
from fcil_proto.extractor import Preprocessing
from image_files import GREY, PHOTO, RGB, saved

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
PRELUDE = """
import re, resource, sys
from concurrent.futures import ThreadPoolExecutor
from fcil_edge.inference.images import prepare

def mebibytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
"""


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("fit", ["crop", "stretch"])
def test_strips_give_the_pixels_of_one_resize(orientation, fit, monkeypatch):
    monkeypatch.setattr(picture, "_STRIP_PIXELS", 1000)
    image = PHOTO.resize((151, 90))
    image.getexif()[274] = orientation
    upright = ImageOps.exif_transpose(image)
    left, top = ((length - 90) / 2 for length in upright.size)
    box = (left, top, left + 90, top + 90) if fit == "crop" else None
    expected = upright.resize((32, 32), Image.Resampling.BICUBIC, box)
    # Which axis Pillow resizes first, and so how it rounds, depends on its version.
    found = prepare(image, 32, Preprocessing(fit=fit)).astype(int)
    np.testing.assert_allclose(found, expected, atol=2)


@pytest.mark.parametrize("colours", [RGB, np.full_like(RGB, 255)], ids=["photo", "white"])
@pytest.mark.parametrize(
    "alpha", [0 * GREY, GREY * (np.arange(48) > 40)[:, None]], ids=["0", "low"]
)
def test_transparency_is_judged_over_all_strips(colours, alpha, monkeypatch):
    image = np.dstack([colours, alpha])
    expected = prepare(image, 16)
    monkeypatch.setattr(picture, "_STRIP_PIXELS", 200)
    np.testing.assert_array_equal(prepare(image, 16), expected)


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    file = tmp_path_factory.mktemp("huge") / "huge.png"
    file.write_bytes(saved(Image.new("RGBA", (7000, 7000), "#80402080"), "PNG", compress_level=1))
    return file


def run(script, file):
    command = [sys.executable, "-c", PRELUDE + script, file]
    return subprocess.run(command, capture_output=True, text=True)


@on_linux
def test_four_huge_images_at_once_take_the_memory_of_one(huge):
    script = "list(ThreadPoolExecutor(4).map(prepare, sys.argv[1:] * 4, [128] * 4))\n"
    assert int(run(script + "print(mebibytes('VmHWM'))", huge).stdout) < 350


@on_linux
def test_a_lack_of_memory_is_not_called_damage(huge):
    script = "resource.setrlimit(resource.RLIMIT_AS, [mebibytes('VmSize') + 99 << 20] * 2)\n"
    said = run(script + "prepare(sys.argv[1], 128)", huge).stderr
    assert "not enough memory" in said.splitlines()[-1]
