"""Fleets of plain vectors, on real sockets."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fcil_datasets.splits import Dataset, Split
from fcil_edge import AsyncDevice, Device, Predictor
from fcil_fleet import Fleet
from fcil_fleet.simulation.experiment import Experiment
from fcil_fleet.simulation.run import simulate
from fcil_learning.evaluation.scenario import Scenario
from fcil_learning.heads.scaling import Scaling
from fcil_proto.errors import ExtractorError, InputError
from support import command, guide_blocks, samples
from vector_data import blobs, unscaled


def lesson(seed, count=30, classes=range(4), features=8):
    rows, labels = blobs(count, features, seed=seed)
    wanted = np.isin(labels, classes)
    return unscaled(rows[wanted]), labels[wanted].astype(str)


def accuracy(device, features=8):
    rows, labels = lesson(99, 100, features=features)
    return np.mean([p.label for p in device.predict_features(rows)] == labels)


def teach_all(fleet, seed=0, **options):
    with fleet.task():
        for number, device in enumerate(fleet.devices):
            device.learn_features(*lesson(seed + number, **options))


@pytest.fixture
def fleet():
    with Fleet(4, features=8, space="mine") as fleet:
        yield fleet


def test_the_guide_runs_with_no_onnxruntime(tmp_path, monkeypatch):
    script = guide_blocks("guides/vectors.md", "python")
    script += "\nimport sys\nassert not {'onnxruntime', 'openvino', 'onnx'} & sys.modules.keys()"
    with Fleet(0, features=4, space="my-embedding") as fleet:
        monkeypatch.setenv("FCIL_JOIN", fleet.operator.invite())
        said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, timeout=120)
        assert (said.strip(), samples(fleet)) == (b"worn", {"idle": 30, "worn": 30})


def test_digits_are_within_three_points_of_central_logistic_regression():
    rows, labels = load_digits(return_X_y=True)
    train, test = Split(list(rows.astype("f4")), list(map(str, labels))).hold_out(4)
    data, scenario = Dataset("digits", train, test), Scenario.parse("6+2x2")
    run = simulate(Experiment(dataset=data, scenario=scenario, extractor=None, devices=4))
    peer = make_pipeline(StandardScaler(), LogisticRegression()).fit(train.images, train.labels)
    assert run.final_accuracy > 100 * peer.score(test.images, test.labels) - 3


@pytest.mark.parametrize("method", ["fclpf-warm", "prototypes", "fclpf"])
def test_four_unscaled_columns_are_learned_as_well_as_centrally(method):
    peer = make_pipeline(StandardScaler(), LogisticRegression()).fit(*lesson(0, 90, features=4))
    with Fleet(3, features=4, method=method, settings={"rounds": 20}) as fleet:
        teach_all(fleet, classes=[0, 1], features=4)
        fleet.restart_aggregator()
        teach_all(fleet, classes=[2, 3], features=4)
        assert accuracy(fleet.add_device(), 4) > peer.score(*lesson(99, 100, features=4)) - 0.04
        assert fleet.status().disputes == []


def test_a_device_learns_offline_and_joins_later(tmp_path, fleet):
    with Device(tmp_path, space="mine") as device:
        for seed in range(6):
            device.learn_features(*lesson(seed, 3))
            assert accuracy(device) > 0.8
    with Device(tmp_path, fleet.operator.invite()) as device, Predictor(tmp_path) as predictor:
        device.sync()
        assert samples(fleet) == dict.fromkeys("0123", 18)
        assert accuracy(predictor) == accuracy(device) > 0.95


def test_only_equal_rows_or_one_subject_merge(tmp_path):
    with Device(tmp_path, space="mine") as device:
        near = 1000 + np.eye(8, dtype=int)
        first = asyncio.run(AsyncDevice(device).learn_features(np.vstack([near, near[:2]]), "a"))
        assert (first.learned, first.duplicates, first.similar) == (8, 2, 0)
        assert device.learn_features(2 * near, "a", subject="one").similar == 7
        assert device.progress()["a"].views == 9


def test_a_small_column_is_enough_for_novelty_and_for_a_dispute(fleet):
    def rows(seed, shift):
        return unscaled(np.random.default_rng(seed).normal(size=(40, 8)) + shift * np.eye(8)[0])

    with fleet.task():
        for number, device in enumerate(fleet.devices):
            device.learn_features(rows(number, 0), "low")
            device.learn_features(rows(10 + number, 0 if number == 3 else 8), "high")
    assert [(d.class_name, d.looks_like) for d in fleet.status().disputes] == [("high", "low")]
    known, odd = (
        np.mean([p.unknown for p in fleet[0].predict_features(rows(99, shift))])
        for shift in (0, -30)
    )
    assert known < 0.15
    assert odd > 0.9


@pytest.mark.parametrize("label", ["0", "its own"])
def test_one_device_with_wild_values_does_not_spoil_the_head(fleet, label):
    teach_all(fleet)
    with fleet.task():
        fleet[3].learn_features(np.random.default_rng(0).uniform(-1e6, 1e6, (30, 8)), label)
    assert accuracy(fleet[0]) > 0.95


def readings(rng, level, count, features):
    return rng.normal(level, 5, (count, features))


def recalls(device, rng, levels, features):
    answers = {k: device.predict_features(readings(rng, v, 200, features)) for k, v in levels}
    return [np.mean([p.label == name for p in own]) for name, own in answers.items()]


@pytest.mark.parametrize("method", ["fclpf-warm", "prototypes"])
@pytest.mark.parametrize("level", [3000, 300_000])
def test_a_far_class_does_not_blur_two_near_ones(method, level):
    rng, levels = np.random.default_rng(0), [("idle", level), ("worn", level + 30), ("off", 0)]
    with Fleet(2, features=4, method=method) as fleet:
        for taught in levels[:2], levels[2:]:
            with fleet.task():
                for name, value in taught:
                    fleet[0].learn_features(readings(rng, value, 60, 4), name)
        assert recalls(fleet[1], rng, levels, 4) == [1, 1, 1]


@pytest.mark.parametrize("count", [15, 120])
@pytest.mark.parametrize("in_turn", [False, True])
def test_a_shift_that_every_device_sees_is_taken_in(count, in_turn):
    rng, levels = np.random.default_rng(0), {"low": 100, "middle": 130, "high": 160}

    def teach(devices, shift, count):
        with fleet.task():
            for device in devices:
                for name, level in levels.items():
                    device.learn_features(readings(rng, level + shift, count, 4), name)

    with Fleet(3, features=4) as fleet:
        teach(fleet.devices, 0, 30)
        for devices in [[device] for device in fleet.devices] if in_turn else [fleet.devices]:
            teach(devices, 30, count)
        assert fleet.status().disputes == []
        head = fleet[0].head
        raw = Scaling.of(head).scale * head.prototypes + Scaling.of(head).centre
        moved = raw.mean(axis=1) - [levels[name] for name in head.names]
        assert moved == pytest.approx(30 * count / (30 + count), abs=2)


@pytest.mark.parametrize("label", "0123")
def test_a_sole_devices_wild_values_are_set_aside(label):
    with Fleet(1, features=8) as fleet:
        teach_all(fleet)
        with fleet.task():
            fleet[0].learn_features(np.random.default_rng(0).uniform(-1e6, 1e6, (30, 8)), label)
        assert [(d.reason, d.looks_like) for d in fleet.status().disputes] == [("harmful", None)]
        assert accuracy(fleet.add_device()) > 0.95


def test_two_steady_classes_among_varied_ones_keep_their_difference():
    """Their groups' means would all be rounded alike, in steps that suit the others."""
    rng = np.random.default_rng(0)
    centres = rng.gamma(4, size=(5, 256))

    def steady(name, count):
        shift = 0.02 * (name == "worn") * (np.arange(256) < 2)
        return centres[4] * (1 + shift + rng.normal(0, 0.02 / 12, (count, 256)))

    with Fleet(3, features=256, settings={"transform": "sqrt-l2"}) as fleet:
        with fleet.task():
            for number, centre in enumerate(centres[:4]):
                fleet[0].learn_features(centre * rng.gamma(2, size=(120, 256)), str(number))
        with fleet.task():
            for name in "idle", "worn":
                fleet[1].learn_features(steady(name, 120), name)
        for name in "idle", "worn":
            assert {p.label for p in fleet[2].predict_features(steady(name, 200))} == {name}


