"""What an aggregator asks of the helper, and the answers. See docs/reference/protocol.md."""

from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec import Meta

from fcil_proto import limits
from fcil_proto.messages import SHORT_ID_BYTES, Count, Epsilon, GroupViews, Seal, Secret, Space, Tag
from fcil_proto.sockets import link

REQUEST_PIECES = limits.BATCH_PIECES
REQUEST_BATCHES = 128
COPY_BYTES = 8 * 1024 * 1024
"""The most bytes in a batch's copy.

A message takes no more copies once it has this much of them.
"""
WEBSOCKET_OPTIONS: dict[str, Any] = link.WEBSOCKET_OPTIONS | {
    "subprotocols": ["fcil-helper.1"],
    "max_size": 32 * 1024 * 1024,
}


def bearer(secret: bytes) -> str:
    """Return the `Authorization` header with which an aggregator proves itself to the helper."""
    return f"Bearer {secret.hex()}"


class _TaggedRequest(msgspec.Struct, frozen=True, tag=str.lower):
    pass


class AskRules(_TaggedRequest, frozen=True):
    """A request for `Rules`, which states the fleet's ε, its id, and its extractors' spaces."""

    epsilon: Epsilon | None
    fleet: Annotated[bytes, Meta(max_length=SHORT_ID_BYTES)] = b""
    spaces: Annotated[tuple[Space, ...], Meta(max_length=1024)] = ()


class Unapproved(_TaggedRequest, frozen=True):
    """The answer that the helper serves other terms, until its operator approves the fleet's."""


class Rules(_TaggedRequest, frozen=True):
    """The helper's rules for a batch: its fewest views and devices, and its noise.

    `noise` is the noise's deviation, in lengths of a view. `last_copy` is the number of the newest
    `BatchCopy` that the helper has.
    """

    views: GroupViews
    devices: GroupViews
    noise: Annotated[float, Meta(ge=0, le=limits.MAGNITUDE)]
    last_copy: Tag = 0


class Inspect(_TaggedRequest, frozen=True):
    """A request to name the pieces that can be in no new batch.

    The answer is `Verdicts`, with one verdict.
    """

    seals: Annotated[tuple[Seal, ...], Meta(max_length=REQUEST_PIECES)]


class Unmask(_TaggedRequest, frozen=True):
    """A request for the masks of some batches, each given as its pieces' seals."""

    batches: Annotated[tuple[tuple[Seal, ...], ...], Meta(max_length=REQUEST_BATCHES)]

    def __post_init__(self) -> None:
        if sum(map(len, self.batches)) > REQUEST_PIECES:
            raise ValueError(f"a request has at most {REQUEST_PIECES} pieces")


class Masks(_TaggedRequest, frozen=True):
    """A batch's masks.

    Taking `words` off the sum of its masked pieces leaves their sum, and any noise.
    """

    batch: Secret
    words: bytes


class Taken(msgspec.Struct, array_like=True, frozen=True):
    """A note that the piece at `position` is one of the `pieces` of another batch."""

    position: Count
    batch: Secret
    pieces: Count


class Declined(_TaggedRequest, frozen=True):
    """A refusal, which used up no piece.

    The pieces at the positions `invalid` can be in no batch as they are.
    """

    reason: str
    invalid: tuple[Count, ...] = ()
    taken: tuple[Taken, ...] = ()


Verdict: TypeAlias = Masks | Declined


class Verdicts(_TaggedRequest, frozen=True):
    """The helper's verdict on each batch, in order."""

    batches: tuple[Verdict, ...]


class BatchCopy(msgspec.Struct, array_like=True, frozen=True):
    """What a restored aggregator needs of a batch, encrypted. Empty `content` deletes it."""

    batch: Secret
    content: Annotated[bytes, Meta(max_length=COPY_BYTES)]


class Keep(_TaggedRequest, frozen=True):
    """A request to keep copies. Each replaces the last of its batch, and gets the next number."""

    copies: Annotated[tuple[BatchCopy, ...], Meta(max_length=REQUEST_BATCHES)]


class Recall(_TaggedRequest, frozen=True):
    """A request for the next few copies whose numbers are above `after`."""

    after: Tag


class Copies(_TaggedRequest, frozen=True):
    """The answer to `Keep` and `Recall`. `last` is the number of the last one kept or sent."""

    last: Tag
    copies: tuple[BatchCopy, ...] = ()


HelperRequest: TypeAlias = AskRules | Inspect | Unmask | Keep | Recall
HelperAnswer: TypeAlias = Rules | Unapproved | Verdicts | Copies | Declined
