"""How good the fleet is, from the views that devices scored before they learned them."""

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store import fleet, scores
from fcil_learning.evaluation import quality
from fcil_learning.evaluation.quality import Confusion, Estimate, TrendPoint


class UpgradeQuality(msgspec.Struct):
    """With the earlier extractor, and with the newer one."""

    before: Estimate
    after: Estimate


class Quality(msgspec.Struct):
    """The first four are the fleet's `Estimate`. `devices` is by id."""

    accuracy: float | None
    low: float | None
    high: float | None
    views: int
    trend: str | None
    history: list[TrendPoint]
    classes: dict[str, Estimate]
    devices: dict[str, Estimate]
    confusions: list[Confusion]
    upgrade: UpgradeQuality | None


def read(db: sa.Connection) -> Quality:
    row, files, scored = fleet.read(db), fleet.extractors(db), scores.newest(db)
    everything = [group for _, group in scored]
    trusted = quality.without_wrong_labels(everything)

    def with_extractor(sha256: str | None) -> list[quality.Scored]:
        wanted = files[sha256].space if sha256 else None
        return quality.without_wrong_labels([group for space, group in scored if space == wanted])

    upgrade, current = None, trusted
    if row.upgrade and row.stage is not fleet.Stage.REFINE:
        upgrade = UpgradeQuality(quality.of_fleet(trusted), Estimate())
    elif row.previous:
        current = with_extractor(row.extractor)
        before = quality.of_fleet(with_extractor(row.previous))
        upgrade = UpgradeQuality(before, quality.of_fleet(current))
    whole = quality.of_fleet(current)
    return Quality(
        whole.accuracy,
        whole.low,
        whole.high,
        whole.views,
        trend=quality.trend(trusted),
        history=quality.history(trusted),
        classes=quality.of_each(current, lambda group: group.label),
        devices=quality.of_each(everything, lambda group: group.device),
        confusions=quality.confusions(current),
        upgrade=upgrade,
    )
