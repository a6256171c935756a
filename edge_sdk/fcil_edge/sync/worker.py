"""The device's background thread, which runs a `Client`, and the app's ways of waiting for it."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial

from fcil_edge.sync import greeting
from fcil_edge.sync.client import Client, Hooks
from fcil_edge.sync.events import AnswerRound, Goal, SyncRequest
from fcil_edge.sync.rounds import RoundAnswerer
from fcil_edge.sync.session import Preferences
from fcil_edge.sync.stored_member import StoredMember
from fcil_edge.sync.threads import in_thread
from fcil_proto.errors import StateError, SyncError, SyncTimeoutError
from fcil_proto.head import Head
from fcil_proto.messages import Update
from fcil_proto.meter import Meter

_log = logging.getLogger("fcil_edge")


class Worker:
    """The device's background thread.

    Any thread may call it, but not in a forked child. A device with no fleet has no thread.

    The app's own code, in `on_head` and in a trainer, runs on other threads, so it can neither
    stall the link nor end this one.
    """

    def __init__(
        self,
        member: StoredMember,
        rounds: RoundAnswerer,
        preferences: Preferences,
        meter: Meter,
        on_head: Callable[[list[str]], object] | None,
        *,
        background: bool,
    ) -> None:
        self._member, self._rounds, self._on_head = member, rounds, on_head
        announce = self._announce if on_head else None
        hooks = Hooks(self._answer_round, announce, member.make_room, self._note_cpu)
        self._client = Client(member, preferences, meter, hooks, background=background)
        self._lock = threading.Lock()
        self._is_closed = False
        self._thread: threading.Thread | None = None
        self.cpu_seconds = 0.0
        if member.identity.next_code:
            # Now, since no thread can be started once the interpreter is exiting. The selector
            # loop is the one whose sockets can be metered.
            self._loop = asyncio.SelectorEventLoop()
            self._thread = threading.Thread(target=self._serve, name="fcil-device", daemon=True)
            self._thread.start()

    @property
    def online(self) -> bool:
        return self._client.online

    def notify_taught(self) -> None:
        self._call(self._client.notify_taught)

    def wait_for(self, goal: Goal, timeout: float | None) -> None:
        with self._request(goal) as (request, future):
            if wait([future], timeout).not_done:
                raise self._timeout_error(request, timeout)
            future.result()

    async def wait_async(self, goal: Goal, timeout: float | None) -> None:
        """Wait for a goal without taking a thread. Cancelling the wait ends the request."""
        with self._request(goal) as (request, future):
            try:
                await asyncio.wait_for(asyncio.wrap_future(future), timeout)
            except TimeoutError:
                raise self._timeout_error(request, timeout) from None

    @contextlib.contextmanager
    def _request(self, goal: Goal) -> Iterator[tuple[SyncRequest, Future[None]]]:
        greeting.next_code(self._member.identity)
        request, future = SyncRequest(goal), Future[None]()
        if not self._call(partial(self._client.submit, request, future)):
            raise StateError("This Device is closed.")
        try:
            yield request, future
        finally:
            self._call(partial(self._client.cancel, request))

    def _timeout_error(self, request: SyncRequest, timeout: float | None) -> SyncTimeoutError:
        return SyncTimeoutError(
            f"No result in {timeout:g} s: {self._client.obstacle(request)}. Nothing is lost; "
            "try again, or allow more time."
        )

    def _call(self, function: Callable[[], object]) -> bool:
        """Run `function` on the worker's thread. Returns False if there is none."""
        with self._lock:
            if self._thread is None or self._is_closed:
                return False
            self._loop.call_soon_threadsafe(function)
        return True

    def close(self, timeout: float | None) -> None:
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if self._thread and not was_closed:
            self._loop.call_soon_threadsafe(self._client.stop)
            if threading.current_thread() is not self._thread:
                self._thread.join(timeout)

    def _serve(self) -> None:
        with contextlib.closing(self._loop):
            # From Python 3.13 on, a task group renews a cancellation that met an error.
            with contextlib.suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._client.run())
            self._loop.run_until_complete(_wind_down())
        self._client.fail_all(SyncError("The Device was closed. Nothing is lost."))

    def _note_cpu(self) -> None:
        self.cpu_seconds = time.thread_time()

    async def _answer_round(self, asked: AnswerRound) -> Update:
        def answer() -> Update:
            try:
                return self._rounds.answer(asked)
            except BaseException:  # Even the app's `sys.exit`.
                if not self._is_closed:
                    _log.exception("This device sits a round out, since its training failed.")
                return Update(asked.request.token)

        return await in_thread(answer, "fcil-training")

    async def _announce(self, head: Head) -> None:
        def announce() -> None:
            try:
                if self._on_head:
                    self._on_head(list(head.names))
            except BaseException:  # Even the app's `sys.exit`.
                _log.exception("The app's on_head failed.")

        await in_thread(announce, "fcil-on-head")


async def _wind_down() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    for _ in range(3):  # An aborted TLS transport closes its socket a few passes later.
        await asyncio.sleep(0)
