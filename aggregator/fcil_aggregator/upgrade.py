"""Moving a fleet to another extractor.

The ledger is never rewritten. It keeps each group in the space that it was made in, and maps
carry the groups across whenever a head is solved. So a move is one transaction, and so is
going back.
"""

from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from fcil_aggregator.methods import calibration, defence
from fcil_aggregator.methods.calibration import Map
from fcil_aggregator.store import access, fleet, ledger, maps
from fcil_aggregator.store.database import Database
from fcil_proto.arrays import Floats, Ints
from fcil_proto.errors import InputError

_MOST_GROUPS = 8192
_SETTLED_DOUBT = 0.25


class _Pairs(NamedTuple):
    """The same groups in two spaces, a row each."""

    source: Floats
    target: Floats
    sizes: Floats
    classes: Ints
    devices: np.ndarray
    least_classes: int


def begin(db: sa.Connection, data: bytes, *, refine: bool = True) -> bool:
    """Offer an extractor to the devices. True if it needs no calibration, and is now in use.

    With `refine`, devices go on pairing after the move, until the map is about as good as it gets.
    """
    file, row = fleet.describe(data), fleet.read(db)
    if file.sha256 == row.extractor:
        return True
    if row.stage in ("move", "move, refine") and row.upgrade != file.sha256:
        raise InputError("Another upgrade is under way. End it with `upgrade --rollback` first.")
    fleet.add_extractor(db, file, data)
    if _can_move(db, row, file.space):
        fleet.serve_extractor(db, file.sha256)
        return True
    note = "waiting for devices to learn new images with both extractors"
    stage = "move, refine" if refine else "move"
    fleet.update(db, upgrade=file.sha256, upgrade_note=note, stage=stage)
    return False


def _can_move(db: sa.Connection, row: fleet.FleetRow, space: str) -> bool:
    """Whether all that is in the ledger, or may be waiting on a device, can be carried there."""
    in_use = ledger.spaces(db)
    if row.extractor and access.has_devices(db):
        in_use.add(fleet.extractors(db)[row.extractor].space)
    return in_use <= maps.routes(db, space).keys()


def roll_back(db: sa.Connection) -> str:
    """Give up an upgrade that has not moved the fleet yet, or else undo the last one."""
    row = fleet.read(db)
    if row.upgrade and row.stage != "refine":
        fleet.end_pairing(db)
        return "The upgrade is called off."
    files = fleet.extractors(db)
    if row.previous is None:
        raise InputError("This fleet has had no other extractor to go back to.")
    if not _can_move(db, row, files[row.previous].space):
        raise InputError(
            "What the fleet has learned cannot be carried back, since no calibration was made. "
            "Run `upgrade --extractor` with the earlier file."
        )
    fleet.serve_extractor(db, row.previous)
    return "The fleet is back on its earlier extractor."


def advance(database: Database, row: fleet.FleetRow) -> None:
    """Move once the closed tasks hold enough paired groups; after that, fit a better map."""
    has_moved = row.stage == "refine"
    with database.snapshot() as db:
        files = fleet.extractors(db)
        old, new = files[row.extractor or ""].space, files[row.upgrade or ""].space
        if has_moved:
            old, new = new, old
        pairs = _pairs(db, old, new, row.task)
        last = maps.doubt(db, old, new) if has_moved else 1.0
    if pairs is None:
        return
    doubt = calibration.doubt(*pairs.source.shape)
    if has_moved and doubt > max(0.9 * last, _SETTLED_DOUBT):
        return
    fitted, note = _fit(pairs)
    with database.write() as db:
        now = fleet.read(db)
        if (now.extractor, now.upgrade, now.epoch) != (row.extractor, row.upgrade, row.epoch):
            return
        if fitted is None:
            fleet.update(db, upgrade_note=note)
            return
        _save(db, old, new, fitted)
        target, source = (row.extractor, row.upgrade) if has_moved else (row.upgrade, row.extractor)
        fleet.serve_extractor(db, target or "")
        if row.stage != "move" and doubt > _SETTLED_DOUBT:
            note = f"moved; refining the calibration, from {len(pairs.sizes)} paired groups so far"
            fleet.update(db, upgrade=source, upgrade_note=note, stage="refine")


def refit(db: sa.Connection) -> bool:
    """Fit every map again from what the ledger now holds. False if one had to stay as it was."""
    is_whole = True
    for source, target in maps.edges(db):
        if source < target:
            pairs = _pairs(db, source, target, fleet.read(db).task + 1)
            if fitted := pairs and _fit(pairs)[0]:
                _save(db, source, target, fitted)
            is_whole &= bool(fitted)
    return is_whole


def _save(db: sa.Connection, source: str, target: str, fitted: tuple[Map, Map]) -> None:
    maps.save(db, source, target, fitted[0])
    maps.save(db, target, source, fitted[1])


def _pairs(db: sa.Connection, source: str, target: str, before: int) -> _Pairs | None:
    names = ledger.class_names(db)
    found = [
        (name, entry, means, paired) if first == source else (name, entry, paired, means)
        for first, second in ((source, target), (target, source))
        for entry in ledger.paired_entries(db, second, before)
        if entry.space == first and (paired := entry.groups.paired)
        for name, means in [(names[entry.class_id], entry.groups.means)]
    ]
    if not found:
        return None
    # By content, so that nothing depends on which device was first.
    found.sort(key=lambda item: (item[0], item[2].data))
    found = found[:: -(-sum(len(item[1].groups.counts) for item in found) // _MOST_GROUPS)]
    labels, entries, sources, targets = zip(*found, strict=True)
    counts = [len(entry.groups.counts) for entry in entries]
    return _Pairs(
        np.vstack([array.values() for array in sources]),
        np.vstack([array.values() for array in targets]),
        np.concatenate([entry.groups.counts for entry in entries]).astype(np.float32),
        np.repeat(np.unique(labels, return_inverse=True)[1], counts),
        np.repeat([entry.device for entry in entries], counts),
        min(len(names), 3),
    )


def _fit(pairs: _Pairs) -> tuple[tuple[Map, Map] | None, str]:
    """The maps there and back, or why there are none yet."""
    source, target, sizes, classes, devices, least_classes = pairs
    for class_id in np.unique(classes):
        rows = np.flatnonzero(classes == class_id)
        owners = defence.numbered(devices[rows].tolist())
        trusted = [defence.trusted_sizes(x[rows], sizes[rows], owners) for x in (source, target)]
        sizes[rows] = np.minimum(*trusted)
    # A sole owner's claim cannot be checked, so no group outweighs the usual one by much.
    kept = sizes > 0
    sizes = np.minimum(sizes[kept], 4 * np.median(sizes[kept]))
    source, target = source[kept], target[kept]
    classes = np.unique(classes[kept], return_inverse=True)[1]
    there = calibration.fit(source, target, sizes, classes)
    if classes.max() + 1 < least_classes:
        return None, f"calibrating: it needs paired groups of {least_classes} classes"
    if there.is_sound(len(sizes)):
        return (there, calibration.fit(target, source, sizes, classes)), ""
    if len(sizes) < there.needed:
        return None, f"calibrating: {len(sizes)} of the {there.needed} paired groups it needs"
    return None, (
        f"calibrating: the map predicts {max(there.explained, 0):.0%} of how new classes differ, "
        "which is too little, so it needs paired groups of more classes"
    )
