"""What masked sums and differential privacy cost, and whether the noise does what it says.

    python benchmarks/privacy.py SECTION --data CIFAR_FOLDER --extractors FOLDER

`cpu` needs FCIL_FLOWER, the Python of an environment with flwr.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from unittest import mock

import numpy as np
import psutil
from accuracy import SEEDS, main
from situations import Features

from fcil_aggregator.admin.operator import Operator
from fcil_aggregator.helper import noise
from fcil_aggregator.helper.store import HelperStore
from fcil_aggregator.store import schema
from fcil_edge import Device, Extractor
from fcil_fleet import Fleet
from fcil_fleet.testing.child_process import AggregatorProcess, HelperProcess
from fcil_proto.files import raise_descriptor_limit

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))


def accuracy(lab, out):
    lab.row("masked", SEEDS, method="prototypes", privacy="masked")
    for epsilon in 8, 3, 1:
        lab.row(f"ε = {epsilon}", SEEDS, method="prototypes", epsilon=epsilon)


def thin(lab, out):
    """Five classes with three images on each of twenty devices, beside fifteen with ten on each."""
    for name, options in (
        ("a floor of 5", {}),
        ("a floor of 3", {"floor": 3}),
        ("masked", {"privacy": "masked"}),
    ):
        recalls, others = [], []
        for seed in SEEDS:
            data = Features(lab, seed)
            classes = data.rng.permutation(100)[:20]
            rows = [data.rows[n][: 60 if place < 5 else 200] for place, n in enumerate(classes)]
            with Fleet(20, extractor=data.file, timeout=600, **options) as fleet:
                with fleet.task():
                    for number, device in enumerate(fleet.devices):
                        data.learn(device, np.concatenate([own[number::20] for own in rows]))
                recalls.append(data.accuracy(fleet[0].head, classes[:5]))
                others.append(data.accuracy(fleet[0].head, classes[5:]))
        print(f"| {name} | recall {fmean(recalls):.1f} | the others {fmean(others):.1f} |")


def audit(lab, out):
    from privacy_audit import audit as run

    for epsilon in 1.0, 3.0, 8.0:
        for share in 1, 0.5, 0.1:
            deviation = share * noise.deviation_for(epsilon)
            with (
                mock.patch.object(noise, "deviation_for", return_value=deviation),
                tempfile.TemporaryDirectory() as folder,
            ):
                bounds = run(Path(folder), epsilon, 5000)
            print(f"| ε = {epsilon:g} | noise x {share} | {bounds} |", flush=True)


def cpu(lab, out):
    """100 devices each bring 100 images of ten classes. Ours includes TLS, disks and the head."""
    raise_descriptor_limit()
    data, ours, theirs = Features(lab, 0), [], {7: [], 21: [], 51: []}
    for _ in range(3):
        seconds, numbers = servers_cpu(data, 100)
        ours.append(seconds)
        for shares, found in theirs.items():
            peer = [os.environ["FCIL_FLOWER"], HERE / "flower_secagg.py", 100, numbers, shares]
            found.append(float(subprocess.check_output(list(map(str, peer)))))
    aggregator, helper = 1e3 * np.median(ours, axis=0)
    print(f"| {numbers} numbers | aggregator {aggregator:.1f} ms | helper {helper:.1f} ms |")
    for shares, found in theirs.items():
        print(f"| Flower, {shares} shares | {median(found):.1f} ms |")


def servers_cpu(data, count):
    """Each server's CPU seconds for a device, and the numbers that a device sent."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        helper = stack.enter_context(HelperProcess(folder / "helper"))
        store = stack.enter_context(contextlib.closing(HelperStore(helper.state)))
        settings = {"extractor": data.file, "helper": store.pair(), "manual_tasks": True}
        server = stack.enter_context(AggregatorProcess(folder / "fleet", **settings))
        operator = stack.enter_context(contextlib.closing(Operator(server.state)))
        code, extractor = operator.invite(), Extractor(data.file)
        devices = []
        for number, own in enumerate(store.invite(count=count)):
            options = {"extractor": extractor, "helper": own, "pace": float("inf")}
            devices.append(stack.enter_context(Device(folder / str(number), code, **options)))
            devices[-1].sync()
        processes = [psutil.Process(each.process.pid) for each in (server, helper)]
        before = np.array([sum(each.cpu_times()[:2]) for each in processes])
        for number, device in enumerate(devices):
            # Fifty devices' worth of each class is all there is, so the rest bring ten others.
            classes = data.rows[10 * (number // 50) :][:10]
            data.learn(device, np.concatenate([rows[number % 50 :: 50] for rows in classes]))
        for device in devices:
            device.share(600)
        operator.close_task()
        operator.await_head(600)
        seconds = np.array([sum(each.cpu_times()[:2]) for each in processes]) - before
        with operator.database.snapshot() as db:
            pieces = len(db.execute(schema.pieces.select()).all())
        return seconds / count, pieces * extractor.info.dim // count


def vanishing(lab, out):
    """Twenty devices send a task's pieces. Then none, or half, are cut off."""
    data = Features(lab, 0)
    for gone in 0, 10:
        with Fleet(20, extractor=data.file, privacy="masked", timeout=600) as fleet:
            with fleet.task():
                for number, device in enumerate(fleet.devices):
                    data.learn(device, np.concatenate([own[number::20] for own in data.rows[:10]]))
                    device.share(600)
                for number in range(gone):
                    fleet.cut(number, silently=True)
                started = time.monotonic()
            seconds, views = time.monotonic() - started, sum(fleet.status().views.values())
            score = data.accuracy(fleet[-1].head, range(10))
            print(
                f"| {gone} vanish | {views} views | {score:.1f} | the head after {seconds:.1f} s |"
            )


if __name__ == "__main__":
    main(__doc__, accuracy, thin, audit, cpu, vanishing)
