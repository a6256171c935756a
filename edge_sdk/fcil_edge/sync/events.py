"""What goes into a `ClientSession`, and what comes out."""

import enum
from dataclasses import dataclass
from typing import TypeAlias

from fcil_proto.errors import FcilError
from fcil_proto.head import Head
from fcil_proto.messages import Message, Plan, Train, TrainNetwork, Update


class Goal(enum.Enum):
    EXTRACTOR = enum.auto()
    """The device has an extractor that works."""
    SHARE = enum.auto()
    """The aggregator has stored all that can be shared."""
    SYNC = enum.auto()
    """The aggregator has also decided on that task, and the device has the head in force."""


@dataclass(frozen=True, eq=False)
class SyncRequest:
    """Something that the app waits for."""

    goal: Goal


# Events


@dataclass(frozen=True)
class Received:
    message: Message


@dataclass(frozen=True)
class Requested:
    request: SyncRequest


@dataclass(frozen=True)
class Cancelled:
    request: SyncRequest


@dataclass(frozen=True)
class SomethingTaught:
    """The event that there may be something new to share."""


@dataclass(frozen=True)
class RoundAnswered:
    update: Update


@dataclass(frozen=True)
class TimePassed:
    """The event that the time of the last `WakeAt` has come."""


Event: TypeAlias = Received | Requested | Cancelled | SomethingTaught | RoundAnswered | TimePassed


# Actions


@dataclass(frozen=True)
class SendRequest:
    message: Message


@dataclass(frozen=True)
class Finish:
    """The action that ends a request, whose goal is reached or, with `error`, cannot be."""

    request: SyncRequest
    error: FcilError | None = None


@dataclass(frozen=True)
class AnswerRound:
    """The action to work out an update, which may take long, and give it as `RoundAnswered`."""

    request: Train | TrainNetwork
    head: Head | None
    plan: Plan


@dataclass(frozen=True)
class AnnounceHead:
    """The action to announce that the member has stored a new head."""

    head: Head


@dataclass(frozen=True)
class WakeAt:
    """The action to give `TimePassed` at this time. It takes the place of any earlier `WakeAt`."""

    time: float


Action: TypeAlias = SendRequest | Finish | AnswerRound | AnnounceHead | WakeAt
