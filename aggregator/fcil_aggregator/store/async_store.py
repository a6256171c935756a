"""The store as the event loop uses it: off the loop, with waiting writes sharing one commit."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import sqlalchemy as sa

from fcil_aggregator.store.batching import Batched
from fcil_aggregator.store.database import Database
from fcil_proto.errors import RefusedError

_P = ParamSpec("_P")
_T = TypeVar("_T")
_BATCH = 64
_BACKLOG = 2 * _BATCH
"""Enough waiting calls to keep the thread busy. More would only take memory."""


class _StoreJob(NamedTuple):
    job: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    done: asyncio.Future[Any]


class _Queue:
    """Calls that wait for a thread. Those that have waited together share one transaction."""

    def __init__(
        self,
        threads: ThreadPoolExecutor,
        transaction: Callable[[], AbstractContextManager[sa.Connection]],
    ) -> None:
        self._threads, self._transaction = threads, transaction
        self._waiting: list[_StoreJob] = []
        self._held_back: deque[asyncio.Future[None]] = deque()
        self._flushing: asyncio.Task[None] | None = None

    def add(
        self, job: Callable[..., _T], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> asyncio.Future[_T]:
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._waiting.append(_StoreJob(job, args, kwargs, future))
        if self._flushing is None or self._flushing.done():
            self._flushing = asyncio.create_task(self._flush())
        return future

    def room(self) -> asyncio.Future[None] | None:
        if len(self._waiting) < _BACKLOG and not self._held_back:
            return None
        self._held_back.append(asyncio.get_running_loop().create_future())
        return self._held_back[-1]

    async def _flush(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting or self._held_back:
            batch, self._waiting = self._waiting[:_BATCH], self._waiting[_BATCH:]
            for _ in range(min(_BACKLOG - len(self._waiting), len(self._held_back))):
                if not (turn := self._held_back.popleft()).cancelled():
                    turn.set_result(None)
            if not batch:
                await asyncio.sleep(0)
                continue
            try:
                results = await loop.run_in_executor(self._threads, self._run, batch)
            except Exception as error:
                results = [error] * len(batch)
            for (*_, future), result in zip(batch, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)

    def _run(self, batch: list[_StoreJob]) -> list[Any]:
        results: dict[int, Any] = {}
        with self._transaction() as db:
            for place, (job, args, kwargs, _) in enumerate(batch):
                if not isinstance(job, Batched):
                    try:
                        results[place] = job(db, *args, **kwargs)
                    except RefusedError as refusal:
                        results[place] = refusal
                elif place not in results:
                    calls = {at: call.args for at, call in enumerate(batch) if call.job is job}
                    results.update(zip(calls, job.together(db, list(calls.values())), strict=True))
        return [results[place] for place in range(len(batch))]

    async def wait(self) -> None:
        if self._flushing is not None:
            await self._flushing


class AsyncStore:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._readers = ThreadPoolExecutor(3, "fcil-store-reader")
        self._writer = ThreadPoolExecutor(1, "fcil-store-writer")
        self.computing = ThreadPoolExecutor(1, "fcil-heads")
        """An executor for long reads of the store, which must not keep devices from the readers."""
        self._writes = _Queue(self._writer, database.write)
        self._batched_reads = _Queue(self._readers, database.snapshot)

    async def read(
        self, job: Callable[Concatenate[sa.Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """Run a job that reads the store, and return its result.

        The job sees a moment after this call.
        """
        if isinstance(job, Batched):  # Any other may be long, and must not hold up the next.
            result: _T = await self._batched_reads.add(job, args, kwargs)
            return result

        def run() -> _T:
            with self.database.snapshot() as db:
                return job(db, *args, **kwargs)

        return await asyncio.get_running_loop().run_in_executor(self._readers, run)

    async def write(
        self, job: Callable[Concatenate[sa.Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """Run a job that writes the store, and return once the change is on disk.

        A job that refuses must have changed nothing.
        """
        return await self._writes.add(job, args, kwargs)

    def room(self) -> asyncio.Future[None] | None:
        """Return a turn to await before preparing another call, if many calls are waiting."""
        return self._writes.room() or self._batched_reads.room()

    async def close(self) -> None:
        await self._writes.wait()
        await self._batched_reads.wait()
        self.computing.shutdown()
        self._readers.shutdown()
        self._writer.shutdown()
        self.database.close()
