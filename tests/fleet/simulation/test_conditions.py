import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcil_edge.inference.extractor import Extractor
from fcil_fleet.cli.main import main
from fcil_fleet.simulation.conditions import Lessons, Teaching, filmed
from fcil_fleet.testing.tiny import tiny_images
from fcil_learning.views.assignment import ClassViews, radius_in_bits, signatures_of
from fcil_proto.errors import InputError
from support import write_classes

TASK_SIZES = [4, 3, 3]
CLEAN = Lessons(list(np.arange(300).reshape(-1, 3).T), np.repeat(np.arange(10), 30))
SEEDS = st.integers(0, 1000)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FCIL_CACHE", str(tmp_path / "cache"))


@given(SEEDS)
def test_wrong_labels_are_of_the_same_task(seed):
    _, labels = Teaching(wrong_labels=0.1).lessons(CLEAN, TASK_SIZES, np.random.default_rng(seed))
    task_of = np.repeat(range(3), TASK_SIZES)
    assert np.count_nonzero(labels != CLEAN.labels) == 30
    assert np.array_equal(task_of[labels], task_of[CLEAN.labels])


@given(SEEDS)
def test_a_thin_class_has_its_few_images_on_one_device(seed):
    teaching = Teaching(thin=0.2, thin_images=6)
    owned, labels = teaching.lessons(CLEAN, TASK_SIZES, np.random.default_rng(seed))
    counts = [sorted(int(np.sum(labels[rows] == label)) for rows in owned) for label in range(10)]
    assert sorted(counts) == [[0, 0, 6]] * 2 + [[10, 10, 10]] * 8


def test_bursts_repeat_exactly_and_their_frames_merge(tiny_file):
    extractor, images = Extractor(tiny_file), tiny_images("cat", 8, np.random.default_rng(0))
    frames = filmed(extractor, images, 5, is_dim=False)
    assert np.array_equal(frames[10:15], filmed(extractor, images[2:3], 5, is_dim=False))
    assert len(np.unique(frames, axis=0)) == 40
    views = ClassViews([], 0, radius_in_bits(extractor.scale))
    assert 8 <= len(set(views.assign(signatures_of(frames, exact=False)))) <= 16
    assert not np.allclose(frames, filmed(extractor, images, 5, is_dim=True), atol=0.01)


@pytest.mark.parametrize("options", [{"thin": 1.5}, {"wrong_labels": float("nan")}, {"burst": 0}])
def test_impossible_conditions_are_refused(options):
    with pytest.raises(InputError):
        Teaching(**options)


def test_a_simulation_names_its_conditions_and_is_harmed_by_them(tmp_path, tiny_file, capsys):
    write_classes(tmp_path / "data" / "train", dict.fromkeys("abcd", 30))
    write_classes(tmp_path / "data" / "test", dict.fromkeys("abcd", 10), seed=1)

    def run(options):
        paths = "--data", tmp_path / "data", "--extractor", tiny_file, "--out", tmp_path / "out"
        main(["simulate", "--devices", "2", *map(str, paths), *options.split()])
        return json.loads((tmp_path / "out" / "results.json").read_text())

    result = run("--burst 3 --thin 0.25 --thin-images 8 --dim-sites 0.5")
    expected = ["bursts of 3 frames", "25% of classes with 8 images", "50% dim sites"]
    assert result["teaching"] == expected
    assert "teaching" not in result["conditions"]
    assert "; ".join(expected) in capsys.readouterr().out
    assert result["final_accuracy"] > 60 > run("--wrong-labels 1")["final_accuracy"]
