"""The store as the event loop uses it: off the loop, with waiting writes sharing one commit."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import sqlalchemy as sa

from fcil_aggregator.store.batching import Batched
from fcil_aggregator.store.database import Database
from fcil_proto.errors import RefusedError

_P = ParamSpec("_P")
_T = TypeVar("_T")
_BATCH = 64


class _Write(NamedTuple):
    job: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    done: asyncio.Future[Any]


class AsyncStore:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._readers = ThreadPoolExecutor(3, "fcil-store-reader")
        self._writer = ThreadPoolExecutor(1, "fcil-store-writer")
        self.computing = ThreadPoolExecutor(1, "fcil-heads")
        """For long work that reads the store, which must not keep devices from the readers."""
        self._waiting: list[_Write] = []
        self._flushing: asyncio.Task[None] | None = None

    async def read(
        self, job: Callable[Concatenate[sa.Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        def run() -> _T:
            with self.database.snapshot() as db:
                return job(db, *args, **kwargs)

        return await asyncio.get_running_loop().run_in_executor(self._readers, run)

    async def write(
        self, job: Callable[Concatenate[sa.Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """Returns once the change is on disk. A job that refuses must have changed nothing."""
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Write(job, args, kwargs, future))
        if self._flushing is None or self._flushing.done():
            self._flushing = asyncio.create_task(self._flush())
        return await future

    async def _flush(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            batch, self._waiting = self._waiting[:_BATCH], self._waiting[_BATCH:]
            try:
                results = await loop.run_in_executor(self._writer, self._commit, batch)
            except Exception as error:
                results = [error] * len(batch)
            for (*_, future), result in zip(batch, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)

    def _commit(self, batch: list[_Write]) -> list[Any]:
        results: dict[int, Any] = {}
        with self.database.write() as db:
            for place, (job, args, kwargs, _) in enumerate(batch):
                if not isinstance(job, Batched):
                    try:
                        results[place] = job(db, *args, **kwargs)
                    except RefusedError as refusal:
                        results[place] = refusal
                elif place not in results:
                    calls = {at: write.args for at, write in enumerate(batch) if write.job is job}
                    results.update(zip(calls, job.together(db, list(calls.values())), strict=True))
        return [results[place] for place in range(len(batch))]

    async def close(self) -> None:
        if self._flushing is not None:
            await self._flushing
        self.computing.shutdown()
        self._readers.shutdown()
        self._writer.shutdown()
        self.database.close()
