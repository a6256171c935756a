"""The asyncio shell round `ClientSession`: it keeps a link up, and carries out the actions."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass

from websockets.exceptions import WebSocketException

from fcil_edge.storage.damage import DiskFullError
from fcil_edge.sync import events, greeting
from fcil_edge.sync.budget import Account
from fcil_edge.sync.connect import (
    HANDSHAKE_SECONDS,
    ProxyError,
    backoff,
    fetch_authority,
    open_link,
)
from fcil_edge.sync.events import Action, AnswerRound, Event, SyncRequest
from fcil_edge.sync.member import FleetMember
from fcil_edge.sync.session import ClientSession, ClientSessionState, Preferences
from fcil_proto.errors import BudgetError, FcilError, RefusedError, StateError, SyncError
from fcil_proto.head import Head
from fcil_proto.joincode import fingerprint
from fcil_proto.messages import Ack, Message, Refusal, Update
from fcil_proto.meter import Meter
from fcil_proto.sockets.link import Link

_log = logging.getLogger("fcil_edge")
_HANDSHAKE_BYTES = 12 * 1024
"""A generous price for TLS with a chain of certificates, the upgrade and the greeting."""
_BEAT_SECONDS = 3.0
_WAITING_BACKOFF = 2.0
"""The longest pause between tries while the app is waiting."""
_REFUSED_SECONDS = 300.0
_RENEWAL_CHECK_SECONDS = 3600.0
_STABLE_SECONDS = 5.0
"""A link that was online this long ends the back-off. A slow failure to connect does not."""
_LISTENER_SECONDS = 1.0
"""A sync waits this long for the app to hear of its head, and then returns all the same."""


@dataclass(frozen=True)
class Hooks:
    """What a client leaves to its owner."""

    answer_round: Callable[[AnswerRound], Awaitable[Update]]
    on_head: Callable[[Head], Awaitable[object]] | None = None
    make_room: Callable[[], object] | None = None
    """A function that is called when the disk is full, before one more try."""
    after_step: Callable[[], object] | None = None


class Client:
    """The keeper of a device's link.

    With `background`, the link stays up. Without, it lasts only while a request is open.

    Everything but `obstacle` and `online` is for the thread of the loop that runs `run`.
    """

    def __init__(
        self,
        member: FleetMember,
        preferences: Preferences,
        meter: Meter,
        hooks: Hooks,
        *,
        background: bool = True,
    ) -> None:
        self._member, self._preferences, self._meter = member, preferences, meter
        self._hooks, self._background = hooks, background
        self._account = meter if isinstance(meter, Account) else None
        self._futures: dict[SyncRequest, Future[None]] = {}
        self._inbox: asyncio.Queue[Event | Exception] | None = None
        self._session: ClientSession | None = None
        self._hurry = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._announcing: asyncio.Task[None] | None = None
        self._unannounced: Head | None = None
        self._last_pull: float | None = None
        self._online_since = math.inf
        self._last_error: BaseException | None = None
        self._proxy_warning = ""
        """The last warning about a proxy that was logged since a link was open."""
        self._running: asyncio.Task[None] | None = None
        self._has_made_room = self._is_stopped = False

    @property
    def online(self) -> bool:
        session = self._session
        return session is not None and session.plan is not None

    def submit(self, request: SyncRequest, future: Future[None]) -> None:
        """Hand a request to the client. `future` gets the outcome."""
        self._futures[request] = future
        self._post(events.Requested(request))
        self._hurry.set()

    def cancel(self, request: SyncRequest) -> None:
        if self._futures.pop(request, None):
            self._post(events.Cancelled(request))

    def notify_taught(self) -> None:
        self._post(events.SomethingTaught())

    def fail_all(self, error: BaseException) -> None:
        while self._futures:
            _resolve(self._futures.popitem()[1], error)

    def obstacle(self, request: SyncRequest) -> str:
        """Return why a request is not finished, in words."""
        session = self._session
        if session is None or session.plan is None:
            code = self._member.identity.next_code
            why = str(self._last_error or "") or "no answer"
            return f"the aggregator at {code and code.url} cannot be reached ({why})"
        if session.retry_reason:
            return f"the aggregator says to try later ({session.retry_reason})"
        return session.requests.obstacle(request)

    def _post(self, event: Event) -> None:
        if self._inbox is not None:
            self._inbox.put_nowait(event)

    @property
    def _is_wanted(self) -> bool:
        return self._background or bool(self._futures)

    # Between links

    async def run(self) -> None:
        """Keep connecting until `stop` is called."""
        self._running = asyncio.current_task()
        with contextlib.suppress(asyncio.CancelledError):
            await self._keep_connecting()

    def stop(self) -> None:
        # A task group drops a cancellation that meets an error, so that alone is not enough.
        self._is_stopped = True
        if self._running:
            self._running.cancel()

    async def _keep_connecting(self) -> None:
        failures = 0
        while not self._is_stopped:
            if not self._is_wanted:
                await self._hurry.wait()
            self._hurry.clear()
            if not self._is_wanted:
                continue
            self._online_since = math.inf
            try:
                await self._connect()
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                was_stable = time.monotonic() - self._online_since > _STABLE_SECONDS
                failures = 0 if was_stable else failures + 1
                if self._is_stopped:
                    return
                # Requests from before the failure do not hurry, or a fleet would return in step.
                self._hurry.clear()
                await self._pause(self._pause_after(error, failures))
                if isinstance(error, BudgetError):
                    await self._await_renewal()

    async def _pause(self, seconds: float) -> None:
        """Wait for `seconds`, or until a request comes."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._hurry.wait()

    async def _await_renewal(self) -> None:
        """Wait for the budget's next period, or for a request.

        The wait is in steps, since the budget goes by the wall clock, which may be corrected.
        """
        with contextlib.suppress(StateError):
            while self._account and not self._hurry.is_set():
                if (left := self._account.seconds_to_renewal()) <= 0:
                    return
                await self._pause(min(left, _RENEWAL_CHECK_SECONDS))

    def _pause_after(self, error: Exception, failures: int) -> float:
        """Return the seconds to pause after a failure.

        This is the one place that decides between trying again soon and telling the app.
        """
        self._last_error = error
        if isinstance(error, ProxyError) and str(error) != self._proxy_warning:
            self._proxy_warning = str(error)
            _log.warning("The fleet cannot be reached: %s. The device keeps trying.", error)
        code = error.code if isinstance(error, RefusedError) else ""
        is_down = isinstance(error, OSError | EOFError | WebSocketException)
        if is_down or code in ("retry", "cloned"):
            _log.debug("The link is down: %s", error)
            return backoff(failures, _WAITING_BACKOFF) if self._futures else backoff(failures)
        try:
            if isinstance(error, DiskFullError) and self._hooks.make_room:
                self._has_made_room = not self._has_made_room
                if self._has_made_room:
                    self._hooks.make_room()
                    return 0
            if code:
                self._member.save_identity(greeting.after_refusal(self._member.identity, code))
        except StateError as failure:
            error = failure
        if isinstance(error, FcilError):
            _log.warning("%s", error)
        else:
            _log.warning("Syncing failed: %r", error, exc_info=error)
            cause, error = error, SyncError(f"Syncing failed: {error!r}. Nothing is lost.")
            error.__cause__ = cause
        self.fail_all(error)
        return _REFUSED_SECONDS if isinstance(error, RefusedError) else backoff(failures + 3)

    async def _connect(self) -> None:
        identity, link = self._member.identity, None
        greeting.check_same_fleet(identity)
        code = greeting.next_code(identity)
        try:
            async with asyncio.timeout(2 * HANDSHAKE_SECONDS):
                authority = identity.authority if code.authority else b""
                if code.authority and fingerprint(authority) != code.authority:
                    self._afford(_HANDSHAKE_BYTES)
                    authority = await fetch_authority(code, self._meter)
                self._afford(_HANDSHAKE_BYTES)
                link = await open_link(code, authority, self._meter)
            self._proxy_warning = ""
            entropy = secrets.token_bytes(48)
            parts = self._member, self._preferences, authority, entropy, self._last_pull
            await self._converse(link, ClientSession(*parts))
        finally:
            if link:
                link.abort()
            if self._account:
                self._account.settle()

    def _afford(self, size: int) -> None:
        if self._account:
            self._account.afford(size)

    # One link

    async def _converse(self, link: Link, session: ClientSession) -> None:
        inbox: asyncio.Queue[Event | Exception] = asyncio.Queue()
        self._inbox, self._session = inbox, session
        for request in self._futures:
            inbox.put_nowait(events.Requested(request))
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_listen(link, inbox))
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    await self._perform(session.start(), link, tasks)
                    while session.state is ClientSessionState.GREETING:
                        await self._step(await inbox.get(), session, link, tasks)
                self._online_since = time.monotonic()
                tasks.create_task(self._keep_alive(link, session))
                while self._is_wanted:
                    await self._step(await inbox.get(), session, link, tasks)
                raise _LinkUnwantedError
        except* _LinkUnwantedError:
            pass
        finally:
            self._inbox = self._session = None
            self._last_pull = session.last_pull
            if self._timer:
                self._timer.cancel()

    async def _step(
        self, event: Event | Exception, session: ClientSession, link: Link, tasks: asyncio.TaskGroup
    ) -> None:
        if isinstance(event, Exception):
            raise event
        message = event.message if isinstance(event, events.Received) else None
        if isinstance(message, Ack):
            self._meter.begin_task(message.task)
        try:
            actions = session.handle(event, time.monotonic())
        except RefusedError:
            # The only answers that are refused for their length are those that a budget limits.
            is_too_long = isinstance(message, Refusal) and message.code == "limit"
            if self._account and session.plan and is_too_long:
                raise self._account.exhausted() from None
            raise
        if isinstance(message, Ack):
            self._has_made_room = False
        if self._hooks.after_step:
            self._hooks.after_step()
        await self._perform(actions, link, tasks)

    async def _perform(self, actions: list[Action], link: Link, tasks: asyncio.TaskGroup) -> None:
        for action in actions:
            match action:
                case events.SendRequest(message):
                    await self._send(link, message)
                case events.Finish(request, error):
                    self._finish(request, error)
                case events.AnswerRound():
                    tasks.create_task(self._answer_round(action))
                case events.AnnounceHead(head):
                    self._announce(head)
                case events.WakeAt(when):
                    if self._timer:
                        self._timer.cancel()
                    # A loop may call a little early, by its clock's resolution.
                    delay = when - time.monotonic() + time.get_clock_info("monotonic").resolution
                    loop = asyncio.get_running_loop()
                    self._timer = loop.call_later(delay, self._post, events.TimePassed())

    async def _send(self, link: Link, message: Message) -> None:
        await link.send(self._account.within_budget(message) if self._account else message)

    def _finish(self, request: SyncRequest, error: FcilError | None) -> None:
        future = self._futures.pop(request, None)
        if future is None:
            return
        if self._announcing is None or request.goal is not events.Goal.SYNC:
            _resolve(future, error)
            return
        self._announcing.add_done_callback(lambda _: _resolve(future, error))
        asyncio.get_running_loop().call_later(_LISTENER_SECONDS, _resolve, future, error)

    def _announce(self, head: Head) -> None:
        """Tell `on_head` of a new head.

        One call of `on_head` runs at a time. Heads that come meanwhile give way to the last.
        """

        async def announce(on_head: Callable[[Head], Awaitable[object]]) -> None:
            while newest := self._unannounced:
                self._unannounced = None
                await on_head(newest)
            self._announcing = None

        if self._hooks.on_head:
            self._unannounced = head
            self._announcing = self._announcing or asyncio.create_task(
                announce(self._hooks.on_head)
            )

    async def _answer_round(self, asked: AnswerRound) -> None:
        self._post(events.RoundAnswered(await self._hooks.answer_round(asked)))

    async def _keep_alive(self, link: Link, session: ClientSession) -> None:
        while session.plan:
            await asyncio.sleep(min(_BEAT_SECONDS, session.plan.heartbeat / 4))
            self._afford(0)
            link.beat(session.plan.heartbeat)


class _LinkUnwantedError(Exception):
    """An error that is raised to end a link's tasks."""


async def _listen(link: Link, inbox: asyncio.Queue[Event | Exception]) -> None:
    """Put the link's messages into `inbox`.

    A failure joins the queue, so that a refusal which came just before it is still read.
    """
    try:
        while True:
            inbox.put_nowait(events.Received(await link.receive()))
    except Exception as error:
        inbox.put_nowait(error)


def _resolve(future: Future[None], error: BaseException | None) -> None:
    with contextlib.suppress(InvalidStateError):  # The app has stopped waiting.
        if error:
            future.set_exception(error)
        else:
            future.set_result(None)
