"""One device's link: it feeds `SessionCore` what happens, and does what that asks."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from websockets.exceptions import ConnectionClosed

from fcil_aggregator.coordination.rounds import Question
from fcil_aggregator.serving.fairness import DownloadTurns, RateLimiter
from fcil_aggregator.serving.protocol import (
    Action,
    Admit,
    Deliver,
    Perform,
    Send,
    SessionCore,
    State,
)
from fcil_aggregator.serving.requests import Requests
from fcil_aggregator.store.async_store import AsyncStore
from fcil_aggregator.store.entries import Sender
from fcil_aggregator.store.live import LiveSnapshot
from fcil_aggregator.store.presence import Activity
from fcil_aggregator.store.snapshot import Snapshot
from fcil_aggregator.tasks import BackgroundTasks, log
from fcil_learning.methods.base import Arrays
from fcil_proto.commands.display import printable
from fcil_proto.errors import ProtocolError, RefusedError, StateError
from fcil_proto.messages import Ack, Hello, Message, Refusal
from fcil_proto.meter import Bytes
from fcil_proto.sockets.link import PROGRESS_BYTES, Link
from fcil_proto.sockets.metered import MeteredSocket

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
    on_admitted: Callable[["Session"], None]


class Session:
    """`sender` and `token` are set once the device is admitted."""

    def __init__(self, link: Link, services: Services) -> None:
        self.link, self._services = link, services
        self.sender, self.token = Sender("", ""), b""
        self._core = SessionCore(services.requests.recent_heads)
        # A head refers to the one sent before it, so messages leave in the order of deciding.
        # The lock is fair, and nothing is awaited between deciding and asking for it.
        self._sending = asyncio.Lock()
        self._is_announcing = False
        self._updates: dict[int, asyncio.Future[Arrays]] = {}
        self._recorded = Bytes()
        self.is_training = False
        """Whether its last message was an update, so that another is likely to follow."""

    @property
    def is_open(self) -> bool:
        return self._core.state is not State.CLOSED

    @property
    def _snapshot(self) -> Snapshot:
        return self._services.live.current

    async def greet(self) -> None:
        """Take the device's `hello`. Raises as `handle_next` does."""
        async with asyncio.timeout(GREETING_SECONDS):
            await self.handle_next()

    def end_rounds(self) -> None:
        """Call this once the link has ended."""
        for future in self._updates.values():
            _settle(future, {})

    async def handle_next(self) -> None:
        """Take one message. Raises ConnectionClosed or TimeoutError if the device ends the link."""
        self.link.limit = self._core.message_limit
        try:
            message = await self.link.receive()
        except ProtocolError as error:
            await self._carry_out(self._core.failed(error))
            return
        self.is_training = self._core.is_expected_update(message)
        if self._core.state is not State.GREETING and not self.is_training:
            await self._wait_for_share(message)
            if name := self._core.head_needed_for(message):
                await self._services.requests.recall_head(name)
        await self._carry_out(self._core.received(message, self._snapshot))

    def turn(self) -> asyncio.Future[None] | None:
        """What the next request should wait for, if the store is behind. An update never waits."""
        return None if self._updates else self._services.store.room()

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
                    _settle(self._updates[update.token], update.arrays)
                case Send():
                    self._log_refusal(action.message)
                    sends.append(action)
                case Admit() | Perform():
                    await self._carry_out(await self._use_store(action))
        if sends and self._core.state is State.CLOSED:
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

    async def _send(self, sends: list[Send]) -> None:
        async with self._sending:
            for message, is_download in sends:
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

    async def ask(self, question: Question) -> Arrays:
        """Run one round on the device. Empty if it sits out, leaves or falls silent."""
        if self._core.state not in (State.IDLE, State.ANSWERING):
            return {}
        token, actions = self._core.begin_round(question.request, question.head, question.shapes)
        self.link.limit = self._core.message_limit
        future: asyncio.Future[Arrays] = asyncio.get_running_loop().create_future()
        self._updates[token] = future
        is_sent = False

        def give_up() -> None:
            _settle(future, {})
            if not is_sent:  # Rounds must not pile up unread.
                self.link.abort()

        watch = _ProgressWatch(self.link.socket, question.deadline, give_up)
        try:
            await self._carry_out(actions)
            is_sent = True
            return await future
        except ConnectionClosed:
            return {}
        finally:
            watch.cancel()
            self._core.end_round(token)
            del self._updates[token]
            give_up()

    @property
    def has_activity(self) -> bool:
        return self.link.socket.bytes != self._recorded

    def take_activity(self) -> Activity:
        """The link's bytes since this was last called."""
        socket = self.link.socket
        fresh = socket.bytes - self._recorded
        self._recorded += fresh
        return Activity(fresh, time.time() - (time.monotonic() - socket.last_received))


class _ProgressWatch:
    """Calls `on_stall` once the device has shown no progress for `seconds`."""

    def __init__(self, socket: MeteredSocket, seconds: float, on_stall: Callable[[], None]) -> None:
        self._socket, self._seconds, self._on_stall = socket, seconds, on_stall
        self._moved = time.monotonic()
        self._look_later()

    def _look_later(self) -> None:
        self._seen = self._socket.bytes.up
        self._timer = asyncio.get_running_loop().call_later(min(1.0, self._seconds), self._look)

    def _look(self) -> None:
        if self._socket.bytes.up - self._seen >= PROGRESS_BYTES:
            self._moved = time.monotonic()
        if time.monotonic() - self._moved < self._seconds:
            self._look_later()
        else:
            self._on_stall()

    def cancel(self) -> None:
        self._timer.cancel()


def _settle(update: asyncio.Future[Arrays], arrays: Arrays) -> None:
    if not update.done():
        update.set_result(arrays)
