"""A watch for asyncio apps: it runs on threads, and the loop only waits for it."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterator
from concurrent.futures import CancelledError, Future

from fcil_edge.sync.threads import in_thread
from fcil_edge.watching.steady import WatchEvent

Watch = Callable[[object, Callable[[], bool]], Generator[WatchEvent, None, None]]
"""A function that starts a watch of a source, which ends once its callback returns true."""
_END = object()


async def async_events(source: object, watch: Watch) -> AsyncGenerator[WatchEvent, None]:
    """Yield the events of `source`, which may also be an async iterable of frames."""
    left = threading.Event()
    frames = _FramesFromLoop(source) if isinstance(source, AsyncIterable) else None
    events = await in_thread(lambda: watch(frames or source, left.is_set), "fcil-call")
    try:
        while event := await in_thread(lambda: next(events, None), "fcil-call"):
            yield event
    finally:
        left.set()
        if frames:
            frames.cancel()
        await in_thread(lambda: _close(events), "fcil-call")


def _close(events: Generator[WatchEvent, None, None]) -> None:
    with contextlib.suppress(ValueError):  # It is still running, and ends at its next frame.
        events.close()


class _FramesFromLoop:
    """An async iterable, for another thread to read. It is made and cancelled on the loop."""

    def __init__(self, frames: AsyncIterable[object]) -> None:
        self._frames, self._loop = aiter(frames), asyncio.get_running_loop()
        self._lock, self._is_cancelled = threading.Lock(), False
        self._next: Future[object] = Future()

    def __iter__(self) -> Iterator[object]:
        with contextlib.suppress(CancelledError):
            while (frame := self._ask().result()) is not _END:
                yield frame

    def _ask(self) -> Future[object]:
        async def next_frame() -> object:
            return await anext(self._frames, _END)

        with self._lock:
            if self._is_cancelled:
                raise CancelledError
            self._next = asyncio.run_coroutine_threadsafe(next_frame(), self._loop)
            return self._next

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            self._next.cancel()
