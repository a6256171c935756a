"""Carrying out devices' requests in the store."""

import asyncio
import contextlib
import time

import sqlalchemy as sa

from fcil_aggregator.pooling import keeper
from fcil_aggregator.pooling.setup import MaskedFleet
from fcil_aggregator.serving.recent_heads import RecentHeads
from fcil_aggregator.settings import Settings
from fcil_aggregator.store import access, entries, fleet, heads, intake, ledger, maps, presence
from fcil_aggregator.store.async_store import AsyncStore
from fcil_aggregator.store.classes import Room
from fcil_aggregator.store.entries import Sender
from fcil_aggregator.store.live import LiveSnapshot
from fcil_aggregator.tasks import log
from fcil_proto import limits
from fcil_proto import messages as m
from fcil_proto.arrays import Array
from fcil_proto.commands.display import printable
from fcil_proto.errors import FcilError, StateError


class Requests:
    """The performer of devices' requests.

    `key` signs vouchers, and `wake` is set when the coordinator may have something to do.
    """

    def __init__(
        self,
        process: str,
        settings: Settings,
        store: AsyncStore,
        live: LiveSnapshot,
        key: bytes,
        wake: asyncio.Event,
        masked: MaskedFleet | None = None,
    ) -> None:
        self._process, self._store, self._live = process, store, live
        self._key, self._wake, self._masked = key, wake, masked
        room = Room(settings.max_classes, settings.device_classes)
        self._quotas = intake.Quotas(room, settings.device_bytes)
        self.recent_heads = RecentHeads()
        self._files: dict[str, asyncio.Task[bytes]] = {}

    async def admit(self, hello: m.Hello) -> access.Admission:
        return await self._store.write(access.admit, hello, self._key, self._process, time.time())

    async def recall_head(self, name: bytes) -> None:
        """Have a kept head among the recent ones. Without it, answers are only longer."""
        if name not in self.recent_heads:
            with contextlib.suppress(StateError):
                self.recent_heads.add(name, await self._store.read(heads.load_named, name))

    async def perform(self, sender: Sender, request: m.Message) -> m.Message:
        """Carry out a request, and return the answer.

        Raises RefusedError, or StateError if the store fails.
        """
        store = self._store
        if isinstance(request, m.Contribute | m.Pool) and request.columns:
            try:
                await store.write(fleet.name_columns, request.columns)
            finally:  # A device that is refused learns the fleet's names from the new plan.
                await self._live.refresh()
        match request:
            case m.Contribute():
                return await store.write(ledger.contribute, sender, request, self._quotas)
            case m.Pool():
                return await store.write(keeper.pool, sender, request, self._quotas)
            case m.Amend():
                amend = keeper.amend if self._masked else ledger.amend
                return await store.write(amend, sender, request, self._quotas)
            case m.Claim():
                return await store.write(intake.claim, sender, request, self._quotas)
            case m.Check():
                return await store.read(intake.check, request)
            case m.Review():
                review = keeper.standing if self._masked else ledger.standing
                standing = await store.read(review, sender.family, request)
                if standing.edition != self._live.current.row.edition:
                    await self._live.refresh()
                return standing
            case m.Fetch():
                data = await self._extractor_file(request.sha256)
                return m.Chunk(data[request.offset : request.offset + limits.CHUNK_BYTES])
            case m.Translate():
                target = self._live.current.plan.spaces[0]
                return await store.read(_translation, request.space, target)
            case m.Whiten() if self._masked and self._masked.public:
                return self._masked.public.whitening
            case m.Ready():
                await store.write(presence.set_ready, sender.device, request)
                self._wake.set()
            case m.Unusable():
                reason = printable(request.reason)
                log.warning("Device %s cannot use an extractor: %s", sender.device[:8], reason)
                await store.write(presence.set_unusable, sender.device, request)
            case m.Poll():
                if request.receipt:
                    await store.read(entries.require, request.receipt)
                # Another process, or an operator's command, may be ahead of this one's last tick.
                await self._live.refresh()
        return m.Status()

    async def _extractor_file(self, sha256: str) -> bytes:
        """Return an extractor file, which is read once and kept while the plan names it."""
        plan = self._live.current.plan
        offered = {file.sha256 for file in (plan.extractor, plan.upgrade) if file}
        self._files = {name: task for name, task in self._files.items() if name in offered}
        if sha256 not in self._files:
            reading = self._store.read(fleet.extractor_data, sha256)
            self._files[sha256] = asyncio.create_task(reading)
        try:
            return await asyncio.shield(self._files[sha256])
        except FcilError:
            self._files.pop(sha256, None)
            raise


def _translation(db: sa.Connection, source: str, target: str) -> m.Translation:
    route = maps.route(db, source, target)
    return m.Translation(target, Array.of(route.matrix, 8), Array.of(route.offset))
