"""The newest snapshot of the store, for all the parts of one process."""

import asyncio
from collections.abc import Callable

from fcil_aggregator.settings import Settings
from fcil_aggregator.store.async_store import AsyncStore
from fcil_aggregator.store.snapshot import FleetSnapshot, read_snapshot


class LiveSnapshot:
    def __init__(self, store: AsyncStore, settings: Settings, first: FleetSnapshot) -> None:
        self._store, self._settings = store, settings
        self.current = first
        self.on_change: Callable[[FleetSnapshot, FleetSnapshot], None] = lambda old, new: None
        self._reading = asyncio.Lock()
        self._reads_begun = 0

    async def refresh(self) -> FleetSnapshot:
        """Return a snapshot that was taken after this call.

        Callers that wait together share one.
        """
        begun = self._reads_begun
        async with self._reading:
            if self._reads_begun == begun:
                self._reads_begun += 1
                old = self.current
                try:
                    self.current = await self._store.read(read_snapshot, self._settings, old)
                except BaseException:
                    self._reads_begun -= 1
                    raise
                self.on_change(old, self.current)
        return self.current
