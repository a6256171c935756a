"""What the parts of one aggregator process share."""

import asyncio
import logging
import secrets
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from fcil_aggregator.settings import Settings
from fcil_aggregator.store import fleet
from fcil_aggregator.store.background import Store
from fcil_aggregator.view import View, look
from fcil_proto.errors import FcilError
from fcil_proto.meter import Meter

if TYPE_CHECKING:
    from fcil_aggregator.session import Session

log = logging.getLogger("fcil_aggregator")


class Node:
    def __init__(self, settings: Settings, store: Store, view: View, key: bytes) -> None:
        self.id = secrets.token_hex(8)
        self.settings = settings
        self.store = store
        self.view = view
        self.key = key
        """Signs the vouchers of admitted devices."""
        self.meter = Meter()
        self.meter.begin_task(view.notice.tasks)
        self.sessions: dict[str, Session] = {}
        self.transfers = asyncio.Semaphore(settings.max_transfers)
        self.wake = asyncio.Event()
        """Set to have the store looked at now, not at the next tick."""
        self.round: int | None = None
        self.rounds = self.updates = 0
        self.tasks: set[asyncio.Task[Any]] = set()
        self._refreshing = asyncio.Lock()
        self._files: dict[str, asyncio.Task[bytes]] = {}

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run in the background until the process stops, logging a failure."""
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("%s", error, exc_info=None if isinstance(error, FcilError) else error)

    async def refresh(self) -> View:
        """Catch up with the store, and tell this process's devices what concerns them."""
        async with self._refreshing:
            last = self.view
            view = self.view = await self.store.read(look, self.settings, last)
        if view.revoked is not last.revoked:
            for device in view.revoked & self.sessions.keys():
                self.sessions[device].link.abort()
        if (view.plan, view.notice) != (last.plan, last.notice):
            self.spawn(self._announce())
        return view

    async def _announce(self) -> None:
        for count, session in enumerate(list(self.sessions.values()), 1):
            session.announce()
            if count % 200 == 0:  # Let other work through.
                await asyncio.sleep(0.001)

    async def extractor_file(self, sha256: str) -> bytes | None:
        """A file that the plan names, read from the store once."""
        plan = self.view.plan
        offered = {file.sha256 for file in (plan.extractor, plan.upgrade) if file}
        if sha256 not in offered:
            return None
        self._files = {name: task for name, task in self._files.items() if name in offered}
        if sha256 not in self._files:
            self._files[sha256] = asyncio.create_task(self.store.read(fleet.extractor_data, sha256))
        try:
            return await asyncio.shield(self._files[sha256])
        except FcilError:
            self._files.pop(sha256, None)
            raise
