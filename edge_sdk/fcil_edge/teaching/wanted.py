"""What each group should be in the fleet. That follows from the record and the class's sharing.

A group's mean may have left the device. A second mean of some of its images would isolate the
rest, so a group is only ever withdrawn whole, and only ever comes back whole.
"""

import sqlite3
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from fcil_edge.storage import classes, groups, parts, verdicts
from fcil_edge.storage.groups import IN_FLEET, Group
from fcil_edge.storage.parts import ViewPart
from fcil_edge.storage.queries import pages
from fcil_edge.storage.records import GroupState, Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import outgoing, pools

_SHAREABLE = Use.GROUPED, Use.LOCAL


def refresh(store: DeviceStore, numbers: Iterable[int]) -> None:
    """Work out again what these groups should be in the fleet.

    Call this for every group whose parts, state or class's sharing have changed.
    """
    with store.transaction() as db:
        for page in pages(numbers):
            groups.update(db, [_refreshed(store, db, item) for item in groups.numbered(db, page)])


def _refreshed(store: DeviceStore, db: sqlite3.Connection, group: Group) -> Group:
    members = parts.of_group(db, group.number)
    if any(part.use == Use.GONE for part in members):
        pools.drop_unlearned(db, members)
        members = parts.of_group(db, group.number)
        if piece := group.piece:  # Less the rest of its frames, its sum would give the others.
            group = group._replace(packed_piece=msgspec.msgpack.encode(replace(piece, total=None)))
    key = _one_class(members)
    wanted = key if key and _may_be_in_fleet(store, db, group, key) else None
    use = Use.GROUPED if wanted else Use.LOCAL
    new = [part._replace(use=use) if part.use in _SHAREABLE else part for part in members]
    has_features = group.has_features and wanted is not None
    if wanted and any(part.pool is None for part in new):
        has_features = True
        if all(part.use != Use.GONE for part in new):
            new = pools.pooled(db, new, store.fleet.transform)
    parts.update(db, set(new) - set(members))
    if group.has_features and not has_features:
        groups.delete_features(db, [group.number])
    if wanted != group.wanted and _is_in_head(store, db, group):
        group = group._replace(former_class=group.told)
    return group._replace(wanted=wanted, has_features=has_features)


def _one_class(members: Sequence[ViewPart]) -> str | None:
    """Return the one class of all of a group's images, if none must stay on the device."""
    # An image that could not be taken out of its pool has left a part with no image there.
    own = [part for part in members if part.use != Use.GONE or part.traced]
    keys = {part.key if part.use in _SHAREABLE else None for part in own}
    return keys.pop() if len(keys) == 1 else None


def _may_be_in_fleet(store: DeviceStore, db: sqlite3.Connection, group: Group, key: str) -> bool:
    """Return whether a group may be in the fleet under the class `key`.

    A stricter sharing leaves in the fleet what is there, but a private name is never sent.
    """
    if group.state == GroupState.ABANDONED or group.is_away:
        return False
    if outgoing.may_send(store, group, key):
        return True
    if classes.sharing_of(db, key) == "private":
        return group.state in IN_FLEET and group.told == key
    return group.state in (*IN_FLEET, GroupState.UNSURE) and group.told is not None


def _is_in_head(store: DeviceStore, db: sqlite3.Connection, group: Group) -> bool:
    is_in_time = group.task is not None and group.task < store.head_tasks
    return group.is_settled and is_in_time and not verdicts.reason_of(db, group.number)
