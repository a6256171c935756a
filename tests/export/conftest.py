import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from fcil_export.cli import main


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def photos():
    """48 squares of two real photos, 64 px a side."""
    return [
        photo[top : top + 256 : 4, left : left + 256 : 4]
        for photo in load_sample_images().images
        for top in range(0, 160, 40)
        for left in range(0, 384, 64)
    ]


@pytest.fixture(scope="session")
def photo_folder(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number, photo in enumerate(photos):
        Image.fromarray(photo).save(folder / f"{number:02}.png")
    return folder


@pytest.fixture
def output(tmp_path):
    """A file name in an empty folder."""
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "extractor.onnx"


@pytest.fixture
def export(output):
    """Runs `fcil-export -o output` with more arguments."""
    return lambda *arguments: main(["-o", str(output), *map(str, arguments)])


@pytest.fixture
def refusal(export, output):
    """Runs an export that must fail and write nothing, and gives its message."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            export(*arguments)
        assert list(output.parent.iterdir()) == []
        return stopped.value.code

    return run
