"""One device's link: it feeds `SessionCore` what happens, and does what that asks."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from websockets.exceptions import ConnectionClosed

from fcil_aggregator.serving.fairness import DownloadTurns, RateLimiter
from fcil_aggregator.serving.link import ServerLink
from fcil_aggregator.serving.protocol import (
    Action,
    Admit,
    Deliver,
    Perform,
    RoundRequest,
    SendAnswer,
    ServerSessionState,
    SessionCore,
)
from fcil_aggregator.serving.requests import Requests
from fcil_aggregator.store.async_store import AsyncStore
from fcil_aggregator.store.entries import Sender
from fcil_aggregator.store.live import LiveSnapshot
from fcil_aggregator.store.presence import Activity
from fcil_aggregator.store.snapshot import FleetSnapshot
from fcil_aggregator.tasks import BackgroundTasks, log
from fcil_learning.methods.base import Arrays
from fcil_proto.commands.display import printable
from fcil_proto.errors import ProtocolError, RefusedError, StateError
from fcil_proto.messages import Ack, Hello, Message, Refusal
from fcil_proto.meter import Bytes

GREETING_SECONDS = 60.0
_LAST_WORDS_SECONDS = 10.0


class Services(NamedTuple):
    """What the sessions of one process share."""

    requests: Requests
    store: AsyncStore
    live: LiveSnapshot
    tasks: BackgroundTasks
    limiter: RateLimiter
    downloads: DownloadTurns
    on_admitted: Callable[["DeviceSession"], None]


class _PendingRound(NamedTuple):
    """A round that awaits the device's update. `sending` is set if its request had to wait."""

    on_update: Callable[[Arrays], None]
    sending: asyncio.Task[None] | None


