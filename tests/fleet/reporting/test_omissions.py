"""What `fcil-fleet simulate` says of sites, downloads, and all that it did not learn or score."""

import csv
import json
import shutil

import numpy as np
import pytest

from fcil_fleet.cli.main import main
from fcil_fleet.simulation import references
from fcil_fleet.testing.tiny import tiny_extractor
from support import write_classes
from vector_data import write_npz


@pytest.fixture
def simulate(tmp_path, monkeypatch, capsys):
    """Gives results.json, and the text of the terminal and of the page."""
    monkeypatch.setenv("FCIL_CACHE", str(tmp_path / "cache"))

    def run(*words):
        main(["simulate", "--out", *map(str, (tmp_path, *words))])
        page = (tmp_path / "report.html").read_text("utf-8").replace("&#39;", "'")
        return json.loads((tmp_path / "results.json").read_text()), [capsys.readouterr().out, page]

    return run


def read_csv(file):
    with file.open(encoding="utf-8-sig") as text:
        return list(csv.DictReader(text))


def write_sites(data, sites, tested):
    for seed, (site, classes) in enumerate(sites.items(), 2):
        write_classes(data / "train" / site, classes, seed=seed)
    write_classes(data / "test", dict.fromkeys(tested, 3), seed=1)
    return "--data", data, "--split", "folders"


def test_a_masked_fleet_of_two_sites_says_why_it_learned_nothing(simulate, tmp_path, tiny_file):
    classes = dict.fromkeys(["cat", "dog", "owl"], 10)
    data = write_sites(tmp_path / "data", {"farm": classes, "wood": classes}, classes)
    results, texts = simulate(*data, "--extractor", tiny_file, "--privacy", "masked")
    assert (results["final_accuracy"], list(results["not_learned"])) == (0, list(classes))
    for text in texts:
        assert "Not learned: 'cat', 'dog', 'owl', since a masked sum needs" in text
        assert "at least 3 devices" in text
        assert "weakest" not in text


def test_every_named_site_is_scored_by_name(simulate, tmp_path, monkeypatch):
    monkeypatch.setattr(references, "_ALONE_VALUES", 1)
    sites = np.where(np.arange(240) < 40, "=hub", np.tile(["east", "west", "west", "<b>"], 60))
    results, texts = simulate("--data", write_npz(tmp_path / "d.npz", train_device=sites))
    alone = results["references"]["alone"]
    finals = {name: site["final_accuracy"] for name, site in alone["sites"].items()}
    assert finals == pytest.approx({"<b>": 25, "=hub": 100, "east": 25, "west": 50}, abs=3)
    assert alone["final_accuracy"] == pytest.approx(sum(finals.values()) / 4)
    rows = [(row["site"], row["train_images"]) for row in read_csv(tmp_path / "sites.csv")]
    assert rows == [("<b>", "50"), ("'=hub", "40"), ("east", "50"), ("west", "100")]
    assert all("east" in text and "Gain with fclpf-warm" in text for text in texts)
    assert "<b>" not in texts[1]


def test_thin_and_untested_classes_and_loose_files(simulate, tmp_path, tiny_file):
    farm = {"ant": 10, "cat": 10, "dog": 10, "owl": 3, "yak": 10}
    folder = tmp_path / "data"
    data = write_sites(folder, {"farm": farm, "wood": {"owl": 3}}, ["cat", "dog", "owl"])
    image = next((folder / "test" / "cat").iterdir())
    for place in "train", "train/farm", "test":
        shutil.copy(image, folder / place / "loose.png")
    results, texts = simulate(*data, "--extractor", tiny_file, "--scenario", "1,2,1")
    assert [task["accuracy"] for task in results["tasks"]] == [None, 100, pytest.approx(200 / 3)]
    assert results["average_accuracy"] == pytest.approx(250 / 3)
    assert results["references"]["central"]["average_accuracy"] == 100
    assert [row["class"] for row in read_csv(tmp_path / "classes.csv")] == ["cat", "dog"]
    assert read_csv(tmp_path / "tasks.csv")[0]["accuracy"] == ""
    for text in texts:
        assert "Not learned: 'owl', since no device has the 5 distinct views" in text
        assert "On the other classes, the final accuracy is 100.00" in text
        assert "Not scored: 'ant'" in text
        assert "Not used: 'yak'" in text
        assert text.count("such as loose.png") == 3


def test_a_scenario_with_no_test_image_is_refused(simulate, tmp_path):
    file = write_npz(tmp_path / "d.npz", test_y=np.full(80, 3))
    with pytest.raises(SystemExit, match="No class of the scenario 2 has a test image"):
        simulate("--data", file, "--scenario", "2")
    assert simulate("--data", file, "--scenario", "2", "--validation")[0]["final_accuracy"] > 90


def test_an_array_that_is_not_used_is_named(simulate, tmp_path):
    file = write_npz(tmp_path / "d.npz", test_device=np.zeros(80, int))
    assert all("'test_device' is not used" in text for text in simulate("--data", file)[1])


def test_each_extractors_download_has_bytes_and_a_time(simulate, tmp_path, tiny_file):
    classes = dict.fromkeys(["cat", "dog", "owl"], 10)
    data = write_sites(tmp_path / "data", {"farm": classes}, classes)
    new = tmp_path / "new.onnx"
    new.write_bytes(tiny_extractor(256, seed=1))
    options = "--extractor", tiny_file, "--upgrade-to", new, "--link", "rate=8,latency=2"
    results, texts = simulate(*data, *options)
    for name, file in ("extractor", tiny_file), ("upgrade", new):
        count = results[f"{name}_download_bytes"]
        assert count == pytest.approx(file.stat().st_size, rel=0.05)
        assert results[f"{name}_download_seconds"] == pytest.approx(count / 1000 + 2)
        assert float(read_csv(tmp_path / "summary.csv")[0][f"{name}_download_bytes"]) == count
    assert all(text.count(", in a modelled ") == 2 for text in texts)
