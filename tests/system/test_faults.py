"""Nothing lost and nothing counted twice, whatever is killed or cut. `--faults 1000` for more."""

import asyncio
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlsplit

import numpy as np
import psutil
import psycopg
import pytest
from PIL import Image
from websockets.exceptions import WebSocketException

from fcil_aggregator.admin import backup, privacy
from fcil_aggregator.admin.operator import Operator
from fcil_aggregator.helper.store import HelperStore
from fcil_aggregator.store.groups import unpack_means
from fcil_edge import Device
from fcil_fleet import Fleet
from fcil_fleet.testing.child_process import AggregatorProcess, HelperProcess
from fcil_fleet.testing.loop_thread import LoopThread
from fcil_fleet.testing.proxy import FaultyProxy
from fcil_fleet.testing.tiny import tiny_images
from fcil_proto.joincode import host_and_port
from fcil_proto.messages import Ready
from raw_device import RawDevice
from support import eventually, ledger_groups

# As `fcil-edge learn` in a loop, on a folder that grows. It starts over whenever it is killed.
APP = """
import sys, time
from pathlib import Path
from fcil_edge import Device

with Device(sys.argv[1], sys.argv[2], helper=sys.argv[4], pace=0) as device:
    print("up", flush=True)
    seen = set()
    while True:
        for batch in sorted(set(Path(sys.argv[3]).glob("batch-*")) - seen):
            files = sorted(batch.glob("*/*.png"))
            device.learn(files, [file.parent.name for file in files])
            seen.add(batch)
        time.sleep(0.01)
"""
# Loaded by every child process: their wall clocks are off by the seconds in this file's name.
CLOCK = """
import os, time
real, folder = time.time, os.path.join(os.path.dirname(__file__), "offset")
time.time = lambda: real() + float(os.listdir(folder)[0])
"""
RECONNECTING = """
import gc, json, sys, time
import psutil
from fcil_edge.inference.heap import release_freed_memory
from fcil_fleet import Fleet

def reconnect(times):
    for _ in range(times):
        fleet[0].sync()
        while fleet[0].online:
            time.sleep(0.001)
    deadline = time.monotonic() + 60
    while fleet.status().online:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    gc.collect()
    release_freed_memory()  # Or free pages that are merely touched again would count.
    return psutil.Process().num_fds(), len(gc.get_objects()), psutil.Process().memory_info().rss

with Fleet(1, background=False) as fleet:
    before, after = reconnect(30), reconnect(int(sys.argv[1]))
    print(json.dumps([before, after, fleet[0].traffic.messages["hello"]]))
"""
DEVICES, CLASSES = 3, 8
EAGER = {"heartbeat": 0.3, "task_quiet": 0.05, "task_spacing": 0.05, "round_deadline": 0.5}
WEIGHTS = {
    "kill_aggregator": 5,
    "kill_device": 10,
    "cut": 10,
    "half_open": 5,
    "lose_answers": 5,
    "full_disk": 3,
    "clock_jump": 3,
    "never_answer": 3,
    "clone": 2,
    "restore_older_store": 2,
    "silent_database": 0.5,
}
HELPER_WEIGHTS = {"kill_helper": 5, "lose_helper_answers": 4, "full_helper_disk": 2}


