import asyncio
import contextlib
import io
import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import torch
import torchvision

from fcil_aggregator.admin.network_training import train_network
from fcil_aggregator.admin.operator import Operator
from fcil_aggregator.serving.server import serving
from fcil_aggregator.settings import make_settings
from fcil_backbone.cli import main
from fcil_backbone.federated import FleetNetwork
from fcil_backbone.presets import FEDERATED_PRESETS, QUICK_PRESET, TUNING_PRESET
from fcil_datasets.splits import folder_split
from fcil_edge import Device, Extractor
from fcil_fleet import Fleet
from support import SCRIPTS, write_classes


def run(line):
    main(line.split())


def test_help_loads_nothing_heavy():
    code = "import sys, fcil_backbone.cli; print({'torch', 'numpy', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.fixture(scope="module")
def fcs_run(data_folder, tmp_path_factory):
    """The folder of a finished run, and what it printed."""
    out = tmp_path_factory.mktemp("fcs")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        run(
            f"fcs --data {data_folder} --out {out} --scenario 3+1x2 --order-seed null --attention "
            "--width 8 --size 12 --first-epochs 5 --epochs 3 --batch 16 --mixes 1 "
            "--augmentation none --calibration-hidden 128"
        )
    return out, printed.getvalue()


def test_fcs_writes_prototypes_in_its_extractors_space(data_folder, fcs_run):
    out, printed = fcs_run
    results = json.loads((out / "results.json").read_text())
    assert [task["classes"] for task in results["tasks"]] == [3, 5]
    assert f"final {results['final_accuracy']:.2f}" in printed
    extractor = Extractor(out / "extractor.onnx")
    with safetensors.safe_open(out / "prototypes.safetensors", "numpy") as file:
        metadata, arrays = file.metadata(), file.get_tensors()
    assert metadata == {"classes": json.dumps(list("01234")), "space": extractor.info.space}
    assert {name: (x.shape, x.dtype) for name, x in arrays.items()} == {
        "means": ((40, 64), np.float32),
        "counts": ((40,), np.int64),
        "labels": ((40,), np.int64),
    }
    features = extractor.embed(folder_split(data_folder / "train").only("4").images)
    newest = arrays["means"][arrays["labels"] == 4]
    np.testing.assert_allclose(newest.mean(0), features.mean(0), atol=1e-4)


def test_a_fleet_started_from_the_prototypes_knows_their_classes(data, fcs_run, tmp_path):
    out, test = fcs_run[0], data.test.only("01234")
    settings = make_settings({"listen": "127.0.0.1:0", "extractor": str(out / "extractor.onnx")})

    def guess():
        with contextlib.closing(Operator(tmp_path / "fleet")) as operator:
            code = operator.invite()
            operator.await_head(60)
        with Device(tmp_path / "device", code) as device:
            assert device.sync(60).classes == 5
            return [device.predict(image).label for image in test.images]

    async def serve():
        async with serving(tmp_path / "fleet", settings, out / "prototypes.safetensors"):
            return await asyncio.to_thread(guess)

    assert np.mean(np.array(asyncio.run(serve())) == test.labels) > 0.4  # Chance is 0.2.


def test_a_device_trains_on_its_readable_images_until_it_is_stopped(tmp_path):
    images, start, trained = tmp_path / "images", tmp_path / "start", tmp_path / "trained"
    write_classes(images, {"cat": 4, "dog": 4})
    (images / "cat" / "damaged.png").write_bytes(b"no image")
    run(f"start --classes {images} -o {start} --width 8 --size 8 --epochs 1")
    with Fleet(0, extractor=None) as fleet:
        line = [SCRIPTS / "fcil-backbone", "device", images, "--state", tmp_path / "device"]
        line += ["--join", fleet.operator.invite()]
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as device:
            try:
                assert "damaged.png" in device.stderr.readline()
                assert "with 8 images" in device.stderr.readline()
                train_network(fleet.state, start, trained, rounds=1)
            finally:
                device.terminate()
            assert "Round 1 of 1: trained on 8 images" in device.stderr.read()
    assert device.returncode == 0
    before, after = (FleetNetwork.read(file).network.weights() for file in (start, trained))
    assert before.ne(after).any()


