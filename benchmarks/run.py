"""Times every feature through every interface, beside its peers. For Linux.

    python benchmarks/run.py --data CIFAR_FOLDER --extractors FOLDER --flower PYTHON [SECTION ...]

PYTHON is that of an environment with flwr, whose pins would clash with this one's.
"""

import argparse
import contextlib
import io
import json
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from accuracy import Lab
from PIL import Image

from fcil_datasets.splits import Dataset
from fcil_edge.inference.images import prepare
from fcil_edge.inference.runtime import Session
from fcil_fleet import Fleet
from fcil_fleet.capacity.cost import Workload, estimate
from fcil_fleet.simulation.experiment import Experiment
from fcil_fleet.simulation.run import simulate
from fcil_fleet.testing.links import LinkProfile
from fcil_learning.evaluation.scenario import Scenario

HERE, SCRIPTS = Path(__file__).parent, Path(sys.executable).parent


def output(*command):
    return subprocess.check_output(list(map(str, command)), text=True, stderr=subprocess.DEVNULL)


def seconds(work, times=1):
    """The median."""
    taken = []
    for _ in range(times):
        started = time.perf_counter()
        work()
        taken.append(time.perf_counter() - started)
    return statistics.median(taken)


def row(*cells):
    print(
        "|",
        " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def load(*options):
    return json.loads(output(SCRIPTS / "fcil-fleet", "load", "--json", *options))


def rounds(lab, arguments):
    for devices, count in (10, 1000), (100, 150):
        ours, theirs = [], []
        for _ in range(3):
            ours.append(load("--devices", devices, "--rounds", count, "--no-tls"))
            peer = output(arguments.flower, HERE / "flower_peer.py", devices, count)
            theirs.append(list(map(float, peer.split())))
        cpu = statistics.median(run["aggregator_cpu_ms_per_update"] for run in ours)
        peer_cpu, peer_memory = np.median(theirs, axis=0).tolist()
        row(f"{devices} devices: CPU ms a device a round", cpu, "Flower", peer_cpu, peer_cpu / cpu)
        row(f"{devices} devices: MiB", ours[0]["aggregator_peak_rss_mib"], "Flower", peer_memory)


def scale(lab, arguments):
    for devices in 1000, 10_000:
        row(load("--devices", devices, "--restart"))


def sleepers(lab, arguments):
    for devices in 10_000, 100_000:
        row(load("--sync-only", "--devices", devices))


@contextlib.contextmanager
def new_database(server):
    import psycopg

    name = f"fcil_{secrets.token_hex(6)}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(server)._replace(path=f"/{name}").geturl()
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def stores(lab, arguments):
    if not arguments.postgres:
        row("skipped: give --postgres")
        return
    runs = {"SQLite": [], "PostgreSQL": []}
    for _ in range(3):
        runs["SQLite"].append(load("--devices", 1000))
        with new_database(arguments.postgres) as url:
            runs["PostgreSQL"].append(load("--devices", 1000, "--database", url))
    for name, three in runs.items():
        row(name, {key: statistics.median(run[key] for run in three) for key in three[0]})


def growth(lab, arguments):
    for classes, tasks, features in (10, 10, 512), (1000, 1, 512), (100, 1, 8192):
        options = "--classes", classes, "--tasks", tasks, "--features", features
        row(*options, load(*options, "--devices", 30, "--restart"))


def simulation(lab, arguments):
    def run(program):
        options = "--data", arguments.data, "--extractor", lab.extractor("wide128")
        return seconds(lambda: output(program, "simulate", *options))

    programs = [SCRIPTS / "fcil-fleet", *filter(None, [arguments.release])]
    turns = [[run(program) for program in programs] for _ in range(4)]
    # The first turn fills the cache of features.
    for program, median in zip(programs, np.median(turns[1:], axis=0).tolist(), strict=True):
        row(f"CIFAR-100 with {program}, s", median)


def sdk(lab, arguments):
    file, material = lab.extractor("wide128"), lab.material()
    (features,) = material.train.values()
    with Fleet(1, extractor=file) as fleet:
        device, session = fleet[0], Session(file.read_bytes())
        with fleet.task():
            labels = [material.names[n] for n in material.train_labels[::20]]
            device.learn_features(features[::20], labels)
        photo = io.BytesIO()
        Image.open(lab.dataset.test.images[0]).resize((640, 480)).save(photo, "JPEG")
        for name, image in (
            ("32 px PNG", lab.dataset.test.images[0]),
            ("VGA JPEG", photo.getvalue()),
        ):
            calls = (
                (lambda i=image: device.predict(i)),
                (lambda i=image: session.run(prepare(i, 128)[None])),
            )
            ours, bare = np.median([[seconds(call) for call in calls] for _ in range(500)], axis=0)
            row(
                f"predict, {name}, ms",
                float(1e3 * ours),
                "bare",
                float(1e3 * bare),
                float(ours / bare),
            )
    train = lab.dataset.train
    with Fleet(1, extractor=file) as fleet:
        for part in slice(0, None, 2500), slice(1, None, 250), slice(2, None, 25):
            images, labels = (
                train.images[part],
                [f"{n % 4}" for n in range(len(train.images[part]))],
            )
            learning = seconds(lambda i=images, n=labels: fleet[0].learn(i, n))
            row(f"{len(images)} images: learn, s", learning, "sync, s", seconds(fleet[0].sync))


def fixture(lab, arguments):
    def test(devices):
        with Fleet(devices) as fleet:
            fleet.teach(0, "cat", "dog")
            fleet.cut(1)
            fleet.teach(1, "owl")
            fleet.restore(1)
            fleet.sync()

    for devices in 10, 100:
        row(f"a test of {devices} devices, s", seconds(lambda n=devices: test(n), 3))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_a.py").write_text("def test_a(fcil_fleet): assert fcil_fleet.devices")
        Path(folder, "test_b.py").write_text("def test_b(): assert True")
        pytest = [SCRIPTS / "pytest", "-q", "--rootdir", folder, "-c", "/dev/null"]
        for name, words in {
            "an unrelated test": ["test_b.py"],
            "the same with no plugin": ["test_b.py", "-p", "no:fcil"],
            "one test with the fixture": ["test_a.py"],
        }.items():
            whole = [*pytest, Path(folder, words[0]), *words[1:]]
            row(f"pytest, {name}, s", seconds(lambda w=whole: output(*w), 5))


def commands(lab, arguments):
    for name in "aggregator", "fcil-edge", "fcil-export", "fcil-fleet", "fcil-backbone":
        row(f"{name} --help, s", seconds(lambda n=name: output(SCRIPTS / n, "--help"), 5))
    with Fleet(1, extractor=lab.extractor("wide128")) as fleet:
        state, image = fleet.folder / "commands", lab.dataset.test.images[0]
        join = ["--join", fleet.operator.invite()]
        for words in (
            ["fcil-edge", "sync", "--state", state, *join],
            ["fcil-edge", "learn", arguments.data / "test", "--state", state],
            ["fcil-edge", "predict", image, "--state", state],
            ["fcil-edge", "evaluate", arguments.data / "test", "--state", state],
            ["aggregator", "invite", "--state", fleet.state],
            ["aggregator", "status", "--state", fleet.state],
            ["aggregator", "backup", "--state", fleet.state, "-o", fleet.folder / "backup"],
            ["fcil-fleet", "cost"],
        ):
            try_it = lambda w=words: subprocess.run([SCRIPTS / w[0], *w[1:]], capture_output=True)  # noqa: E731
            row(f"{words[0]} {words[1]}, s", seconds(try_it))


def footprint(lab, arguments):
    with Fleet(0, extractor=lab.extractor("wide128")) as fleet:
        state, script = fleet.folder / "device", [sys.executable, HERE / "footprint.py"]
        code, image = fleet.operator.invite(), lab.dataset.test.images[0]
        row(
            "peak MiB, 10,000 images",
            float(output(*script, "learn", state, code, arguments.data / "train")),
        )
        starts = [float(output(*script, "predict", state, image)) for _ in range(5)]
        row("CPU s to the first prediction", statistics.median(starts))
        row("bytes a minute, idle", float(output(*script, "idle", state)))
        target = fleet.folder / "installed"
        output(sys.executable, "-m", "pip", "install", "--target", target, f"{HERE.parent}[cpu]")
        row("MiB installed", sum(file.stat().st_size for file in target.rglob("*")) / 2**20)


def links(lab, arguments):
    """The default method over a link that is really throttled to 20 kbit/s and 2 s."""
    train = lab.dataset.train.limited(100)
    data, link = Dataset("cifar", train, lab.dataset.test), LinkProfile.parse("nb-iot")
    options = {"extractor": lab.extractor("wide128"), "devices": 5, "link": link, "throttle": True}
    result = simulate(Experiment(dataset=data, scenario=Scenario.parse("40+1x10"), **options))
    for number, task in enumerate(result.tasks):
        row(
            f"task {number}, s",
            task.measured_seconds,
            "modelled",
            task.modelled_seconds,
            "rounds",
            task.rounds,
        )
    cost = estimate(
        Workload(classes=50, new_classes=10, images=100, features=1408, devices=5),
        "fclpf-warm",
        link,
        1,
    )
    row(
        "task 1, bytes",
        result.tasks[1].bytes,
        "cost",
        cost.bytes_per_task,
        "cost, s",
        cost.seconds_per_task,
    )


def extraction(lab, arguments):
    subprocess.run([sys.executable, HERE / "extraction.py", "--data", arguments.data], check=True)


if __name__ == "__main__":
    every = [rounds, scale, sleepers, stores, growth, simulation, sdk, fixture, commands]
    every += [footprint, links, extraction]
    by_name = {section.__name__: section for section in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(by_name)} (default: all)")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--extractors", type=Path, required=True)
    parser.add_argument("--flower", type=Path, default=Path(sys.executable))
    parser.add_argument("--release", type=Path, help="another release's fcil-fleet, to compare")
    parser.add_argument("--postgres", metavar="URL", help="a server on which to make databases")
    given = parser.parse_args()
    shared = Lab(given.data, given.extractors)
    for section in given.sections or by_name:
        print(f"## {section}", flush=True)
        by_name[section](shared, given)