class TroubledFleet:
    """An aggregator and its devices, each a process. Every name in `weights` is a method."""

    def __init__(self, stack, folder, extractor, url, is_masked):
        self.folder, self.url, self.apps, self.copies = folder, url, {}, []
        self.rng, self.image_rng = np.random.default_rng(0), np.random.default_rng(1)
        alone = (Device(folder / f"judge-{n}", extractor=extractor) for n in range(DEVICES))
        self.judges = list(map(stack.enter_context, alone))
        self.loop = stack.enter_context(closing(LoopThread("proxies")))
        if url:
            parts = urlsplit(url)
            self.to_database = FaultyProxy(self.loop, (parts.hostname, parts.port))
            stack.enter_context(closing(self.to_database))
            url = url.replace(f"{parts.hostname}:{parts.port}", self.to_database.address)
        self.proxied_url = url
        self.weights, self.helper_codes, settings = WEIGHTS, [""] * DEVICES, EAGER
        if is_masked:
            self.weights = HELPER_WEIGHTS | WEIGHTS
            del self.weights["never_answer"]  # There are no rounds.
            settings = EAGER | {"helper": self.start_helper(stack)}
        self.server = stack.enter_context(
            AggregatorProcess(folder / "state", extractor=extractor, database=url, **settings)
        )
        target = host_and_port(self.server.address)
        self.links = [
            stack.enter_context(closing(FaultyProxy(self.loop, target))) for _ in range(DEVICES)
        ]
        with self.operator() as operator:
            self.codes = [operator.invite(link.address, 10**9) for link in self.links]
            self.direct_code = operator.invite(lifetime=10**9)
        backup.back_up(self.server.state, folder / "backup")
        stack.callback(lambda: [self.kill(n) for n in list(self.apps)])
        for n in range(DEVICES):
            self.start(n)

    def start_helper(self, stack):
        self.helper = stack.enter_context(HelperProcess(self.folder / "helper"))
        proxy = FaultyProxy(self.loop, host_and_port(self.helper.address))
        self.to_helper = stack.enter_context(closing(proxy))
        with closing(HelperStore(self.helper.state)) as store:
            self.helper_codes = store.invite(count=DEVICES)
            return store.pair(proxy.address)

    def operator(self):
        return closing(Operator(self.server.state))

    def start(self, n):
        arguments = [self.folder / f"device-{n}", self.codes[n], self.folder / f"images-{n}"]
        self.apps[n] = subprocess.Popen(
            [sys.executable, "-c", APP, *arguments, self.helper_codes[n]], stdout=subprocess.PIPE
        )
        assert self.apps[n].stdout.readline() == b"up\n"

    def kill(self, n):
        assert self.apps[n].poll() is None, "the app died by itself"
        self.apps[n].kill()
        self.apps.pop(n).communicate()

    def write_distinct(self, n, name, labels):
        """No image repeats an earlier view, since such a one would rightly never be shared."""
        folder = self.folder / f"images-{n}" / name
        for label, count in labels.items():
            (folder / label).mkdir(parents=True)
            while count:
                file = folder / label / f"{count}.png"
                Image.fromarray(tiny_images(label, 1, self.image_rng)[0]).save(file)
                result = self.judges[n].learn(file, label)
                if result.similar:
                    self.judges[n].undo(result.addition)
                else:
                    count -= result.learned
        return folder

    def step(self, number, fault):
        """A device gets 20 more images, and `fault` strikes while it shares them."""
        n = int(self.rng.integers(DEVICES))
        labels = {f"class {c}": 10 for c in self.rng.choice(CLASSES, 2, replace=False)}
        new = self.write_distinct(n, "new", labels)
        with getattr(self, fault)(n):
            new.rename(new.with_name(f"batch-{number}"))
            time.sleep(self.rng.uniform(0, 0.15))

    @contextmanager
    def kill_aggregator(self, n):
        yield
        self.server.kill()
        self.server.start()

    @contextmanager
    def kill_device(self, n):
        yield
        self.kill(n)
        self.start(n)

    @contextmanager
    def link_in_state(self, n, state):
        self.links[n].set(state)
        yield
        self.links[n].set("cut")
        self.links[n].set("up")

    def cut(self, n):
        return self.link_in_state(n, "up")

    def half_open(self, n):
        return self.link_in_state(n, "frozen")

    def lose_answers(self, n):
        return self.link_in_state(n, "deaf")

    @contextmanager
    def kill_helper(self, n):
        yield
        self.helper.kill()
        self.helper.start()

    @contextmanager
    def lose_helper_answers(self, n):
        """The aggregator dies when the helper has answered, and before it can store that."""
        with closing(sqlite3.connect(self.helper.state / "helper.db")) as db:

            def answered():
                return db.execute("SELECT count(*) FROM batches").fetchone()

            before, deadline = answered(), time.monotonic() + 0.7
            yield
            while answered() == before and time.monotonic() < deadline:
                time.sleep(0.0005)
        self.to_helper.set("cut")
        self.server.kill()
        self.to_helper.set("up")
        self.server.start()

    def full_helper_disk(self, n):
        return self.full_disk(n, self.helper)

    @contextmanager
    def full_disk(self, n, server=None):
        process = psutil.Process((server or self.server).process.pid)
        usual = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (1, usual[1]))
        yield
        time.sleep(0.2)
        process.rlimit(psutil.RLIMIT_FSIZE, usual)

    @contextmanager
    def clock_jump(self, n):
        right = self.folder / "clock" / "offset" / "0"
        wrong = right.rename(right.with_name(str(self.rng.choice([-300, 300]) * 86400)))
        yield
        time.sleep(0.3)
        wrong.rename(right)

    @contextmanager
    def never_answer(self, n):
        async def offer_and_fall_silent():
            with suppress(OSError, WebSocketException, AttributeError):
                async with RawDevice(self.direct_code).connected() as raw:
                    await raw.ask(Ready(raw.notice.tasks, willing=True))
                    await asyncio.sleep(1)

        with ThreadPoolExecutor(1) as pool:
            silent = pool.submit(asyncio.run, offer_and_fall_silent())
            yield
            silent.result()

    @contextmanager
    def clone(self, n):
        """Both copies hold the new images, and both go on."""
        with self.link_in_state(n, "cut"):
            yield
            self.kill(n)
        copy = self.folder / f"copy-{len(self.copies)}"
        self.copies.append(shutil.copytree(self.folder / f"device-{n}", copy))
        self.start(n)
        with Device(copy) as device:
            device.share(120)

    @contextmanager
    def restore_older_store(self, n):
        """The backup is from the last time that this struck."""
        backup.back_up(self.server.state, self.folder / "next backup")
        yield
        self.server.kill()
        shutil.rmtree(self.server.state)
        if self.url:
            # A lost database takes its connections with it. A frozen one would keep its locks.
            self.to_database.set("cut")
            self.to_database.set("up")
            with psycopg.connect(self.url) as admin:
                admin.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        backup.restore(self.folder / "backup", self.server.state, self.proxied_url)
        (self.folder / "next backup").replace(self.folder / "backup")
        self.server.start()

    @contextmanager
    def silent_database(self, n):
        if self.url:
            yield
            self.to_database.freeze_open_connections()
        else:
            with self.operator() as operator, operator.database.write():
                yield
                time.sleep(0.5)

    def teach_every_class(self, name):
        with self.operator() as operator:
            operator.open_task()
            for n in range(DEVICES):
                labels = {f"class {c}": 10 for c in range(CLASSES)}
                files = sorted(self.write_distinct(n, name, labels).glob("*/*.png"))
                with Device(self.folder / f"device-{n}") as device:
                    device.learn(files, [file.parent.name for file in files])
                    device.share(120)
            operator.close_task()
            operator.await_head(120)

    def has_waiting_pieces(self):
        with self.operator() as operator, operator.database.snapshot() as db:
            return bool(privacy.read(db).waiting)

    def totals(self):
        with self.operator() as operator:
            return totals(operator)


