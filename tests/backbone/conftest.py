import numpy as np
import pytest
import torch
from PIL import Image

from fcil_backbone.hardware import Hardware
from fcil_fleet.simulation.defaults import digits


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    """The networks here are so small that more threads only wait for each other."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def cpu():
    return Hardware.choose("cpu", "float32")


@pytest.fixture(scope="session")
def data():
    return digits().limited(40)


@pytest.fixture(scope="session")
def data_folder(data, tmp_path_factory):
    root = tmp_path_factory.mktemp("digits")
    for name, split in ("train", data.train), ("test", data.test):
        for number, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
            (root / name / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.asarray(image)).save(root / name / label / f"{number:03}.png")
    return root
