"""Every message of protocol version 2. docs/reference/protocol.md tells their order.

A field that the reader does not know is ignored, so a field with a default can be added at any
time. A new message needs a feature, agreed in `Hello` and `Welcome`. Nothing here is stored as it
is: each store has record types of its own.
"""

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta

from fcil_proto import limits
from fcil_proto.arrays import Array, Bits, Floats
from fcil_proto.names import clean_name

SHORT_ID_BYTES = 8
DIGEST_BYTES = 6

Id: TypeAlias = Annotated[bytes, Meta(min_length=16, max_length=16)]
ShortId: TypeAlias = Annotated[bytes, Meta(min_length=SHORT_ID_BYTES, max_length=SHORT_ID_BYTES)]
Claims: TypeAlias = Annotated[tuple[ShortId, ...], Meta(max_length=limits.CLAIMS)]
Receipt: TypeAlias = Annotated[bytes, Meta(max_length=16)]
"""A name for a moment in the ledger's life, for the aggregator alone to read.

It is empty at first.
"""
Secret: TypeAlias = Annotated[bytes, Meta(min_length=32, max_length=32)]
Space: TypeAlias = Annotated[str, Meta(max_length=64)]
Sha256: TypeAlias = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Count: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]
Tag: TypeAlias = Annotated[int, Meta(ge=0, lt=2**53)]
"""A random number, small enough for JavaScript's numbers. 0 is none."""
Number: TypeAlias = Annotated[float, Meta(ge=0, le=limits.MAGNITUDE)]
Transform: TypeAlias = Literal["none", "sqrt-l2"]
Features: TypeAlias = Annotated[
    tuple[Annotated[str, Meta(max_length=64)], ...], Meta(max_length=64)
]
Columns: TypeAlias = Annotated[tuple[str, ...], Meta(max_length=limits.FEATURES)]
"""The names of a plain vector's values, in order."""
Recipe: TypeAlias = dict[str, bool | int | float | str | None]
"""What a method's aggregator half tells its device half."""
Digests: TypeAlias = Annotated[bytes, Meta(max_length=DIGEST_BYTES * (limits.CLASSES + 1))]
"""What a device holds of a head: the digest of the weights, then one for each class."""
GroupViews: TypeAlias = Annotated[int, Meta(ge=1, le=limits.GROUP_VIEWS)]
Epsilon: TypeAlias = Annotated[float, Meta(ge=limits.LEAST_EPSILON, le=limits.MOST_EPSILON)]
_Line: TypeAlias = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f]*\Z")]

NETWORK_TRAINING = "train-network"
"""The feature of a device that answers `TrainNetwork`."""
MASKED_SUMS = "masked"
"""The feature of a device that heeds `Plan.masking`. A masked fleet admits no other."""


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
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
    """The answer to anything that is not accepted. Only `retry` is worth trying again unchanged.

    The other codes are `malformed`, `unauthorised`, `revoked`, `cloned`, `extractor`, `limit`,
    `gap`, `basis` and `masked`. docs/reference/protocol.md tells what each asks of the device.
    """

    code: str
    reason: str


# Joining


class Credential(Record, frozen=True):
    """A secret that the device made, and the aggregator's proof that it was admitted."""

    secret: Secret
    voucher: Secret | None = None


class Hello(Message, frozen=True):
    """The first message. A device with no voucher yet gives `invite`, or `parent` if cloned.

    `connections` counts the welcomes that this credential has had. It tells a store that has
    gone back in time from a copy of the device that has moved on.
    """

    credential: Credential
    token: Id
    next_token: Id
    invite: Id | None = None
    parent: Credential | None = None
    connections: Count = 0
    receipt: Receipt = b""
    name: Annotated[_Line, Meta(max_length=100)] = ""
    features: Features = ()
    have: Digests = b""


class ExtractorFile(Record, frozen=True):
    sha256: Sha256
    length: Annotated[int, Meta(ge=1, le=limits.MESSAGE_BYTES)]
    space: Space
    dim: Annotated[int, Meta(ge=1, le=limits.FEATURES)]


class Masking(Record, frozen=True):
    """The terms of a masked fleet.

    Devices send pieces of about `piece_views` views, sealed to the public key `helper`.

    With `epsilon`, views first go through the `Whitening` whose SHA-256 is `whitening`.
    """

    helper: Secret
    piece_views: GroupViews
    epsilon: Epsilon | None = None
    whitening: Annotated[bytes, Meta(max_length=32)] = b""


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
    masking: Masking | None = None
    columns: Columns | None = None
    """The names of the columns, in a fleet of plain vectors.

    It is empty until an entry has named them.
    """


