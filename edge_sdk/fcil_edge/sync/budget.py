"""A limit on the bytes that a device moves."""

import contextlib
import math
import numbers
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from fcil_edge.storage.records import Spending
from fcil_edge.storage.store import DeviceStore
from fcil_proto import limits
from fcil_proto.codec import encode
from fcil_proto.errors import BudgetError, InputError, StateError
from fcil_proto.messages import Fetch, Message, Pull, Translate, Whiten
from fcil_proto.meter import Meter

_DAY = 86400
_RESERVE = 2048
"""The bytes kept back for what arrives unasked: heartbeats, notices and short answers."""
_REQUEST_BYTES = 256
_STEPS = 200
"""Bytes are charged on disk ahead of their use, in steps of one in this many of the budget."""
_LARGEST_STEP = 32 * 1024


@dataclass(frozen=True)
class Budget:
    """A limit on a device's bytes, which holds across restarts and wrong clocks.

    Attributes:
        bytes: The most bytes on the socket in one period, both ways together.
        days: The length of a period in days, which is 30 unless given.

    Raises:
        InputError: `bytes` is not a number from 0 up, or `days` is not a number above 0.
    """

    bytes: int
    days: float = 30

    def __post_init__(self) -> None:
        are_numbers = all(isinstance(value, numbers.Real) for value in (self.bytes, self.days))
        if not (are_numbers and 0 <= self.bytes < 2**63 and 0 < self.days < 2**63):
            raise InputError("A Budget needs bytes from 0 up, and a number of days above 0.")


class Account(Meter):
    """A meter that charges what it counts to a budget. A crash overcounts by one step at most."""

    def __init__(
        self, budget: Budget, store: DeviceStore, clock: Callable[[], float] = time.time
    ) -> None:
        super().__init__()
        self._budget, self._store, self._clock = budget, store, clock
        self._earlier = store.spending.spent
        self._step = min(max(int(budget.bytes) // _STEPS, _RESERVE), _LARGEST_STEP)

    def count_bytes(self, up: bool, count: int) -> None:
        super().count_bytes(up, count)
        if self._spent > self._store.spending.spent:
            # This runs inside a socket's call. The session meets the same error at its next write.
            with contextlib.suppress(StateError):
                self._record(self._spent + self._step)

    def afford(self, size: int) -> None:
        """Raise BudgetError if this many more bytes would overspend."""
        if size > self._left():
            raise self.exhausted()

    def within_budget(self, message: Message) -> Message:
        """Return the request as it is to be sent. Raises BudgetError if it cannot be paid for."""
        if isinstance(message, Pull | Translate | Whiten):
            self.afford(_REQUEST_BYTES)
            # The aggregator holds back an answer that is longer than this.
            return replace(message, limit=min(max(self._left() - _REQUEST_BYTES, 0), 2**31 - 1))
        self.afford(len(encode(message)) + limits.CHUNK_BYTES * isinstance(message, Fetch))
        return message

    def settle(self) -> None:
        """Record what was really spent."""
        self._record(self._spent)

    def exhausted(self) -> BudgetError:
        return BudgetError(
            f"The byte budget cannot pay for the next transfer: {self._spent:,} bytes are spent. "
            f"Nothing is lost. Raise it, or wait {self.seconds_to_renewal() / _DAY:.1f} days."
        )

    def seconds_to_renewal(self) -> float:
        """Return the seconds until the budget's next period.

        If the clock has gone back, the period counts from when that was first seen.

        The earlier start is kept, so a clock that is wrong for a while renews nothing.
        """
        spending, now = self._store.spending, self._clock()
        behind_since = None
        if now < spending.since:
            behind_since = min(now, spending.behind_since or math.inf)
        self._store.save_spending(replace(spending, behind_since=behind_since))
        start = spending.since if behind_since is None else behind_since
        return start + self._budget.days * _DAY - now

    def _left(self) -> int:
        if self.seconds_to_renewal() <= 0 or not self._store.spending.since:
            self._store.save_spending(Spending(0, self._clock()))
            self._earlier = -self.total.total
        # Framing and TLS add under 1%.
        return int((self._budget.bytes - self._spent - _RESERVE) / 1.01)

    @property
    def _spent(self) -> int:
        return self._earlier + self.total.total

    def _record(self, spent: int) -> None:
        self._store.save_spending(replace(self._store.spending, spent=spent))
