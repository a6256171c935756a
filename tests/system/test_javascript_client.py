"""examples/javascript against real fleets. It needs node, and `npm ci` in that folder."""

import base64
import contextlib
import json
import os
import re
import shutil
import subprocess
import time
import zlib
from pathlib import Path

import msgpack
import numpy as np
import pytest

from fcil_fleet import Fleet
from fcil_fleet.testing.in_process import InProcessAggregator
from fcil_fleet.testing.tiny import tiny_extractor
from support import command, eventually, ledger_groups, samples

EXAMPLE = Path(__file__).parents[2] / "examples" / "javascript"
DIM = 64

pytestmark = pytest.mark.skipif(
    not (shutil.which("node") and (EXAMPLE / "node_modules").is_dir()),
    reason="install node, and run `npm ci` in examples/javascript",
)


class Client:
    """The example's command line, with a state folder of its own."""

    def __init__(self, folder, join):
        folder.mkdir(exist_ok=True)
        self.state, self.vectors, self.join = folder / "state", folder / "vectors.json", join

    def start(self, *arguments, **options):
        return subprocess.Popen(
            ["node", EXAMPLE / "cli.js", *arguments, "--state", self.state],
            env=os.environ | {"FCIL_JOIN": self.join},
            text=True,
            **options,
        )

    def run(self, *arguments):
        """Returns its results, or raises ClientError with what it said."""
        with self.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            try:
                output, errors = process.communicate(timeout=90)
            finally:
                process.kill()
        if process.returncode != 0:
            raise ClientError(errors)
        return [json.loads(line) for line in output.splitlines()]

    def sync(self):
        return self.run("sync")[0]

    def learn(self, label, rows):
        self.vectors.write_text(json.dumps(rows, default=np.ndarray.tolist))
        learned, synced = self.run("learn", label, self.vectors)
        return learned | synced

    def predict(self, rows):
        self.vectors.write_text(json.dumps(rows.tolist()))
        return self.run("predict", self.vectors)


class ClientError(Exception):
    pass


def vectors(label, count, seed=0, dim=DIM):
    """Points around a centre that depends on the label alone."""
    centre = np.random.default_rng(list(label.encode())).normal(size=dim)
    noise = np.random.default_rng([seed, *label.encode()]).normal(size=(count, dim))
    return (centre + noise).astype(np.float32)


def teach(fleet, *labels, count=20, seed=0, dim=DIM):
    with fleet.task():
        for label in labels:
            fleet[0].learn_features(vectors(label, count, seed, dim), label)


def assert_same_predictions(client, fleet, dim=DIM):
    """Device 1 teaches nothing, so it predicts with the fleet's head as it is."""
    fleet.sync()
    labels = fleet[1].classes
    members = np.concatenate([vectors(label, 3, seed=99, dim=dim) for label in labels[:8]])
    # Between two classes, the probabilities are far from 0 and 1, and so show small errors.
    between = (members + np.roll(members, 3, axis=0)) / 2
    rows = np.concatenate([members, between, np.zeros((1, dim), np.float32)])
    expected = fleet[1].predict_features(rows, top=len(labels))
    assert any(0.05 < prediction.score < 0.95 for prediction in expected)
    for ranking, prediction in zip(client.predict(rows), expected, strict=True):
        assert ranking[0]["label"] == prediction.label
        probabilities = {entry["label"]: entry["probability"] for entry in ranking}
        assert probabilities == pytest.approx(dict(prediction.top), abs=1e-4)


@pytest.fixture
def fleet():
    with Fleet(2) as fleet:
        yield fleet


@pytest.fixture
def client(fleet, tmp_path):
    # The aggregator's port changes at a restart, and that of a device's relay does not.
    return Client(tmp_path, fleet.operator.invite(fleet.wires[0].address, uses=1))


