import os
import pickle
import subprocess
import sys
import tarfile
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from fcil_datasets.splits import load_dataset
from fcil_fleet.simulation.defaults import digits
from fcil_proto.errors import InputError

CLASSES = ["apple", "bear", "crab"]
LABELS = [2, 0, 1, 2]
ROWS = np.random.default_rng(0).integers(0, 256, (4, 3072), dtype=np.uint8)


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(root / name)


def python_version(folder):
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": CLASSES}, 4))
    for name, count in ("train", 4), ("test", 2):
        part = {"data": ROWS[:count], "fine_labels": LABELS[:count]}
        (folder / name).write_bytes(pickle.dumps(part, 4))


def binary_version(folder):
    (folder / "fine_label_names.txt").write_text("\n".join(CLASSES) + "\n\n")
    records = [bytes([9, label]) + row.tobytes() for label, row in zip(LABELS, ROWS, strict=True)]
    (folder / "train.bin").write_bytes(b"".join(records))
    (folder / "test.bin").write_bytes(b"".join(records[:2]))


def packed(folder):
    path = folder.with_suffix(".tar.gz")
    with tarfile.open(path, "w:gz") as archive:
        archive.add(folder, folder.name)
    return path


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "cifar").mkdir()
    return tmp_path / "cifar"


@pytest.mark.parametrize("write", [python_version, binary_version])
@pytest.mark.parametrize("pack", [False, True])
def test_cifar100_in_each_distributed_form(folder, write, pack):
    write(folder)
    data = load_dataset(packed(folder) if pack else folder)
    assert (data.name, data.classes) == ("cifar", CLASSES)
    assert data.train.labels == ["crab", "apple", "bear", "crab"]
    assert len(data.test) == 2
    # A row is the red plane, then the green, then the blue, each row by row.
    assert list(data.train.images[1][2, 5]) == list(ROWS[1, 2 * 32 + 5 :: 1024])


def test_a_pickle_runs_no_code(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    python_version(folder)
    (folder / "meta").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(InputError, match=r"asks to run \w+\.mkdir"):
        load_dataset(folder)
    assert not (folder / "made").exists()


@pytest.mark.parametrize("write", [python_version, binary_version])
def test_a_cut_off_download_is_named(folder, write):
    write(folder)
    archive = packed(folder)
    for path in archive, next(folder.glob("train*")):
        path.write_bytes(path.read_bytes()[:5000])
    for path in archive, folder:
        with pytest.raises(InputError, match="Download it again"):
            load_dataset(path)


def test_tiny_imagenet_tests_on_its_validation_images(tmp_path):
    write_images(tmp_path, "train/n2/images/a.JPEG", "train/n1/images/b.JPEG", "val/images/v.JPEG")
    write_images(tmp_path, "test/images/unlabelled.JPEG")
    (tmp_path / "val/val_annotations.txt").write_text("v.JPEG\tn2\t0\t32\t44\t62\n")
    data = load_dataset(tmp_path)
    assert data.train.labels == ["n1", "n2"]
    assert (data.test.images, data.test.labels) == ([tmp_path / "val/images/v.JPEG"], ["n2"])


@pytest.mark.parametrize("held_out", ["test", "val", "valid", "Validation", "dev", "test_set"])
def test_folders_match_classes_whatever_their_case(tmp_path, held_out):
    write_images(tmp_path, "train/Cat/1.png", "train/dog/1.png", f"{held_out}/cat/1.png")
    data = load_dataset(tmp_path)
    assert (data.classes, data.test.labels) == (["Cat", "dog"], ["Cat"])


@pytest.mark.parametrize("unlabelled", ["test/1.png", "test/unknown/1.png", "test/test/1.png"])
def test_a_test_split_with_no_labels_gives_way_to_validation(tmp_path, unlabelled):
    write_images(tmp_path, "train/cat/1.png", unlabelled)
    with pytest.raises(InputError, match=r"have no classes|'unknown' but no training"):
        load_dataset(tmp_path)
    write_images(tmp_path, "valid/cat/1.png")
    assert load_dataset(tmp_path).test.images == [tmp_path / "valid/cat/1.png"]


def test_a_labelled_test_split_comes_before_validation(tmp_path):
    write_images(tmp_path, "Training/cat/1.png", "valid/cat/1.png", "Testing/cat/1.png")
    assert load_dataset(tmp_path).test.images == [tmp_path / "Testing/cat/1.png"]


def test_splits_as_they_come_out_of_archives(tmp_path):
    write_images(tmp_path, "seg_train/seg_train/cat/1.png", "seg_test/seg_test/cat/1.png")
    assert load_dataset(tmp_path).classes == ["cat"]
    write_images(tmp_path, "old_train/cat/1.png")
    with pytest.raises(InputError, match="both old_train and seg_train"):
        load_dataset(tmp_path)


def test_folders_that_are_no_data_set(tmp_path):
    with pytest.raises(InputError, match="no data at"):
        load_dataset(tmp_path / "missing")
    write_images(tmp_path, "train/cat/1.png")
    with pytest.raises(InputError, match="holds train/CLASS/ and test/CLASS/"):
        load_dataset(tmp_path)
    write_images(tmp_path, "test/dog/1.png")
    with pytest.raises(InputError, match="'dog' but no training images"):
        load_dataset(tmp_path)


def test_digits_are_rgb_bytes():
    data = digits()
    assert data.classes == list("0123456789")
    assert len(data.train) + len(data.test) == 1797
    assert (data.test.images[0].shape, data.test.images[0].dtype) == ((8, 8, 3), np.uint8)
    assert np.max(data.train.images) == 255


def test_validation_divides_the_training_images_alone():
    data = digits().limited(30)
    assert set(Counter(data.train.labels).values()) == {30}
    tuning = data.validation()
    assert set(Counter(tuning.test.labels).values()) == {3}
    used = [*tuning.train.images, *tuning.test.images]
    assert sorted(map(id, used)) == sorted(map(id, data.train.images))
    with pytest.raises(InputError, match="too small"):
        data.limited(9).validation()


def test_reading_data_does_not_import_torch():
    code = "import sys, fcil_datasets.splits; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
