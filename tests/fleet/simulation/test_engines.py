import contextlib
from dataclasses import replace

import pytest

from fcil_fleet.simulation import engines
from fcil_fleet.simulation.engines import Local, Processes
from fcil_fleet.simulation.experiment import Experiment
from fcil_fleet.simulation.run import simulate
from fcil_learning.evaluation.scenario import Scenario
from support import noisy_dataset


@pytest.mark.parametrize(("workers", "dropout"), [(2, 0), (3, 0.3)])
def test_processes_give_the_same_result(tiny_file, tmp_path, monkeypatch, workers, dropout):
    monkeypatch.setenv("FCIL_CACHE", str(tmp_path))
    scenario = Scenario.parse("6+2x3")
    base = Experiment(dataset=noisy_dataset(), scenario=scenario, extractor=tiny_file, devices=4)
    experiment = replace(base, dropout=dropout)
    with contextlib.closing(Processes(workers)) as processes:
        apart = simulate(experiment, processes)
    together = simulate(experiment)
    for field in "average_accuracy", "calibration_error", "confusion", "references":
        assert getattr(apart, field) == getattr(together, field), field


@pytest.mark.parametrize(
    ("cores", "images", "workers"), [(1, 50_000, 1), (4, 2000, 1), (2, 50_000, 2), (4, 10_000, 2)]
)
def test_only_a_large_run_on_several_cores_gets_processes(monkeypatch, cores, images, workers):
    monkeypatch.setattr(engines, "_usable_cores", lambda: cores)
    with Local().for_run(images) as engine:
        assert (engine.workers, isinstance(engine, Processes)) == (workers, workers > 1)
