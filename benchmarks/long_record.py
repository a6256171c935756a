"""What a device's calls cost after a short history and after a long one, in CPU time.

    python benchmarks/long_record.py [--images]

The record has ten classes of plain vectors or, with --images, of an extractor's features.
"""

import contextlib
import statistics
import sys
import time
from functools import partial
from unittest import mock

import numpy as np

from fcil_edge import Predictor
from fcil_edge.teaching import sampling
from fcil_fleet import Fleet

LENGTH, CLASSES, REPEATS = 64, 10, 30
rng = np.random.default_rng(0)
centres = rng.gamma(2, size=(CLASSES, LENGTH))


def labelled_rows(count, classes=CLASSES):
    labels = rng.integers(classes, size=count)
    rows = centres[labels] * rng.gamma(0.5, size=(count, LENGTH))
    return rows.astype(np.float32), [f"class {label}" for label in labels]


def teach(device, count, classes=CLASSES):
    device.learn_features(*labelled_rows(count, classes))


def milliseconds(device, call):
    """On the calling thread and on the device's own."""
    started = time.thread_time() + device.cpu_seconds
    call()
    return 1e3 * (time.thread_time() + device.cpu_seconds - started)


@contextlib.contextmanager
def device_with(count):
    """With a backlog of so many rows."""
    options = {} if "--images" in sys.argv else {"features": LENGTH}
    with Fleet(1, background=False, timeout=600, **options) as fleet:
        teach(fleet[0], count)
        yield fleet, fleet[0]


def calls(count):
    with device_with(count) as (fleet, device):
        fleet.sync()
        cases = device.sync, device.progress, lambda: teach(device, 10, 1)
        return [statistics.median(milliseconds(device, c) for _ in range(REPEATS)) for c in cases]


def backlog(count):
    with device_with(count) as (_, device):
        return [milliseconds(device, lambda: device.share(600))]


def answers(fleet):
    """The first after a start; and the owner's and a Predictor's first after each `learn`."""
    row, first, owners, readers = labelled_rows(1)[0], [], [], []
    for _ in range(7):
        device = fleet.restart_device(0, background=False)
        first.append(milliseconds(device, partial(device.predict_features, row)))
    with Predictor(fleet.device_state(0)) as predictor:
        predictor.predict_features(row)
        for _ in range(REPEATS):
            teach(device, 10, 1)
            owners.append(milliseconds(device, partial(device.predict_features, row)))
            readers.append(milliseconds(device, partial(predictor.predict_features, row)))
    return list(map(statistics.median, (first, owners, readers)))


def predictions(count):
    """While the device holds all the rows, and once the fleet's head has them."""
    with device_with(count) as (fleet, _):
        held = answers(fleet)
        fleet.sync()
        return held + answers(fleet)


def accuracy_of_a_sample(count):
    """Of the device's own head, as it is and if it reads the whole record."""
    rows, labels = labelled_rows(50_000)

    def right(least_read):
        with mock.patch.object(sampling, "_LEAST_SCENES", least_read):
            predictions = fleet.restart_device(0, background=False).predict_features(rows, 1)
        return 100 * np.equal([best.label for best in predictions], labels).mean()

    with device_with(count) as (fleet, _):
        for state in "Held", "Shared":
            sample, whole = right(sampling._LEAST_SCENES), right(count)
            print(f"| {state}: right | from a sample: {sample:.2f}% | from all: {whole:.2f}% |")
            fleet.sync()


def compare(names, measure, few, many):
    for name, short, long in zip(names, measure(few), measure(many), strict=True):
        print(
            f"| {name} | {few:,}: {short:.2f} ms | {many:,}: {long:.2f} ms | {long / short:.1f} |"
        )


if __name__ == "__main__":
    compare(["An idle sync", "progress", "learn, of ten rows"], calls, 10_000, 100_000)
    compare(["Sharing a backlog"], backlog, 8_000, 80_000)
    cases = "first answer after a start", "owner's answer after a learn", "a Predictor's"
    names = [f"{state}: {case}" for state in ("Held", "Shared") for case in cases]
    compare(names, predictions, 10_000, 100_000)
    accuracy_of_a_sample(100_000)
