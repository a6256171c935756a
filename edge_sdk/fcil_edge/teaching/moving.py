"""What becomes of a device's groups when it leaves one fleet, and arrives in another.

A plain fleet is offered the same groups under the same ids, so two fleets together learn no more
than one. A piece belongs to the masked fleet that it was made for, and no mean enters such a fleet.
"""

import sqlite3
from collections.abc import Iterable

from msgspec.structs import replace

from fcil_edge.storage import classes, groups, parts, verdicts
from fcil_edge.storage.groups import Group
from fcil_edge.storage.queries import pages
from fcil_edge.storage.records import GroupState
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import pools, wanted
from fcil_proto.errors import ExtractorError
from fcil_proto.messages import Plan


def put_away(store: DeviceStore) -> None:
    """Have no group wanted in a fleet from now on, until the device arrives in one."""
    with store.transaction() as db:
        groups.put_all_away(db)
        wanted.refresh(store, groups.all_numbers(db))
        store.save_fleet(replace(store.fleet, is_arriving=True, takes_earlier_groups=False))


def check_fit(store: DeviceStore, plan: Plan) -> None:
    """Raise ExtractorError if this fleet could use nothing that the device has learned."""
    fleet = store.fleet
    with store.transaction() as db:
        has_images = classes.has_images(db)
    if has_images and plan.spaces and fleet.space not in plan.spaces:
        difference = "another extractor or space"
    elif fleet.plan and plan.transform != fleet.transform:
        difference = "another transform"
    else:
        return
    raise ExtractorError(
        f"This fleet has {difference} than the one that the device has left, so the device shares "
        "nothing with it. Call `leave` again, and join this fleet with a new state folder."
    )


def arrive(store: DeviceStore, plan: Plan) -> None:
    """Have the fleet offered what it may have. The plan is stored already."""
    is_plain = plan.masking is None
    with store.transaction() as db:
        taken = take_along(store, groups.all_numbers(db), is_plain=is_plain)
        # A fleet that it returns to may have any of them, even one that is no longer wanted.
        if store.identity.has_returned:
            groups.set_state(db, taken, GroupState.UNSURE)
            verdicts.await_batch(db, [] if is_plain else taken)
        store.save_fleet(replace(store.fleet, is_arriving=False, takes_earlier_groups=is_plain))


def take_along(store: DeviceStore, numbers: Iterable[int], *, is_plain: bool) -> list[int]:
    """Mark those of these groups that the fleet may have as wanted in it. Returns their numbers."""
    taken: list[int] = []
    with store.transaction() as db:
        for page in pages(numbers):
            away = (g for g in groups.numbered(db, page) if g.is_away)
            usable = (g for g in away if g.state != GroupState.ABANDONED)
            found = [
                group._replace(is_away=False, space=space)
                for group in usable
                if (space := _space_to_offer(store, db, group, is_plain))
            ]
            groups.update(db, found)
            taken += (group.number for group in found)
        wanted.refresh(store, taken)
    return taken


def _space_to_offer(
    store: DeviceStore, db: sqlite3.Connection, group: Group, is_plain: bool
) -> str | None:
    """Return the space to offer a group in.

    The result is None if the fleet may not have the group, or could not use it.
    """
    if piece := group.piece:
        is_own = not is_plain and piece.membership == store.identity.membership
        return group.space if is_own else None
    spaces = store.fleet.plan.spaces if is_plain and store.fleet.plan else ()
    if group.space in spaces:
        return group.space
    members = parts.of_group(db, group.number) if spaces else []
    means = pools.mean_of(db, members, store.fleet.transform) if members else {}
    return next((space for space in spaces if space in means), None)
