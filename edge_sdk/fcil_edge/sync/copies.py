"""What becomes of a contribution when a copy of the device's folder has some of its claims."""

import sqlite3
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from fcil_edge.storage import classes, entries, groups, images, parts, vectors, views
from fcil_edge.storage.records import Contribution, GroupState, Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.storage.vectors import Owner
from fcil_edge.teaching import wanted


def undo(store: DeviceStore, record: Contribution, taken: Collection[bytes]) -> None:
    """Undo a contribution that was never sent.

    The images that only this copy holds can be grouped again.
    """
    with store.transaction() as db:
        for group in groups.numbered(db, record.groups):
            members = parts.of_group(db, group.number)
            ids, is_unchanged = [part.id for part in members], group.wanted == group.told
            if not (is_unchanged and vectors.all_have(db, Owner.PART, ids, record.space)):
                _abandon(store, [group.number])
                continue
            vectors.delete(db, Owner.POOL, {part.pool for part in members if part.pool})
            free = (p._replace(use=Use.HELD, group=None, weight=None, pool=None) for p in members)
            parts.update(db, free)
            views.set_spent(db, {part.view or 0 for part in members}, is_spent=False)
            groups.delete(db, group.number)
        _spend_held(store, _origins_of(record, taken))
        entries.give_back_claims(db, record.origins)


def own_part(
    store: DeviceStore, record: Contribution, taken: Collection[bytes]
) -> Contribution | None:
    """Cut a contribution sent before a restore to its groups that have none of the copy's images.

    The others are abandoned. Their means have left the device, so their images can be in no other
    group: the difference of the two would isolate a few.
    """
    lost = _origins_of(record, taken)
    with store.transaction() as db:
        _spend_held(store, lost)
        origins = {number: _origins_in(db, number) for number in record.groups}
        own = {number: found for number, found in origins.items() if found.isdisjoint(lost)}
        _abandon(store, origins.keys() - own.keys())
    if not own:
        return None
    needed = set().union(*own.values())
    claims = {o: c for o, c in zip(record.origins, record.claims, strict=True) if o in needed}
    return replace(record, groups=tuple(own), claims=tuple(claims.values()), origins=tuple(claims))


def _origins_in(db: sqlite3.Connection, group: int) -> set[int]:
    members = (part.id for part in parts.of_group(db, group))
    return {origin for *_, origin in images.in_parts(db, members)}


def _abandon(store: DeviceStore, numbers: Collection[int]) -> None:
    with store.transaction() as db:
        groups.set_state(db, numbers, GroupState.ABANDONED)
        wanted.refresh(store, numbers)


def _spend_held(store: DeviceStore, origins: Iterable[int]) -> None:
    """Bar the held images of these origins from being shared, since the copy has shared them."""
    with store.transaction() as db:
        spent = images.spend_held(db, origins)
        views.set_spent(db, spent)
        for key, scene in {(row.key, row.scene) for row in views.numbered(db, spent)}:
            is_open = store.is_open_class(classes.sharing_of(db, key))
            parts.settle_use(db, "scene = ?", scene, is_open=is_open)


def _origins_of(record: Contribution, claims: Collection[bytes]) -> set[int]:
    taken, pairs = set(claims), zip(record.origins, record.claims, strict=True)
    return {origin for origin, claim in pairs if claim in taken}
