"""Work that goes on in the background until the process stops."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from fcil_proto.errors import FcilError

log = logging.getLogger("fcil_aggregator")
_PAUSE_AFTER_FAILURE = 1.0
_REST_FACTOR = 4
"""However often it is woken, repeated work leaves this many times its duration to the devices."""


class BackgroundTasks:
    """A set of background tasks, whose failures are logged."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _log_failure(error)

    def every(
        self,
        seconds: float,
        work: Callable[[], Awaitable[None]],
        wake: asyncio.Event | None = None,
    ) -> None:
        """Repeat `work`, and sooner if `wake` is set."""

        async def repeat(wake: asyncio.Event) -> None:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await wake.wait()
                wake.clear()
                started = time.monotonic()
                try:
                    await work()
                except Exception as error:
                    _log_failure(error)
                    await asyncio.sleep(_PAUSE_AFTER_FAILURE)
                await asyncio.sleep(min(seconds, _REST_FACTOR * (time.monotonic() - started)))

        self.spawn(repeat(wake or asyncio.Event()))

    def cancel(self) -> None:
        for task in list(self._running):
            task.cancel()

    async def wait(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)


def _log_failure(error: BaseException) -> None:
    log.error("%s", error, exc_info=None if isinstance(error, FcilError) else error)
