import json

import pytest

from fcil_fleet.cli.main import main
from support import write_classes


@pytest.fixture
def simulate(tmp_path, tiny_file, monkeypatch):
    monkeypatch.setenv("FCIL_CACHE", str(tmp_path / "cache"))
    classes = ["cat", "dog", "owl", "rat"]
    write_classes(tmp_path / "data" / "train", dict.fromkeys(classes, 100))
    write_classes(tmp_path / "data" / "test", dict.fromkeys(classes, 10), seed=1)

    def run(*options):
        words = ["--data", tmp_path / "data", "--extractor", tiny_file, "--out", tmp_path / "out"]
        main(["simulate", *map(str, words), "--devices", "8", "--scenario", "2,2", *options])
        return json.loads((tmp_path / "out" / "results.json").read_text())

    return run


def test_a_masked_simulation_learns_and_repeats(simulate):
    first, second = simulate("--privacy", "masked"), simulate("--privacy", "masked")
    assert (first["method"], first["conditions"]["privacy"]) == ("prototypes", "masked")
    assert first["final_accuracy"] > 90
    assert first["calibration_error"] == second["calibration_error"]


def test_an_epsilon_is_reported_and_needs_no_other_option(simulate):
    results = simulate("--epsilon", "8")
    assert results["conditions"]["epsilon"] == 8
    assert results["final_accuracy"] > 80


@pytest.mark.parametrize(
    ("options", "titles"),
    [
        ([], ["fclpf-warm", "prototypes (masked)"]),
        (
            ["--method", "fclpf-warm", "prototypes", "--epsilon", "8"],
            ["fclpf-warm", "prototypes", "prototypes (masked, ε = 8)"],
        ),
    ],
)
def test_one_report_gives_what_masking_costs(simulate, tmp_path, capsys, options, titles):
    results = simulate("--privacy", "floor", "masked", *options)
    assert list(results["summary"]) == titles
    *_, plain, masked = results["runs"]
    assert (plain["conditions"]["privacy"], masked["conditions"]["privacy"]) == ("floor", "masked")
    assert "epsilon" not in plain["conditions"]
    assert masked["bytes_per_later_task"] != plain["bytes_per_later_task"]
    for text in capsys.readouterr().out, (tmp_path / "out" / "report.html").read_text("utf-8"):
        assert titles[-1] in text
        assert "privacy floor" not in text


def test_a_files_masked_settings_go_to_the_masked_fleet_alone(simulate, tmp_path):
    (config := tmp_path / "settings.toml").write_text("epsilon = 8\nbatch_views = 5000")
    plain, masked = simulate("--privacy", "floor", "masked", "--config", str(config))["runs"]
    assert (plain["not_learned"], masked["variant"]) == ({}, "masked, ε = 8")
    assert "5000 views" in masked["not_learned"]["cat"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--privacy", "masked", "--method", "fclpf"], "runs no rounds"),
        (["--privacy", "masked", "--method", "fclpf-warm"], "cannot run fclpf-warm"),
        (["--privacy", "floor", "masked", "--method", "fclpf-warm"], "cannot run fclpf-warm"),
        (["--privacy", "floor", "--epsilon", "3"], "needs masked"),
        (["--epsilon", "-1"], "epsilon"),
    ],
)
def test_options_that_cannot_work_are_named(simulate, options, message):
    with pytest.raises(SystemExit, match=message):
        simulate(*options)
