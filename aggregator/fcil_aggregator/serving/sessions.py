"""All the devices that are linked to this process."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Collection

from fcil_aggregator.coordination.rounds import OnAnswer, Question
from fcil_aggregator.serving.fairness import DownloadTurns, RateLimiter
from fcil_aggregator.serving.link import ServerLink
from fcil_aggregator.serving.listener import Accepted
from fcil_aggregator.serving.open_round import OpenRound
from fcil_aggregator.serving.protocol import RoundRequest
from fcil_aggregator.serving.requests import Requests
from fcil_aggregator.serving.session import DeviceSession, Services
from fcil_aggregator.settings import Settings
from fcil_aggregator.store import presence
from fcil_aggregator.store.async_store import AsyncStore
from fcil_aggregator.store.live import LiveSnapshot
from fcil_aggregator.store.snapshot import FleetSnapshot
from fcil_aggregator.tasks import BackgroundTasks, log

_AT_ONCE = 200
"""The links that are dealt with in one step, which bounds the step's memory and delay."""


class Sessions:
    def __init__(
        self,
        settings: Settings,
        store: AsyncStore,
        live: LiveSnapshot,
        tasks: BackgroundTasks,
        requests: Requests,
    ) -> None:
        self._store, self._tasks, self._requests = store, tasks, requests
        self._heartbeat = settings.heartbeat
        self._limiter = RateLimiter(settings.request_rate)
        downloads = DownloadTurns(settings.max_transfers)
        self._services = Services(
            requests, store, live, tasks, self._limiter, downloads, self._admit
        )
        self._by_device: dict[str, DeviceSession] = {}
        self._tokens = itertools.count(1)
        live.on_change = self._follow

    def __len__(self) -> int:
        return len(self._by_device)

    def begin(self, link: ServerLink) -> DeviceSession:
        """Return a session for a new link, whose socket the listener has accepted."""
        return DeviceSession(link, self._services)

    def end(self, session: DeviceSession) -> None:
        session.end_rounds()
        if device := session.sender.device:
            if self._by_device.get(device) is session:
                del self._by_device[device]
            last = session.token, session.take_activity()
            self._tasks.spawn(self._store.write(presence.sign_off, device, *last))

    def _admit(self, session: DeviceSession) -> None:
        device, accepted = session.sender.device, session.link.socket
        assert isinstance(accepted, Accepted)
        accepted.mark_admitted()
        if earlier := self._by_device.get(device):
            earlier.link.abort()
        self._by_device[device] = session
        log.debug("Device %s is online.", device[:8])
        if device in self._services.live.current.revoked:
            session.link.abort()

    async def ask(self, question: Question, devices: Collection[str], on_answer: OnAnswer) -> None:
        """Ask devices that are linked to this process, as `AskDevices` describes."""
        linked = {}
        for device in devices:
            session = self._by_device.get(device)
            if session and session.can_be_asked:
                linked[device] = session
            else:
                on_answer(device, {})
        request = RoundRequest(next(self._tokens), question.request, question.head, question.shapes)
        await OpenRound(request, question.deadline, on_answer).run(linked)

    async def keep_alive(self) -> None:
        """Send heartbeats, drop silent links, and record what each link has moved."""
        async for sessions in self._in_steps():
            activities = []
            for session in sessions:
                session.link.beat(self._heartbeat)
                if session.has_activity:
                    activities.append((session.sender.device, session.take_activity()))
            if activities:
                self._tasks.spawn(self._store.write(presence.record_activity, activities))
        self._limiter.forget_rested(time.monotonic())

    def drop_all(self) -> None:
        """Cut every link. The devices will connect again, and find out what the store lacks."""
        for session in list(self._by_device.values()):
            session.link.abort()

    def _follow(self, old: FleetSnapshot, new: FleetSnapshot) -> None:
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
        async for sessions in self._in_steps():
            for session in sessions:
                session.announce()

    async def _in_steps(self) -> AsyncIterator[list[DeviceSession]]:
        everyone = list(self._by_device.values())
        for start in range(0, len(everyone), _AT_ONCE):
            if start:
                await asyncio.sleep(0)  # Let other work through.
            step = everyone[start : start + _AT_ONCE]
            yield [one for one in step if self._by_device.get(one.sender.device) is one]