@pytest.mark.parametrize(
    ("method", "transform"),
    [("fclpf-warm", "sqrt-l2"), ("fclpf-warm", "none"), ("prototypes", None)],
)
def test_it_teaches_the_fleet_and_predicts_as_the_sdk_does(tmp_path, method, transform):
    with Fleet(2, method=method, settings={"transform": transform}) as fleet:
        client = Client(tmp_path, fleet.operator.invite(uses=1))
        teach(fleet, "cat", "dog")
        result = client.learn("café", vectors("café", 23))
        assert sorted(result["classes"]) == ["café", "cat", "dog"]
        assert samples(fleet)["café"] == result["learned"] == 23

        assert_same_predictions(client, fleet)
        for device in fleet.devices:
            predictions = device.predict_features(vectors("café", 10, seed=1))
            assert {prediction.label for prediction in predictions} == {"café"}


def test_in_a_fleet_of_plain_vectors(tmp_path):
    with Fleet(2, features=DIM) as fleet:
        client = Client(tmp_path, fleet.operator.invite())
        teach(fleet, "cat", "dog")
        assert sorted(client.learn("owl", vectors("owl", 20))["classes"]) == ["cat", "dog", "owl"]
        assert_same_predictions(client, fleet)


def test_a_method_that_needs_rounds_waits_for_an_sdk_device(tmp_path):
    with Fleet(2, method="fclpf", settings={"task_deadline": 5}) as fleet:
        client = Client(tmp_path, fleet.operator.invite())
        assert client.learn("owl", vectors("owl", 20))["heldBack"] == "untrained"
        teach(fleet, "cat", "dog")
        assert sorted(client.sync()["classes"]) == ["cat", "dog", "owl"]
        assert_same_predictions(client, fleet)


def test_it_notices_a_silent_link_and_keeps_an_idle_one(tmp_path):
    with Fleet(1, settings={"heartbeat": 2}) as fleet:
        client = Client(tmp_path, fleet.operator.invite(fleet.wires[0].address))
        log = tmp_path / "log"
        with log.open("w") as output, client.start("follow", stdout=output, stderr=output) as node:
            try:
                eventually(log.read_text)
                time.sleep(8)  # Four heartbeats.
                assert "Trying again" not in log.read_text()
                fleet.cut(0, silently=True)
                eventually(lambda: "gone silent" in log.read_text())
            finally:
                node.kill()


def test_it_follows_differences_and_the_operators_edits(fleet, client):
    teach(fleet, *"abcdefgh", count=60)
    assert not client.sync()["difference"]
    differences = 0
    for seed, label in enumerate("aibj", start=1):
        teach(fleet, label, count=10, seed=seed)
        differences += client.sync()["difference"]
        assert_same_predictions(client, fleet)
    assert differences >= 2

    fleet.operator.remove_class("b")
    fleet.operator.rename_class("c", "sea")
    fleet.sync()
    for _ in "changed", "unchanged":
        assert sorted(client.sync()["classes"]) == [*"adefghij", "sea"]
        assert_same_predictions(client, fleet)


def test_it_reads_a_head_that_comes_in_parts(tmp_path):
    dim = 2047  # Odd, so that rows of four-bit codes do not end at a byte.
    (tmp_path / "wide.onnx").write_bytes(tiny_extractor(dim))
    with Fleet(2, extractor=tmp_path / "wide.onnx", method="prototypes") as fleet:
        teach(fleet, *(f"class {n}" for n in range(150)), count=5, dim=dim)
        assert fleet.add_device().traffic.total.down > 256 * 1024
        client = Client(tmp_path, fleet.operator.invite())
        assert len(client.learn("wide", vectors("wide", 15, dim=dim))["classes"]) == 151
        assert_same_predictions(client, fleet, dim)


