"""Telling, for far less than the extractor costs, whether a picture has changed."""

import numpy as np
from numpy.typing import NDArray

from fcil_edge.inference.images import Pixels

_CELLS = 16
_SAMPLES = 4
"""Each cell is the mean of this many pixels squared, which quarters a sensor's noise."""
_CHANGE_LEVELS = 16
"""The difference that counts as a change: levels of 255, in any colour of any cell.

Set by benchmarks/watching.py.
"""

Thumbnail = NDArray[np.float32]


def thumbnail(pixels: Pixels) -> Thumbnail:
    """Reduce [height, width, 3] to [16, 16, 3], at a cost that does not depend on its size."""
    places = (np.arange(_CELLS * _SAMPLES) + 0.5) / (_CELLS * _SAMPLES)
    rows, columns = ((places * length).astype(np.intp) for length in pixels.shape[:2])
    samples = pixels[rows[:, None], columns].reshape(_CELLS, _SAMPLES, _CELLS, _SAMPLES, 3)
    cells: Thumbnail = samples.sum(axis=1, dtype=np.float32).sum(axis=2) / _SAMPLES**2
    return cells


def has_changed(earlier: Thumbnail, later: Thumbnail) -> bool:
    return bool(np.abs(later - earlier).max() >= _CHANGE_LEVELS)