def test_classes_far_beyond_the_first_change_the_scaling(fleet):
    teach_all(fleet, classes=[0])
    first = fleet[0].head.model.scaling
    far = {f"far {n}": unscaled(blobs(10, classes=1, seed=n)[0] + 300 * n) for n in (1, 2)}
    with fleet.task():
        for name, rows in far.items():
            fleet[1].learn_features(rows, name)
    second = fleet[0].head.model.scaling
    assert [fleet[0].predict_features(rows[0])[0].label for rows in far.values()] == list(far)
    teach_all(fleet, seed=10, classes=[0])
    assert first != second == fleet[0].head.model.scaling


@pytest.mark.parametrize("space", ["other", None])
def test_another_space_is_refused_and_can_be_put_right(tmp_path, fleet, space):
    with Device(tmp_path, fleet.operator.invite(), space=space) as device:
        for call in lambda: device.learn_features(*lesson(0)), device.sync:
            with pytest.raises(ExtractorError, match=r"fleet is for plain vectors .* 'mine'"):
                call()
    assert samples(fleet) == {}
    with Device(tmp_path, space="mine") as device:
        with pytest.raises(InputError, match=r"shape \(N, 8\)"):
            device.learn_features(np.ones(7), "a")
        device.learn_features(*lesson(0))
        assert device.sync().classes == 4
    with pytest.raises(InputError, match="Two embeddings cannot mix"):
        Device(tmp_path, space="other")