def test_a_stopped_client_starts_again_though_its_process_id_is_reused(client):
    with client.start("follow", stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    for file in client.state.glob(f"*{process.pid}*"):
        file.rename(file.with_name(file.name.replace(str(process.pid), str(os.getpid()))))
    client.join = f"FCIL_JOIN=`{client.join}`"
    assert client.sync()["classes"] == []


def test_follow_gets_heads_unasked_and_across_a_restart(fleet, client, tmp_path):
    log = tmp_path / "log"
    with log.open("w") as output, client.start("follow", stdout=output) as process:
        try:
            eventually(log.read_text)
            teach(fleet, "cat", "dog")
            eventually(lambda: "dog" in log.read_text())
            with pytest.raises(ClientError, match="is in use"):
                client.sync()
            fleet.restart_aggregator()
            teach(fleet, "owl")
            eventually(lambda: "owl" in log.read_text(), seconds=90)
            assert_same_predictions(client, fleet)
        finally:
            process.kill()
    assert len(client.sync()["classes"]) == 3


def test_no_vector_is_in_two_groups_and_no_group_is_small(fleet, client):
    rows = vectors("cat", 22)
    assert client.learn("cat", rows[:13])["learned"] == 13
    with pytest.raises(ClientError, match="not 4"):
        client.learn("dog", rows[:17])
    with pytest.raises(ClientError, match="not 1"):
        client.learn("dog", [rows[20]] * 5)
    result = client.learn("cat", rows)
    assert (result["learned"], result["duplicates"]) == (9, 13)
    assert sorted(group.views for group in ledger_groups(fleet.operator)["cat"]) == [6, 7, 9]


def test_what_is_learned_offline_is_sent_later_with_no_join_code(fleet, client):
    client.sync()
    client.join = ""
    fleet.stop_aggregator()
    with pytest.raises(ClientError, match="Cannot connect"):
        client.learn("cat", vectors("cat", 10))
    fleet.restart_aggregator()
    assert client.sync()["classes"] == ["cat"]
    assert samples(fleet) == {"cat": 10}
    assert all(file.stat().st_mode & 0o077 == 0 for file in client.state.iterdir())


def test_it_sends_again_what_a_restored_aggregator_lacks(tmp_path):
    with Fleet(0) as fleet:
        client = Client(tmp_path, fleet.operator.invite())
        client.learn("cat", vectors("cat", 10))
        command("aggregator", "backup", "--state", fleet.state, "-o", tmp_path / "backup")
        client.learn("dog", vectors("dog", 10))
        fleet.stop_aggregator()
        command("aggregator", "restore", tmp_path / "backup", "--state", tmp_path / "restored")
        port = read_code(client.join)[0].rpartition(":")[2]
        settings = {"listen": f"127.0.0.1:{port}"}
        with contextlib.closing(InProcessAggregator(tmp_path / "restored", settings)) as restored:
            assert list(restored.status().classes) == ["cat"]
            assert client.sync()["classes"] == ["cat", "dog"]
            assert restored.status().classes == {"cat": {"samples": 10}, "dog": {"samples": 10}}


def test_a_copy_of_its_folder_becomes_another_device(fleet, client, tmp_path):
    client.sync()
    copy = Client(tmp_path / "copy", "")
    shutil.copytree(client.state, copy.state)
    client.learn("cat", vectors("cat", 5))
    assert copy.learn("dog", vectors("dog", 5))["classes"] == ["cat", "dog"]
    assert client.sync()["classes"] == ["cat", "dog"]


def test_it_says_when_the_fleet_has_no_room(tmp_path):
    with Fleet(0, settings={"max_classes": 1}) as fleet:
        client = Client(tmp_path, fleet.operator.invite())
        client.learn("cat", vectors("cat", 5))
        result = client.learn("dog", vectors("dog", 5))
        assert result["notShared"] == [{"label": "dog", "reason": "no room"}]
        fleet.operator.remove_class("cat")
        fleet.sync()
        result = client.sync()
        assert (result["classes"], result["notShared"]) == (["dog"], [])


def test_it_still_gets_heads_when_its_quota_is_used_up(tmp_path):
    with Fleet(0, settings={"device_bytes": 2000}) as fleet:
        client = Client(tmp_path, fleet.operator.invite())
        for number in range(20):
            result = client.learn(f"class {number}", vectors(f"class {number}", 40))
            if result["notShared"]:
                break
        assert "(limit)" in result["refusal"]
        assert len(result["classes"]) == number


def test_the_readme_example_runs(fleet, tmp_path):
    code = re.search(r"```js\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.S)[1]
    script = "\n".join(
        [
            f"const vectors = {vectors('cat', 5).tolist()}, vector = vectors[0];",
            code.replace("./device.js", (EXAMPLE / "device.js").as_uri()),
            "console.log(label, probability);",
        ]
    )
    said = subprocess.check_output(
        ["node", "--input-type=module", "--eval", script],
        env=os.environ | {"FCIL_JOIN": fleet.operator.invite()},
        cwd=tmp_path,
        text=True,
        timeout=90,
    )
    assert said == "cat 1\n"


def read_code(code):
    return msgpack.unpackb(base64.urlsafe_b64decode(code.removeprefix("fcil1-") + "==")[:-4])


def write_code(fields):
    body = msgpack.packb(fields)
    text = base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4, "big")).decode()
    return "fcil1-" + text.rstrip("=")


