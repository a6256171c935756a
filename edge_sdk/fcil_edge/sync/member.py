"""What a `ClientSession` needs of a device: memory that outlasts a link."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from fcil_edge.storage.records import Identity
from fcil_proto.errors import ExtractorError, RefusedError
from fcil_proto.head import Head
from fcil_proto.messages import (
    Ack,
    Claim,
    ExtractorFile,
    LedgerEntry,
    Plan,
    Refusal,
    Review,
    Standing,
    Translation,
    Whitening,
)


class Outbox(Protocol):
    """A device's ledger entries. Each change is durable when its call returns."""

    @property
    def receipt(self) -> bytes:
        """The last receipt that the aggregator gave."""

    def begin_link(self) -> None: ...

    def begin_sharing(self, *, everything: bool) -> None:
        """Fix what `next_entry` may share, so that it ends while the app goes on learning.

        With `everything`, that includes what a call still under way has stored so far.
        """

    def offer_again(self) -> None:
        """Have `next_entry` offer the groups for which there was no room."""

    def next_entry(self, plan: Plan, skip: Collection[bytes]) -> Claim | LedgerEntry | None:
        """Return the next entry to send that is not in `skip`.

        A contribution is sent until it is answered.
        """

    def settle_claim(self, claim: Claim, taken: Collection[bytes]) -> None: ...

    def acknowledge(self, entry: LedgerEntry, ack: Ack) -> None: ...

    def note_refusal(self, entry: Claim | LedgerEntry, refusal: Refusal) -> bool:
        """Note that an entry was refused, and return whether it must wait to be tried again."""

    def acknowledged(self) -> Sequence[bytes]:
        """Return the ids of all entries that were acknowledged."""

    def mark_missing(self, ids: Collection[bytes], receipt: bytes, task: int) -> None:
        """Have these entries sent again, and note that no other is in a later task than `task`."""

    def last_task(self) -> int | None:
        """Return the latest task that holds an entry from this device."""

    def release_features(self, before_task: int) -> None:
        """Delete the features of tasks before `before_task`, since no round can use them."""

    def space_to_map(self) -> str | None:
        """Return an earlier space whose features the device's own head needs a map for."""

    def save_map(self, space: str, translation: Translation) -> None: ...

    # Only in a masked fleet

    def obstacle(self, plan: Plan) -> RefusedError | None:
        """Return why what the device holds cannot be masked, if it cannot."""

    def needs_whitening(self, plan: Plan) -> bool: ...

    def save_whitening(self, whitening: Whitening) -> None: ...


@dataclass(frozen=True)
class Equipment:
    """How a device stands with the extractors of a plan, once nothing is left to fetch."""

    unusable: dict[ExtractorFile, str] = field(default_factory=dict)
    """Why each of these extractor files cannot be used."""
    error: ExtractorError | None = None
    """The error, if any, for which the device can take no part until the plan changes."""


class FleetMember(Protocol):
    @property
    def outbox(self) -> Outbox: ...

    @property
    def identity(self) -> Identity: ...

    @property
    def head(self) -> Head | None: ...

    @property
    def edition(self) -> int:
        """The edition of the last `Standing`."""

    def save_identity(self, identity: Identity) -> None: ...

    def save_plan(self, plan: Plan) -> None:
        """Store the plan. Raises RefusedError if it reveals more than the device has agreed to."""

    def save_head(self, head: Head) -> None: ...

    def review(self, plan: Plan) -> Review: ...

    def save_standing(self, standing: Standing, asked: Review) -> None: ...

    def save_held_back(self, reason: str) -> None: ...

    def missing_extractor(self, plan: Plan) -> tuple[ExtractorFile, int] | None:
        """Return a file to fetch, and how much of it is here."""

    def save_chunk(self, file: ExtractorFile, data: bytes) -> bool:
        """Store a chunk of a file.

        Return False if that completed the file and it failed its hash.
        """

    def equip(self, plan: Plan) -> Equipment:
        """Take up the plan's extractors, and let go of others."""

    def is_willing(self, plan: Plan) -> bool:
        """Return whether to offer to join rounds."""
