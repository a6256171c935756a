"""`fcil-edge` and the export of a device's own head, as a person at a shell uses them."""

import json
import shlex

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from device_support import burst, images
from fcil_edge import Device
from fcil_edge.cli.main import main
from fcil_export.cli import main as export
from support import samples, write_classes
from video_support import scene, story, write_video

pytestmark = pytest.mark.fcil_fleet(1)


@pytest.fixture
def edge(fcil_fleet, tmp_path, monkeypatch, capsys):
    """Runs a command on the folder `state`, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FCIL_JOIN", fcil_fleet.operator.invite())

    def run(command):
        main([*shlex.split(command), "--state", "state"])
        return "".join(capsys.readouterr())

    return run


def test_a_mistake_is_corrected_and_a_class_is_taken_back(edge, fcil_fleet, tmp_path):
    write_classes(tmp_path / "photos", {"cat": 10, "dog": 5, "owl": 3})
    assert "3 are held here until their class has 5 new views" in edge("learn photos")
    assert "Corrected 5 images." in edge("correct photos/dog --label wolf")
    assert "4 others were in the same groups" in edge("unlearn photos/cat/0-0.png")
    assert samples(fcil_fleet) == {"cat": 5, "wolf": 5}
    result = json.loads(edge("unlearn --class wolf --offline --json"))
    assert (result["changed"], result["shared"], result["local"]) == (5, 5, 4)
    edge("sync")
    assert samples(fcil_fleet) == {"cat": 5}
    progress = json.loads(edge("progress --json"))
    assert {name: about["needed"] for name, about in progress.items()} == {"cat": 0, "owl": 2}
    assert ["owl", "3", "3", "0", "2", "blended"] in map(str.split, edge("progress").splitlines())


def test_a_clip_is_learned_and_a_region_is_watched(edge, monkeypatch):
    for label in "cat", "dog":
        write_video(f"{label}.mp4", [scene(label, seed) for seed in range(20)])
        assert "Learned 20 images" in edge(f"learn {label}.mp4 --label {label} --offline")
    with pytest.raises(SystemExit, match="needs --label"):
        edge("learn cat.mp4")
    frames = [np.hstack([scene("dog"), right]) for right in story(("cat", 1), ("dog", 1))]
    write_video("belt.mp4", frames)
    events = list(map(json.loads, edge("watch belt.mp4 --json --region 0.5 0 1 1").splitlines()))
    assert [(e["label"], e["unknown"], e["time"]) for e in events] == [
        ("cat", False, 0.8),
        ("dog", False, 1.8),
    ]
    monkeypatch.setenv("FCIL_SOURCE", "belt.mp4")
    assert edge("watch --region 0 0 0.5 1 --steady 0.4").startswith("0.4 s: dog ")
    Image.fromarray(frames[0]).save("frame.png")
    assert "frame.png: cat" in edge("predict frame.png --region 0.5 0 1 1")


def test_additions_and_sharing_need_no_images(edge, fcil_fleet, tmp_path):
    assert "'mgu' is open." in edge("set-sharing mgu open")
    write_classes(tmp_path / "first", {"mgu": 2})
    write_classes(tmp_path / "second", {"can": 5})
    assert "This is addition 1." in edge("learn first")
    edge("learn second")
    assert "Relabelled 2 images." in edge("rename-class mgu mug")
    edge("relabel 2 tin")
    assert samples(fcil_fleet) == {"mug": 2, "tin": 5}
    assert [item["label"] for item in json.loads(edge("additions --json"))] == ["tin", "mug"]
    assert "keeps the 2 that it has" in edge("set-sharing mug private")
    assert "Unlearned 2 images." in edge("undo 1")
    assert samples(fcil_fleet) == {"tin": 5}
    assert "tin" in edge("additions")


def test_bursts_subjects_and_private_images_stay_here(edge, fcil_fleet, tmp_path):
    (tmp_path / "burst" / "door").mkdir(parents=True)
    for number, frame in enumerate(burst(images("door", 1)[0], 8)):
        Image.fromarray(frame).save(tmp_path / "burst" / "door" / f"{number}.png")
    assert "7 are so like another" in edge("learn burst")
    edge(f"learn {write_classes(tmp_path / 'mugs', {'mug': 8}).name} --subject item-17")
    assert "8 stay on this device" in edge(
        f"learn {write_classes(tmp_path / 'own', {'me': 8}).name} --private"
    )
    assert samples(fcil_fleet) == {}
    assert "own/me/0-0.png: me" in edge("predict own/me/0-0.png")
    assert ": me" not in edge("predict own --classes door mug")


def test_what_the_operator_did_is_told(edge, fcil_fleet, tmp_path):
    write_classes(tmp_path / "photos", {"cat": 5, "dog": 5})
    edge("learn photos")
    fcil_fleet.operator.drop(class_name="dog")
    fcil_fleet.sync()
    for command in "sync", "progress":
        assert "dog: 5 images are dropped by the operator" in edge(command)


def test_commands_that_only_read_run_beside_the_app(edge, tmp_path):
    write_classes(tmp_path / "photos", {"cat": 5, "dog": 5})
    edge("learn photos")
    with Device("state"):
        assert json.loads(edge("evaluate photos --json"))["accuracy"] == 100
        assert "cat" in edge("progress")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("unlearn", "either images"),
        ("unlearn . --class cat", "either images"),
        ("unlearn --class cat", "holds no device"),
        ("progress", "holds no device"),
        ("correct nowhere --label cat", "does not exist"),
        ("sync --timeout nan", "number of seconds"),
    ],
)
def test_a_wrong_command_ends_in_one_line(edge, command, cause):
    with pytest.raises(SystemExit, match=cause):
        edge(command)


def test_the_own_head_is_exported_only_when_asked_for_and_with_a_warning(edge, tmp_path, capsys):
    edge(f"learn {write_classes(tmp_path / 'photos', {'cat': 10, 'dog': 10}).name}")
    edge(f"learn {write_classes(tmp_path / 'own', {'me': 3}).name} --private")
    given = images("me", 2) + images("cat", 2) + images("stranger", 2)
    for options, classes in ([], ["cat", "dog"]), (["--own"], ["cat", "dog", "me"]):
        export(["--classifier", "state", "-o", "classifier.onnx", *options])
        assert ("private data" in capsys.readouterr().out) == bool(options)
        session = onnxruntime.InferenceSession("classifier.onnx")
        assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == classes
    probabilities, unknown = session.run(None, {"images": given})
    with Device("state") as device:
        expected = list(device.predict_all(given))
    assert probabilities.max(axis=1) == pytest.approx([best.score for best in expected], abs=1e-4)
    assert unknown.tolist() == [best.unknown for best in expected]
    assert unknown.sum() == unknown[4:].sum() > 0