def test_it_joins_only_the_aggregator_that_the_code_pins(fleet, client):
    good = client.join
    url, secret, authority, hostname, method, *_ = read_code(good)
    for code, message in [
        ("", "needs a join code"),
        (good[:-3], "cut short"),
        (write_code([url, secret, authority, hostname, method, True]), "cannot mask"),
        (write_code([url.replace("wss:", "ws:"), secret, authority, hostname]), "TLS only"),
        (write_code([url, secret, bytes(32), hostname]), "not the certificate authority"),
        (write_code([url, secret, b"", hostname]), "certificate"),
        (write_code([url, secret, authority, "another.invalid"]), "altnames"),
        (write_code([url, bytes(len(secret)), authority, hostname]), "unauthorised"),
    ]:
        client.join = code
        with pytest.raises(ClientError, match=message):
            client.sync()
    client.join = good
    assert client.sync()["classes"] == []


def test_bad_input_is_named_and_changes_nothing(fleet, client):
    rows = vectors("cat", 5)
    for label, bad, message in [
        ("cat", rows[:, :10], "has 10 numbers, and needs 64"),
        ("cat", [*rows, [None] * DIM], "Vector 5 has a value that is not a number"),
        ("cat", [1, 2], "list of vectors"),
        (" ", rows, "class name"),
    ]:
        with pytest.raises(ClientError, match=message):
            client.learn(label, bad)
    with pytest.raises(ClientError, match="no head yet"):
        client.predict(rows)
    assert client.learn("cat", rows)["learned"] == 5


@pytest.mark.parametrize("bits", [4, 8, 32])
def test_arrays_survive_a_round_trip(bits):
    rows = np.vstack([vectors("cat", 2, dim=7), np.full((1, 7), 0.5)])
    script = f"""
        import {{ decodeArray, encodeArray }} from "{(EXAMPLE / "arrays.js").as_uri()}";
        console.log(JSON.stringify(decodeArray(encodeArray({rows.tolist()}, {bits}))));
    """
    said = subprocess.check_output(["node", "--input-type=module", "--eval", script], timeout=60)
    half_step = np.ptp(rows, axis=1, keepdims=True) / (2**bits - 1) / 2
    assert (np.abs(json.loads(said) - rows) <= half_step + 1e-6).all()


def test_the_aggregator_accepts_means_that_would_compress_too_well(fleet, client):
    rows = np.zeros((40, DIM))
    rows[:, 0] = np.arange(1, 41)
    client.learn("sparse", rows)
    assert samples(fleet) == {"sparse": 40}
