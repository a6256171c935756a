"""What several test files need."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fcil_aggregator.store import classes, groups
from fcil_aggregator.store.schema import ledger, task_ends
from fcil_datasets.splits import Dataset, Split
from fcil_fleet.testing.tiny import tiny_images

SCRIPTS = Path(sys.executable).parent
DOCS = Path(__file__).parents[1] / "docs"


def command(name, *arguments, check=True, **options):
    """Run an installed command in a process of its own."""
    done = subprocess.run(
        [SCRIPTS / name, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )
    assert done.returncode == 0 or not check, done.stderr
    return done


def guide_blocks(guide, language):
    """All of a guide's code in one language, joined."""
    found = re.findall(rf"^```{language}\n(.*?)^```", (DOCS / guide).read_text(), re.M | re.S)
    assert found
    return "\n".join(found)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def free_port():
    """Choose a port for a server that cannot pick its own.

    It is below the ports that the system hands out, so no connection takes it before the server
    starts. Each of pytest's workers has its own range.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    while True:
        port = 12_000 + 1_000 * (worker % 20) + secrets.randbelow(1_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def write_classes(root, counts, seed=0):
    """A folder of PNG files for each class in `counts`."""
    rng = np.random.default_rng(seed)
    for label, count in counts.items():
        (root / label).mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(tiny_images(label, count, rng)):
            Image.fromarray(image).save(root / label / f"{seed}-{index}.png")
    return root


def noisy_dataset(classes=12, train=60, test=20, noise=150):
    """Made-up images, with enough noise that a head makes mistakes."""
    rng = np.random.default_rng(0)

    def split(count):
        labels = [f"class {n:02}" for n in range(classes) for _ in range(count)]
        images = [
            tiny_images(label, 1, rng)[0] + rng.normal(0, noise, (16, 16, 3)) for label in labels
        ]
        return Split([image.clip(0, 255).astype(np.uint8) for image in images], labels)

    return Dataset("noisy", split(train), split(test))


def samples(fleet):
    return {name: about["samples"] for name, about in fleet.status().classes.items()}


def let_days_pass(operator, days):
    """Every closed task becomes this much older."""
    with operator.database.write() as db:
        db.execute(task_ends.update().values(time=task_ends.c.time - days * 86400))


def ledger_groups(operator):
    """Every stored group, by class name."""
    with operator.database.snapshot() as db:
        return {
            about.name: list(groups.matching(db, ledger.c.class_id == class_id))
            for class_id, about in classes.rows(db).items()
        }


@contextlib.contextmanager
def browser_page():
    """A page in Chromium, and the addresses that it asks for. A script error fails the test."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which(os.environ.get("FCIL_TEST_CHROMIUM", "chromium"))
    if chromium is None:
        pytest.skip("put chromium on PATH, or set FCIL_TEST_CHROMIUM")
    requests, errors = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        yield page, requests
    assert not errors
