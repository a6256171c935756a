"""What an aggregator asks of the helper, and the answers. docs/protocol.md has the exchange."""

from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec import Meta

from fcil_proto import limits
from fcil_proto.messages import Count, Epsilon, GroupViews, Seal, Secret
from fcil_proto.sockets import link

REQUEST_PIECES = limits.BATCH_PIECES
REQUEST_BATCHES = 128
WEBSOCKET_OPTIONS: dict[str, Any] = link.WEBSOCKET_OPTIONS | {
    "subprotocols": ["fcil-helper.1"],
    "max_size": 32 * 1024 * 1024,
}


def bearer(secret: bytes) -> str:
    """The `Authorization` header of an aggregator."""
    return f"Bearer {secret.hex()}"


class _Record(msgspec.Struct, frozen=True, tag=str.lower):
    pass


class AskRules(_Record, frozen=True):
    epsilon: Epsilon | None


class Rules(_Record, frozen=True):
    """The least views and devices in a batch. `noise` is its deviation, in lengths of a view."""

    views: GroupViews
    devices: GroupViews
    noise: Annotated[float, Meta(ge=0, le=limits.MAGNITUDE)]


class Unmask(_Record, frozen=True):
    batches: Annotated[tuple[tuple[Seal, ...], ...], Meta(max_length=REQUEST_BATCHES)]

    def __post_init__(self) -> None:
        if sum(map(len, self.batches)) > REQUEST_PIECES:
            raise ValueError(f"a request has at most {REQUEST_PIECES} pieces")


class Masks(_Record, frozen=True):
    """Taking `words` off the sum of a batch's masked pieces leaves their sum, and any noise."""

    batch: Secret
    words: bytes


class Taken(msgspec.Struct, array_like=True, frozen=True):
    """The piece at `position` is one of the `pieces` of another batch."""

    position: Count
    batch: Secret
    pieces: Count


class Declined(_Record, frozen=True):
    """No piece was used up. Those at the positions `invalid` can be in no batch as they are."""

    reason: str
    invalid: tuple[Count, ...] = ()
    taken: tuple[Taken, ...] = ()


Verdict: TypeAlias = Masks | Declined


class Verdicts(_Record, frozen=True):
    """One for each batch, in order."""

    batches: tuple[Verdict, ...]
