"""What one simulated run is to do."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from fcil_datasets.splits import Dataset
from fcil_fleet.simulation.conditions import Teaching
from fcil_fleet.simulation.results import SimulationResult
from fcil_fleet.testing.in_process import is_masked
from fcil_fleet.testing.links import LinkProfile
from fcil_learning.evaluation.scenario import Scenario
from fcil_learning.methods import DEFAULT_METHOD, method_named
from fcil_learning.methods.registry import MASKED_METHOD
from fcil_proto.errors import InputError

_RESULT_FIELDS = frozenset(SimulationResult.__struct_fields__)


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The data, the scenario and the options of one simulated run.

    `settings` are the aggregator's. With no `floor`, the floor is 1 for the paper's methods.

    A data set of vectors has no `extractor`. One that names its sites has a device for each.
    """

    dataset: Dataset
    scenario: Scenario
    extractor: Path | None
    method: str = DEFAULT_METHOD
    devices: int = 50
    alpha: float = 1.0
    seed: int = 0
    order_seed: int | None = None
    floor: int | None = None
    privacy: str | None = None
    epsilon: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    upgrade_to: Path | None = None
    upgrade_at: int = 1
    upgrade_refine: bool = True
    link: LinkProfile | None = None
    throttle: bool = False
    dropout: float = 0.0
    slow: float = 0.0
    slowdown: float = 10.0
    teaching: Teaching = field(default_factory=Teaching)

    def __post_init__(self) -> None:
        if self.upgrade_to and not 1 <= self.upgrade_at <= self.scenario.later:
            raise InputError(f"--upgrade-at must be a later task, from 1 to {self.scenario.later}.")
        if not (0 <= self.dropout < 1 and 0 <= self.slow <= 1 and self.slowdown > 0):
            raise InputError("--dropout and --slow are shares from 0 to 1; --slowdown is above 0.")
        if (self.throttle or self.slow) and not self.link:
            raise InputError("--throttle and --slow bear on a task's time, so they need --link.")
        if is_masked(self.privacy, self.epsilon) and method_named(self.method).has_rounds:
            raise InputError(
                f"A masked fleet runs no rounds, so it cannot run {self.method}. Leave the method "
                "out, or compare it with a masked fleet by "
                f"--privacy floor masked --method {self.method} {MASKED_METHOD}."
            )
        if self.epsilon is not None and self.upgrade_to:
            raise InputError("A fleet with --epsilon pairs no image, so it has no --upgrade-to.")
        if self.seed < 0:
            raise InputError("A seed is a whole number from 0 up.")
        if (sites := len(self.dataset.sites)) and (self.devices, self.alpha) != (sites, 1):
            raise InputError(
                f"The data has {sites} devices of its own, so leave --devices and --alpha out."
            )
        needs_images = self.teaching.burst > 1 or self.teaching.dim_sites
        if self.dataset.features and (self.extractor or self.upgrade_to or needs_images):
            raise InputError(
                "The data is vectors, and --extractor, --upgrade-to, --burst and --dim-sites are "
                "for images."
            )

    def conditions(self) -> dict[str, Any]:
        """Return the split, and each given option or setting that the result has no field for."""
        found: dict[str, Any] = {"train_images": len(self.dataset.train)}
        found |= {"split": "by site"} if self.dataset.sites else {"alpha": self.alpha}
        apart = {*_RESULT_FIELDS, "settings", "teaching"}
        for option in fields(self):
            value = getattr(self, option.name)
            if option.name not in apart and value != option.default:
                found[option.name] = value if isinstance(value, int | float) else _name_of(value)
        # Results are passed around, and two of these may hold a secret. The ε is an option.
        left_out = {*_RESULT_FIELDS, "database", "helper", "epsilon"}
        return found | {key: value for key, value in self.settings.items() if key not in left_out}


def _name_of(value: object) -> str:
    return value.name if isinstance(value, Path) else str(value)
