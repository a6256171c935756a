import json
import shutil
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file, save_file

from fcil_aggregator.admin.network_training import train_network
from fcil_aggregator.coordination.network_rounds import IMAGES
from fcil_backbone.federated import FleetNetwork, Trainer, rounds_done
from fcil_backbone.hardware import Hardware
from fcil_backbone.settings import Recipe, write_recipe
from fcil_fleet import Fleet
from fcil_fleet.cli.main import main
from fcil_fleet.simulation.defaults import digits
from fcil_fleet.training.rounds import train_task
from fcil_proto.errors import InputError
from fcil_proto.limits import PART_BYTES

SMALL = Recipe(width=8, size=8, batch=16, epochs=2, augmentation="none")
OPTIONS = (
    "--preset cifar100-5 --scenario 4+1x2 --devices 3 --alpha 100 --fraction 1 --rounds 4 "
    "--later-rounds 2 --later-batch 8 --head-rounds 10 --width 8 --size 8 --batch 16 --epochs 2 "
    "--augmentation none --processor cpu --precision float32"
)
CPU = Hardware.choose("cpu", "float32")


@pytest.fixture(scope="module", autouse=True)
def _quick_and_private(tmp_path_factory):
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FCIL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def data():
    return digits().limited(40)


@pytest.fixture(scope="module")
def train(data, tmp_path_factory):
    root = tmp_path_factory.mktemp("digits")
    for name, split in ("train", data.train), ("test", data.test):
        for label, members in split.only("012345").members().items():
            (root / name / label).mkdir(parents=True)
            for index, image in enumerate(split.only("012345").take(members).images):
                Image.fromarray(image).save(root / name / label / f"{index:02}.png")

    def run(out, more):
        main(f"train --data {root} --out {out} {OPTIONS} {more}".split())
        return json.loads((out / "results.json").read_text())

    return run


