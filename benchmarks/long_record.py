"""What a device's calls cost after a short history and after a long one, in CPU time.

    python benchmarks/long_record.py [--images]

The record has ten classes of plain vectors or, with --images, of an extractor's features.
"""

import contextlib
import statistics
import sys
import time

import numpy as np

from fcil_fleet import Fleet

LENGTH, CLASSES, REPEATS = 64, 10, 30
rng = np.random.default_rng(0)
centres = rng.gamma(2, size=(CLASSES, LENGTH))


def teach(device, count, classes=CLASSES):
    labels = rng.integers(classes, size=count)
    rows = centres[labels] * rng.gamma(0.5, size=(count, LENGTH))
    device.learn_features(rows.astype(np.float32), [f"class {label}" for label in labels])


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


def compare(names, measure, few, many):
    for name, short, long in zip(names, measure(few), measure(many), strict=True):
        print(
            f"| {name} | {few:,}: {short:.2f} ms | {many:,}: {long:.2f} ms | {long / short:.1f} |"
        )


if __name__ == "__main__":
    compare(["An idle sync", "progress", "learn, of ten rows"], calls, 10_000, 100_000)
    compare(["Sharing a backlog"], backlog, 8_000, 80_000)
