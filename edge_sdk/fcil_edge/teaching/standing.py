"""Taking in what the fleet says of a device's classes and groups. The record is not touched."""

import sqlite3
from collections import defaultdict

from msgspec.structs import replace

from fcil_edge.storage import classes, groups, parts, verdicts
from fcil_edge.storage.groups import Group
from fcil_edge.storage.records import GroupState
from fcil_edge.storage.store import DeviceStore
from fcil_edge.storage.verdicts import NO_ROOM, REMOVED, FleetVerdict
from fcil_proto import limits
from fcil_proto.messages import Review, Standing
from fcil_proto.names import clean_name, name_key


def review(store: DeviceStore, *, is_masked: bool) -> Review:
    """Return the `Review` that asks the fleet about this device's groups."""
    mark = store.fleet.standing_mark
    with store.transaction() as db:
        if is_masked:
            pieces = verdicts.without_batch(db, limits.CHECKED_ENTRIES, only_untold=bool(mark))
            return Review(pieces=tuple(pieces), since=mark)
        return Review(groups=tuple(verdicts.unconfirmed(db, limits.CHECKED_ENTRIES)), since=mark)


def apply_standing(store: DeviceStore, standing: Standing, asked: Review) -> None:
    aliases = {name_key(old): clean_name(new) for old, new in standing.aliases.items()}
    with store.transaction() as db:
        _apply_verdicts(db, standing)
        pooled = {item.piece: item for item in standing.pooled}
        for piece, number in groups.numbers_by_id(db, pooled):
            verdicts.note_batch(db, number, pooled[piece].batch, pooled[piece].views)
        for _, number in groups.numbers_by_id(db, asked.groups):
            if verdicts.reason_of(db, number) != REMOVED:
                groups.confirm(db, number)
        if aliases != store.fleet.aliases and store.identity.helper:
            _seal_under_new_names(store, db, aliases)
        # While groups are left to ask about, the next link asks again.
        edition = 0 if len(asked.groups) == limits.CHECKED_ENTRIES else standing.edition
        fleet = replace(store.fleet, edition=edition, aliases=aliases, standing_mark=standing.mark)
        store.save_fleet(replace(fleet, blocked=frozenset(map(name_key, standing.blocked))))


def _apply_verdicts(db: sqlite3.Connection, standing: Standing) -> None:
    said = {
        group: FleetVerdict(item.cause or item.reason, item.looks_like)
        for item in standing.left_out
        for group in item.groups
    }
    new = {number: said[group] for group, number in groups.numbers_by_id(db, said)}
    if standing.is_partial:
        pooled = groups.numbers_by_id(db, (item.piece for item in standing.pooled))
        old = verdicts.of_groups_or_set_aside(db, {*new, *(number for _, number in pooled)})
    else:
        old = verdicts.left_out(db)
    differing = [
        n for n in {*old, *new} if old.get(n, FleetVerdict()) != new.get(n, FleetVerdict())
    ]
    by_verdict: defaultdict[FleetVerdict, list[int]] = defaultdict(list)
    for group in groups.numbered(db, differing):
        verdict = new.get(group.number, FleetVerdict())
        if _gives_way(group, old.get(group.number, FleetVerdict()), verdict):
            by_verdict[verdict].append(group.number)
    for verdict, numbers in by_verdict.items():
        verdicts.give(db, numbers, verdict)


def _gives_way(group: Group, old: FleetVerdict, new: FleetVerdict) -> bool:
    """Return whether a standing can speak for this group.

    It lists only those that the ledger has.
    """
    if old.reason == NO_ROOM or (old.reason == REMOVED and group.state == GroupState.UNCONFIRMED):
        return False
    # A withdrawal of a group that never arrived leaves a removed row.
    return group.told is not None or new.reason != REMOVED


def _seal_under_new_names(store: DeviceStore, db: sqlite3.Connection, new: dict[str, str]) -> None:
    """Have pieces sealed again under the fleet's new names for their classes.

    The helper sums only pieces that were sealed with one name, so pieces have the fleet's.

    One that is in a batch needs a new seal only if its name is no longer that of its class.
    """

    def key_now(name: str) -> str:
        return name_key(new.get(name_key(name), name))

    for key, own in classes.read_all(db).items():
        if new.get(key) == store.fleet.aliases.get(key) or own.sharing == "private":
            continue
        numbers = parts.groups_of_class(db, key)
        batched = verdicts.batched(db, numbers)
        for group in groups.numbered(db, numbers):
            if (piece := group.piece) is None or not group.is_settled:
                continue
            sealed = key_now(piece.name) if group.number in batched else name_key(piece.name)
            if sealed != key_now(key) and verdicts.reason_of(db, group.number) != REMOVED:
                groups.set_state(db, [group.number], GroupState.UNSURE)