class Notice(Message, frozen=True):
    """News of the fleet's progress.

    The aggregator has decided on every task before `tasks`, and `tag` is the head in force.

    `held_back` says why that head lacks what came after its own `tasks`: `pin`, `rollback`, or
    `untrained` if the method needs rounds and found no device. `edition` changes whenever a
    `Standing` may have.
    """

    tag: Tag = 0
    tasks: Count = 0
    edition: Tag = 0
    held_back: str = ""
    untrained_from: Count | None = None

    @property
    def rounds_from(self) -> int:
        """The first task whose features a round may still need."""
        return self.tasks if self.untrained_from is None else self.untrained_from


class Welcome(Message, frozen=True):
    """The answer that admits a device.

    `features` are those of the hello that the aggregator has too. `gap` asks for `Check`.

    `fleet` is the id that the fleet's join codes carry.
    """

    voucher: Secret
    plan: Plan
    notice: Notice
    features: Features = ()
    gap: bool = False
    fleet: Annotated[bytes, Meta(max_length=SHORT_ID_BYTES)] = b""


class Fetch(Message, frozen=True):
    """A request for the extractor file from `offset` on, which is answered by one `Chunk`."""

    sha256: Sha256
    offset: Count


class Chunk(Message, frozen=True):
    data: Annotated[bytes, Meta(min_length=1)]


class Unusable(Message, frozen=True):
    """A report that the device cannot run this extractor file.

    It is shown until the device's next hello.
    """

    sha256: Sha256
    reason: Annotated[_Line, Meta(max_length=300)]


class Translate(Message, frozen=True):
    """A request for the map that takes features from another space into the fleet's.

    `limit` is as in `Pull`.
    """

    space: Space
    limit: Count | None = None


class Translation(Message, frozen=True):
    """The answer to `Translate`: new = old @ matrix + offset, on transformed features."""

    space: Space
    matrix: Array
    offset: Array

    def apply(self, features: Floats) -> Floats:
        return features @ self.matrix.values() + self.offset.values()


class Whiten(Message, frozen=True):
    """A request for the plan's `Whitening`. `limit` is as in `Pull`."""

    limit: Count | None = None


class Whitening(Message, frozen=True):
    """The answer to `Whiten`.

    A transformed feature x becomes matrix @ ((x - centre) / scale), scaled to unit length.
    """

    centre: Array
    scale: Array
    matrix: Array


# The ledger


class Groups(Record, frozen=True):
    """Disjoint groups of one class: their ids, their counts of views, their means [groups, dim].

    `images` counts each group's images, if any group has more than views. During an upgrade,
    `paired` has the means of the same groups under the new extractor. `guesses` tells, for each
    group, what the fleet's head took its views for before they were learned: a position in
    `Contribute.guessed`, a count, a position, a count and so on.
    """

    name: str
    ids: tuple[ShortId, ...]
    views: Annotated[tuple[GroupViews, ...], Meta(min_length=1, max_length=limits.GROUPS)]
    means: Array
    paired: Array | None = None
    images: tuple[Count, ...] = ()
    guesses: tuple[tuple[Count, ...], ...] = ()

    def __post_init__(self) -> None:
        clean_name(self.name)
        count = len(self.views)
        if len(self.ids) != count or {len(self.images), len(self.guesses)} - {0, count}:
            raise ValueError("ids, views, images and guesses have one item for each group")
        for views, pairs in zip(self.views, self.guesses, strict=False):
            if len(pairs) % 2 or sum(pairs[1::2]) > views or 0 in pairs[1::2]:
                raise ValueError("a group's guesses are pairs that count some of its views")


class Claim(Message, frozen=True):
    """A request to reserve `claims` for the contribution `id`, all or none.

    It comes before any mean is sent.

    Copies of one state folder derive the same claim from the same held images, so only one of them
    gets to share those.
    """

    id: Id
    claims: Claims


class Claimed(Message, frozen=True):
    """The answer to `Claim`. `taken` are the claims that another contribution has."""

    taken: Claims = ()


