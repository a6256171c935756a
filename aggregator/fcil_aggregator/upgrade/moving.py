"""Beginning an upgrade, moving the fleet once it can, and going back.

The ledger keeps each group in the space that it was made in, and maps translate the groups
whenever a head is made. So a move is one transaction, and so is going back.
"""

import sqlalchemy as sa

from fcil_aggregator.store import access, audit, fleet, ledger, maps, sums
from fcil_aggregator.store.database import Database
from fcil_aggregator.store.fleet import UpgradeStage
from fcil_aggregator.upgrade import pairs
from fcil_learning.heads import feature_map
from fcil_learning.heads.feature_map import FeatureMap
from fcil_proto.errors import InputError

_SETTLED_UNCERTAINTY = 0.25
_WORTH_REFITTING = 0.9
"""A map is fitted again once its uncertainty has fallen to this share."""


def begin(db: sa.Connection, data: bytes, *, refine: bool = True) -> bool:
    """Offer an extractor to the devices. Return True if it needs no calibration, and is now in use.

    With `refine`, devices go on pairing after the move, until the map is about as good as it gets.
    """
    file, row = fleet.describe(data), fleet.read(db)
    if file.sha256 == row.extractor:
        return True
    _require_no_pin(row)
    if row.epsilon is not None and file.space != fleet.extractors(db)[row.extractor or ""].space:
        raise InputError(
            "With differential privacy each image enters one sum, so none can be paired under a "
            "second extractor. Start a new fleet for this one."
        )
    if (
        row.stage in (UpgradeStage.MOVE, UpgradeStage.MOVE_THEN_REFINE)
        and row.upgrade != file.sha256
    ):
        raise InputError("Another upgrade is under way. End it with `upgrade --rollback` first.")
    fleet.add_extractor(db, file, data)
    if _can_move(db, row, file.space):
        fleet.serve_extractor(db, file.sha256)
        return True
    note = "waiting for devices to learn new or known images with both extractors"
    stage = UpgradeStage.MOVE_THEN_REFINE if refine else UpgradeStage.MOVE
    fleet.update(db, upgrade=file.sha256, upgrade_note=note, stage=stage)
    if pairs.read(db, fleet.extractors(db)[row.extractor or ""].space, file.space):
        fleet.mark_edited(db)  # They are from an earlier try, or were replayed after a restore.
    return False


def _require_no_pin(row: fleet.FleetRow) -> None:
    if row.is_pinned:
        raise InputError("The pinned head needs this extractor. Run `aggregator unpin` first.")


def _can_move(db: sa.Connection, row: fleet.FleetRow, space: str) -> bool:
    """Return whether all that is in the ledger, or may wait on a device, can reach `space`."""
    in_use = ledger.spaces(db)
    if row.extractor and access.may_be_in_use(db, row.extractor):
        in_use.add(fleet.extractors(db)[row.extractor].space)
    return in_use <= maps.routes(db, space).keys()


def roll_back(db: sa.Connection) -> str:
    """Give up an upgrade that has not moved the fleet yet, or else undo the last one."""
    row = fleet.read(db)
    if row.upgrade and row.stage is not UpgradeStage.REFINE:
        fleet.end_pairing(db)
        return "The upgrade is called off."
    if row.previous is None:
        raise InputError("This fleet has had no other extractor to go back to.")
    _require_no_pin(row)
    if not _can_move(db, row, fleet.extractors(db)[row.previous].space):
        raise InputError(
            "What the fleet has learned cannot be carried back, since no calibration was made. "
            "Run `upgrade --extractor` with the earlier file."
        )
    fleet.serve_extractor(db, row.previous)
    return "The fleet is back on its earlier extractor."


def advance(database: Database) -> None:
    """Move once the map is sound, or no class depends on it. While one does, fit better maps."""
    with database.snapshot() as db:
        row, files = fleet.read(db), fleet.extractors(db)
        has_moved = row.stage is UpgradeStage.REFINE
        if not row.extractor or not row.upgrade or (row.is_pinned and not has_moved):
            return
        old, new = files[row.extractor], files[row.upgrade]
        if has_moved:
            old, new = new, old
        paired = pairs.read(db, old.space, new.space)
        needs_map = bool(sums.classes_outside(db, new.space))
        last = maps.route(db, old.space, new.space).uncertainty if has_moved else 1.0
    if paired is None:
        return
    uncertainty = feature_map.uncertainty(*paired.source.shape)
    is_finished = (
        row.stage is UpgradeStage.MOVE or not needs_map or uncertainty <= _SETTLED_UNCERTAINTY
    )
    if has_moved and not is_finished and uncertainty > _WORTH_REFITTING * last:
        return
    fit = pairs.fit(paired, must_be_sound=needs_map)
    with database.write() as db:
        if _grounds(fleet.read(db)) != _grounds(row):
            return
        if fit.maps is None:
            fleet.update(db, upgrade_note=fit.note)
            return
        _save(db, old.space, new.space, fit.maps)
        fleet.serve_extractor(db, new.sha256)
        progress = f"from {len(paired.sizes)} paired groups"
        if not has_moved:
            detail = progress if needs_map else f"{progress}; no class depends on the map"
            audit.record(db, audit.Actor.AGGREGATOR, "moved to the new extractor", detail)
        if not is_finished:
            note = f"moved; refining the calibration, {progress} so far"
            fleet.update(db, upgrade=old.sha256, upgrade_note=note, stage=UpgradeStage.REFINE)


def awaited_space(db: sa.Connection) -> str | None:
    """Return the space that the fleet is moving to, if it has not moved yet."""
    row = fleet.read(db)
    is_waiting = row.upgrade and row.stage is not UpgradeStage.REFINE
    return fleet.extractors(db)[row.upgrade or ""].space if is_waiting else None


def _grounds(row: fleet.FleetRow) -> tuple[object, ...]:
    return row.extractor, row.upgrade, row.ledger_version, row.is_pinned


def refit(db: sa.Connection) -> bool:
    """Fit every map again from what the ledger now holds.

    Return False if one had to stay as it was.
    """
    is_whole, file = True, fleet.extractors(db).get(fleet.read(db).extractor or "")
    needs_map = bool(file and sums.classes_outside(db, file.space))
    for source, target in maps.edges(db):
        if source < target:
            paired = pairs.read(db, source, target)
            if fitted := paired and pairs.fit(paired, must_be_sound=needs_map).maps:
                _save(db, source, target, fitted)
            is_whole &= bool(fitted)
    return is_whole


def _save(db: sa.Connection, source: str, target: str, both: tuple[FeatureMap, FeatureMap]) -> None:
    maps.save(db, source, target, both[0])
    maps.save(db, target, source, both[1])
