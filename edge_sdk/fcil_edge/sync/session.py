"""The device's side of one link, as a state machine with no socket, clock or randomness.

A session has one request open at a time. Whenever it has none, it asks for the first of these that
is due: extractor files, entries for the ledger, an offer to join rounds, the newest notice, the
standing of its groups, and the head. A pass over that list serves the requests admitted before it.
"""

import enum
import logging
import math
from dataclasses import dataclass

from msgspec.structs import replace

from fcil_edge.sync import greeting
from fcil_edge.sync.events import (
    Action,
    AnnounceHead,
    AnswerRound,
    Cancelled,
    Event,
    Finish,
    Goal,
    Received,
    Requested,
    RoundAnswered,
    SendRequest,
    SomethingTaught,
    SyncRequest,
    WakeAt,
)
from fcil_edge.sync.extractor_exchange import ExtractorExchange
from fcil_edge.sync.ledger_exchange import LedgerExchange
from fcil_edge.sync.member import FleetMember
from fcil_edge.sync.requests import OpenRequests, RequestStage
from fcil_proto import messages as m
from fcil_proto.codec import kind_of
from fcil_proto.errors import ProtocolError, RefusedError
from fcil_proto.head import Head
from fcil_proto.means import about_centre

_log = logging.getLogger("fcil_edge")
_KEPT_HEADS = 10
_RETRY_SECONDS = 0.1, 5.0
"""The first and the longest pause after a `retry`."""


class ClientSessionState(enum.Enum):
    """What the session is waiting for."""

    NEW = enum.auto()
    GREETING = enum.auto()
    IDLE = enum.auto()
    ASKING = enum.auto()
    PAUSED = enum.auto()
    """The aggregator said `retry`, and it is not yet time."""


@dataclass(frozen=True)
class Preferences:
    """What the app wants of a session.

    `pace` is the fewest seconds between heads that no sync waits for. With None, no such head is
    fetched.
    """

    pace: float | None = 0.0
    features: tuple[str, ...] = ()


