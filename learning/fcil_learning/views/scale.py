"""An extractor's scale: the usual squared distance between the features of two images.

Limits on features are shares of it, so that they mean the same under any extractor.
"""

from collections.abc import Iterator
from statistics import median

import numpy as np
import numpy.typing as npt

from fcil_proto.arrays import Floats
from fcil_proto.head import transform

_PICTURES, _SIDE = 16, 96
_MOST_COLOURS = 6


def scale_of(features: Floats) -> float:
    """Return the median squared distance between two raw `features` [N, D], once transformed."""
    unit = transform(features, "sqrt-l2")
    squares = np.vecdot(unit, unit)
    distances = squares[:, None] + squares - 2 * unit @ unit.T
    # `np.median` would load a megabyte of modules on a device.
    return max(float(median(distances[np.triu_indices(len(unit), 1)].tolist())), 0.0)


def unrelated_pictures() -> Iterator[npt.NDArray[np.uint8]]:
    """Yield patterns of random grain, direction and colour, which stand in for unrelated photos.

    Their scale is 0.6 to 1.1 times that of real ones, under the extractors of benchmarks/real.py.
    """
    rng, waves = np.random.default_rng(0), np.fft.fftfreq(_SIDE, 1 / _SIDE)
    for number in range(_PICTURES):
        angle, stretch, grain = (
            rng.uniform(0, np.pi),
            8 ** rng.random(),
            (_SIDE / 4) ** rng.random(),
        )
        turned = (waves + 1j * waves[:, None]) * np.exp(1j * angle)
        frequencies = np.hypot(stretch * turned.real, turned.imag).clip(0.5)
        spectrum = np.exp(-np.square(np.log(frequencies / grain) / rng.uniform(0.15, 1.4)))
        pattern = np.fft.ifft2(np.fft.fft2(rng.normal(size=spectrum.shape)) * spectrum).real
        colours = rng.uniform(0, 255, (rng.integers(2, _MOST_COLOURS + 1), 3))
        levels = (pattern - pattern.min()) / np.ptp(pattern) * (len(colours) - 1)
        levels = levels.round() if number % 2 else levels  # Half of them have sharp edges.
        channels = [np.interp(levels, range(len(colours)), values) for values in colours.T]
        yield np.stack(channels, axis=-1).astype(np.uint8)