def test_vectors_of_another_length_are_kept_but_not_shared(tmp_path, fleet):
    with Device(tmp_path, space="mine") as device:
        device.learn_features(*lesson(0, features=4))
    with Device(tmp_path, fleet.operator.invite()) as device:
        with pytest.raises(ExtractorError, match="of 4 values, but its fleet's have 8"):
            device.sync()
        assert (len(device.classes), samples(fleet)) == (4, {})


def test_images_and_vectors_do_not_mix(tmp_path, fleet, fcil_fleet, tiny_file):
    teach_all(fleet)
    image = fcil_fleet.image("cat")
    for call in (
        lambda: fleet[0].learn(image, "cat"),
        lambda: fleet[0].predict(image),
        lambda: fleet[0].unlearn(image),
        lambda: fleet.upgrade(tiny_file),
    ):
        with pytest.raises(ExtractorError, match="plain vectors"):
            call()
    with (
        Device(tmp_path, fcil_fleet.operator.invite(), space="mine") as device,
        pytest.raises(ExtractorError, match="its fleet is for images"),
    ):
        device.sync()


@pytest.mark.parametrize(
    ("is_new", "options", "cause"),
    [
        (True, ["--features", "8"], "needs both"),
        (True, ["--features", "8", "--space", "two words"], "no blank"),
        (True, ["--features", "9999", "--space", "mine"], "features"),
        (True, ["--features", "8", "--space", "mine", "--extractor", "x"], "Give --extractor"),
        (False, ["--features", "9"], "8 features of the space 'mine', and cannot change"),
        (False, ["--space", "other"], "cannot change"),
    ],
)
def test_serve_refuses(tmp_path, is_new, options, cause):
    with Fleet(0, features=8, space="mine") as fleet:
        fleet.stop_aggregator()
        state = tmp_path / "new" if is_new else fleet.state
        words = ["serve", "--state", state, "--listen", "127.0.0.1:0", *options]
        done = command("aggregator", *words, check=False)
    assert done.returncode == 1
    assert cause in done.stderr
