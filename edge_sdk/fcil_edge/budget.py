"""A limit on the bytes that a device moves."""

import time
from dataclasses import dataclass

from fcil_edge.state import DeviceState
from fcil_proto.errors import BudgetError, InputError
from fcil_proto.meter import Meter

_RESERVE = 2048
"""Kept back for what arrives unasked: heartbeats, notices and short answers."""


@dataclass(frozen=True)
class Budget:
    """At most `bytes` on the socket, both ways together, in each period of `days`."""

    bytes: int
    days: float = 30

    def __post_init__(self) -> None:
        if not (self.bytes >= 0 and self.days > 0):
            raise InputError(f"{self} needs bytes from 0 up, and a period above 0.")


class Account:
    """Spending against a budget. A transfer is charged first, so a crash never undercounts."""

    def __init__(self, budget: Budget | None, state: DeviceState, meter: Meter) -> None:
        self.budget, self._state, self._meter = budget, state, meter
        self._earlier = state.memory.spent

    def seconds_to_renewal(self) -> float:
        period = self.budget.days * 86400 if self.budget else 0
        return min(period, self._state.memory.spent_since + period - time.time())

    def left(self) -> int | None:
        """The longest message that can still be afforded, or None with no budget."""
        if self.budget is None:
            return None
        if self.seconds_to_renewal() <= 0:
            self._state.remember(spent=0, spent_since=time.time())
            self._earlier = -self._meter.total.total
        # Framing and TLS add under 1%.
        return int((self.budget.bytes - self._spent() - _RESERVE) / 1.01)

    def afford(self, size: int) -> None:
        left = self.left()
        if left is None:
            return
        if size > left:
            raise self.exhausted()
        if self._spent() + size > self._state.memory.spent:
            self._state.remember(spent=self._spent() + size + _RESERVE)

    def settle(self) -> None:
        """Record what was really spent."""
        if self.budget:
            self._state.remember(spent=self._spent())

    def exhausted(self) -> BudgetError:
        return BudgetError(
            f"The byte budget cannot pay for the next transfer: {self._spent():,} bytes are spent. "
            f"Nothing is lost. Raise it, or wait {self.seconds_to_renewal() / 86400:.1f} days."
        )

    def _spent(self) -> int:
        return self._earlier + self._meter.total.total
