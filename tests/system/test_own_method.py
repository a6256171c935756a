"""The package of docs/guides/own-method.md is really installed, and runs wherever a method can."""

import json
import logging
import os
import subprocess
import sys

import pytest

from fcil_edge import Device
from fcil_fleet import Fleet
from fcil_fleet.cli.main import main
from fcil_fleet.testing.child_process import AggregatorProcess
from fcil_learning.methods import method_named
from fcil_proto.errors import InputError, MethodError
from support import SCRIPTS, command, guide_blocks, ledger_groups
from vector_data import blobs, write_npz

GUIDE = "guides/own-method.md"
HEADER = "from fcil_learning.methods import *\n"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, target = (tmp_path_factory.mktemp(name) for name in ("source", "installed"))
    files = {"pyproject.toml": "toml", "nearest_mean.py": "python"}
    lines = 0
    for name, language in files.items():
        (source / name).write_text(text := guide_blocks(GUIDE, language))
        lines += text.count("\n")
    assert lines < 60
    options = ["--quiet", "--no-index", "--no-build-isolation", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return target


@pytest.fixture
def for_commands(installed, monkeypatch):
    """The package is there for child processes, but not for this one."""
    monkeypatch.setenv("PYTHONPATH", str(installed), prepend=os.pathsep)


@pytest.fixture
def register(tmp_path, monkeypatch):
    def register(name, code, module="own_method"):
        (tmp_path / f"{module}.py").write_text(HEADER + code)
        about = tmp_path / f"{module}-1.dist-info"
        about.mkdir()
        (about / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        (about / "entry_points.txt").write_text(f"[fcil.methods]\n{name} = {module}:Own\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield register
    sys.modules.pop("own_method", None)


def test_in_a_fleet(installed, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    with Fleet(2, method="nearest-mean") as fleet:
        fleet.teach(0, "cat", "dog")
        assert fleet[0].traffic.by_kind["update"].up > 0
        assert fleet.status().method == "nearest-mean"
        assert fleet[1].predict(fleet.image("dog")).label == "dog"


@pytest.mark.usefixtures("for_commands")
def test_in_simulate_and_cost(tmp_path, monkeypatch):
    write_npz(tmp_path / "data.npz")
    monkeypatch.setenv("PATH", str(SCRIPTS), prepend=os.pathsep)
    said = subprocess.check_output(["bash", "-ec", guide_blocks(GUIDE, "sh")], cwd=tmp_path)
    results = json.loads((tmp_path / "results" / "results.json").read_text())
    assert (results["method"], results["tasks"][0]["rounds"]) == ("nearest-mean", 1)
    assert results["final_accuracy"] > 90
    assert b"nearest-mean" in said.partition(b"A device's cost")[2]


@pytest.mark.usefixtures("for_commands")
def test_served_to_a_device_that_lacks_it(tmp_path, caplog):
    rows, labels = blobs(20)
    with AggregatorProcess(tmp_path / "f", method="nearest-mean", features=8, space="s") as server:
        code = command("aggregator", "invite", "--state", server.state).stdout
        with Device(tmp_path / "device", code, space="s") as device:
            device.learn_features(rows, labels.astype(str))
            assert device.sync().classes == 4
            assert "train" not in device.traffic.by_kind
    (warning,) = (r.getMessage() for r in caplog.records if r.levelno == logging.WARNING)
    assert "sits rounds out. 'nearest-mean' is not a method" in warning


def test_help_reads_no_entry_point_and_loads_no_numpy():
    script = (
        "import sys, fcil_aggregator.cli, fcil_fleet.cli.main\n"
        "assert not {'numpy', 'importlib.metadata'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_built_in_name_cannot_be_taken(register):
    register("prototypes", "raise SystemExit")
    assert type(method_named("prototypes")).__module__ == "fcil_learning.methods.prototypes"


def test_a_name_is_never_imported_and_is_registered_once(register):
    register("own", "")
    with pytest.raises(InputError, match="fedprox, own; or install"):
        method_named("own_method:Own")
    assert "own_method" not in sys.modules
    register("own", "", module="rival")
    with pytest.raises(MethodError, match="both own_method:Own and rival:Own"):
        method_named("own")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        ("def (", "SyntaxError"),
        ("Own = 3", "not a subclass"),
        ("class Own(Method): pass", "abstract"),
        ("class Own(Method): bits = 5; build = print", "`bits` must be"),
    ],
)
def test_one_that_cannot_be_loaded(register, code, cause):
    register("own", code)
    with pytest.raises(MethodError, match=rf"'own' \(own_method:Own\) cannot be loaded.*{cause}"):
        Fleet(0, method="own")


@pytest.mark.logs_errors
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("yield 1 / 0", r"ZeroDivisionError.*own_method.py, line 3"),
        ("return None", "must be a generator"),
        ("yield job.head([[1]], [1])", "a head needs weights"),
        ("yield 3", "must yield only Rounds"),
    ],
)
def test_one_that_fails_ends_the_wait_and_loses_nothing(register, body, cause):
    register("own", f"class Own(Method):\n    def build(self, job): {body}")
    with Fleet(1, method="own") as fleet:
        with pytest.raises(MethodError, match=f"own_method.Own failed.*{cause}"):
            fleet.teach(0, "cat")
        assert len(ledger_groups(fleet.operator)["cat"]) == 2


def test_one_that_fails_only_with_rounds_is_named_by_the_cost_estimate(register):
    code = """
class Own(Method):
    has_rounds = True
    def build(self, job):
        if job.has_rounds:
            yield 1 / 0
        means = job.statistics.means
        return Outcome(job.head(means, means[:, 0]))
"""
    register("own", code)
    with pytest.raises(SystemExit, match=r"own_method.Own failed.*ZeroDivisionError"):
        main(["cost", "--method", "own", "--classes", "10", "--features", "8"])
