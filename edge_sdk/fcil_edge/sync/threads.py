"""Blocking work from a coroutine, without an executor.

The app's executor must stay free for the app, and any executor refuses work once the interpreter
begins to exit, which is when an app may want a last sync.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


async def in_thread(work: Callable[[], _T], name: str) -> _T:
    """Run `work` on a thread of its own, and return its result.

    Cancelling ends the wait, not the work, which never holds up the app's exit.
    """
    future: Future[_T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    try:
        threading.Thread(target=run, name=name, daemon=True).start()
    except RuntimeError:  # From Python 3.12 on, no thread starts during `atexit`.
        run()
    return await asyncio.wrap_future(future)
