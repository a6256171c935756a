"""Leaving a fleet: taking things back from it first, and then forgetting its word."""

import contextlib

from msgspec.structs import replace

from fcil_edge.storage import entries, groups, verdicts
from fcil_edge.storage.records import Contribution, EntryStage
from fcil_edge.storage.store import DeviceStore, new_identity
from fcil_edge.sync import copies, greeting
from fcil_edge.sync.events import Goal
from fcil_edge.sync.stored_member import StoredMember
from fcil_edge.sync.worker import Worker
from fcil_edge.teaching import moving, progress
from fcil_edge.teaching.results import Left
from fcil_proto.errors import ExtractorError, SyncError


def leave(
    store: DeviceStore, member: StoredMember, worker: Worker, withdraw: bool, timeout: float | None
) -> Left:
    """Leave the fleet, and close `worker` whatever happens.

    After an error the device is still a member.
    """
    with store.transaction():  # The app may have been given the next fleet's code already.
        store.save_identity(greeting.without_foreign_code(store.identity))
    member.outbox.is_leaving = True
    try:
        try:
            result = _take_back(store, member, worker, withdraw, timeout)
        finally:
            worker.close(None)
        with store.changing_predictions():
            _forget_fleet(store)
    finally:
        member.outbox.is_leaving = member.is_withdrawing = False
    return result


def _take_back(
    store: DeviceStore, member: StoredMember, worker: Worker, withdraw: bool, timeout: float | None
) -> Left:
    """Send the fleet what is taken back from it.

    Without `withdraw`, a fleet that does not answer cannot hold the device.
    """
    if withdraw and store.fleet.is_arriving and store.identity.has_returned:
        worker.wait_for(Goal.SHARE, timeout)  # It has yet to take up the groups that it left there.
    before = progress.synced(store)
    if withdraw:
        member.is_withdrawing = True
        moving.put_away(store)
    with store.transaction() as db:
        has_changes = bool(groups.changed(db, 1))
    if has_changes:
        with contextlib.suppress(*(() if withdraw else (SyncError, ExtractorError))):
            worker.wait_for(Goal.SHARE, timeout)
    after = progress.synced(store)
    if withdraw and after.withdrawing:
        raise SyncError("The fleet has not given every image up. `sync` says what hinders it.")
    return Left(after.shared, before.shared if withdraw else 0, after.withdrawing)


def _forget_fleet(store: DeviceStore) -> None:
    """Delete what the device knows of its fleet. No link may be open."""
    with store.transaction() as db:
        for number in entries.unacknowledged(db):
            entry = entries.numbered(db, number)
            # It never left, and a copy of the folder may have grouped its images otherwise.
            if entry.stage == EntryStage.UNCLAIMED and isinstance(entry.record, Contribution):
                copies.undo(store, entry.record, ())
        entries.delete_all(db)
        verdicts.delete_all(db)
        groups.forget_the_fleet(db)
        moving.put_away(store)
        # Groups' means went through the plan's transform, so they need that still.
        plan = store.fleet.plan if groups.all_numbers(db) else None
        fleet = replace(
            store.fleet,
            plan=plan and replace(plan, upgrade=None),
            receipt=b"",
            edition=0,
            standing_mark=b"",
            aliases={},
            blocked=frozenset(),
            held_back="",
            is_arriving=True,
            takes_earlier_groups=False,
        )
        store.save_fleet(fleet)
        store.delete_head()
        store.save_identity(greeting.having_left(store.identity, new_identity()))
