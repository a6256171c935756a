"""What a simulation uses when it is not told."""

import hashlib
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np

from fcil_datasets.splits import Dataset, Split
from fcil_edge.inference.images import fingerprint
from fcil_fleet.simulation.cache import cache_folder
from fcil_learning.evaluation.scenario import Scenario

_CALIBRATION_IMAGES = 200


def digits() -> Dataset:
    """Load scikit-learn's 1,797 handwritten digits of 8 x 8 pixels.

    Every fourth is a test image.
    """
    from sklearn.datasets import load_digits

    source = load_digits()
    grey = np.rint(source.images * (255 / 16)).astype(np.uint8)
    images = np.repeat(grey[..., None], 3, axis=-1)
    everything = Split(list(images), [str(digit) for digit in source.target])
    return Dataset("digits", *everything.hold_out(4))


def scenario_for(dataset: Dataset) -> Scenario:
    """Return a scenario of about half the classes first, and the rest in up to five even tasks."""
    classes = len(dataset.classes)
    later = min(5, (classes - 1) // 2 or classes // 2, classes // 2)
    step = classes // 2 // later if later else 0
    return Scenario.even(classes - later * step, later, step)


def devices_for(dataset: Dataset) -> int:
    """Return a number of devices, up to 50, at which each gets about ten images of a class."""
    return max(1, min(50, len(dataset.train) // len(dataset.classes) // 10))


def extractor_for(dataset: Dataset) -> Path:
    """Return the default int8 extractor, calibrated on training images and kept in the cache."""
    images = dataset.train.images
    sample = list(images[:: -(-len(images) // _CALIBRATION_IMAGES)])
    content = version("fcil").encode() + b"".join(map(fingerprint, sample))
    file = cache_folder() / f"resnet18-{hashlib.sha256(content).hexdigest()[:16]}.onnx"
    if not file.exists():
        print("Exporting the default extractor; this happens once.", file=sys.stderr)
        from fcil_export.export import export_extractor

        file.parent.mkdir(parents=True, exist_ok=True)
        print(export_extractor(file, calibration=sample), file=sys.stderr)
    return file
