"""Every message of protocol version 1. docs/protocol.md tells how they follow one another."""

from typing import Annotated, Literal, TypeAlias

import msgspec
import numpy as np
from msgspec import Meta

from fcil_proto import limits
from fcil_proto.arrays import Array, Bits, Floats
from fcil_proto.names import clean_name

Id: TypeAlias = Annotated[bytes, Meta(min_length=16, max_length=16)]
Secret: TypeAlias = Annotated[bytes, Meta(min_length=32, max_length=32)]
Space: TypeAlias = Annotated[str, Meta(max_length=64)]
Sha256: TypeAlias = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Count: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]
Number: TypeAlias = Annotated[float, Meta(ge=0, le=limits.MAGNITUDE)]
Transform: TypeAlias = Literal["none", "sqrt-l2"]

DIGEST_BYTES = 6
Digests: TypeAlias = Annotated[bytes, Meta(max_length=DIGEST_BYTES * (limits.CLASSES + 1))]
"""What a device holds of a head: the digest of the weights, then one for each class."""


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A part of a message. A field that has its default is left out."""


class Message(Record, frozen=True, tag=str.lower):
    """A msgpack map whose `type` is the class name in lower case."""


class Part(Message, frozen=True):
    """A slice of the encoding of a long message."""

    data: Annotated[bytes, Meta(min_length=1)]
    last: bool

    def __post_init__(self) -> None:
        if not self.last and len(self.data) != limits.PART_BYTES:
            raise ValueError(f"every part but the last holds {limits.PART_BYTES} bytes")


class Refusal(Message, frozen=True):
    """The answer to anything that is not accepted. Only `retry` is worth trying again."""

    code: Literal["malformed", "unauthorised", "revoked", "cloned", "extractor", "limit", "retry"]
    reason: str


# Joining


class Credential(Record, frozen=True):
    """A secret that the device made, and the aggregator's proof that it was admitted."""

    secret: Secret
    voucher: Secret | None = None


class Hello(Message, frozen=True):
    """The first message. A device with no voucher yet gives `invite`, or `parent` if cloned."""

    credential: Credential
    token: Id
    next_token: Id
    invite: Id | None = None
    parent: Credential | None = None
    last_ack: Id | None = None
    name: Annotated[str, Meta(max_length=100, pattern=r"\A[^\x00-\x1f\x7f-\x9f]*\Z")] = ""
    trainer: bool = False
    have: Digests = b""


class ExtractorFile(Record, frozen=True):
    sha256: Sha256
    length: Annotated[int, Meta(ge=1, le=limits.MESSAGE_BYTES)]
    space: Space
    dim: Annotated[int, Meta(ge=1, le=limits.FEATURES)]


class Plan(Message, frozen=True):
    """What the fleet asks of its devices. It is sent again whenever it changes."""

    method: str
    transform: Transform
    groups: Annotated[int, Meta(ge=1, le=limits.GROUPS)]
    bits: Bits
    rounds: bool
    heartbeat: Annotated[float, Meta(gt=0, le=3600)]
    extractor: ExtractorFile | None = None
    upgrade: ExtractorFile | None = None
    spaces: tuple[Space, ...] = ()


class Notice(Message, frozen=True):
    """The newest head, which covers every task before `tasks`. `tag` is 0 if there is none."""

    tag: int = 0
    tasks: Count = 0


class Welcome(Message, frozen=True):
    """`ledger` is set when `last_ack` is unknown, and lists the device's stored contributions."""

    voucher: Secret
    plan: Plan
    notice: Notice
    ledger: list[Id] | None = None


class Fetch(Message, frozen=True):
    """Asks for the extractor file from `offset` on, and is answered by one `Chunk`."""

    sha256: Sha256
    offset: Count


class Chunk(Message, frozen=True):
    data: Annotated[bytes, Meta(min_length=1)]


class Translate(Message, frozen=True):
    """Asks how to carry features from another space into the fleet's. `limit` is as in `Pull`."""

    space: Space
    limit: Count | None = None


class Translation(Message, frozen=True):
    """new = old @ matrix + offset, on transformed features."""

    space: Space
    matrix: Array
    offset: Array

    def apply(self, features: Floats) -> Floats:
        return features @ self.matrix.values() + self.offset.values()


# Contributing