class DeviceSession:
    """One device's link. `sender` and `token` are set once the device is admitted."""

    def __init__(self, link: ServerLink, services: Services) -> None:
        self.link, self._services = link, services
        self.sender, self.token = Sender("", ""), b""
        self._core = SessionCore(services.requests.recent_heads)
        # A head refers to the one sent before it, so messages leave in the order of deciding.
        self._unsent: list[SendAnswer] = []
        self._sending = asyncio.Lock()
        self._is_announcing = False
        self._rounds: dict[int, _PendingRound] = {}
        self._recorded = Bytes()
        self.is_training = False
        """Whether the device's last message was an update, so that another is likely to follow."""

    @property
    def is_open(self) -> bool:
        return self._core.state is not ServerSessionState.CLOSED

    @property
    def _snapshot(self) -> FleetSnapshot:
        return self._services.live.current

    async def greet(self) -> None:
        """Take the device's `hello`. Raises as `handle_next` does."""
        async with asyncio.timeout(GREETING_SECONDS):
            await self.handle_next()

    def end_rounds(self) -> None:
        """End the device's open rounds. Call this once the link has ended."""
        while self._rounds:
            self._rounds.popitem()[1].on_update({})

    async def handle_next(self) -> None:
        """Take one message. Raises ConnectionClosed or TimeoutError if the device ends the link."""
        self.link.limit = self._core.message_limit
        try:
            message = await self.link.receive()
        except ProtocolError as error:
            await self._carry_out(self._core.failed(error))
            return
        self.is_training = self._core.is_expected_update(message)
        if self._core.state is not ServerSessionState.GREETING and not self.is_training:
            await self._wait_for_share(message)
            if name := self._core.head_needed_for(message):
                await self._services.requests.recall_head(name)
        await self._carry_out(self._core.received(message, self._snapshot))

    def turn(self) -> asyncio.Future[None] | None:
        """Return what the next request should wait for, if the store is behind.

        An update never waits.
        """
        return None if self._rounds else self._services.store.room()

    async def _wait_for_share(self, message: Message) -> None:
        size, connection = self.link.last_message_bytes, self.link.connection
        delay = self._services.limiter.delay(self.sender.device, message, size, time.monotonic())
        if delay > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(connection.wait_closed(), delay)
                raise ConnectionClosed(None, None)

    async def _carry_out(self, actions: list[Action]) -> None:
        sends = []
        for action in actions:
            match action:
                case Deliver(update):
                    self._rounds.pop(update.token).on_update(update.arrays)
                case SendAnswer():
                    self._log_refusal(action.message)
                    sends.append(action)
                case Admit() | Perform():
                    await self._carry_out(await self._use_store(action))
        if sends and self._core.state is ServerSessionState.CLOSED:
            async with asyncio.timeout(_LAST_WORDS_SECONDS):
                await self._send(sends)
        elif sends:
            await self._send(sends)

    async def _use_store(self, action: Admit | Perform) -> list[Action]:
        try:
            if isinstance(action, Admit):
                return await self._admit(action.hello)
            answer = await self._services.requests.perform(self.sender, action.request)
        except (RefusedError, StateError) as error:
            if isinstance(error, StateError):
                log.warning("%s", error)
            return self._core.failed(error)
        if isinstance(answer, Ack):
            self.link.socket.meter.begin_task(max(answer.task, self._snapshot.row.task))
        return self._core.performed(answer, self._snapshot)

    async def _admit(self, hello: Hello) -> list[Action]:
        admission = await self._services.requests.admit(hello)
        self.sender, self.token = admission.sender, hello.next_token
        if admission.is_new_clone:
            self._services.limiter.deny_burst(self.sender.device, time.monotonic())
        self._services.on_admitted(self)
        await self._wait_for_share(hello)
        return self._core.admitted(admission, self._snapshot)

    def _log_refusal(self, message: Message) -> None:
        if isinstance(message, Refusal) and message.code != "basis":
            who = self.sender.device[:8] or self.link.connection.remote_address
            log.warning("Refused %s: %s", who, printable(message.reason))

    async def _send(self, sends: list[SendAnswer]) -> None:
        self._unsent += sends
        async with self._sending:
            while self._unsent:
                message, is_download = self._unsent.pop(0)
                if is_download:
                    async with self._services.downloads.turn():
                        await self.link.send(message)
                else:
                    await self.link.send(message)

    def announce(self) -> None:
        """Tell the device of a new plan or notice, without waiting for it."""
        if not self._is_announcing:
            self._is_announcing = True
            self._services.tasks.spawn(self._announce())

    async def _announce(self) -> None:
        while actions := self._core.changed(self._snapshot):
            with contextlib.suppress(ConnectionClosed):
                await self._carry_out(actions)
        self._is_announcing = False

    @property
    def can_be_asked(self) -> bool:
        return self._core.state in (ServerSessionState.IDLE, ServerSessionState.ANSWERING)

    def begin_round(self, request: RoundRequest, on_update: Callable[[Arrays], None]) -> None:
        """Ask the device for an update.

        `on_update` is called later and once, with no arrays if the device sits out or leaves.
        """
        message, encoded = self._core.begin_round(request)
        self.link.limit = self._core.message_limit
        if self._unsent or self._sending.locked() or not self.link.send_at_once(message, encoded):
            self._unsent.append(SendAnswer(message))
        sending = None
        if self._unsent or not self.link.connection.has_room:
            sending = self._services.tasks.spawn(self._finish_sending())
        self._rounds[request.token] = _PendingRound(on_update, sending)

    async def _finish_sending(self) -> None:
        with contextlib.suppress(ConnectionClosed):
            async with self._sending:
                await self.link.connection.drain()
            await self._send([])

    def give_up_round(self, token: int) -> None:
        """Give up a round whose `on_update` has not been called. Now it never is."""
        self._core.end_round(token)
        sending = self._rounds.pop(token).sending
        if sending and not sending.done():  # Rounds must not pile up unread.
            self.link.abort()

    @property
    def has_activity(self) -> bool:
        return self.link.socket.bytes != self._recorded

    def take_activity(self) -> Activity:
        """Return the link's bytes since this was last called."""
        socket = self.link.socket
        fresh = socket.bytes - self._recorded
        self._recorded += fresh
        return Activity(fresh, time.time() - (time.monotonic() - socket.last_received))
