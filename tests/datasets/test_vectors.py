import numpy as np
import pytest

from fcil_datasets.splits import load_dataset, load_vectors
from fcil_proto.errors import InputError
from support import write_classes
from vector_data import write_npz


@pytest.mark.parametrize("kind", [int, float, str, bytes])
def test_labels_and_devices_become_text(tmp_path, kind):
    labels, devices = (np.arange(240) % 4).astype(kind), (np.arange(240) // 100).astype(kind)
    data = load_vectors(write_npz(tmp_path / "mine.npz", train_y=labels, train_device=devices))
    assert (data.name, data.features, data.classes) == ("mine", 8, ["0", "1", "2", "3"])
    assert data.sites == data.validation().sites == data.limited(3).sites == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"test_y": None}, "lacks test_y"),
        ({"train_x": np.zeros((240, 2, 4))}, r"train_x must be numbers of shape"),
        ({"test_x": np.zeros((0, 8))}, "at least one of each"),
        ({"test_x": np.zeros((80, 8), complex)}, "not complex128"),
        ({"test_x": np.zeros((80, 7))}, "8 columns, but test_x has 7"),
        ({"test_x": np.full((80, 8), np.nan)}, r"test_x\[0, 0\] is nan"),
        ({"test_x": np.full((80, 8), 1e300)}, r"at most 1e\+06"),
        ({"train_y": np.zeros(3, int)}, "train_y must have one value for each of the 240"),
        ({"train_y": np.full(240, 0.5)}, "train_y .* text or a whole number, not 0.5"),
        ({"train_y": np.full(240, " ")}, "train_y holds a bad name"),
        ({"train_device": np.zeros(3, int)}, "train_device must have one value"),
        ({"train_devices": np.zeros(240, int)}, "'train_devices', but no train_device"),
        ({"Sites": np.zeros(240, int)}, "'Sites', but no train_device"),
        ({"test_y": np.full(80, 9)}, "'9' but no training"),
    ],
)
def test_a_bad_array_is_named(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        load_vectors(write_npz(tmp_path / "bad.npz", **changes))


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    file = write_npz(tmp_path / "bad.npz", train_y=np.array([Marker()] * 240))
    with pytest.raises(InputError, match="train_y holds Python objects"):
        load_vectors(file)
    assert not (tmp_path / "unpickled").exists()


def test_a_damaged_or_missing_file(tmp_path):
    file = write_npz(tmp_path / "bad.npz")
    content = file.read_bytes()
    file.write_bytes(content[:500] + bytes(20) + content[520:])
    with pytest.raises(InputError, match="train_x cannot be read"):
        load_vectors(file)
    file.write_bytes(content[:500])
    with pytest.raises(InputError, match=r"not a whole \.npz"):
        load_vectors(file)
    with pytest.raises(InputError, match="no file at"):
        load_vectors(tmp_path / "other.npz")


def test_site_folders(tmp_path):
    write_classes(tmp_path / "train" / "farm", {"cat": 2, "dog": 1})
    write_classes(tmp_path / "train" / "shop", {"Cat": 1}, seed=1)
    write_classes(tmp_path / "test", {"cat": 1, "dog": 1}, seed=2)
    train = load_dataset(tmp_path, by_site=True).train
    assert (train.sites, train.labels) == (["farm"] * 3 + ["shop"], ["cat", "cat", "dog", "cat"])
    with pytest.raises(InputError, match="add --split folders"):
        load_dataset(tmp_path)


def test_class_folders_are_not_taken_for_sites(tmp_path):
    for split in "train", "test":
        write_classes(tmp_path / split, {"cat": 1, "dog": 1})
    with pytest.raises(InputError, match="cat has no class folders"):
        load_dataset(tmp_path, by_site=True)
