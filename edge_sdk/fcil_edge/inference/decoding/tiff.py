"""TIFF files: which layouts of samples can be read, and what is wrong with the others."""

from PIL import TiffImagePlugin
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    PHOTOMETRIC_INTERPRETATION,
    PLANAR_CONFIGURATION,
    SAMPLEFORMAT,
    SAMPLESPERPIXEL,
    ImageFileDirectory_v2,
    TiffImageFile,
)

from fcil_proto.errors import ImageError

SIGNATURES = tuple(TiffImagePlugin.PREFIXES)

_WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1
_SAMPLE_TYPES = {1: "unsigned", 2: "signed", 3: "float"}
_MAX_GREY_BANDS = 2  # Grey and alpha. Pillow would show the first of more, and drop the rest.
_REMEDY = "Save it as grey or RGB with 8 or 16 unsigned bits, or as grey floats."


class TiffFile(TiffImageFile):
    """Pillow's TIFF reader, extended to say why it cannot read a layout."""

    def _setup(self) -> None:
        check_layout(self.tag_v2)
        inverted = needs_inverting(self.tag_v2)
        if inverted:  # Pillow inverts none of these, and does not open the big-endian ones.
            self.tag_v2[PHOTOMETRIC_INTERPRETATION] = _BLACK_IS_ZERO
        try:
            super()._setup()
        except SyntaxError:
            raise _unsupported(self.tag_v2) from None
        if inverted:
            self.tag_v2[PHOTOMETRIC_INTERPRETATION] = _WHITE_IS_ZERO


def check_layout(tags: ImageFileDirectory_v2) -> None:
    """Refuse the layouts of which Pillow would give a wrong or partial picture."""
    bands = tags.get(SAMPLESPERPIXEL, 1)
    grey = tags.get(PHOTOMETRIC_INTERPRETATION) in (_WHITE_IS_ZERO, _BLACK_IS_ZERO)
    if bands > (_MAX_GREY_BANDS if grey else TiffImagePlugin.MAX_SAMPLESPERPIXEL):
        raise ImageError(f"it has {bands} bands. Save one of them as grey, or three as RGB.")
    if sample_bits(tags) == 8 and _sample_type(tags) != "unsigned":
        raise _unsupported(tags)
    if sample_bits(tags) == 16 and bands > 1 and tags.get(PLANAR_CONFIGURATION) == 2:
        raise ImageError("its 16-bit bands are in separate planes. Save it with them interleaved.")


def sample_bits(tags: ImageFileDirectory_v2) -> int:
    return int(tags.get(BITSPERSAMPLE, (1,))[0])


def needs_inverting(tags: ImageFileDirectory_v2) -> bool:
    """Return whether zero is white in samples that Pillow leaves as they are stored."""
    return tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO and sample_bits(tags) > 8


def _sample_type(tags: ImageFileDirectory_v2) -> str:
    return _SAMPLE_TYPES.get(tags.get(SAMPLEFORMAT, (1,))[0], "complex or untyped")


def _unsupported(tags: ImageFileDirectory_v2) -> ImageError:
    return ImageError(
        f"it is a TIFF of {sample_bits(tags)}-bit {_sample_type(tags)} samples, "
        f"{tags.get(SAMPLESPERPIXEL, 1)} a pixel, in a layout that cannot be decoded. {_REMEDY}"
    )
