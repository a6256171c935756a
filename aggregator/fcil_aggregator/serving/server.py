"""One aggregator process: its parts, and the tick that keeps them in step with the store."""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import AsyncIterator
from pathlib import Path

from fcil_aggregator.admin.creation import create_or_check
from fcil_aggregator.console.metrics import Vitals
from fcil_aggregator.console.monitor import Monitor
from fcil_aggregator.coordination import network_rounds
from fcil_aggregator.coordination.coordinator import Coordinator
from fcil_aggregator.coordination.head_maker import HeadMaker
from fcil_aggregator.coordination.rounds import RoundRunner
from fcil_aggregator.pooling import setup
from fcil_aggregator.serving import tls
from fcil_aggregator.serving.listener import AdmittingSocket
from fcil_aggregator.serving.membership import Membership
from fcil_aggregator.serving.requests import Requests
from fcil_aggregator.serving.sessions import Sessions
from fcil_aggregator.serving.websocket import accepting
from fcil_aggregator.settings import Settings
from fcil_aggregator.store import cluster, fleet, mail, state_folder
from fcil_aggregator.store.async_store import AsyncStore
from fcil_aggregator.store.live import LiveSnapshot
from fcil_aggregator.store.snapshot import read_snapshot
from fcil_aggregator.tasks import BackgroundTasks, log
from fcil_proto.errors import StateError
from fcil_proto.joincode import address_of, fingerprint, host_and_port, to_url
from fcil_proto.meter import Meter

_TICK_SECONDS = 0.2
_RENEWAL_CHECK_SECONDS = 1.0
_RETIRE_SECONDS = 3.0


@contextlib.asynccontextmanager
async def serving(
    state: Path, settings: Settings, prototypes: Path | None = None, *, max_links: int | None = None
) -> AsyncIterator["Aggregator"]:
    """Serve the fleet in `state` for the length of the block, on a selector event loop."""
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(state_folder.exclusive(state))
        tls.check_settings(settings)
        listener = stack.enter_context(
            AdmittingSocket(settings.listen, Meter(), settings.max_strangers, max_links)
        )
        with state_folder.preparing(state, settings.database, "serve") as db:
            create_or_check(db, settings, prototypes, tls.new_authority)
        store = AsyncStore(state_folder.open_for_serving(state))
        stack.push_async_callback(store.close)
        aggregator = Aggregator(state, settings, store, listener)
        stack.enter_context(aggregator.monitor)
        await stack.enter_async_context(aggregator.running())
        yield aggregator


class Aggregator:
    def __init__(
        self, state: Path, settings: Settings, store: AsyncStore, listener: AdmittingSocket
    ) -> None:
        self._id, self._started = secrets.token_hex(8), time.time()
        self._settings, self._store, self._listener = settings, store, listener
        with store.database.write() as db:
            self._identity = tls.TlsIdentity(settings, state, fleet.secret(db, "authority"))
            key = fleet.secret(db, "vouchers")
            self._masked = setup.read(db)
            if not store.database.shared:  # The folder's lock shows that the others are gone.
                cluster.sweep(db, self._id, float("inf"))
                fleet.update(db, coordinator="")
            self.live = live = LiveSnapshot(store, settings, read_snapshot(db, settings, None))
        listener.meter.begin_task(live.current.row.decided)
        self.wake = asyncio.Event()
        """An event that is set to have the store looked at now, not at the next tick."""
        self._tasks = BackgroundTasks()
        requests = Requests(self._id, settings, store, live, key, self.wake, self._masked)
        self._sessions = Sessions(settings, store, live, self._tasks, requests)
        self._runner = RoundRunner(
            self._id, store, live, self._tasks, self._sessions.ask, settings.round_devices
        )
        self.round_counts = self._runner.counts
        self._membership = Membership(self._id, store)
        self._coordinator: Coordinator | None = None
        self._relayed: dict[int, asyncio.Task[None]] = {}
        self._last_tick = time.monotonic()
        host, port = host_and_port(settings.listen)[0], listener.getsockname()[1]
        self.address = address_of(host, port)
        public = address_of(socket.gethostname() if host in ("0.0.0.0", "::") else host, port)
        scheme = "wss" if settings.tls else "ws"
        self.url = to_url(settings.address) if settings.address else f"{scheme}://{public}"
        self.monitor = Monitor(settings.monitor, state, store.database, self._vitals)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = self._tasks
        try:
            await self._check_in()
            async with accepting(self._listener, self._identity, self._sessions):
                tasks.every(_TICK_SECONDS, self._tick, self.wake)
                tasks.every(min(2.0, self._settings.heartbeat / 4), self._sessions.keep_alive)
                tasks.every(_RENEWAL_CHECK_SECONDS, self._identity.renew_if_due)
                self.wake.set()
                try:
                    yield
                finally:
                    tasks.cancel()
        finally:
            with contextlib.suppress(StateError, TimeoutError):
                async with asyncio.timeout(_RETIRE_SECONDS):
                    await tasks.wait()
                    await self._store.write(cluster.retire, self._id)

    def raise_method_failure(self) -> None:
        """Raise MethodError, once, if the method has failed to build a head."""
        if self._coordinator and (failure := self._coordinator.method_failure):
            self._coordinator.method_failure = None
            raise failure

    def _vitals(self) -> Vitals:
        return Vitals(
            self.live.current,
            seconds_since_tick=time.monotonic() - self._last_tick,
            links=len(self._sessions),
            is_coordinator=self._coordinator is not None,
            round_updates=self.round_counts.updates,
            meter=self._listener.meter,
        )

    async def _tick(self) -> None:
        await self.live.refresh()
        await self._check_in()
        self._last_tick = time.monotonic()
        if self._coordinator:
            await self._coordinator.step()
        await self._take_relayed_requests()

    async def _take_relayed_requests(self) -> None:
        self._relayed = {key: task for key, task in self._relayed.items() if not task.done()}
        addresses = [self._id, mail.COORDINATOR] if self._coordinator else [self._id]
        for request_id, address in (await self._store.read(mail.unanswered, addresses)).items():
            if request_id in self._relayed:
                continue
            if address == mail.COORDINATOR:
                deadline = self._settings.network_deadline
                work = network_rounds.run_round(self._runner, request_id, deadline)
            else:
                work = self._runner.answer_relayed(request_id)
            self._relayed[request_id] = self._tasks.spawn(work)

    async def _check_in(self) -> None:
        identity = self._identity
        report = cluster.Report(
            self.url,
            identity.hostname,
            fingerprint(identity.trusted) if identity.trusted else b"",
            self.monitor.url,
            self._listener.meter.traffic(),
            self.round_counts.current,
            self._started,
        )
        standing = await self._membership.check_in(report, self.live.current.row.lease)
        if standing is None:
            return
        if standing.was_taken_for_dead:
            log.warning("The others took this process for dead. Its devices will reconnect.")
            self._sessions.drop_all()
        if standing.is_coordinator and not self._coordinator:
            settings, store = self._settings, self._store
            maker = HeadMaker(self._id, settings, store, self.live, self._runner, self._masked)
            self._coordinator = Coordinator(
                settings, store, self.live, maker, self._tasks, self.wake
            )
            log.debug("This process coordinates the fleet.")
        elif self._coordinator and not standing.is_coordinator:
            self._coordinator.resign()
            self._coordinator = None
            log.warning("Another process has taken over as coordinator.")