def test_a_device_that_is_refused_does_not_wait(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("fcil_backbone.commands._log_to_stderr", lambda: None)
    images = write_classes(tmp_path / "images", {"cat": 5})
    with Fleet(0, extractor=None) as fleet:
        code = fleet.operator.invite(uses=1)
        with Device(tmp_path / "first", code) as first:
            first.sync()
        with pytest.raises(SystemExit, match="aggregator invite"):
            run(f"device {images} --state {tmp_path}/second --join {code}")


def test_start_gives_the_quick_recipe_and_export_its_features(data_folder, tmp_path, monkeypatch):
    run(f"start --classes {data_folder}/train -o {tmp_path}/start")
    assert FleetNetwork.read(tmp_path / "start").recipe == FEDERATED_PRESETS[QUICK_PRESET].recipe
    names = []
    monkeypatch.setattr("fcil_backbone.commands._print_export", names.append)
    monkeypatch.setattr("fcil_backbone.freezing.export_module", lambda *_, name, **__: name)
    run(f"export {tmp_path}/start -o {tmp_path}/x.onnx")
    assert names == ["federated resnet10 halves 32px"]


def test_weights_alone_give_the_recipe_for_tuning(data_folder, tmp_path):
    published = torchvision.models.resnet18().state_dict()
    torch.save(published, tmp_path / "r.pt")
    run(f"start --classes {data_folder}/train -o {tmp_path}/start --weights {tmp_path}/r.pt")
    started = FleetNetwork.read(tmp_path / "start")
    assert started.recipe == FEDERATED_PRESETS[TUNING_PRESET].recipe
    assert started.network.extractor.conv1.weight.equal(published["conv1.weight"])
    assert not started.network.head.weight.any()


def test_a_started_network_is_evaluated_and_exported(data_folder, tmp_path, capsys):
    names, network, output = tmp_path / "names.txt", tmp_path / "network", tmp_path / "x.onnx"
    names.write_text("\ufeff1\r\n 2 \r\n\r\n")
    run(f"start --classes {names} -o {network} --width 8 --stem 7 --fcs --mixes 2 --proximal 0.5")
    started = FleetNetwork.read(network)
    assert started.classes == ["1", "2"]
    wanted = {"stem": 7, "optimizer": "adam", "mixes": 2, "proximal": 0.5}
    assert started.recipe.values().items() >= wanted.items()
    run(f"evaluate {network} {data_folder}/test")
    assert "on 80 images; 320 of other classes" in capsys.readouterr().out
    run(f"export {network} -o {output} --calibration {data_folder}/train --features wide")
    info = Extractor(output).info
    assert (info.precision, info.dim, info.size) == ("int8", 16 + 32 + 64 + 64, 32)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fcs --data {tmp}/none --out {tmp}", "no data at"),
        ("fcs --data {data} --out {tmp}", "needs 100 classes"),
        ("fcs --data {data} --out {tmp} --scenario 1", "2 to 10000 classes"),
        ("fcs --data {data} --out {tmp} --epochs 0", "`int` >= 1 - at `epochs`"),
        ("fcs --data {data} --out {tmp} --rate fast", "at `rate`"),
        ("fcs --data {data} --out {tmp} --scenario 2 --first-task-from {data}", "holds no run"),
        ("start --classes {data}/train -o {tmp}/none/x", "folder that exists"),
        ("start --classes {data}/train/0/000.png -o {tmp}/x", "not UTF-8"),
        ("export {data}/train/0/000.png -o {tmp}/x", "aggregator train wrote"),
        ("start --classes {data}/train -o {tmp}/x --preset pretrained", "Add --weights"),
        ("export {tmp}/none -o {tmp}/x", "aggregator train wrote"),
    ],
)
def test_a_mistake_gets_one_message(data_folder, tmp_path, line, message):
    with pytest.raises(SystemExit, match=f"^fcil-backbone: .*{message}"):
        run(line.format(tmp=tmp_path, data=data_folder))
