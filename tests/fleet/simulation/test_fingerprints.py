import os

import pytest

from fcil_edge.inference.images import fingerprint
from fcil_fleet.simulation import fingerprints as module
from fcil_fleet.simulation.fingerprints import fingerprints
from fcil_proto.errors import ImageError


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_LEAST_FILES", 3)
    made = [tmp_path / f"{number}.png" for number in range(3)]
    for file in made:
        file.write_text(file.name)
    return made


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(module, "_SETTLED_SECONDS", -60)


def test_files_are_read_once(files, settled, tmp_path, monkeypatch):
    first = fingerprints(files, tmp_path / "kept")
    monkeypatch.setattr(module, "fingerprint", None)
    assert fingerprints(files, tmp_path / "kept") == first == list(map(fingerprint, files))


def test_a_change_is_seen(files, settled, tmp_path):
    first = fingerprints(files, tmp_path / "kept")
    assert fingerprints(files[::-1], tmp_path / "kept") == first[::-1]
    files[1].write_text("9.png")
    os.utime(files[1], (1, 1))
    assert fingerprints(files, tmp_path / "kept") == list(map(fingerprint, files)) != first
    files[1].unlink()
    with pytest.raises(ImageError, match=r"1\.png"):
        fingerprints(files, tmp_path / "kept")


def test_files_that_have_just_changed_are_not_relied_on(files, tmp_path):
    assert fingerprints(files, tmp_path / "kept") == list(map(fingerprint, files))
    assert not (tmp_path / "kept").exists()


def test_a_list_that_was_cut_short_is_made_again(files, settled, tmp_path):
    first = fingerprints(files, tmp_path / "kept")
    (kept,) = (tmp_path / "kept").iterdir()
    kept.write_bytes(kept.read_bytes()[:20])
    assert fingerprints(files, tmp_path / "kept") == first