@pytest.fixture(scope="module")
def finished(train, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return out, train(out, "--methods fclpf network-fedavg network-fedprox")


def test_the_options_load_nothing_heavy():
    code = "import sys, fcil_fleet.cli.train; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_frozen_extractor_keeps_the_classes_that_the_whole_network_loses(finished):
    results = finished[1]
    assert results["first_task_accuracy"] > 80
    kept = {name: x["tasks"][1]["by_task"] for name, x in results["methods"].items()}
    for baseline in "network-fedavg", "network-fedprox":
        assert kept["fclpf"][0] > kept[baseline][0] + 25
        assert kept[baseline][1] > 70


def test_the_baselines_have_their_own_recipes_and_fedavg_shares_the_first_task(finished):
    out, results = finished
    recipes = {x.stem: FleetNetwork.read(x).recipe for x in out.glob("*.safetensors")}
    assert {name: (x.proximal, x.batch) for name, x in recipes.items()} == {
        "fedavg-task-0": (0, 16),
        "fedavg-task-1": (0, 8),
        "fedprox-task-0": (0.01, 16),
        "fedprox-task-1": (0.01, 8),
    }
    first = results["methods"]["network-fedavg"]["tasks"][0]
    assert first["accuracy"] == results["first_task_accuracy"]


def test_a_rerun_adds_a_method_and_repeats_nothing(finished, train, tmp_path, capsys):
    out = shutil.copytree(finished[0], tmp_path / "run")
    results = train(out, "--methods fclpf prototypes")
    assert results["methods"].pop("prototypes")["final_accuracy"] > 70
    assert results == finished[1]
    printed = capsys.readouterr()
    assert "network-fedavg" in printed.out
    assert "network-fedavg" not in printed.err
    assert "fclpf" not in printed.err


def test_another_scenario_reuses_the_first_task(finished, train, tmp_path, capsys):
    reuse = f"--first-task-from {finished[0]} --methods"
    with pytest.raises(SystemExit, match=r"differs in rate"):
        train(tmp_path / "faster", f"--rate 1 {reuse}")
    results = train(tmp_path / "run", f"--scenario 4+2x1 {reuse}")
    assert results["first_task_accuracy"] == finished[1]["first_task_accuracy"]
    assert "task 0" not in capsys.readouterr().err


def test_other_settings_or_damaged_results_get_one_message(finished, train, tmp_path):
    out = shutil.copytree(finished[0], tmp_path / "run")
    with pytest.raises(SystemExit, match=r"differs in devices \(3, not 5\)"):
        train(out, "--devices 5")
    (out / "results.json").write_text("[")
    with pytest.raises(SystemExit, match="damaged"):
        train(out, "")


def test_a_fleet_with_no_extractor_is_handed_the_trained_one(finished, data):
    with Fleet(2, extractor=None) as fleet:
        fleet.upgrade(finished[0] / "extractor.onnx")
        with fleet.task():
            new = data.train.only("67")
            fleet[0].learn(new.images, new.labels)
        test = data.test.only("67")
        guesses = [fleet[1].predict(image).label for image in test.images]
    assert np.mean(np.array(guesses) == test.labels) > 0.8


@pytest.fixture
def shares(data):
    images = data.train.only("01")
    return [images.take(range(start, len(images), 3)) for start in range(3)]


def rounds(shares, checkpoint, recipe=SMALL, progress=lambda done: None):
    start = FleetNetwork.start(recipe, list("01"))
    return train_task(
        start, shares, CPU, checkpoint, rounds=3, fraction=0.6, seed=0, progress=progress
    )


def test_an_interrupted_task_ends_exactly_as_a_whole_one(shares, tmp_path):
    def interrupt(done):
        raise KeyboardInterrupt

    recipe = SMALL.changed(weighted=True, server_momentum=0.5)
    with pytest.raises(KeyboardInterrupt):
        rounds(shares, tmp_path / "broken", recipe, progress=interrupt)
    reported = []
    resumed = rounds(shares, tmp_path / "broken", recipe, progress=reported.append)
    assert reported == [2, 3]
    whole = rounds(shares, tmp_path / "whole", recipe)
    np.testing.assert_equal(resumed.network.arrays(), whole.network.arrays())


def test_a_fleet_that_cannot_train_fails_and_saves_nothing(shares, tmp_path):
    with pytest.raises(InputError, match="No device could train"):
        rounds([share.take([0]) for share in shares], tmp_path / "network")
    assert not (tmp_path / "network").exists()


def test_a_devices_error_ends_the_run_and_keeps_the_last_good_round(shares, tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    def fill_memory(done):
        monkeypatch.setattr(Hardware, "load", exhausted)

    with pytest.raises(torch.OutOfMemoryError):
        rounds(shares, tmp_path / "network", progress=fill_memory)
    assert rounds_done(tmp_path / "network") == 1


def test_a_round_is_the_mean_of_the_devices_networks(shares, tmp_path):
    """One step on all of a device's images depends on no seed."""
    start = FleetNetwork.start(SMALL.changed(epochs=1, batch=64, width=16), list("01"))
    start.write(tmp_path / "start")
    assert (tmp_path / "start").stat().st_size > 8 * PART_BYTES
    trainers = [Trainer(share, CPU) for share in shares]
    with Fleet(4, extractor=None, trainers=trainers) as fleet:  # The last has no torch.
        train_network(fleet.state, tmp_path / "start", tmp_path / "out", rounds=1, fraction=1)
    recipe = write_recipe(start.recipe, start.classes)
    own = [x.train(start.network.arrays(), recipe, round=0, rounds=1, seed=0) for x in trainers]
    for name, array in FleetNetwork.read(tmp_path / "out").network.arrays().items():
        np.testing.assert_allclose(array, np.mean([x[name] for x in own], 0), atol=1e-3)


@dataclass
class Shifter:
    """Adds `shift` to every array, and claims to have `images`."""

    shift: float
    images: float

    def train(self, arrays, recipe, **when):
        claim = {IMAGES: np.float32([self.images])} if IMAGES in arrays else {}
        return {name: x + self.shift for name, x in arrays.items()} | claim


def test_the_aggregator_weights_by_images_and_gives_only_weights_momentum(tmp_path):
    start, out = tmp_path / "start", tmp_path / "out"
    arrays = {"bn.weight": np.float32([0]), "bn.running_var": np.float32([0])}
    save_file(arrays, start, {"weighted": "true", "server_momentum": "0.5"})
    # A claim of under one image counts as one, so the mean shift is (3 x 1 + 1 x 5) / 4.
    with Fleet(2, extractor=None, trainers=[Shifter(1, 3), Shifter(5, -3)]) as fleet:
        for rounds in 2, 3:
            train_network(fleet.state, start, out, rounds=rounds, fraction=1)
    trained = load_file(out)
    assert (trained["bn.weight"], trained["bn.running_var"]) == (2 + 3 + 3.5, 2 + 2 + 2)


@pytest.mark.parametrize("momentum", ["1", "nan", "much"])
def test_a_bad_server_momentum_is_refused(momentum, tmp_path):
    save_file({"x": np.float32([0])}, tmp_path / "start", {"server_momentum": momentum})
    with pytest.raises(InputError, match="server momentum"):
        train_network(tmp_path, tmp_path / "start", tmp_path / "out", rounds=1)
