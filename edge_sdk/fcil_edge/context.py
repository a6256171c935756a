"""What the app's threads and the device's worker share."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from fcil_edge import sharing
from fcil_edge.budget import Account
from fcil_edge.knowledge import Knowledge
from fcil_edge.rounds import NetworkTrainer
from fcil_edge.shelf import Shelf
from fcil_edge.state import DeviceState
from fcil_proto.messages import Plan
from fcil_proto.meter import Meter

log = logging.getLogger("fcil_edge")
log.addHandler(logging.NullHandler())


@dataclass
class Context:
    state: DeviceState
    shelf: Shelf
    knowledge: Knowledge
    meter: Meter
    account: Account
    name: str
    floor: int
    rounds: bool
    pace: float
    trainer: NetworkTrainer | None
    on_head: Callable[[list[str]], object] | None
    unsealed: bool = True
    """Whether there may be features to group. False during `learn`, so that groups are full."""
    last_pull: float = -float("inf")
    training_seconds: float = 0.0
    worker_seconds: float = 0.0

    def seal(self, plan: Plan) -> None:
        """Group what can be shared. Features are kept only if a round may need them."""
        with self.knowledge.lock:
            sharing.seal(self.state, plan, self.floor, keep_features=plan.rounds and self.rounds)
