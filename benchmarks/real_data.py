"""The real photos and clips of benchmarks/real.py, as features. Each set is extracted once.

The data folder holds checkouts of four public repositories, under their own names:
marcusklasson/GroceryStoreDataset, ChristophRaab/Office_Caltech_DA_Dataset,
intel-iot-devkit/sample-videos and facebookresearch/co-tracker.
"""

from functools import cached_property
from typing import NamedTuple

import av
import numpy as np

from fcil_edge import Extractor
from fcil_export.presets import PRESETS
from fcil_fleet.simulation import defaults

EXTRACTORS = {
    "default": {},
    "fast": PRESETS["fast"],
    "dinov2": {"weights": "timm/vit_small_patch14_dinov2.lvd142m", "size": 112},
}
HAND_HELD = "apple", "backpack", "bear", "cat", "pillow", "teddy"
PEOPLE_CLIP = "sample-videos/one-by-one-person-detection.mp4"
IN_VIEW = (58, 202), (226, 452), (505, 703), (744, 872), (922, 1203), (1236, 1363)
STANDING_STILL = (85, 185), (250, 432), (520, 675), (770, 845), (945, 1170), (1262, 1340)
"""The frames in which each of six people is in view, and stands still: model-labelled."""


class Clip(NamedTuple):
    features: np.ndarray
    fps: float


def decoded(file):
    with av.open(str(file)) as container:
        yield from (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))


class RealData:
    """With `is_tuning`, only the classes and clips that rules are set on; without, only others."""

    def __init__(self, folder, cache, extractor, *, is_tuning):
        self.folder, self.name, self.is_tuning = folder, extractor, is_tuning
        self._cache = cache / extractor
        self._cache.mkdir(parents=True, exist_ok=True)

    def _exported(self, kind, images):
        file = self._cache / f"{kind}.onnx"
        if not file.exists():
            from fcil_export.export import export_extractor

            export_extractor(file, calibration=images(), **EXTRACTORS[self.name])
        return file

    @cached_property
    def file(self):
        """The extractor, calibrated on the groceries' validation photos, which no case uses."""
        root = self.folder / "GroceryStoreDataset" / "dataset" / "val"
        return self._exported("photos", lambda: sorted(root.rglob("*.jpg")))

    @cached_property
    def file_for_digits(self):
        return self._exported("digits", lambda: defaults.digits().test.limited(20).images)

    def _features(self, name, images, file=None):
        cached = self._cache / f"{name}.npy"
        if not cached.exists():
            np.save(cached, Extractor(file or self.file).embed(images()))
        return np.load(cached)

    def _by_class(self, name, root):
        files = sorted(root.rglob("*.jpg"), key=lambda file: (file.parent.name, file.name))
        features, labels = self._features(name, lambda: files), [f.parent.name for f in files]
        return {label: features[np.equal(labels, label)] for label in dict.fromkeys(labels)}

    def groceries(self, split):
        """By product: 21 for tuning, and the other 60. `split` is "train" or "test"."""
        root = self.folder / "GroceryStoreDataset" / "dataset" / split
        products = enumerate(self._by_class(f"groceries-{split}", root).items())
        return dict(item for place, item in products if (place % 4 == 0) == self.is_tuning)

    def office(self, camera):
        """By class. `camera` is "amazon", "webcam", "dslr" or "Caltech"."""
        return self._by_class(camera, self.folder / "Office_Caltech_DA_Dataset" / camera)

    def other_site(self):
        """The camera that a fleet taught on `amazon` is taken to."""
        return self.office("dslr" if self.is_tuning else "webcam")

    def digits(self):
        train = defaults.digits().train
        features = self._features("digits", lambda: train.images, self.file_for_digits)
        return {label: features[rows] for label, rows in train.members().items()}

    def clip(self, path):
        file = self.folder / path
        with av.open(str(file)) as container:
            fps = float(container.streams.video[0].average_rate)
        return Clip(self._features(f"clip-{file.stem}", lambda: decoded(file)), fps)

    def signing(self):
        """Clips of one person: 6 for tuning, and the other 14."""
        files = enumerate(sorted((self.folder / "sample-videos" / "asl_gestures").glob("*.mkv")))
        return [self.clip(file) for place, file in files if (place % 3 == 2) == self.is_tuning]

    def hand_held(self):
        return {name: self.clip(f"co-tracker/gradio_demo/videos/{name}.mp4") for name in HAND_HELD}

    def fixed_camera(self):
        return self.clip(PEOPLE_CLIP)