class ClientSession:
    """The device's side of one link.

    Call `start`, and then `handle` for each event. Carry out the actions in order.

    Both raise an FcilError when the link must end. After RefusedError with the code `cloned`, the
    member has a new identity, and should connect again at once.

    Args:
        authority: The certificate by which this link was trusted, to be stored once welcomed.
        entropy: 48 random bytes.
        last_pull: When the last head was fetched, as an earlier session left it.
    """

    def __init__(
        self,
        member: FleetMember,
        preferences: Preferences,
        authority: bytes,
        entropy: bytes,
        last_pull: float | None = None,
    ) -> None:
        self._member, self._preferences = member, preferences
        self._authority, self._entropy = authority, entropy
        self.last_pull = last_pull
        self.state = ClientSessionState.NEW
        self.plan: m.Plan | None = None
        self.notice = m.Notice()
        self.requests = OpenRequests()
        self._extractors = ExtractorExchange(member)
        self._ledger = LedgerExchange(member.outbox)
        self._actions: list[Action] = []
        self._asked: m.Message | None = None
        self._link_head = member.head
        """The last head on this link, to which the next one may refer."""
        self._was_taught = self._must_poll = False
        self._ready_for: int | None = None
        self._released_before: int | None = None
        self._reviewed_edition = member.edition
        self._unwanted_tag, self._lost_basis = 0, b""
        self._retries, self._resume_at = 0, 0.0
        self.retry_reason = ""

    def start(self) -> list[Action]:
        member, wanted = self._member, self._preferences
        identity = member.identity
        identity = replace(identity, next_token=identity.next_token or self._entropy[:16])
        member.save_identity(identity)
        have = self._link_head.digests if self._link_head else b""
        self.state = ClientSessionState.GREETING
        hello = greeting.hello(identity, member.outbox.receipt, have, wanted.features)
        return [SendRequest(hello)]

    def handle(self, event: Event, now: float) -> list[Action]:
        """Handle an event, and return the actions to carry out.

        `now` is in seconds, on any clock that does not go back.
        """
        match event:
            case Received(message) if self.state is ClientSessionState.GREETING:
                self._on_greeting(message)
            case Received(message):
                self._on_message(message, now)
            case Requested(request):
                self.requests.add(request)
                self._extractors.check_again_if(request.goal is Goal.EXTRACTOR)
            case Cancelled(request):
                self.requests.remove(request)
            case SomethingTaught():
                self._was_taught = True
            case RoundAnswered(update):
                self._actions.append(SendRequest(update))
        if self.state is ClientSessionState.PAUSED and now >= self._resume_at:
            self.state = ClientSessionState.IDLE
        if (
            self.state is ClientSessionState.IDLE
            and self.plan
            and (asked := self._next(self.plan, now))
        ):
            self.state, self._asked = ClientSessionState.ASKING, asked
            self._actions.append(SendRequest(asked))
        actions, self._actions = self._actions, []
        return actions

    # What the aggregator says

    def _on_greeting(self, message: m.Message) -> None:
        member, identity = self._member, self._member.identity
        if isinstance(message, m.Refusal):
            if message.code == "cloned":
                _log.warning("This state folder is a copy. It takes an identity of its own.")
                member.save_identity(greeting.as_copy(identity, self._entropy[16:48]))
            raise greeting.refusal_error(identity, message)
        if not isinstance(message, m.Welcome):
            raise ProtocolError("The aggregator did not answer with `welcome`.")
        member.save_identity(greeting.welcomed(identity, message, self._authority))
        self.state, self.notice = ClientSessionState.IDLE, message.notice
        self._on_plan(message.plan)
        self._ledger.begin_link(gap=message.gap)
        self._begin_pass()

    def _on_plan(self, plan: m.Plan) -> None:
        if plan.masking:  # No update leaves a masked device, whatever it is told.
            plan = replace(plan, rounds=False)
        self._member.save_plan(plan)
        self.plan, self._unwanted_tag, self._resume_at = plan, 0, 0
        self._ledger.retry_refused()

    def _on_message(self, message: m.Message, now: float) -> None:
        assert self.plan is not None
        match message:
            case m.Plan():
                self._on_plan(message)
            case m.Notice():
                # Tasks go back only with the ledger, and a poll shows what that has lost.
                self._must_poll |= message.tasks < self.notice.tasks
                self.notice = message
            case m.Train():
                self._link_head = Head(message.model, self._link_head)
                self._actions.append(AnswerRound(message, self._link_head, self.plan))
            case m.TrainNetwork() if self.plan.masking:
                self._actions.append(SendRequest(m.Update(message.token)))
            case m.TrainNetwork():
                self._actions.append(AnswerRound(message, None, self.plan))
            case m.Refusal():
                self._on_refusal(message, now)
            case _:
                self._on_answer(message, now)

    def _take_request(self) -> m.Message | None:
        asked, self._asked, self.state = self._asked, None, ClientSessionState.IDLE
        return asked

    def _on_answer(self, answer: m.Message, now: float) -> None:
        self._retries, self.retry_reason = 0, ""
        match self._take_request(), answer:
            case m.Fetch(), m.Chunk(data):
                self._extractors.on_chunk(data)
            case m.Unusable() as asked, m.Status():
                self._extractors.on_reported(asked)
            case m.Check() as asked, m.Missing():
                self._ledger.on_missing(asked, answer)
            case m.Claim() as asked, m.Claimed(taken):
                self._member.outbox.settle_claim(asked, taken)
            case (m.Contribute() | m.Pool() | m.Amend()) as asked, m.Ack():
                self._ledger.on_ack(asked, answer)
                self._ready_for = self._released_before = None
            case m.Translate(space), m.Translation():
                self._member.outbox.save_map(space, answer)
            case m.Whiten(), m.Whitening():
                self._member.outbox.save_whitening(answer)
            case (m.Ready() | m.Poll()) as asked, m.Status():
                if isinstance(asked, m.Ready):
                    self._ready_for = asked.task
                else:
                    self._must_poll = False
                self.requests.advance(RequestStage.POLLING, RequestStage.WAITING)
            case m.Review() as asked, m.Standing():
                self._on_standing(answer, asked)
            case m.Pull(), m.Model():
                self._on_head(answer, now)
            case _:
                raise ProtocolError(f"The aggregator sent `{kind_of(answer)}` unasked.")

    def _on_refusal(self, refusal: m.Refusal, now: float) -> None:
        asked = self._take_request()
        if asked is not None and refusal.code == "retry":
            first, longest = _RETRY_SECONDS
            self._resume_at = now + min(first * 2 ** min(self._retries, 10), longest)
            self._retries, self.retry_reason = self._retries + 1, refusal.reason
            self.state = ClientSessionState.PAUSED
            self._actions.append(WakeAt(self._resume_at))
        elif isinstance(asked, m.Contribute) and asked.basis and refusal.code == "basis":
            self._lost_basis = asked.basis
        elif asked is not None and refusal.code == "gap":
            self._ledger.begin_check()
            self._must_poll, self._ready_for = False, None
            self.requests.advance(RequestStage.POLLING, RequestStage.SHARING)
            self.requests.advance(RequestStage.WAITING, RequestStage.SHARING)
        elif isinstance(asked, m.Claim | m.LedgerEntry) and refusal.code != "revoked":
            self._ledger.on_refusal(asked, refusal)
            if refusal.code == "malformed":
                raise RefusedError(refusal.code, refusal.reason)
        else:
            raise RefusedError(refusal.code, refusal.reason)

    def _on_standing(self, standing: m.Standing, asked: m.Review) -> None:
        self._member.save_standing(standing, asked)
        self._reviewed_edition = self.notice.edition
        self._ledger.offer_again()

    def _on_head(self, model: m.Model, now: float) -> None:
        assert self.plan is not None
        head = self._link_head = Head(model, self._link_head)
        if head.space not in self.plan.spaces[:1] or self._extractors.lacks_fleets(self.plan):
            self._unwanted_tag = model.tag  # The fleet is between extractors. Another will follow.
            return
        if self.plan.extractor and head.dim != self.plan.extractor.dim:
            raise ProtocolError("The aggregator sent a head that does not fit its extractor.")
        self._member.save_head(head)
        self._link_head, self.last_pull = self._member.head, now
        self._actions.append(AnnounceHead(head))
        self._ledger.resume()

    # What to ask next

    def _begin_pass(self) -> None:
        has_requests = self.requests.advance(RequestStage.NEW, RequestStage.SHARING)
        if has_requests:
            self._ledger.retry_refused()
        self._ledger.begin_sharing(everything=has_requests)
        self._was_taught = False

    def _next(self, plan: m.Plan, now: float) -> m.Message | None:
        if for_extractors := self._extractors.next_request(plan):
            return for_extractors
        if error := self._extractors.error:
            self._actions += [Finish(request, error) for request in self.requests.take_all()]
            return None
        if plan.extractor:
            self._finish(self.requests.with_goal(Goal.EXTRACTOR))
        while True:
            asked = self._share(plan) or self._follow(plan, now)
            if asked or not (self._was_taught or self.requests.at(RequestStage.NEW)):
                return asked
            self._begin_pass()

    def _share(self, plan: m.Plan) -> m.Message | None:
        if asked := self._ledger.next_request(plan):
            return self._shortened(asked, plan)
        task = self._member.outbox.last_task()
        self.requests.note_shared(task, self._ledger.refusal(plan))
        if task is not None and task >= self.notice.rounds_from and task != self._ready_for:
            return m.Ready(task, self._member.is_willing(plan))
        if plan.extractor:  # Without one, the plan may be out of date, so even a share polls.
            self._finish(self.requests.at(RequestStage.POLLING, Goal.SHARE))
        if self._must_poll or self.requests.at(RequestStage.POLLING):
            return m.Poll(self._member.outbox.receipt)
        self._finish(self.requests.at(RequestStage.WAITING, Goal.SHARE))
        return None

    def _shortened(self, asked: m.Message, plan: m.Plan) -> m.Message:
        """Return the message with its means given relative to the centre of the device's head.

        That is done only if the aggregator should have that head too.
        """
        head = self._member.head
        if not isinstance(asked, m.Contribute) or plan.bits == 32 or head is None:
            return asked
        is_recent = (
            self.notice.tasks - head.model.tasks < _KEPT_HEADS or head.model.tag == self.notice.tag
        )
        return about_centre(asked, head) if is_recent and head.name != self._lost_basis else asked

    def _follow(self, plan: m.Plan, now: float) -> m.Message | None:
        """Take up the notice. Heads come at the device's own pace, unless the app is waiting."""
        member, notice = self._member, self.notice
        if notice.rounds_from != self._released_before:
            member.outbox.release_features(notice.rounds_from)
            self._released_before = notice.rounds_from
        if notice.edition != self._reviewed_edition:
            if notice.edition:
                return member.review(plan)
            self._on_standing(m.Standing(0), m.Review())
        decided, head = self.requests.decided(notice.tasks), member.head
        is_stuck = self._extractors.lacks_fleets(plan)
        if notice.tag and (head is None or head.model.tag != notice.tag) and not is_stuck:
            due = now if decided else self._next_pull(plan)
            if notice.tag != self._unwanted_tag and due <= now:
                return m.Pull()
            if notice.tag != self._unwanted_tag and due < math.inf:
                self._actions.append(WakeAt(due))
            if not notice.held_back:
                return None
        member.save_held_back("extractor" if is_stuck else notice.held_back)
        self._finish(decided)
        return None

    def _next_pull(self, plan: m.Plan) -> float:
        """Return when to fetch a head that no sync waits for."""
        head, pace = self._member.head, self._preferences.pace
        if pace is None:
            return math.inf
        if self.last_pull is None or head is None or head.space not in plan.spaces[:1]:
            return -math.inf
        return self.last_pull + pace

    def _finish(self, requests: list[SyncRequest]) -> None:
        self._actions += [Finish(request, self.requests.remove(request)) for request in requests]
