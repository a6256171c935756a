"""A device's protocol core joined to the aggregator's, with no socket, to weigh what they say."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace

import msgspec

from fcil_aggregator.serving import protocol
from fcil_aggregator.serving.recent_heads import RecentHeads
from fcil_aggregator.store.access import Admission
from fcil_aggregator.store.entries import Sender
from fcil_aggregator.store.snapshot import Offer
from fcil_edge.sync import events
from fcil_edge.sync.session import ClientSession, Preferences
from fcil_fleet.capacity.light_device import MemoryMember
from fcil_fleet.testing.links import Phase
from fcil_learning.methods.base import Arrays, Round
from fcil_proto import messages as m
from fcil_proto.head import Head
from fcil_proto.joincode import JoinCode
from fcil_proto.meter import wire_size

_RECEIPT = bytes(10)
_FIRST_TAG = 2**52


class DryLink:
    """A link between a device, which starts with `head`, and an aggregator, with no socket.

    Each method returns what its exchange took, as `length` weighs the messages.
    """

    def __init__(self, plan: m.Plan, length: Callable[[m.Message], int], head: Head | None) -> None:
        assert plan.extractor is not None
        self._offer = Offer(plan, m.Notice(), {plan.extractor.space: plan.extractor.dim}, None)
        self._length = length
        self._member = MemoryMember(JoinCode("wss://aggregator", bytes(16)).text(), willing=True)
        self._device = ClientSession(self._member, Preferences(pace=math.inf), b"", bytes(48))
        self._aggregator = protocol.SessionCore(RecentHeads())
        self._update: Arrays = {}
        self._exchange(self._device.start())
        if head:
            self.publish(head)

    def share(self, contribution: m.Contribute) -> Phase:
        self._member.outbox.unsent.append(contribution)
        return self._exchange(self._device.handle(events.SomethingTaught(), 0))

    def train(self, step: Round, update: Arrays) -> Phase:
        self._update, request = update, m.Train(0, step.head.model, step.recipe)
        asking = protocol.RoundRequest(step.index + 1, request, step.head, step.shapes)
        return self._exchange([protocol.SendAnswer(self._aggregator.begin_round(asking).message)])

    def publish(self, head: Head) -> Phase:
        """Close the task with this head, and have the device sync."""
        tasks = self._offer.notice.tasks + 1
        model = msgspec.structs.replace(head.model, tag=_FIRST_TAG + tasks, tasks=tasks)
        self._offer = replace(self._offer, notice=m.Notice(model.tag, tasks), head=Head(model))
        told = self._exchange(self._aggregator.changed(self._offer))
        request = events.Requested(events.SyncRequest(events.Goal.SYNC))
        synced = self._exchange(self._device.handle(request, 0))
        return Phase(synced.up, told.down + synced.down, synced.trips)

    def _exchange(self, first: Iterable[events.Action | protocol.Action]) -> Phase:
        """Carry out both sides' actions until neither has more to say."""
        waiting: deque[events.Action | protocol.Action] = deque(first)
        device, aggregator, offer = self._device, self._aggregator, self._offer
        up = down = trips = 0
        while waiting:
            match waiting.popleft():
                case events.SendRequest(message):
                    up, trips = up + wire_size(self._length(message), up=True, tls=True), trips + 1
                    waiting += aggregator.received(message, offer)
                case events.AnswerRound(request):
                    update = m.Update(request.token, self._update)
                    waiting += device.handle(events.RoundAnswered(update), 0)
                case protocol.SendAnswer(message):
                    down += wire_size(self._length(message), up=False, tls=True)
                    waiting += device.handle(events.Received(message), 0)
                case protocol.Admit():
                    admission = Admission(Sender("", ""), bytes(32), False, False)
                    waiting += aggregator.admitted(admission, offer)
                case protocol.Perform(m.Contribute()):
                    waiting += aggregator.performed(m.Ack(offer.notice.tasks, _RECEIPT), offer)
                case protocol.Perform():
                    waiting += aggregator.performed(m.Status(), offer)
        return Phase(up, down, trips)
