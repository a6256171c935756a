"""A file that lacks part of its picture is refused, however it ends."""

import io

import numpy as np
import pytest
from PIL import Image, ImageFile

from fcil_edge.inference.images import prepare
from fcil_proto.errors import ImageError
from image_files import PHOTO, saved

LARGE = PHOTO.resize((320, 240))
END = b"\xff\xd9"
JPEGS = {
    "baseline": saved(LARGE, "JPEG"),
    "grey": saved(LARGE.convert("L"), "JPEG", optimize=True),
    "restarts": saved(LARGE, "JPEG", restart_marker_rows=1),
    "progressive": saved(LARGE, "JPEG", progressive=True),
    "several blocks": saved(PHOTO.resize((900, 900)), "JPEG", quality=98),
    "thumbnail": saved(LARGE, "JPEG", comment=saved(PHOTO, "JPEG")),
}


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("ending", [END, END + bytes(999), bytes(99_999)], ids=len)
@pytest.mark.parametrize("share", [0.25, 0.6])
def test_a_cut_jpeg_is_refused_whatever_follows(kind, ending, share):
    cut = JPEGS[kind][: int(share * len(JPEGS[kind]))] + ending
    for image in cut, Image.open(io.BytesIO(cut)):
        with pytest.raises(ImageError, match="truncated"):
            prepare(image, 32)


def test_a_jpeg_that_lost_a_packet_is_refused():
    with pytest.raises(ImageError, match="truncated"):
        prepare(JPEGS["baseline"][:2000] + JPEGS["baseline"][3400:], 32)


@pytest.mark.parametrize("kind", [*JPEGS, "blank"])
@pytest.mark.parametrize("trailer", [b"", bytes(999), JPEGS["grey"][:999]], ids=["", "0", "more"])
def test_a_whole_jpeg_has_pillows_pixels_whatever_follows(kind, trailer):
    whole = JPEGS.get(kind) or saved(Image.new("RGB", LARGE.size), "JPEG", optimize=True)
    expected = prepare(np.asarray(Image.open(io.BytesIO(whole))), 240)
    np.testing.assert_array_equal(prepare(whole + trailer, 240), expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF"])
def test_the_hosts_leniency_does_not_let_a_cut_file_in(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    whole = saved(LARGE, kind)
    with pytest.raises(ImageError, match="truncated"):
        prepare(whole[: len(whole) // 2], 32)
