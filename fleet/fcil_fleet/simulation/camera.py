"""What cameras do to a picture: the frames of a burst, and a site with poor light."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

from fcil_edge.inference.images import Pixels

_CROP = 0.9
"""A frame shows this share of the picture's side, which leaves room to move."""
_NOISE_LEVELS = 3.0
_SITE_GAINS = (0.6, 0.5, 0.38)
"""A dim site's gains of red, green and blue: dark, and yellow as under a weak lamp."""
_SITE_BLUR = 0.015
"""The radius of a dim site's blur, as a share of the picture's side."""


@dataclass(frozen=True)
class SimulatedCamera:
    """A camera, as the most that its frames of one scene differ by.

    The amounts are shares of the side or of the brightness, and `turn` is in radians.
    """

    shift: float = 0.0
    turn: float = 0.0
    zoom: float = 0.0
    flicker: float = 0.0

    def frame(self, picture: Pixels, rng: np.random.Generator, light: float = 1.0) -> Pixels:
        """Return one frame of a square picture, with a sensor's noise."""
        side, middle = len(picture), len(picture) / 2
        across, down = middle + side * rng.uniform(-self.shift, self.shift, 2)
        scale, angle = _CROP * (1 + self.zoom * rng.uniform(-1, 1)), self.turn * rng.uniform(-1, 1)
        cos, sin = scale * np.cos(angle), scale * np.sin(angle)
        mapping = cos, sin, across - middle * (cos + sin), -sin, cos, down - middle * (cos - sin)
        moved = Image.fromarray(picture).transform(
            (side, side), Image.Transform.AFFINE, mapping, Image.Resampling.BICUBIC
        )
        lit = np.asarray(moved) * light * (1 + self.flicker * rng.uniform(-1, 1))
        return as_pixels(lit + rng.normal(0, _NOISE_LEVELS, picture.shape))


FIXED = SimulatedCamera()
TREMOR = SimulatedCamera(shift=0.012)
HAND_HELD = SimulatedCamera(shift=0.04, turn=0.035, zoom=0.03, flicker=0.05)


def at_dim_site(picture: Pixels) -> Pixels:
    """Return the picture as a dim site sees it: darker, tinted and blurred."""
    blur = ImageFilter.GaussianBlur(_SITE_BLUR * len(picture))
    return as_pixels(np.asarray(Image.fromarray(picture).filter(blur)) * np.array(_SITE_GAINS))


def as_pixels(levels: np.ndarray) -> Pixels:
    pixels: Pixels = np.rint(levels).clip(0, 255).astype(np.uint8)
    return pixels
