import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors

from fcil_backbone.cli import main
from fcil_backbone.datasets import folder_split
from fcil_backbone.federated import FleetNetwork
from fcil_edge.extractor import Extractor


def run(line):
    main(line.split())


def test_help_loads_nothing_heavy():
    code = "import sys, fcil_backbone.cli; print({'torch', 'numpy', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_fcs_writes_prototypes_in_its_extractors_space(data_folder, tmp_path, capsys):
    run(
        f"fcs --data {data_folder} --out {tmp_path} --scenario 3+1x2 --order-seed null --attention "
        "--width 8 --size 12 --first-epochs 1 --epochs 1 --mixes 1 --calibration-hidden 128"
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert [task["classes"] for task in results["tasks"]] == [3, 5]
    assert f"final {results['final_accuracy']:.2f}" in capsys.readouterr().out
    extractor = Extractor(tmp_path / "extractor.onnx")
    with safetensors.safe_open(tmp_path / "prototypes.safetensors", "numpy") as file:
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
        ("export {tmp}/none -o {tmp}/x", "aggregator train wrote"),
    ],
)
def test_a_mistake_gets_one_message(data_folder, tmp_path, line, message):
    with pytest.raises(SystemExit, match=f"^fcil-backbone: .*{message}"):
        run(line.format(tmp=tmp_path, data=data_folder))
