"""Training that an earlier release began goes on, and exports into the same feature space.

The archive holds made-up images, an FCS run that was stopped in its second task, a fleet's network
after two rounds, and that network's extractor. Most weights began at zero, which keeps it small.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from fcil_backbone.cli import main
from fcil_backbone.federated import FleetNetwork, Trainer, rounds_done
from fcil_backbone.hardware import Hardware
from fcil_backbone.scoring import score
from fcil_backbone.settings import write_recipe
from fcil_datasets.splits import load_dataset
from fcil_edge import Extractor
from fcil_fleet.training.rounds import train_task

FCS = (
    "fcs --data data --scenario 2+1x2 --order-seed null --width 8 --size 16 --first-epochs 10 "
    "--epochs 6 --batch 10 --mixes 1 --augmentation none --rate 0.01 --prototypes 0.3 "
    "--processor cpu"
)


@pytest.fixture(autouse=True)
def _in_the_archive(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("training-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("options", "out", "first_step"),
    [("--out fcs", "fcs", 9), ("--out new --first-task-from fcs", "new", 2)],
    ids=["resumed", "first task reused"],
)
def test_an_fcs_run_goes_on_and_exports(options, out, first_step, capsys):
    main(f"{FCS} {options}".split())
    assert capsys.readouterr().err.startswith(f"Task 1: {first_step}/12")
    first, second = json.loads(Path(out, "results.json").read_text())["tasks"]
    assert (first["accuracy"], second["classes"]) == (100, 4)
    assert second["accuracy"] > 25  # Chance.
    assert Extractor(Path(out, "extractor.onnx")).info.dim == 64
    assert Path(out, "prototypes.safetensors").exists()


def test_a_fleets_network_trains_on():
    file, data, cpu = (
        Path("trained.safetensors"),
        load_dataset(Path("data")),
        Hardware.choose("cpu"),
    )
    stored = FleetNetwork.read(file)
    assert (rounds_done(file), stored.classes) == (2, data.classes)
    recipe = write_recipe(stored.recipe, stored.classes)
    arrays = Trainer(data.train, cpu).train(
        stored.network.arrays(), recipe, round=2, rounds=3, seed=0
    )
    trained = FleetNetwork.from_arrays(arrays, recipe).network
    assert not trained.weights().equal(stored.network.weights())
    assert score(trained, data.test, [data.classes], 16, cpu).accuracy > 75


def test_a_fleets_network_exports_into_the_space_that_it_had():
    main(["export", "trained.safetensors", "-o", "again.onnx"])
    stored, again = Extractor("extractor.onnx"), Extractor("again.onnx")
    assert (again.info.space, again.info.format) == (stored.info.space, 1)
    images = load_dataset(Path("data")).test.images
    np.testing.assert_allclose(again.embed(images), stored.embed(images), atol=1e-4)


def test_a_simulated_fleet_resumes_a_fleets_network():
    file, data = Path("trained.safetensors"), load_dataset(Path("data"))
    stored, done = FleetNetwork.read(file), []
    cpu = Hardware.choose("cpu")
    train_task(stored, [data.train], cpu, file, rounds=3, fraction=1, seed=0, progress=done.append)
    assert done == [3]
    assert FleetNetwork.read(file).recipe == stored.recipe
