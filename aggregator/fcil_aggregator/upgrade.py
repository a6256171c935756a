"""Moving a fleet to another extractor.

The ledger is never rewritten. It keeps each group in the space that it was made in, and maps
carry the groups across whenever a head is solved. So a move is one transaction, and so is
going back.
"""

import numpy as np
import sqlalchemy as sa

from fcil_aggregator.methods import calibration, defence
from fcil_aggregator.store import fleet, ledger, maps
from fcil_aggregator.store.database import Database
from fcil_proto.errors import InputError

_MOST_GROUPS = 8192


def begin(db: sa.Connection, data: bytes, tasks: int = 1) -> bool:
    """Offer an extractor to the devices. True if it needs no calibration, and is now in use."""
    file, row = fleet.describe(data), fleet.read(db)
    if row.upgrade not in (None, file.sha256):
        raise InputError("Another upgrade is under way. End it with `upgrade --rollback` first.")
    fleet.add_extractor(db, file, data)
    if ledger.spaces(db) <= maps.routes(db, file.space).keys():
        fleet.serve_extractor(db, file.sha256)
        return True
    note = "waiting for devices to learn new images with both extractors"
    fleet.update(db, upgrade=file.sha256, upgrade_note=note, upgrade_after=row.task + tasks)
    return False


def roll_back(db: sa.Connection) -> str:
    """Give up an upgrade that is under way, or else undo the last one."""
    row = fleet.read(db)
    if row.upgrade:
        fleet.update(db, upgrade=None, upgrade_note="")
        return "The upgrade is called off."
    files = fleet.extractors(db)
    if row.previous is None:
        raise InputError("This fleet has had no other extractor to go back to.")
    if not ledger.spaces(db) <= maps.routes(db, files[row.previous].space).keys():
        raise InputError(
            "What the fleet has learned cannot be carried back, since no calibration was made. "
            "Run `upgrade --extractor` with the earlier file."
        )
    fleet.serve_extractor(db, row.previous)
    return "The fleet is back on its earlier extractor."


def advance(database: Database, row: fleet.FleetRow) -> None:
    """Switch, if the closed tasks hold enough paired groups for a sound calibration."""
    with database.snapshot() as db:
        files = fleet.extractors(db)
        old, new = files[row.extractor or ""].space, files[row.upgrade or ""].space
        entries = [e for e in ledger.paired_entries(db, new, row.task) if e.space == old]
    if not entries:
        return
    if row.task < row.upgrade_after:
        fitted, note = None, f"calibrating until task {row.upgrade_after - 1} closes"
    else:
        fitted, note = _fit(entries)
    with database.write() as db:
        now = fleet.read(db)
        if (now.extractor, now.upgrade, now.epoch) != (row.extractor, row.upgrade, row.epoch):
            return
        if fitted is None:
            fleet.update(db, upgrade_note=note)
            return
        maps.save(db, old, new, fitted[0])
        maps.save(db, new, old, fitted[1])
        fleet.serve_extractor(db, row.upgrade or "")


def refit(db: sa.Connection) -> bool:
    """Fit every map again from what the ledger now holds. False if one had to be kept as it was."""
    is_whole = True
    for source, target in maps.edges(db):
        entries = ledger.paired_entries(db, target, fleet.read(db).task + 1)
        if entries := [entry for entry in entries if entry.space == source]:
            if fitted := _fit(entries)[0]:
                maps.save(db, source, target, fitted[0])
                maps.save(db, target, source, fitted[1])
            is_whole &= fitted is not None
    return is_whole


def _fit(entries: list[ledger.Entry]) -> tuple[tuple[calibration.Map, calibration.Map] | None, str]:
    """The maps there and back, or why there are none yet."""
    stride = -(-sum(len(entry.groups.counts) for entry in entries) // _MOST_GROUPS)
    entries = entries[::stride]
    counts = [len(entry.groups.counts) for entry in entries]
    source = np.vstack([entry.groups.means.values() for entry in entries])
    target = np.vstack([entry.groups.paired.values() for entry in entries if entry.groups.paired])
    sizes = np.concatenate([entry.groups.counts for entry in entries]).astype(np.float32)
    classes = np.repeat([entry.class_id for entry in entries], counts)
    devices = np.repeat([entry.device for entry in entries], counts)
    for class_id in np.unique(classes):
        rows = np.flatnonzero(classes == class_id)
        owners = np.unique(devices[rows], return_inverse=True)[1]
        trusted = [defence.trusted_sizes(x[rows], sizes[rows], owners) for x in (source, target)]
        sizes[rows] = np.minimum(*trusted)
    # A sole owner's claim cannot be checked, so no group outweighs the usual one by much.
    kept = sizes > 0
    sizes = np.minimum(sizes[kept], 4 * np.median(sizes[kept]))
    source, target = source[kept], target[kept]
    classes = np.unique(classes[kept], return_inverse=True)[1]
    there = calibration.fit(source, target, sizes, classes)
    if there.is_sound(len(sizes)):
        return (there, calibration.fit(target, source, sizes, classes)), ""
    if len(sizes) < there.needed:
        return None, f"calibrating: {len(sizes)} of the {there.needed} paired groups it needs"
    return (
        None,
        f"calibrating: {len(sizes)} paired groups, which do not yet predict the new features",
    )
