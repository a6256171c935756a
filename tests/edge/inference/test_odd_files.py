"""Odd but common files give the picture or the real cause, and only Pillow may warn."""

import subprocess
import sys
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image

from fcil_edge.inference.images import fingerprint, prepare
from fcil_proto.errors import ImageError
from image_files import GREY, PHOTO, RGB, png_chunk, saved, tiff

SIZE = len(GREY)
NO_HEADER = b"Exif\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x01\0\0\0\0\0\0"
CUT_SHORT = b"Exif\0\0MM\0*\0\0\0\x08\0\x05\x01\x12"
HUGE = zlib.compress(bytes(2**21))


@pytest.fixture(autouse=True)
def _silent(capfd, caplog, recwarn):
    warnings.filterwarnings("ignore", module=r"PIL\.")  # As docs/reference/images.md has it.
    yield
    assert (*capfd.readouterr(), caplog.get_records("call"), recwarn.list) == ("", "", [], [])


def assert_shows(image, clean):
    np.testing.assert_array_equal(prepare(image, SIZE), prepare(clean, SIZE))


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("clean", [RGB, GREY], ids=["colour", "grey"])
def test_an_alpha_channel_left_at_zero_is_ignored(kind, clean):
    pixels = np.dstack([clean, np.zeros_like(GREY)])
    assert_shows(saved(pixels, kind), clean)


def test_a_white_drawing_on_nothing_is_shown_over_black():
    assert_shows(np.dstack([np.full_like(RGB, 255), GREY]), GREY)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [NO_HEADER, CUT_SHORT], ids=["no header", "cut short"])
def test_damaged_exif_is_ignored(kind, exif):
    assert_shows(saved(PHOTO, kind, exif=exif, dpi=(72, 72)), saved(PHOTO, kind))


def test_a_tiff_whose_exif_is_missing():
    assert_shows(tiff(RGB, 2, tags={34665: 10**6}), RGB)


@pytest.mark.parametrize("position", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize(
    "chunk",
    [
        png_chunk(b"iCCP", b"profile\0\0" + HUGE),
        png_chunk(b"zTXt", b"Comment\0\0" + HUGE),
        png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + HUGE),
        png_chunk(b"tEXt", b"Title\0edited")[:-4] + bytes(4),
        png_chunk(b"acTL", bytes(8)),
    ],
    ids=["profile", "comment", "XMP", "checksum", "animation"],
)
def test_png_metadata_cannot_hide_the_picture_or_its_orientation(chunk, position):
    exif = Image.Exif()
    exif[274] = 3
    clean = saved(PHOTO, "PNG", exif=exif)
    assert_shows(clean[:position] + chunk + clean[position:], RGB[::-1, ::-1])


@pytest.mark.parametrize(
    ("marker", "data"),
    [(0xE2, b"MPF\0junk"), (0xE2, b"ICC_PROFILE\0"), (0xED, b"Photoshop 3.0\08BIM\4\4")],
)
def test_jpeg_metadata_cannot_hide_the_picture(marker, data):
    clean = saved(PHOTO, "JPEG")
    segment = bytes([0xFF, marker]) + (len(data) + 2).to_bytes(2) + data
    assert_shows(clean[:2] + segment + clean[2:], clean)


def test_a_jpeg_that_pillow_finds_large_is_read(monkeypatch):
    clean = saved(PHOTO, "JPEG")
    expected = prepare(clean, SIZE)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", SIZE * SIZE - 1)
    assert_shows(clean, expected)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (tiff(RGB.astype("f4"), 2), "32-bit float samples, 3 a pixel"),
        (tiff(GREY.astype("f8"), 1), "64-bit float samples"),
        (tiff(RGB.astype("i2"), 2), "16-bit signed samples"),
        (tiff(GREY.astype("i1"), 1), "8-bit signed samples"),
        (tiff(np.dstack([GREY] * 13), 1), "13 bands"),
        (tiff(np.dstack([GREY] * 13), 2, tags={284: 2, 338: 0}), "13 bands"),
        (tiff(np.dstack([GREY] * 4), 1), "4 bands"),
        (tiff(RGB.astype("u2"), 2, tags={284: 2}), "separate planes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tiff_that_is_no_picture_is_described(content, reason):
    with pytest.raises(ImageError, match=reason):
        prepare(content, SIZE)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF"])
def test_a_closed_image_is_called_closed(kind, tmp_path):
    PHOTO.save(tmp_path / "photo", kind)
    with Image.open(tmp_path / "photo") as left_unread:
        pass
    with open(tmp_path / "photo", "rb") as file:
        without_its_file = Image.open(file)
    closed = PHOTO.copy()
    closed.close()
    for image in left_unread, without_its_file, closed:
        for read in fingerprint, lambda image: prepare(image, SIZE):
            with pytest.raises(ImageError, match="it was closed"):
                read(image)


def test_the_hosts_pillow_is_left_as_it_was():
    script = """
import ctypes, sys, warnings
from PIL import Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin, _imaging

def libtiff_handler():
    set_handler = ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler
    set_handler.restype, set_handler.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    set_handler(handler := set_handler(None))
    return handler

before = libtiff_handler()
from fcil_edge import Device
readers = Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin
assert all(vars(reader).get("warnings", warnings) is warnings for reader in readers)
assert libtiff_handler() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_warning_that_the_host_makes_an_error_is_not_called_damage(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", SIZE * SIZE - 1)
    with warnings.catch_warnings(action="error"), pytest.raises(ImageError, match="filters"):
        prepare(saved(PHOTO, "JPEG"), SIZE)
