"""The aggregator's side of the protocol for one link: events come in, and actions go out.

It has no socket, store or clock. `DeviceSession` carries out the actions, in order.
"""

import enum
import math
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from fcil_aggregator.serving.checks import checked_amendment, checked_contribution, checked_pieces
from fcil_aggregator.serving.recent_heads import RecentHeads
from fcil_aggregator.store.access import Admission
from fcil_aggregator.store.snapshot import Offer
from fcil_learning.methods.base import Shapes
from fcil_proto import limits
from fcil_proto import messages as m
from fcil_proto.arrays import WHOLE
from fcil_proto.codec import encode, kind_of
from fcil_proto.errors import FcilError, ProtocolError, RefusedError
from fcil_proto.head import Head, digest
from fcil_proto.means import without_basis

_FEATURES = m.NETWORK_TRAINING, m.MASKED_SUMS
_ARRAY_OVERHEAD = 1024


class ServerSessionState(enum.Enum):
    GREETING = enum.auto()
    """The session is waiting for `hello`."""
    ADMITTING = enum.auto()
    IDLE = enum.auto()
    ANSWERING = enum.auto()
    """A request is with the store."""
    CLOSED = enum.auto()


class SendAnswer(NamedTuple):
    """The action to send a message.

    `is_download` marks a long answer, which waits its turn among other links' downloads.
    """

    message: m.Message
    is_download: bool = False


class Admit(NamedTuple):
    """The action to have the store admit the device, and call `admitted` or `failed`."""

    hello: m.Hello


class Perform(NamedTuple):
    """The action to have the store carry out a request, and call `performed` or `failed`."""

    request: m.Message


class Deliver(NamedTuple):
    """The action to hand an update to the round that asked for it."""

    update: m.Update


Action: TypeAlias = SendAnswer | Admit | Perform | Deliver


class Encoded(NamedTuple):
    message: m.Message
    data: bytes


class RoundRequest:
    """What one round asks of any number of links. `token` must be new to each of them."""

    def __init__(
        self, token: int, request: m.Train | m.TrainNetwork, head: Head | None, shapes: Shapes
    ) -> None:
        self.token, self.head, self.shapes = token, head, shapes
        size = sum(4 * math.prod(shape) + _ARRAY_OVERHEAD for shape in shapes.values())
        self.longest_update = size + limits.REQUEST_BYTES
        self._request = replace(request, token=token)
        self._by_model: dict[int, Encoded] = {}

    def encoded(self, model: m.Model | None) -> Encoded:
        """Return the request encoded with the `model` that a link needs.

        Most need the same one, and share the bytes.
        """
        if id(model) not in self._by_model:  # The message keeps the model, and so its id, in use.
            message = replace(self._request, model=model) if model else self._request
            self._by_model[id(model)] = Encoded(message, encode(message))
        return self._by_model[id(model)]