def totals(operator):
    """For each class, its count and its prototype, straight from the ledger."""
    found = {}
    for name, groups in ledger_groups(operator).items():
        counts = np.array([group.images for group in groups])
        found[name] = counts.sum(), counts @ unpack_means([g.mean for g in groups]) / counts.sum()
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's file size")
@pytest.mark.parametrize("mode", ["floor", "masked"])
def test_faults_change_no_count_and_no_prototype(
    tmp_path, tiny_file, database_url, mode, request, monkeypatch
):
    (tmp_path / "clock" / "offset").mkdir(parents=True)
    (tmp_path / "clock" / "offset" / "0").touch()
    (tmp_path / "clock" / "sitecustomize.py").write_text(CLOCK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "clock"), prepend=os.pathsep)
    count = request.config.getoption("faults")
    with ExitStack() as stack:
        fleet = TroubledFleet(stack, tmp_path, tiny_file, database_url, mode == "masked")
        kinds, weights = list(fleet.weights), np.array(list(fleet.weights.values()))
        faults = [*kinds, *fleet.rng.choice(kinds, count, p=weights / weights.sum())]
        for number, fault in enumerate(faults[:count]):
            fleet.step(number, fault)
        for n in range(DEVICES):
            fleet.kill(n)
        for copy in fleet.copies:
            with Device(copy) as device:
                device.sync(120)
        for n in range(DEVICES):
            with Device(tmp_path / f"device-{n}") as device:
                files = sorted(tmp_path.glob(f"images-{n}/*/*/*.png"))
                device.learn(files, [file.parent.name for file in files])
                device.sync(120)
        # Every device brings every class, until no piece is left waiting for a batch.
        fillings = 0
        while not fillings or fleet.has_waiting_pieces():
            assert fillings < 10
            fleet.teach_every_class(f"last-{fillings}")
            fillings += 1
        found, log = fleet.totals(), fleet.server.log.read_text()
        assert log.count("Traceback") == log.count("--- Logging error ---")  # With a full disk.

    with Fleet(DEVICES) as calm:
        with calm.task():
            for n, device in enumerate(calm.devices):
                files = sorted(tmp_path.glob(f"images-{n}/*/*/*.png"))
                device.learn(files, [file.parent.name for file in files])
        expected = totals(calm.operator)
    total = sum(images for images, _ in expected.values())
    assert total == 20 * count + 10 * DEVICES * CLASSES * fillings
    assert {name: found[name][0] for name in found} == {n: expected[n][0] for n in expected}
    for name, (_, prototype) in expected.items():
        # The two fleets round their means differently. This is two steps of an 8-bit mean.
        assert found[name][1] == pytest.approx(prototype, abs=3e-3)


@pytest.mark.fcil_fleet(1, settings={"heartbeat": 0.1})
def test_both_sides_notice_a_half_open_link(fcil_fleet):
    fcil_fleet.cut(0, silently=True)
    eventually(lambda: not fcil_fleet[0].online and fcil_fleet.status().online == 0)
    fcil_fleet[0].learn(fcil_fleet.images("cat"), "cat")
    fcil_fleet.restore(0)
    assert eventually(lambda: fcil_fleet[0].counts.shared) == 10


def test_reconnecting_leaks_no_memory_or_descriptors(request):
    """In a process of its own, since one that other tests have used changes size by itself."""
    times = request.config.getoption("reconnects")
    output = subprocess.check_output([sys.executable, "-c", RECONNECTING, str(times)])
    before, after, greetings = json.loads(output)
    assert greetings >= times
    # A pool may open another connection to the store, but nothing may grow with each link.
    assert after[0] <= before[0] + 20
    assert after[1] < before[1] + 2000  # A leaked link would be dozens of objects.
    assert after[2] < before[2] + 20 * 2**20
