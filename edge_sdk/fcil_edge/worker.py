"""The device's one background thread, which keeps a link up for as long as one is wanted."""

import asyncio
import contextlib
import os
import threading
import time
from concurrent.futures import wait

from websockets.exceptions import WebSocketException

from fcil_edge.connect import HANDSHAKE_SECONDS, backoff
from fcil_edge.context import Context, log
from fcil_edge.conversation import Conversation
from fcil_edge.identity import greet
from fcil_edge.syncing import Goal, Syncing, Wish
from fcil_proto.errors import (
    BudgetError,
    FcilError,
    RefusedError,
    StateError,
    SyncError,
    SyncTimeoutError,
)

_WAITING_BACKOFF = 2.0
"""The longest pause between tries while the app is waiting."""
_REFUSED_SECONDS = 300.0
_STABLE_SECONDS = 5.0


class Worker:
    """With `background`, the link stays up. Without, it lasts only while the app waits."""

    def __init__(self, context: Context, *, background: bool) -> None:
        self._context, self._background = context, background
        self._wishes: list[Wish] = []
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._process = os.getpid()
        self._wake, self._hurry = asyncio.Event(), asyncio.Event()
        self.online = False
        self.last_error: BaseException | None = None

    def nudge(self) -> None:
        """There may be something to share."""
        if self._background:
            self._signal(self._wake)

    def wait_for(self, goal: Goal, timeout: float | None) -> None:
        if threading.current_thread() is self._thread:
            raise SyncError("`on_head` runs on the device's own thread, and cannot wait for it.")
        wish = Wish(goal)
        self._wishes.append(wish)
        try:
            self._signal(self._wake, self._hurry)
            if wait([wish.done], timeout).not_done:
                raise SyncTimeoutError(
                    f"No result in {timeout:g} s: {self._obstacle(wish)}. Nothing is lost; "
                    "try again, or allow more time."
                )
            wish.done.result()
        finally:
            self._wishes.remove(wish)
            if not self._background and not self._closed:
                self._signal(self._wake)

    def _obstacle(self, wish: Wish) -> str:
        if not self.online:
            code = self._context.state.memory.offered or self._context.state.memory.code
            why = str(self.last_error or "") or "no answer"
            return f"the aggregator at {code and code.url} cannot be reached ({why})"
        if wish.goal == "extractor":
            return "the extractor has not arrived yet"
        if wish.task is None:
            return "a transfer is still under way"
        return f"the images are shared, but there is no head yet for task {wish.task}"

    def _signal(self, *events: asyncio.Event) -> None:
        if os.getpid() != self._process:
            raise StateError("A Device does not survive a fork. Open it in the child instead.")
        with self._lock:
            if self._closed:
                raise StateError("This Device is closed.")
            if self._thread is None:
                # The selector loop is the one whose sockets can be metered.
                self._loop = asyncio.SelectorEventLoop()
                self._main = self._loop.create_task(self._run())
                self._thread = threading.Thread(target=self._serve, name="fcil-device", daemon=True)
                self._thread.start()
            for event in events:
                self._loop.call_soon_threadsafe(event.set)

    def close(self, timeout: float) -> None:
        with self._lock:
            was_closed, self._closed = self._closed, True
        if self._thread and not was_closed and os.getpid() == self._process:
            self._loop.call_soon_threadsafe(self._main.cancel)
            if threading.current_thread() is not self._thread:
                self._thread.join(timeout)

    def _serve(self) -> None:
        with contextlib.closing(self._loop):
            with contextlib.suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._main)
            self._loop.run_until_complete(_wind_down())
        self._fail(SyncError("The Device was closed. Nothing is lost."))

    def _open_wishes(self) -> list[Wish]:
        return [wish for wish in self._wishes.copy() if not wish.done.done()]

    def _fail(self, error: BaseException) -> None:
        for wish in self._open_wishes():
            wish.finish(error)

    async def _run(self) -> None:
        failures = 0
        while True:
            while not self._background and not self._open_wishes():
                await self._hurry.wait()
                self._hurry.clear()
            self._hurry.clear()
            started = time.monotonic()
            try:
                await self._converse()
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                failures = 0 if time.monotonic() - started > _STABLE_SECONDS else failures + 1
                await _until(self._hurry, self._pause_after(error, failures))

    def _pause_after(self, error: Exception, failures: int) -> float:
        """The one place that decides between trying again soon and telling the app."""
        self.last_error = error
        is_retry = isinstance(error, RefusedError) and error.code == "retry"
        if is_retry or isinstance(error, OSError | EOFError | WebSocketException):
            log.debug("The link is down: %s", error)
            return backoff(failures, *[_WAITING_BACKOFF] * bool(self._open_wishes()))
        log.warning("%s", error, exc_info=None if isinstance(error, FcilError) else error)
        self._fail(error)
        if isinstance(error, BudgetError):
            return self._context.account.seconds_to_renewal()
        return backoff(failures + 3) if isinstance(error, StateError) else _REFUSED_SECONDS

    async def _converse(self) -> None:
        context, held = self._context, self._context.knowledge.head
        link = None
        try:
            async with asyncio.timeout(3 * HANDSHAKE_SECONDS):
                link, welcome = await greet(context, held)
            self.online, self.last_error = True, None
            talk = Conversation(context, link, welcome, held, self._wake)
            syncing = Syncing(context, talk)
            async with asyncio.TaskGroup() as tasks:
                helpers = [
                    tasks.create_task(work) for work in (talk.listen(tasks), talk.keep_alive())
                ]
                while self._background or self._open_wishes():
                    self._wake.clear()
                    pause = await syncing.step(self._open_wishes())
                    context.worker_seconds = time.thread_time()
                    await _until(self._wake, pause)
                for helper in helpers:
                    helper.cancel()
        finally:
            self.online = False
            if link:
                link.abort()
            context.account.settle()


async def _until(event: asyncio.Event, seconds: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def _wind_down() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_default_executor()
    for _ in range(3):  # An aborted TLS transport closes its socket a few passes later.
        await asyncio.sleep(0)
