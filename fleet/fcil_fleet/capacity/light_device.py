"""Devices with no thread, disk or extractor, for load tests and estimates.

They run the SDK's own `ClientSession`. Only what it reads and writes is made up.
"""

import asyncio
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from weakref import WeakValueDictionary

import numpy as np
from msgspec.structs import replace

from fcil_edge.storage.records import Identity
from fcil_edge.storage.store import new_identity
from fcil_edge.sync import greeting
from fcil_edge.sync.client import Client, Hooks
from fcil_edge.sync.events import AnswerRound, Goal, SyncRequest
from fcil_edge.sync.member import Equipment
from fcil_edge.sync.session import Preferences
from fcil_proto.arrays import Array
from fcil_proto.head import Head
from fcil_proto.messages import (
    Ack,
    Claim,
    Contribute,
    ExtractorFile,
    LedgerEntry,
    Plan,
    Refusal,
    Review,
    Standing,
    Translation,
    Update,
    Whitening,
)
from fcil_proto.meter import Meter

_HEADS: WeakValueDictionary[int, Head] = WeakValueDictionary()
"""The heads that members hold, by tag. Without it, thousands would each keep a copy of one head."""


class MemoryOutbox:
    """An `Outbox` of ready-made contributions. It keeps none once it is acknowledged."""

    def __init__(self) -> None:
        self.unsent: list[Contribute] = []
        self.receipt = b""
        self.acknowledged_views = 0
        self._last_task: int | None = None

    def next_entry(self, plan: Plan, skip: Collection[bytes]) -> Contribute | None:
        waiting = (replace(e, receipt=self.receipt) for e in self.unsent if e.id not in skip)
        return next(waiting, None)

    def acknowledge(self, entry: LedgerEntry, ack: Ack) -> None:
        sent = next(own for own in self.unsent if own.id == entry.id)
        self.unsent.remove(sent)
        accepted = (item for place, item in enumerate(sent.classes) if place not in ack.no_room)
        self.acknowledged_views += sum(sum(item.views) for item in accepted)
        self.receipt, self._last_task = ack.receipt, ack.task

    def note_refusal(self, entry: Claim | LedgerEntry, refusal: Refusal) -> bool:
        return True

    def acknowledged(self) -> Sequence[bytes]:
        return ()

    def mark_missing(self, ids: Collection[bytes], receipt: bytes, task: int) -> None:
        self.receipt = receipt

    def last_task(self) -> int | None:
        return self._last_task

    def space_to_map(self) -> str | None:
        return None

    # It holds no features, so there is nothing to group, claim, delete or translate.

    def begin_link(self) -> None: ...

    def begin_sharing(self, *, everything: bool) -> None: ...

    def offer_again(self) -> None: ...

    def settle_claim(self, claim: Claim, taken: Collection[bytes]) -> None: ...

    def release_features(self, before_task: int) -> None: ...

    def save_map(self, space: str, translation: Translation) -> None: ...

    # It cannot mask.

    def obstacle(self, plan: Plan) -> None: ...

    def needs_whitening(self, plan: Plan) -> bool:
        return False

    def save_whitening(self, whitening: Whitening) -> None: ...


class MemoryMember:
    """A `Member` in memory. Put contributions in `outbox.unsent`, then give its session `Taught`.

    Args:
        code: A join code.
        authority: The certificate that the code pins, if that is known already.
        willing: Whether it offers to join rounds.
    """

    def __init__(self, code: str, authority: bytes = b"", *, willing: bool = False) -> None:
        self.identity = replace(greeting.with_code(new_identity(), code, None), authority=authority)
        self.outbox = MemoryOutbox()
        self.head: Head | None = None
        self.edition = 0
        self.willing = willing

    def save_identity(self, identity: Identity) -> None:
        self.identity = identity

    def save_head(self, head: Head) -> None:
        self.head = _HEADS.setdefault(head.model.tag, head)

    def review(self, plan: Plan) -> Review:
        return Review()

    def save_standing(self, standing: Standing, asked: Review) -> None:
        self.edition = standing.edition

    def is_willing(self, plan: Plan) -> bool:
        return self.willing

    # It runs no extractor, and keeps nothing for an app.

    def missing_extractor(self, plan: Plan) -> tuple[ExtractorFile, int] | None:
        return None

    def save_chunk(self, file: ExtractorFile, data: bytes) -> bool:
        return True

    def equip(self, plan: Plan) -> Equipment:
        return Equipment()

    def save_plan(self, plan: Plan) -> None: ...

    def save_held_back(self, reason: str) -> None: ...


class LightDevice:
    """A `MemoryMember` on a real link, which `client.run` keeps up. It pulls only in a sync."""

    def __init__(self, member: MemoryMember, meter: Meter) -> None:
        self.member = member
        self.client = Client(member, Preferences(pace=None), meter, Hooks(_answer_with_the_head))

    async def reach(self, goal: Goal) -> None:
        """Reach `goal`, trying again across cuts. Raises the FcilError of any refusal."""
        future: Future[None] = Future()
        self.client.submit(SyncRequest(goal), future)
        await asyncio.wrap_future(future)


async def visit(member: MemoryMember, meter: Meter, goal: Goal) -> None:
    """Connect, reach the goal and leave, as a device does that has `background=False`."""
    device = LightDevice(member, meter)
    running = asyncio.create_task(device.client.run())
    try:
        await device.reach(goal)
    finally:
        device.client.stop()
        await asyncio.wait([running])


async def _answer_with_the_head(asked: AnswerRound) -> Update:
    if asked.head is None:
        return Update(asked.request.token)
    # A change, or the aggregator would not send the same weights again.
    matrix = Array.of(asked.head.packed_weights.matrix.values() + np.float32(1e-3))
    return Update(asked.request.token, {"weights": matrix, "bias": asked.head.model.bias})
