import csv
import importlib.util
import json
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fcil_fleet.capacity.cost import Workload, estimate
from fcil_fleet.cli.main import main
from fcil_fleet.simulation.cache import cached_features
from fcil_fleet.simulation.engines import engine
from fcil_fleet.simulation.experiment import Experiment
from fcil_fleet.simulation.run import simulate
from fcil_fleet.testing.links import LinkProfile
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_learning.evaluation import metrics
from fcil_learning.evaluation.scenario import Scenario
from support import browser_page, noisy_dataset, write_classes


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FCIL_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def base(tiny_file):
    scenario = Scenario.parse("6+2x3")
    return Experiment(dataset=noisy_dataset(), scenario=scenario, extractor=tiny_file, devices=4)


def assert_same(one, other):
    """What was learned repeats exactly. Socket bytes may hold a heartbeat more or less."""
    for field in "average_accuracy", "average_forgetting", "calibration_error", "unknown_auroc":
        assert getattr(one, field) == getattr(other, field), field
    assert one.confusion == other.confusion
    for task, twin in zip(one.tasks, other.tasks, strict=True):
        assert (task.by_task, task.rounds) == (twin.by_task, twin.rounds)
        assert task.bytes == pytest.approx(twin.bytes, rel=0.05)


@pytest.mark.parametrize("options", [{}, {"method": "fedprox", "settings": {"rounds": 3}}])
def test_the_same_seed_gives_the_same_result(base, options):
    experiment = replace(base, **options)
    first = simulate(experiment)
    assert_same(simulate(experiment), first)
    assert simulate(replace(experiment, seed=1)).calibration_error != first.calibration_error
    assert [task.classes for task in first.tasks] == [6, 9, 12]


def test_ray_gives_the_same_result(base, tmp_path, monkeypatch, request):
    if not importlib.util.find_spec("ray"):  # Importing it here would be before it is set up.
        pytest.skip("the ray extra is not installed")
    local = simulate(base)
    monkeypatch.setenv("FCIL_CACHE", str(tmp_path / "another cache"))
    with engine("local") as ray:
        for _ in range(request.config.getoption("ray_runs")):
            assert_same(simulate(base, ray), local)


def test_devices_that_drop_out_bring_their_images_later(base):
    result = simulate(replace(base, dropout=0.5, link=LinkProfile.parse("3G"), slow=0.5))
    assert result.final_accuracy > 60
    assert all(task.modelled_seconds > 0.3 for task in result.tasks)


def test_an_upgrade_on_the_way(base, tmp_path):
    (tmp_path / "new.onnx").write_bytes(tiny_extractor(seed=1))
    moved, stayed = simulate(replace(base, upgrade_to=tmp_path / "new.onnx")), simulate(base)
    assert moved.tasks[1].bytes_up_per_device > 1.3 * stayed.tasks[1].bytes_up_per_device
    assert moved.final_accuracy > stayed.final_accuracy - 10


@pytest.mark.parametrize(
    ("method", "error"), [("fedavg", 0.05), ("fclpf-warm", 0.3), ("prototypes", 0.3)]
)
def test_the_cost_of_a_task_is_near_a_real_ones(tmp_path, method, error):
    """How well differences and means compress depends on the features. Float32 does not."""
    (tmp_path / "x.onnx").write_bytes(tiny_extractor(512))
    data, scenario = noisy_dataset(classes=40, train=150, test=1), Scenario.parse("32+1x8")
    experiment = Experiment(
        dataset=data, scenario=scenario, extractor=tmp_path / "x.onnx", devices=10, method=method
    )
    work = Workload(classes=40, new_classes=8, images=150, features=512, devices=10)
    cost = estimate(work, method, LinkProfile.parse("3g"), 30)
    assert cost.bytes_per_task == pytest.approx(simulate(experiment).tasks[1].bytes, rel=error)


def test_features_are_computed_once(base):
    from fcil_edge import Extractor

    extractor, images = Extractor(base.extractor), base.dataset.test.images
    first = cached_features(extractor, images[:100])
    asked = []
    embed = lambda batches: [extractor.embed(asked.extend(batch) or batch) for batch in batches]  # noqa: E731
    assert np.array_equal(cached_features(extractor, images[:120], embed=embed)[:100], first)
    assert len(asked) == 20


def test_the_metrics():
    low, high = np.array([0, 1, 1, 2, 5.0]), np.array([1, 3, 4.0])
    assert metrics.auroc(low, high) == pytest.approx(
        100 * roc_auc_score([0] * 5 + [1] * 3, [*low, *high])
    )
    # Two bins of two: 0.9 against a half right, and 0.3 against none.
    scores, right = np.array([0.9, 0.9, 0.3, 0.3]), np.array([True, False, False, False])
    assert metrics.calibration_error(scores, right) == pytest.approx(35)


def test_the_command_writes_a_report_that_stands_alone(tmp_path, tiny_file, capsys):
    names = ["=1+1", "<script>alert(1)<script>", "$\\frac$", "猫"]
    data, out = tmp_path / "<b>data", tmp_path / "out"
    write_classes(data / "train", dict.fromkeys(names, 20))
    write_classes(data / "test", dict.fromkeys(names[:3], 4), seed=1)
    words = ["--method", "fclpf-warm", "prototypes", "--seed", "0", "1", "--link", "nb-iot"]
    main(
        ["simulate", "--data", str(data), "--extractor", str(tiny_file), "--out", str(out), *words]
    )
    assert capsys.readouterr().out.count("100.00") == 12  # Four runs and two references.
    results = json.loads((out / "results.json").read_text())
    assert (results["final_accuracy"], len(results["runs"])) == (100, 4)
    assert {"classes", "accuracy", "bytes_up_per_device", "bytes_down_per_device"} <= set(
        results["tasks"][0]
    )
    with (out / "confusion.csv").open(encoding="utf-8-sig") as file:
        assert {row["true"] for row in csv.DictReader(file)} == {"'=1+1", *names[1:3]}
    with browser_page() as (page, requests):
        page.goto((out / "report.html").as_uri())
        assert page.locator("h1").inner_text().startswith("<b>data")
        assert page.evaluate("[...document.images].filter(i => i.naturalWidth).length") == 4
    assert len([url for url in requests if not url.startswith("data:")]) == 1


def test_load(capsys):
    main(["load", "--devices", "40", "--classes", "5", "--features", "32", "--restart", "--json"])
    figures = msgspec.json.decode(capsys.readouterr().out)
    assert (figures["devices"], figures["lost_updates"]) == (40, 0)
    assert min(figures["aggregator_peak_rss_mib"], figures["aggregator_cpu_ms_per_update"]) > 0
