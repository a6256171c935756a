"""How good the fleet is, from the views that devices scored before they learned them."""

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store import fleet, heads, scores
from fcil_learning.evaluation import quality
from fcil_learning.evaluation.quality import Confusion, Estimate, TrendPoint


class UpgradeQuality(msgspec.Struct):
    """The fleet's quality with the earlier extractor, and with the newer one."""

    before: Estimate
    after: Estimate


class Quality(msgspec.Struct):
    """How good the fleet is.

    The first four fields are the fleet's `Estimate`. `devices` is by id.
    """

    accuracy: float | None
    low: float | None
    high: float | None
    views: int
    trend: str | None
    changed_by: list[int]
    """If the trend is a rise or a fall: the first and the last task that may have brought it."""
    measured_task: int | None
    """The last task of the newest head that has been scored."""
    unmeasured_task: int | None
    """The last task of the head in force, if that is not the measured head.

    No figure here says how good it is.
    """
    history: list[TrendPoint]
    classes: dict[str, Estimate]
    devices: dict[str, Estimate]
    confusions: list[Confusion]
    upgrade: UpgradeQuality | None


def read(db: sa.Connection) -> Quality:
    row, files, scored = fleet.read(db), fleet.extractors(db), scores.newest(db)
    kept = [score for score in scored if score.is_kept]
    trusted = quality.without_wrong_labels([score.scored for score in kept])

    def with_extractor(sha256: str | None) -> list[quality.Scored]:
        wanted = files[sha256].space if sha256 else None
        return quality.without_wrong_labels([s.scored for s in kept if s.space == wanted])

    upgrade, current = None, trusted
    if row.upgrade and row.stage is not fleet.UpgradeStage.REFINE:
        upgrade = UpgradeQuality(quality.of_fleet(trusted), Estimate())
    elif row.previous:
        current = with_extractor(row.extractor)
        before = quality.of_fleet(with_extractor(row.previous))
        upgrade = UpgradeQuality(before, quality.of_fleet(current))
    whole, trend = quality.of_fleet(current), quality.trend(trusted)
    measured, in_force = trusted[0].head_task if trusted else None, heads.task_in_force(db)
    return Quality(
        whole.accuracy,
        whole.low,
        whole.high,
        whole.views,
        trend=trend.direction if trend else None,
        changed_by=[trend.tasks[0], trend.tasks[-1]] if trend and trend.tasks else [],
        measured_task=measured,
        unmeasured_task=None if in_force == measured else in_force,
        history=quality.history(trusted),
        classes=quality.of_each(current, lambda group: group.label),
        devices=quality.of_each([score.scored for score in scored], lambda group: group.device),
        confusions=quality.confusions(current),
        upgrade=upgrade,
    )