class Contribute(Message, frozen=True):
    """A ledger entry that adds groups. `receipt` is the last one that the device was given.

    With `basis`, the name of a head, its means are as `fcil_proto.means` gives them. `revision`
    is that of all its groups. They replace removed ones of the same ids and a lower revision.
    """

    id: Id
    space: Space
    classes: Annotated[tuple[Groups, ...], Meta(min_length=1, max_length=limits.GROUPS)]
    paired_space: Space | None = None
    receipt: Receipt = b""
    claims: Claims = ()
    guessed: Annotated[tuple[str, ...], Meta(max_length=limits.CLASSES)] = ()
    basis: Annotated[bytes, Meta(max_length=DIGEST_BYTES)] = b""
    revision: Count = 0
    columns: Columns = ()
    """The names of plain vectors' columns, given while the plan's are empty.

    The fleet takes the first, and refuses any others.
    """

    @property
    def group_ids(self) -> list[bytes]:
        return [group for item in self.classes for group in item.ids]

    def __post_init__(self) -> None:
        if sum(len(groups.views) for groups in self.classes) > limits.GROUPS:
            raise ValueError(f"a contribution holds at most {limits.GROUPS} groups")
        for name in self.guessed:
            clean_name(name)
        positions = (n for groups in self.classes for pairs in groups.guesses for n in pairs[::2])
        if max(positions, default=-1) >= len(self.guessed):
            raise ValueError("a guess is past the end of `guessed`")


class Seal(Record, frozen=True, array_like=True):
    """An encoded `Label`, and a `box` in which the helper finds the seed of a piece's mask."""

    label: Annotated[bytes, Meta(max_length=2048)]
    box: Annotated[bytes, Meta(min_length=112, max_length=112)]


class Piece(Record, frozen=True, array_like=True):
    """A masked sum of views.

    `masked` is the sum of its views plus its mask. `id` is as a group's.
    """

    id: ShortId
    images: Count
    seal: Seal
    masked: bytes


class Pool(Message, frozen=True):
    """A ledger entry of a masked fleet. It adds pieces, which wait to be summed in batches."""

    id: Id
    pieces: Annotated[tuple[Piece, ...], Meta(min_length=1, max_length=limits.GROUPS)]
    receipt: Receipt = b""
    claims: Claims = ()
    revision: Count = 0
    columns: Columns = ()
    """The names of plain vectors' columns. This and `revision` are as in `Contribute`."""

    @property
    def group_ids(self) -> list[bytes]:
        return [piece.id for piece in self.pieces]


class Change(Record, frozen=True, array_like=True):
    """What one of the device's groups is from now on: of the class `name` or, with None, withdrawn.

    It applies only if `revision` is above the group's, which starts at 0, so the order in which
    changes arrive does not matter. `paired` is the group's mean [dim] in `Amend.paired_space`.
    A piece that gets a name gets a new `seal` with it.
    """

    group: ShortId
    revision: Count
    name: str | None
    paired: Array | None = None
    seal: Seal | None = None

    def __post_init__(self) -> None:
        if self.name is not None:
            clean_name(self.name)


class Amend(Message, frozen=True):
    """A ledger entry that relabels, withdraws, brings back or pairs groups."""

    id: Id
    changes: Annotated[tuple[Change, ...], Meta(min_length=1, max_length=limits.GROUPS)]
    paired_space: Space | None = None
    receipt: Receipt = b""


class Ack(Message, frozen=True):
    """The answer that a ledger entry is on disk, in `task`.

    `no_room` has the positions, in its `classes` or `changes`, of those that name a new class for
    which there is no room, and `reason` says why. Such groups were not stored, and such a change
    withdrew its group. A later entry may offer them again.

    `lacking` has the positions of changes that did nothing, since the ledger has no mean of their
    groups: it never had one, or removed it under another name. They may be contributed again.
    """

    task: Count
    receipt: Receipt
    no_room: tuple[Count, ...] = ()
    reason: str = ""
    lacking: tuple[Count, ...] = ()


class Check(Message, frozen=True):
    """A request to know which of these acknowledged entries the ledger lacks."""

    ids: Annotated[tuple[Id, ...], Meta(max_length=limits.CHECKED_ENTRIES)]


class Missing(Message, frozen=True):
    """The answer to `Check`: the entries that are to be sent again.

    `receipt` stands for the ledger as it is now.

    `task` is the latest that has one of the others. A copy of the device may have sent them again,
    into an earlier task than they were first acknowledged in.
    """

    ids: tuple[Id, ...]
    receipt: Receipt
    task: Count = 0


