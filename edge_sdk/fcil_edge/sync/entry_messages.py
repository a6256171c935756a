"""The messages that stored entries are sent as. An entry always gives the same content."""

import sqlite3
from typing import TYPE_CHECKING

from fcil_edge.storage import groups, pieces
from fcil_edge.storage.entries import Entry
from fcil_edge.storage.records import Amendment, ContributedClass, Contribution
from fcil_proto.arrays import Array
from fcil_proto.messages import Amend, Change, Contribute, Groups, LedgerEntry, Piece, Pool

if TYPE_CHECKING:
    from fcil_edge.sync.sealing import Sealer


def message_of(
    db: sqlite3.Connection, entry: Entry, receipt: bytes, sealer: "Sealer | None" = None
) -> LedgerEntry:
    """In a masked fleet, and only there, it needs a `sealer`."""
    record = entry.record
    if isinstance(record, Amendment):
        return Amend(entry.id, _changes(db, record, sealer), record.paired_space, receipt)
    if record.is_masked or sealer:
        assert record.is_masked
        assert sealer is not None
        return Pool(entry.id, _pieces(db, record, sealer), receipt, record.claims)
    guessed: dict[str, int] = {}
    classes = tuple(_groups(db, record, item, guessed) for item in record.classes)
    spaces = record.space, classes, record.paired_space
    return Contribute(entry.id, *spaces, receipt, record.claims, tuple(guessed))


def _groups(
    db: sqlite3.Connection, record: Contribution, item: ContributedClass, guessed: dict[str, int]
) -> Groups:
    """Names that the head guessed are added to `guessed`, with their positions."""
    found = groups.numbered(db, item.groups)
    views, images = tuple(g.views for g in found), tuple(g.images for g in found)
    guesses = tuple(
        tuple(
            number
            for name, count in group.guesses.items()
            for number in (guessed.setdefault(name, len(guessed)), count)
        )
        for group in found
    )

    def means(space: str) -> Array:
        return Array.of(groups.means(db, item.groups, space), record.bits)

    return Groups(
        item.name,
        tuple(group.id for group in found),
        views,
        means(record.space),
        means(record.paired_space) if record.paired_space else None,
        images if images != views else (),
        guesses if any(guesses) else (),
    )


def _pieces(db: sqlite3.Connection, record: Contribution, sealer: "Sealer") -> tuple[Piece, ...]:
    stored = pieces.numbered(db, record.groups)
    return tuple(
        sealer.piece(group, stored[group.number], item.name)
        for item in record.classes
        for group in groups.numbered(db, item.groups)
    )


def _changes(
    db: sqlite3.Connection, record: Amendment, sealer: "Sealer | None"
) -> tuple[Change, ...]:
    changes, stored = [], pieces.numbered(db, record.groups) if sealer else {}
    for change, group in zip(record.changes, groups.numbered(db, record.groups), strict=True):
        paired = seal = None
        if change.is_paired and record.paired_space:
            paired = Array.of(groups.means(db, [group.number], record.paired_space)[0], record.bits)
        if sealer and change.name is not None and group.number in stored:
            seal = sealer.seal(group, stored[group.number], change.name)
        changes.append(Change(group.id, change.revision, change.name, paired, seal))
    return tuple(changes)
