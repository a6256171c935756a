"""A fleet's store and its head maker, with no socket. Devices are only names."""

import asyncio
import contextlib
import secrets
import time

import numpy as np
from msgspec.structs import replace

from fcil_aggregator.admin import status
from fcil_aggregator.admin.creation import create_or_check
from fcil_aggregator.admin.operator import Operator
from fcil_aggregator.coordination.core import BuildResult
from fcil_aggregator.coordination.head_maker import HeadMaker
from fcil_aggregator.coordination.rounds import RoundRunner
from fcil_aggregator.serving import tls
from fcil_aggregator.settings import Settings
from fcil_aggregator.store import access, cluster, fleet, intake, ledger, state_folder
from fcil_aggregator.store.async_store import AsyncStore
from fcil_aggregator.store.classes import Room
from fcil_aggregator.store.live import LiveSnapshot
from fcil_aggregator.store.snapshot import read_snapshot
from fcil_aggregator.tasks import BackgroundTasks
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_proto import messages as m
from raw_device import contribution, made_up_groups


class StoredFleet(contextlib.AbstractContextManager):
    def __init__(self, folder, url=None, dim=64, **settings):
        folder.mkdir(exist_ok=True)
        (folder / "extractor.onnx").write_bytes(tiny_extractor(dim))
        self.state, self.rng = folder / "state", np.random.default_rng(0)
        self.settings = Settings(extractor=str(folder / "extractor.onnx"), **settings)
        self.quotas = intake.Quotas(
            Room(self.settings.max_classes, self.settings.device_classes),
            self.settings.device_bytes,
        )
        with (
            state_folder.exclusive(self.state),
            state_folder.preparing(self.state, url, "serve") as db,
        ):
            create_or_check(db, self.settings, None, tls.new_authority)
            cluster.take_lease(db, "process", None)
        self.operator = Operator(self.state)
        self.database = self.operator.database
        self._senders, self._loop = {}, asyncio.Runner()
        self._store = AsyncStore(state_folder.open_for_serving(self.state))
        self.restart()
        self.space = self._live.current.plan.extractor.space

    def restart(self, **settings):
        """Lose all that a process keeps in memory."""
        self.settings = replace(self.settings, **settings)
        with self.database.snapshot() as db:
            first = read_snapshot(db, self.settings, None)
        self._live = live = LiveSnapshot(self._store, self.settings, first)
        runner = RoundRunner("process", self._store, live, BackgroundTasks(), None, 100)
        self._maker = HeadMaker("process", self.settings, self._store, live, runner)

    def sender(self, device):
        if device not in self._senders:
            with self.database.write() as db:
                invite = access.invite(db, "join", time.time(), 60, 1)
                credential = m.Credential(secrets.token_bytes(32))
                hello = m.Hello(credential, bytes(16), bytes(16), invite, name=device)
                self._senders[device] = access.admit(db, hello, b"", "", time.time()).sender
        return self._senders[device]

    def send(self, device, message):
        perform = {m.Contribute: ledger.contribute, m.Amend: ledger.amend, m.Claim: intake.claim}
        sender = self.sender(device)
        with self.database.write() as db:
            return perform[type(message)](db, sender, message, self.quotas)

    def teach(self, device, name, count=4, guessed=None, **options):
        """`guessed` is the class that the head is said to have taken every view for."""
        groups = made_up_groups(name, count, rng=self.rng, is_scored=bool(guessed), **options)
        self.send(device, contribution(self.space, groups, guessed=(guessed,) if guessed else ()))
        return groups

    def make_head(self):
        """Close the task, and return the head in force."""
        self.operator.close_task()
        assert self._loop.run(self._maker.make()) is BuildResult.DONE
        return self._live.current.head

    def row(self):
        with self.database.snapshot() as db:
            return fleet.read(db)

    def status(self):
        with self.database.snapshot() as db:
            return status.read(db)

    def standing(self, device, since=b""):
        with self.database.snapshot() as db:
            return ledger.standing(db, self.sender(device).family, m.Review(since=since))

    def __exit__(self, *_):
        self._loop.run(self._store.close())
        self._loop.close()
        self.operator.close()
