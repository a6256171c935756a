"""`region=`, in each call that takes images."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from device_support import images
from fcil_edge import Extractor, ImageError, InputError
from fcil_edge.inference.images import prepare
from fcil_edge.inference.region import ImagePart, Region
from fcil_edge.teaching import arguments

LEFT, RIGHT = (0, 0, 1 / 3, 1), (2 / 3, 0, 1, 1)


def belts(count, seed=0):
    """Frames with a cat on the left, an owl in the middle and a dog on the right."""
    parts = zip(*(images(label, count, seed) for label in ("cat", "owl", "dog")), strict=True)
    return [np.hstack(own) for own in parts]


def test_each_region_is_an_image_of_its_own(alone):
    for label, region in ("cat", LEFT), ("owl", None), ("dgo", RIGHT):
        assert alone.learn(belts(10), label, region=region).learned == 10
    assert alone.correct(belts(10), "dog", region=RIGHT).changed == 10
    (frame,) = belts(1, seed=1)
    named = [alone.predict(frame, region=region).label for region in (LEFT, None, RIGHT)]
    assert named == ["cat", "owl", "dog"]
    assert alone.predict(frame, region=RIGHT) == alone.predict(frame[:, 32:])
    best, failure = alone.predict_all([frame, "missing.png"], region=LEFT)
    assert best.label == "cat"
    assert isinstance(failure, ImageError)
    assert "missing.png" in str(failure)
    assert alone.calibrate(belts(20, seed=2), region=LEFT).images == 20
    assert alone.unlearn(belts(10), region=np.array(LEFT)).changed == 10
    assert sorted(alone.classes) == ["dog", "owl"]


def test_the_extractor_sees_all_of_a_wide_region():
    frame = np.zeros((20, 80, 3), np.uint8)
    frame[:, :10] = 255
    assert prepare(frame, 16).max() == 0
    assert prepare(ImagePart(frame, Region(0, 0, 1, 1)), 16)[:, 0].min() == 255


@pytest.mark.parametrize("orientation", range(1, 9))
def test_it_is_of_the_upright_image(tiny_file, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
    Image.fromarray(stored).save(file := io.BytesIO(), "PNG", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(file))
    corner = upright.crop((upright.width // 2, 0, upright.width, upright.height // 4))
    part = ImagePart(file.getvalue(), Region(0.5, 0, 1, 0.25))
    extractor = Extractor(tiny_file, threads=2)
    found = extractor.embed([part, corner.resize((16, 16), Image.Resampling.BICUBIC)])
    np.testing.assert_allclose(*found, atol=1e-5)


@given(st.lists(st.floats(0, 1) | st.floats(), min_size=3, max_size=5))
def test_any_numbers_are_refused_or_give_a_picture(edges):
    is_right = len(edges) == 4 and 0 <= edges[0] < edges[2] <= 1 and 0 <= edges[1] < edges[3] <= 1
    if is_right:
        assert prepare(ImagePart(belts(1)[0], arguments.region(edges)), 8).shape == (8, 8, 3)
    else:
        with pytest.raises(InputError, match="left, top, right and bottom"):
            arguments.region(edges)