class Review(Message, frozen=True):
    """A request for what the operator and the aggregator have made of this device's groups.

    It also asks which batch each of `pieces` is in. Any of `groups` that the ledger lacks is
    answered as removed. With `since`, the last `Standing.mark`, it asks only for what has changed.
    """

    pieces: Annotated[tuple[ShortId, ...], Meta(max_length=limits.CHECKED_ENTRIES)] = ()
    groups: Annotated[tuple[ShortId, ...], Meta(max_length=limits.CHECKED_ENTRIES)] = ()
    since: Receipt = b""


class LeftOutGroups(Record, frozen=True):
    """Groups that no head reads. docs/reference/protocol.md lists the reasons.

    `cause` is `expired` or `blocked` for groups that a rule of the operator's has `dropped`.
    """

    reason: str
    groups: tuple[ShortId, ...]
    looks_like: str = ""
    cause: str = ""


class Pooled(Record, frozen=True, array_like=True):
    """The batch that a piece is in: its number, and the `views` that it has in all."""

    piece: ShortId
    batch: Annotated[int, Meta(ge=0, lt=2**53)]
    views: GroupViews


class Standing(Message, frozen=True):
    """The answer to `Review`.

    `aliases` gives, for each earlier name of a renamed or merged class, its name now.

    If it `is_partial`, a group that it does not name keeps its reason, unless that was `disputed`
    or `harmful`. `blocked` has every name of the classes that the operator keeps out.
    """

    edition: Tag
    aliases: dict[str, str] = {}
    left_out: tuple[LeftOutGroups, ...] = ()
    pooled: tuple[Pooled, ...] = ()
    mark: Receipt = b""
    is_partial: bool = False
    blocked: tuple[str, ...] = ()


class Ready(Message, frozen=True):
    """A report that the device has sent all it has for `task`.

    If `willing`, it offers to join rounds.
    """

    task: Count
    willing: bool = False


# Heads


class Poll(Message, frozen=True):
    """A request for the newest notice."""

    receipt: Receipt = b""


class Status(Message, frozen=True):
    """The answer to `Poll`, `Ready` and `Unusable`. Any newer plan or notice came just before."""


class Pull(Message, frozen=True):
    """A request for the head in force, unless it would be longer than `limit` bytes."""

    limit: Count | None = None


class ClassEntry(Record, frozen=True, array_like=True):
    digest: Annotated[bytes, Meta(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]
    id: Count
    name: str
    views: Annotated[int, Meta(ge=1)]
    prototype: Array


class Weights(Record, frozen=True, array_like=True):
    """A head's matrix [classes, features], with each feature's weights times exp(columns)."""

    matrix: Array
    columns: Array | None = None


class Model(Message, frozen=True):
    """A head. A number in `classes`, or no `weights`, refers to the head that the device holds.

    That is the last one sent on this link or, before any, the one described in `Hello.have`.
    If `relative`, the weights are what to add to that head's, class by class.
    A published head has a `tag`, and was made from the tasks before `tasks`.
    """

    space: Space
    transform: Transform
    classes: Annotated[tuple[ClassEntry | Count, ...], Meta(max_length=limits.CLASSES)]
    digest: bytes
    weights: Weights | None
    bias: Array
    scale: Number
    spread: Number
    tag: Tag = 0
    tasks: Count = 0
    relative: bool = False
    scaling: Array | None = None
    """For plain vectors, [2, dim]: the centre and the scale that standardise each column."""
    variation: Number = 0.0
    """How much a view's squared distance from its prototype varies, as a share of `spread`."""


# Rounds


class Train(Message, frozen=True):
    """A round on the head. Only the device half of the fleet's method reads `recipe`."""

    token: Count
    model: Model
    recipe: Recipe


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


LedgerEntry: TypeAlias = Contribute | Pool | Amend
AnyMessage: TypeAlias = (
    (Part | Refusal | Hello | Plan | Notice | Welcome)
    | (Fetch | Chunk | Unusable | Translate | Translation | Whiten | Whitening)
    | (Claim | Claimed | LedgerEntry | Ack | Check | Missing | Review | Standing | Ready)
    | (Poll | Status | Pull | Model | Train | TrainNetwork | Update)
)