class Groups(Record, frozen=True):
    """Disjoint groups of one class: their sizes, and their means [groups, features].

    During an upgrade, `paired` holds the means of the same groups under the new extractor.
    """

    name: str
    counts: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=limits.GROUP_IMAGES)], ...],
        Meta(min_length=1, max_length=limits.GROUPS),
    ]
    means: Array
    paired: Array | None = None

    def __post_init__(self) -> None:
        clean_name(self.name)


class Contribute(Message, frozen=True):
    id: Id
    space: Space
    classes: Annotated[tuple[Groups, ...], Meta(min_length=1, max_length=limits.GROUPS)]
    paired_space: Space | None = None

    def __post_init__(self) -> None:
        if sum(len(groups.counts) for groups in self.classes) > limits.GROUPS:
            raise ValueError(f"a contribution holds at most {limits.GROUPS} groups")


class Ack(Message, frozen=True):
    """The contribution is on disk, in `task`. `classes` has the id of each class it named."""

    task: Count
    classes: tuple[Count, ...]


class Ready(Message, frozen=True):
    """The device has sent all it has for `task`. If `willing`, it offers to join rounds."""

    task: Count
    willing: bool = False


# Heads


class Poll(Message, frozen=True):
    """Asks for the newest head's notice."""


class Status(Message, frozen=True):
    """The answer to `Poll` and `Ready`."""

    notice: Notice


class Pull(Message, frozen=True):
    """Asks for the newest head, unless it would be longer than `limit` bytes."""

    limit: Count | None = None


class ClassEntry(Record, frozen=True, array_like=True):
    digest: Annotated[bytes, Meta(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]
    id: Count
    name: str
    samples: Annotated[int, Meta(ge=1)]
    prototype: Array


class Weights(Record, frozen=True, array_like=True):
    """matrix [classes, features], with each feature's weights multiplied by exp(columns)."""

    matrix: Array
    columns: Array | None = None

    def values(self) -> Floats:
        matrix = self.matrix.values()
        return matrix * np.exp(self.columns.values()) if self.columns else matrix


class Model(Message, frozen=True):
    """A head. A number in `classes`, or no `weights`, refers to the head that the device holds.

    That is the last one sent on this link or, before any, the one described in `Hello.have`.
    """

    notice: Notice
    space: Space
    transform: Transform
    classes: Annotated[tuple[ClassEntry | Count, ...], Meta(max_length=limits.CLASSES)]
    digest: bytes
    weights: Weights | None
    bias: Array
    scale: Number
    spread: Number


# Rounds


class Sgd(Record, frozen=True, tag="sgd"):
    """Local training as in FCLPF. The answer is the trained weights and bias.

    `gain` multiplies the weights' gradient, as if features were its square root times as long.
    """

    epochs: Annotated[int, Meta(ge=1, le=1000)]
    batch: Annotated[int, Meta(ge=1)]
    rate: Number
    decay: Number
    seed: Count
    pseudo: bool
    proximal: Number = 0.0
    gain: Number = 1.0
    components: Annotated[int, Meta(ge=1)] | None = None


class Refine(Record, frozen=True, tag="refine"):
    """Asks for the loss of the head and, with `bits`, for its gradient."""

    bits: Bits | None = None


class Train(Message, frozen=True):
    """A round on the head."""

    token: Count
    model: Model
    recipe: Sgd | Refine


class TrainNetwork(Message, frozen=True):
    """A round on the whole network. Only the device's trainer reads `recipe`."""

    token: Count
    round: Count
    rounds: Count
    seed: Count
    recipe: dict[str, str]
    arrays: dict[str, Array]


class Update(Message, frozen=True):
    """The answer to a round. With no arrays, the device sits it out."""

    token: Count
    arrays: dict[str, Array] = {}


def answer_shapes(request: Train | TrainNetwork) -> dict[str, tuple[int, ...]]:
    """The arrays that an update must hold, for a request that leaves nothing out."""
    if isinstance(request, TrainNetwork):
        return {name: array.shape for name, array in request.arrays.items()}
    assert request.model.weights is not None
    head = {"weights": request.model.weights.matrix.shape, "bias": request.model.bias.shape}
    if isinstance(request.recipe, Sgd):
        return head
    return {"loss": (1,)} | (head | {"mass": head["bias"]} if request.recipe.bits else {})


AnyMessage: TypeAlias = (
    Part
    | Refusal
    | Hello
    | Plan
    | Notice
    | Welcome
    | Fetch
    | Chunk
    | Translate
    | Translation
    | Contribute
    | Ack
    | Ready
    | Poll
    | Status
    | Pull
    | Model
    | Train
    | TrainNetwork
    | Update
)
