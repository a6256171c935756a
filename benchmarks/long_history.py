"""What ten new images of a class cost the aggregator, after a short history and after a long one.

    python benchmarks/long_history.py [IMAGES ...]

The fleet has ten classes of 1,408 features. Fifty devices have taught the first one so many images.
"""

import contextlib
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from fcil_aggregator.admin.operator import Operator
from fcil_aggregator.store import ledger
from fcil_aggregator.store.classes import Room
from fcil_aggregator.store.entries import Sender
from fcil_aggregator.store.intake import Quotas
from fcil_fleet.testing.child_process import AggregatorProcess
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_proto.arrays import Array
from fcil_proto.extractor import read_info
from fcil_proto.head import transform
from fcil_proto.messages import Contribute, Groups

FEATURES, VIEWS, DEVICES = 1408, 5, 50
rng = np.random.default_rng(0)
centres = rng.gamma(2, size=(10, FEATURES))


def contribute(operator, device, label, images):
    count = images // VIEWS
    means = 0.9 * transform(centres[label] * rng.gamma(8, size=(count, FEATURES)), "sqrt-l2")
    ids = tuple(rng.bytes(8) for _ in range(count))
    groups = Groups(str(label), ids, (VIEWS,) * count, Array.of(means, 8))
    space = read_info(tiny_extractor(FEATURES)).space
    with operator.database.write() as db:
        entry = Contribute(secrets.token_bytes(16), space, (groups,))
        ledger.contribute(db, Sender(str(device), str(device)), entry, Quotas(Room(99), 2**40))


def head_cpu(server, operator):
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    operator.close_task()
    operator.await_head(600)
    return sum(process.cpu_times()[:2]) - before


def peak_mib(server):
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def measure(images, folder):
    (folder / "extractor.onnx").write_bytes(tiny_extractor(FEATURES))
    with (
        AggregatorProcess(
            folder / "state", extractor=folder / "extractor.onnx", manual_tasks=True
        ) as server,
        contextlib.closing(Operator(server.state)) as operator,
    ):
        for label in range(1, 10):
            contribute(operator, label, label, 500)
        for number in range(images // 200):
            contribute(operator, number % DEVICES, 0, 200)
        first, later = head_cpu(server, operator), []
        for _ in range(7):
            contribute(operator, 0, 0, 10)
            later.append(head_cpu(server, operator))
        peak, started = peak_mib(server), time.monotonic()
        server.kill()
        server.start()
        restart = time.monotonic() - started
        contribute(operator, 0, 0, 10)
        print(
            f"| {images:,} | all at once {first:.1f} s | ten more {statistics.median(later):.2f} s "
            f"| peak {peak:.0f} MiB | restart {restart:.1f} s "
            f"| ten more after it {head_cpu(server, operator):.2f} s |",
            flush=True,
        )


if __name__ == "__main__":
    for images in map(int, sys.argv[1:] or (10_000, 1_000_000)):
        with tempfile.TemporaryDirectory() as name:
            measure(images, Path(name))
