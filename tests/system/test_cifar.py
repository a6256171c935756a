"""A reduced CIFAR-100 run on the real int8 ResNet-18."""

from dataclasses import replace

from fcil_datasets.splits import load_dataset
from fcil_export.export import export_extractor
from fcil_fleet.simulation.experiment import Experiment
from fcil_fleet.simulation.run import simulate
from fcil_learning.evaluation.scenario import Scenario


def test_pseudo_features_keep_the_old_classes(cifar_sample, tmp_path, monkeypatch):
    monkeypatch.setenv("FCIL_CACHE", str(tmp_path))
    data, file = load_dataset(cifar_sample), tmp_path / "resnet.onnx"
    export_extractor(file, size=64, features="last", calibration=data.train.limited(3).images)
    base = Experiment(dataset=data, scenario=Scenario.parse("15+3x5"), extractor=file, devices=5)
    fclpf, fedavg = (
        simulate(replace(base, method=method, settings={"rounds": 15, "round_fraction": 0.4}))
        for method in ("fclpf", "fedavg")
    )
    warm = simulate(base)
    assert fclpf.final_accuracy > fedavg.final_accuracy + 20
    assert fclpf.average_forgetting < 25 < 40 < fedavg.average_forgetting
    assert warm.average_accuracy > fclpf.average_accuracy
    assert warm.bytes_per_later_task < fclpf.bytes_per_later_task / 3