class SessionCore:
    """The protocol's state for one link.

    Once its state is `CLOSED`, the link is closed after the last actions.
    """

    def __init__(self, recent: RecentHeads) -> None:
        self._recent = recent
        self.state = ServerSessionState.GREETING
        self.message_limit = limits.HELLO_BYTES
        self._request: m.Message | None = None
        self._have = self._have_name = b""
        self._told: tuple[m.Plan, m.Notice] | None = None
        self._rounds: dict[int, Shapes] = {}

    def head_needed_for(self, message: m.Message) -> bytes | None:
        """Return the name of any head to have among the recent ones before `message` is taken."""
        if isinstance(message, m.Contribute):
            return message.basis or None
        return (self._have_name or None) if isinstance(message, m.Pull | m.Ready) else None

    def is_expected_update(self, message: m.Message) -> bool:
        return isinstance(message, m.Update) and message.token in self._rounds

    def received(self, message: m.Message, offer: Offer) -> list[Action]:
        try:
            if self.state is ServerSessionState.GREETING:
                return self._greet(message, offer)
            if isinstance(message, m.Update):
                return self._take_update(message)
            self._request, self.state = message, ServerSessionState.ANSWERING
            return self._answer(message, offer)
        except (ProtocolError, RefusedError) as error:
            return self.failed(error)

    def _greet(self, message: m.Message, offer: Offer) -> list[Action]:
        if not isinstance(message, m.Hello):
            raise ProtocolError("The first message must be `hello`.")
        if offer.plan.masking and m.MASKED_SUMS not in message.features:
            raise RefusedError("masked", "This is a masked fleet, and the device cannot mask.")
        self._request, self._have, self.state = message, message.have, ServerSessionState.ADMITTING
        self._have_name = digest(message.have) if message.have else b""
        return [Admit(message)]

    def admitted(self, admission: Admission, offer: Offer) -> list[Action]:
        hello, self._request = self._request, None
        assert isinstance(hello, m.Hello)
        self.state, self.message_limit = ServerSessionState.IDLE, limits.REQUEST_BYTES
        self._told = offer.plan, offer.notice
        features = tuple(name for name in _FEATURES if name in hello.features)
        voucher, has_gap, fleet = admission.voucher, admission.has_gap, admission.fleet
        return [SendAnswer(m.Welcome(voucher, offer.plan, offer.notice, features, has_gap, fleet))]

    def _answer(self, request: m.Message, offer: Offer) -> list[Action]:
        match request:
            case m.Pool():
                return [Perform(checked_pieces(request, offer))]
            case m.Whiten():
                if offer.directions is None:
                    raise ProtocolError("This fleet has no whitening.")
            case m.Contribute():
                return [Perform(checked_contribution(self._without_basis(request), offer))]
            case m.Amend():
                return [Perform(checked_amendment(request, offer))]
            case m.Pull():
                if offer.head is None:
                    raise RefusedError("retry", "The fleet has no head yet.")
                model = _within(request.limit, self._news_of(offer.head))
                self._note_sent(offer.head)
                return self.performed(model, offer)
            case m.Fetch():
                files = offer.plan.extractor, offer.plan.upgrade
                if not any(
                    f and f.sha256 == request.sha256 and request.offset < f.length for f in files
                ):
                    raise RefusedError("retry", "The fleet does not offer that part of a file.")
            case m.Translate():
                if request.space not in offer.plan.spaces[1:]:
                    raise RefusedError("retry", "The fleet has no map from that space.")
            case m.Claim() | m.Check() | m.Review() | m.Ready() | m.Poll() | m.Unusable():
                pass
            case _:
                raise ProtocolError(f"A device does not send `{kind_of(request)}` here.")
        return [Perform(request)]

    def _without_basis(self, request: m.Contribute) -> m.Contribute:
        if not request.basis:
            return request
        head = self._recent.get(request.basis)
        if head is None:
            raise RefusedError("basis", "That head is no longer kept. Send the means as they are.")
        try:
            return without_basis(request, head)
        except ValueError as error:
            raise ProtocolError(str(error)) from None

    def _news_of(self, head: Head) -> m.Model:
        return head.without(self._have, self._recent.get(self._have_name))

    def _note_sent(self, head: Head) -> None:
        self._have, self._have_name = head.digests, head.name
        if head.packed_weights.matrix.bits == WHOLE:  # No other kind is sent as a difference.
            self._recent.add(head.name, head)

    def performed(self, answer: m.Message, offer: Offer) -> list[Action]:
        request, self._request, self.state = self._request, None, ServerSessionState.IDLE
        if isinstance(request, m.Translate | m.Whiten):
            try:
                _within(request.limit, answer)
            except RefusedError as error:
                return self.failed(error)
        is_download = isinstance(answer, m.Model | m.Chunk | m.Translation | m.Whitening)
        is_dated = isinstance(answer, m.Status | m.Model | m.Standing)
        return [*(self.changed(offer) if is_dated else []), SendAnswer(answer, is_download)]

    def failed(self, error: FcilError) -> list[Action]:
        """Return the actions for a request, or an attempt to read one, that ended in `error`."""
        if isinstance(error, RefusedError):
            refusal = m.Refusal(error.code, str(error))
        elif isinstance(error, ProtocolError):
            refusal = m.Refusal("malformed", str(error)[:400])
        else:
            refusal = m.Refusal("retry", "The aggregator cannot use its store just now.")
        is_final = self._told is None or refusal.code == "malformed"
        self._request, self.state = (
            None,
            ServerSessionState.CLOSED if is_final else ServerSessionState.IDLE,
        )
        return [SendAnswer(refusal)]

    def changed(self, offer: Offer) -> list[Action]:
        """Tell the device of a new plan or notice."""
        if self._told is None:
            return []
        told, self._told = self._told, (offer.plan, offer.notice)
        return [SendAnswer(new) for old, new in zip(told, self._told, strict=True) if old != new]

    def begin_round(self, request: RoundRequest) -> Encoded:
        """Begin a round on this link, and return the message to send."""
        self._rounds[request.token] = request.shapes
        self.message_limit = max(self.message_limit, request.longest_update)
        if request.head is None:
            return request.encoded(None)
        model = self._news_of(request.head)
        self._note_sent(request.head)
        return request.encoded(model)

    def end_round(self, token: int) -> None:
        self._rounds.pop(token, None)

    def _take_update(self, update: m.Update) -> list[Action]:
        shapes = self._rounds.pop(update.token, None)
        if shapes is None:  # Its round has given up on it.
            return []
        found = {name: array.shape for name, array in update.arrays.items()}
        if found and found != shapes:
            raise ProtocolError(f"An update has arrays {found}, not {shapes}.")
        for array in update.arrays.values():
            if array.bits == WHOLE:  # Damage is to end this link now, not the round later.
                array.values()
        return [Deliver(update)]


def _within(limit: int | None, answer: m.Message) -> m.Message:
    if limit is not None and len(encode(answer)) > limit:
        raise RefusedError("limit", "The answer is longer than the device will take.")
    return answer
