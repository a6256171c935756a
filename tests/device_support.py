"""What the device's tests share."""

import contextlib
import sqlite3
import tempfile
from pathlib import Path

import numpy as np

from fcil_aggregator.admin import backup
from fcil_fleet.testing.tiny import tiny_images


def images(label, count, seed=0):
    """Never the same as a fleet's own `images`."""
    return tiny_images(label, count, np.random.default_rng([1, seed, *label.encode()]))


def burst(image, count, seed=0):
    """Frames of one still scene: each differs by a little sensor noise."""
    noise = np.random.default_rng(seed).normal(0, 2, (count, *image.shape))
    return list((image + noise).round().clip(0, 255).astype(np.uint8))


def places(device):
    counts = device.counts
    return counts.shared, counts.held, counts.local


def stored(state, query):
    with contextlib.closing(sqlite3.connect(state / "device.db")) as db:
        return db.execute(query).fetchall()


def on_disk(folder):
    return b"".join(file.read_bytes() for file in folder.iterdir() if file.name != "lock")


def of_kind(messages, kind):
    return [message for message in messages if isinstance(message, kind)]


@contextlib.contextmanager
def losing_what_follows(fleet):
    """After the block, the aggregator is restored from a backup that was made before it."""
    folder = Path(tempfile.mkdtemp(dir=fleet.folder))
    file = folder / "backup"
    backup.back_up(fleet.state, file)
    yield
    fleet.stop_aggregator()
    backup.restore(file, folder / "restored")
    copy_database(folder / "restored", fleet.state)
    fleet.restart_aggregator()


def copy_database(source, target):
    """Of one aggregator's folder over another's, even while that is open."""
    with (
        contextlib.closing(sqlite3.connect(source / "aggregator.db")) as old,
        contextlib.closing(sqlite3.connect(target / "aggregator.db", timeout=30)) as new,
    ):
        old.backup(new)
