"""What becomes of a contribution when a copy of the device's folder has some of its claims."""

import sqlite3
from collections.abc import Collection

from msgspec.structs import replace

from fcil_edge.storage import entries, groups, images
from fcil_edge.storage.records import Contribution, Delivery


def undo(db: sqlite3.Connection, record: Contribution, taken: Collection[bytes]) -> None:
    """For one that was never sent. The images that only this copy holds can be grouped again."""
    for group in groups.numbered(db, record.groups):
        if group.is_changed:  # It was corrected since, so its features are gone.
            groups.set_delivery(db, [group.number], Delivery.ABANDONED)
        else:
            groups.dissolve(db, group.number)
    images.mark_shared_elsewhere(db, _origins_of(record, taken))
    entries.give_back_claims(db, record.origins)


def own_part(
    db: sqlite3.Connection, record: Contribution, taken: Collection[bytes]
) -> Contribution | None:
    """For one that was sent before a restore: its groups that have none of the copy's images.

    The others are abandoned. Their means have left the device, so their images can be in no other
    group: the difference of the two would isolate a few.
    """
    lost, origins = _origins_of(record, taken), images.origins_in_groups(db, record.groups)
    images.mark_shared_elsewhere(db, lost)
    own = {number: found for number, found in origins.items() if found.isdisjoint(lost)}
    groups.set_delivery(db, set(record.groups) - own.keys(), Delivery.ABANDONED)
    if not own:
        return None
    classes = (
        replace(item, groups=tuple(number for number in item.groups if number in own))
        for item in record.classes
    )
    needed = set().union(*own.values())
    claims = {o: c for o, c in zip(record.origins, record.claims, strict=True) if o in needed}
    return replace(
        record,
        classes=tuple(item for item in classes if item.groups),
        claims=tuple(claims.values()),
        origins=tuple(claims),
    )


def _origins_of(record: Contribution, claims: Collection[bytes]) -> set[int]:
    wanted, pairs = set(claims), zip(record.origins, record.claims, strict=True)
    return {origin for origin, claim in pairs if claim in wanted}
