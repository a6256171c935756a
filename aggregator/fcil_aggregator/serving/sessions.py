"""All the devices that are linked to this process."""

import asyncio
import time

from fcil_aggregator.coordination.rounds import Question
from fcil_aggregator.serving.fairness import DownloadTurns, RateLimiter
from fcil_aggregator.serving.listener import Accepted
from fcil_aggregator.serving.requests import Requests
from fcil_aggregator.serving.session import Session
from fcil_aggregator.settings import Settings
from fcil_aggregator.store import presence
from fcil_aggregator.store.async_store import AsyncStore
from fcil_aggregator.store.live import LiveSnapshot
from fcil_aggregator.store.snapshot import Snapshot
from fcil_aggregator.tasks import BackgroundTasks, log
from fcil_learning.methods.base import Arrays
from fcil_proto.sockets.link import Link

_ANNOUNCED_AT_ONCE = 200


class Sessions:
    def __init__(
        self,
        settings: Settings,
        store: AsyncStore,
        live: LiveSnapshot,
        tasks: BackgroundTasks,
        requests: Requests,
    ) -> None:
        self._store, self._live, self._tasks, self._requests = store, live, tasks, requests
        self._heartbeat = settings.heartbeat
        self._limiter = RateLimiter(settings.request_rate)
        self._downloads = DownloadTurns(settings.max_transfers)
        self._by_device: dict[str, Session] = {}
        live.on_change = self._follow

    def __len__(self) -> int:
        return len(self._by_device)

    async def serve(self, link: Link, accepted: Accepted) -> None:
        """Greet the device on a new link, and serve it until the link ends."""

        def admitted(session: Session) -> None:
            device = session.sender.device
            accepted.mark_admitted()
            if earlier := self._by_device.get(device):
                earlier.link.abort()
            self._by_device[device] = session
            log.debug("Device %s is online.", device[:8])
            if device in self._live.current.revoked:
                link.abort()

        session = Session(
            link, self._requests, self._live, self._tasks, self._limiter, self._downloads
        )
        try:
            await session.serve(admitted)
        finally:
            if device := session.sender.device:
                if self._by_device.get(device) is session:
                    del self._by_device[device]
                last = session.token, session.take_activity()
                self._tasks.spawn(self._store.write(presence.sign_off, device, *last))

    async def ask(self, device: str, question: Question) -> Arrays:
        session = self._by_device.get(device)
        return await session.ask(question) if session else {}

    async def keep_alive(self) -> None:
        """Send heartbeats, drop silent links, and record what each link has moved."""
        activities = []
        for device, session in self._by_device.items():
            session.link.beat(self._heartbeat)
            if (activity := session.take_activity()).bytes.total:
                activities.append((device, activity))
        self._limiter.forget_rested(time.monotonic())
        if activities:
            self._tasks.spawn(self._store.write(presence.record_activity, activities))

    def drop_all(self) -> None:
        """The devices will connect again, and find out what the store lacks."""
        for session in list(self._by_device.values()):
            session.link.abort()

    def _follow(self, old: Snapshot, new: Snapshot) -> None:
        if new.row.revision < old.row.revision:
            log.warning("The store has gone back in time. Devices will send what it lacks.")
            self.drop_all()
        if new.revoked is not old.revoked:
            self._requests.recent_heads.clear()  # After `forget`, none is kept.
            for device in new.revoked & self._by_device.keys():
                self._by_device[device].link.abort()
        if (new.plan, new.notice) != (old.plan, old.notice):
            self._tasks.spawn(self._announce())

    async def _announce(self) -> None:
        for count, session in enumerate(list(self._by_device.values()), 1):
            session.announce()
            if count % _ANNOUNCED_AT_ONCE == 0:  # Let other work through.
                await asyncio.sleep(0.001)
