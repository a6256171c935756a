"""The terminal summary, the files and the page, from results whose figures are known."""

import csv
import json

import numpy as np
import pytest

from fcil_fleet.reporting.report import write_report
from fcil_fleet.reporting.terminal import print_runs
from fcil_fleet.simulation.results import SimulatedTask, SimulationResult
from support import browser_page

LONG = "a product whose name is long, and the same as the others' up to its "


def made_up_result(names, method="fclpf-warm", seed=0, scale=1):
    """Of three tasks. Every class is right, but for the last: 60% of it is taken for the first."""
    confusion = 10 * np.eye(len(names), dtype=int)
    confusion[-1, [0, -1]] = 6, 4
    costs = [(9000, 20_000, 50), (1000, 8000, 30), (3000, 6000, 40)]
    tasks = [
        SimulatedTask(n + 1, 90, [90] * (n + 1), up * scale, 0, busiest * scale, 0, time, time + 1)
        for n, (up, busiest, time) in enumerate(costs)
    ]
    return SimulationResult(
        *(method, seed, "things", "1+2x1", 5, "tiny, fp32"),
        average_accuracy=90,
        final_accuracy=90,
        average_forgetting=0,
        bytes_per_later_task=2000 * scale,
        extractor_download_bytes=5000,
        calibration_error=1,
        unknown_auroc=None,
        tasks=tasks,
        class_names=names,
        confusion=confusion.tolist(),
        teaching=["bursts of 10 frames"],
        conditions={"link": "nb-iot", "throttle": True, "dropout": 0.2},
    )


def read_csv(file):
    with file.open(encoding="utf-8-sig") as text:
        return list(csv.DictReader(text))


def words(text):
    return " ".join(text.split())


def test_every_summary_has_the_conditions_the_time_and_the_busiest_device(tmp_path, capsys):
    names = ["cat", "dog", "fox"]
    runs = [made_up_result(names), made_up_result(names, seed=1, scale=3)]
    runs.append(made_up_result(names, "prototypes"))
    print_runs(runs)
    write_report(runs, tmp_path)
    conditions = "link nb-iot; throttle; dropout 0.2; bursts of 10 frames"
    with browser_page() as (page, _):
        page.goto((tmp_path / "report.html").as_uri())
        for text in map(words, (capsys.readouterr().out, page.inner_text("body"))):
            assert conditions in text
            assert "fclpf-warm first 18.0 KB 60.0 KB 50.0 s 51.0 s" in text
            assert "fclpf-warm later 4.0 KB 24.0 KB 40.0 s 41.0 s" in text
            assert "prototypes later 2.0 KB 8.0 KB 40.0 s 41.0 s" in text
    row = read_csv(tmp_path / "summary.csv")[0]
    assert (row["conditions"], row["measured_seconds_per_later_task"]) == (conditions, "41.0")
    summary = json.loads((tmp_path / "results.json").read_text())["summary"]["fclpf-warm"]
    assert summary["bytes_busiest_device_per_later_task"] == {
        "mean": 16_000,
        "std": 8000,
        "max": 24_000,
    }
    assert row["bytes_busiest_device_per_later_task"] == "24000.0"
    assert summary["bytes_per_later_task"] == {"mean": 4000, "std": 2000, "max": 6000}


def test_class_names_are_never_formulas(tmp_path):
    write_report([made_up_result(["=1+1", "cat", "@fox"])], tmp_path)
    weakest = read_csv(tmp_path / "classes.csv")[0]
    assert list(weakest.values())[2:] == ["'@fox", "10", "40.0", "'=1+1", "6"]


@pytest.mark.parametrize("count", [3, 1000])
def test_weak_classes_are_named_in_full_on_a_narrow_screen(tmp_path, count):
    names = ["<b>שלום!", *(f"{LONG}{number}" for number in range(1, count))]
    write_report([made_up_result(names)], tmp_path)
    with browser_page() as (page, _):
        page.set_viewport_size({"width": 390, "height": 800})
        page.goto((tmp_path / "report.html").as_uri())
        weakest = page.locator(".scores tr:has(td)").first
        assert words(weakest.inner_text()) == f"{names[-1]} 40.0 10 {names[0]} (60%)"
        assert page.locator(".scores td:first-child").count() == count
        matrix_row = page.locator(".matrix tr", has_text=names[-1])
        assert sorted(filter(None, matrix_row.locator("td").all_inner_texts())) == ["40", "60"]
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_page_and_its_plots_follow_dark_mode(tmp_path):
    write_report([made_up_result(["cat", "dog", "fox"])], tmp_path)
    colours, plots = [], set()
    with browser_page() as (page, _):
        for scheme in "light", "dark":
            page.emulate_media(color_scheme=scheme)
            page.goto((tmp_path / "report.html").as_uri())
            colours.append(page.evaluate("getComputedStyle(document.body).color"))
            plots.update(page.evaluate("[...document.images].map(image => image.currentSrc)"))
    assert (colours, len(plots)) == (["rgb(0, 0, 0)", "rgb(255, 255, 255)"], 6)
