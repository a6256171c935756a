"""What the fleet has said of groups: why one is left out, and which batch a piece is in."""

import sqlite3
from collections.abc import Collection, Iterable
from typing import NamedTuple

from fcil_edge.storage import parts
from fcil_edge.storage.queries import column, rows_among
from fcil_edge.storage.records import GroupState

NO_ROOM = "no_room"
"""Why a group is left out, besides the aggregator's own reasons, if its class did not fit."""
REMOVED = "removed"
TAKEN_OUT = REMOVED, "dropped", "expired", "blocked"
"""The reasons that are the operator's decision."""
SET_ASIDE = "disputed", "harmful"
"""The reasons that every standing lists in full."""


class FleetVerdict(NamedTuple):
    reason: str = ""
    detail: str = ""


def left_out(db: sqlite3.Connection) -> dict[int, FleetVerdict]:
    """Return the verdicts of the groups that are left out, by group."""
    query = "SELECT group_number, reason, detail FROM verdicts WHERE reason > ''"
    return {number: FleetVerdict(*verdict) for number, *verdict in db.execute(query)}


def of_groups_or_set_aside(
    db: sqlite3.Connection, numbers: Iterable[int]
) -> dict[int, FleetVerdict]:
    """Return the verdicts that a partial standing speaks for, if it names these groups."""
    query = "SELECT group_number, reason, detail FROM verdicts WHERE "
    rows = rows_among(db, query + "+reason > '' AND group_number IN ({})", numbers)
    rows += db.execute(query + "reason IN (?, ?)", SET_ASIDE)
    return {number: FleetVerdict(*verdict) for number, *verdict in rows}


def reason_of(db: sqlite3.Connection, number: int) -> str:
    return "".join(column(db, "SELECT reason FROM verdicts WHERE group_number = ?", number))


def give(db: sqlite3.Connection, numbers: Iterable[int], verdict: FleetVerdict) -> None:
    """Store a verdict for these groups.

    `last_part` tells what was taught before the verdict from what was taught since.
    """
    last = parts.last_id(db)
    db.executemany(
        "INSERT INTO verdicts (group_number, reason, detail, last_part) VALUES (?, ?, ?, ?) "
        "ON CONFLICT (group_number) DO UPDATE SET reason = excluded.reason, "
        "detail = excluded.detail, last_part = excluded.last_part",
        ((number, *verdict, last) for number in numbers),
    )


def clear(db: sqlite3.Connection, numbers: Iterable[int], reason: str | None = None) -> None:
    """Clear these groups' verdicts: any verdict or, with `reason`, only that one."""
    query = (
        "UPDATE verdicts SET reason = '', detail = '' "
        "WHERE +reason = coalesce(?, reason) AND group_number IN ({})"
    )
    rows_among(db, query, numbers, reason)


def delete_all(db: sqlite3.Connection) -> None:
    db.execute("DELETE FROM verdicts")


def images_left_out(db: sqlite3.Connection) -> list[tuple[str, str, str, int]]:
    """Return (class, reason, detail, images) for the groups that are left out.

    A verdict holds only for the class that it was given for.
    """
    query = (
        "SELECT wanted, reason, detail, sum(images) FROM verdicts CROSS JOIN groups "
        "ON number = group_number WHERE reason > '' AND wanted = told GROUP BY 1, 2, 3"
    )
    return db.execute(query).fetchall()


def scenes_taken_out(db: sqlite3.Connection) -> dict[int, int]:
    """Return, for each scene of a group that the operator took out, the last part at that time."""
    query = (
        "SELECT scene, last_part FROM verdicts CROSS JOIN groups ON number = verdicts.group_number "
        "CROSS JOIN parts ON parts.group_number = number "
        f"WHERE reason IN {TAKEN_OUT} AND wanted = told"
    )
    return dict(db.execute(query))


def unconfirmed(db: sqlite3.Connection, most: int) -> list[bytes]:
    """Return the ids of groups of format 1 that the fleet may have removed."""
    query = (
        "SELECT id FROM groups LEFT JOIN verdicts ON group_number = number "
        "WHERE state = ? AND reason IS NOT ? LIMIT ?"
    )
    return column(db, query, GroupState.UNCONFIRMED, REMOVED, most)


# Only in a masked fleet


def await_batch(db: sqlite3.Connection, numbers: Iterable[int]) -> None:
    """Note that the fleet has taken these pieces, and has yet to say which batch each is in."""
    db.executemany("REPLACE INTO verdicts (group_number) VALUES (?)", ((n,) for n in numbers))


def without_batch(db: sqlite3.Connection, most: int, *, only_untold: bool) -> list[bytes]:
    """Return the ids of the newest pieces that the fleet has, and that are in no known batch.

    With `only_untold`, those that have a verdict are left out.
    """
    reason = "= ''" if only_untold else "NOT IN ('impossible', 'removed')"
    query = (
        "SELECT id FROM verdicts CROSS JOIN groups ON number = group_number WHERE batch IS NULL "
        f"AND piece IS NOT NULL AND state = ? AND told IS NOT NULL AND reason {reason} "
        "ORDER BY group_number DESC LIMIT ?"
    )
    return column(db, query, GroupState.STORED, most)


def lost_with_batches(db: sqlite3.Connection) -> list[tuple[str, int, int]]:
    """Return (class, images, views) of the pieces whose batches were withdrawn or set aside."""
    query = (
        "SELECT wanted, sum(images), sum(views) FROM verdicts CROSS JOIN groups "
        "ON number = group_number WHERE reason IN ('withdrawn', 'impossible') AND wanted = told "
        "AND state IN (?, ?) GROUP BY 1"
    )
    return db.execute(query, (GroupState.STORED, GroupState.UNSURE)).fetchall()


def note_batch(db: sqlite3.Connection, number: int, batch: int, views: int) -> None:
    query = "UPDATE verdicts SET batch = ?, batch_views = ? WHERE group_number = ?"
    db.execute(query, (batch, views, number))


def batched(db: sqlite3.Connection, numbers: Iterable[int]) -> dict[int, int]:
    """Return the batch of each of these pieces that is known to be in one."""
    query = "SELECT group_number, batch FROM verdicts WHERE +batch NOTNULL AND group_number IN ({})"
    return dict(rows_among(db, query, numbers))


def other_views(db: sqlite3.Connection, numbers: Collection[int]) -> int:
    """Count the views that leave the fleet's head with these pieces, being in the same batches."""
    query = (
        "SELECT batch, batch_views, number, views, wanted IS NULL OR wanted IS NOT told, reason "
        "FROM verdicts CROSS JOIN groups ON number = group_number WHERE batch IN ({})"
    )
    others: dict[int, int] = {}
    gone_before = set()
    batches = set(batched(db, numbers).values())
    for batch, total, number, views, has_left, reason in rows_among(db, query, batches):
        others.setdefault(batch, total)
        if number in numbers:
            others[batch] -= views
        if reason or (has_left and number not in numbers):
            gone_before.add(batch)
    return sum(max(views, 0) for batch, views in others.items() if batch not in gone_before)


def seal_refused_again(db: sqlite3.Connection) -> None:
    """Have an amendment carry new seals for the pieces that the helper has refused."""
    db.execute(
        "UPDATE groups SET state = ? WHERE state = ? AND "
        "wanted IN (SELECT class FROM classes WHERE sharing IS NOT 'private') AND "
        "number IN (SELECT group_number FROM verdicts WHERE reason = 'refused')",
        (GroupState.UNSURE, GroupState.STORED),
    )
