"""The record as the device's own head reads it: under the fleet's names, verdicts and maps."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fcil_edge.storage import classes, vectors, verdicts
from fcil_edge.storage.damage import DamagedRowError
from fcil_edge.storage.groups import IS_IN_FLEET
from fcil_edge.storage.queries import pages
from fcil_edge.storage.records import Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.storage.vectors import Owner
from fcil_edge.teaching import pools
from fcil_edge.teaching.spaces import Translator
from fcil_learning.predicting.taught import PAGE_ROWS, Taught

_POOLS = f"""
    SELECT class, {IS_IN_FLEET} AND wanted IS told AND wanted IS NOT NULL AND
        coalesce(task < ?, 0) AND coalesce(reason, '') = '',
        coalesce(reason IN {verdicts.TAKEN_OUT}, 0) AND (wanted IS told OR wanted IS NULL) AND
        use != {Use.PRIVATE:d}, pool, sum(frames * weight), sum(frames)
    FROM groups CROSS JOIN parts ON parts.group_number = number
    LEFT JOIN verdicts ON verdicts.group_number = number
    WHERE pool IS NOT NULL GROUP BY number, pool, class ORDER BY number, pool
"""
_PARTS = f"""
    SELECT scene, view, id, use, frames, EXISTS (SELECT 1 FROM parts AS other WHERE
        other.scene = parts.scene AND other.use = {Use.GROUPED:d} AND other.pool IS NOT NULL {{}})
    FROM parts WHERE class = ? AND pool IS NULL AND frames > 0 ORDER BY scene, view, id
"""


class _Row(NamedTuple):
    owner: int
    views: float
    frames: int


def taught(
    store: DeviceStore, db: sqlite3.Connection, spelling: dict[str, str]
) -> Iterator[Taught]:
    """A class at a time. `spelling` has the fleet's head's name for each of the fleet's keys."""
    pooled, translator = _pool_rows(store, db), Translator(store, db)
    hidden, own = verdicts.scenes_taken_out(db), classes.read_all(db)
    for key in sorted(own, key=lambda key: (store.current_key(key), key)):
        if store.is_blocked(key) and own[key].sharing != "private":
            continue
        name = spelling.get(store.current_key(key)) or store.current_name(own[key].name)
        sources = (
            (Owner.PART, False, _part_rows(db, key, store.is_open_class(own[key].sharing), hidden)),
            *((Owner.POOL, in_head, iter(pooled[key, in_head])) for in_head in (False, True)),
        )
        for kind, in_head, rows in sources:
            for page in pages(rows, PAGE_ROWS):
                found = vectors.read(db, kind, [row.owner for row in page])
                by_row = [found[row.owner] for row in page]
                places, means = translator.rows(by_row, is_raw=kind is Owner.PART)
                del found, by_row
                if places:
                    amounts = np.array([page[place][1:] for place in places], np.float32)
                    if not (amounts[:, 0].min() >= 0 and amounts[:, 1].min() >= 1):
                        raise DamagedRowError("a stored count is out of range")
                    yield Taught(name, means, amounts[:, 0], amounts[:, 1], in_head)


def _pool_rows(
    store: DeviceStore, db: sqlite3.Connection
) -> defaultdict[tuple[str, bool], list[_Row]]:
    """By class, and by whether the fleet's head has them. None that the operator took out."""
    found: defaultdict[tuple[str, bool], list[_Row]] = defaultdict(list)
    rows = db.execute(_POOLS, (store.head_tasks if store.usable_head else 0,))
    for _, same_pool in groupby(rows, lambda row: row[3]):
        own = [(key, in_head, is_hidden, _Row(*row)) for key, in_head, is_hidden, *row in same_pool]
        views = sum(row.views for *_, row in own)
        for key, in_head, is_hidden, row in own:
            if key and not is_hidden and pools.is_majority(row.views, views):
                found[key, bool(in_head)].append(row)
    return found


def _part_rows(
    db: sqlite3.Connection, key: str, is_open: bool, hidden: dict[int, int]
) -> Iterator[_Row]:
    """The parts that no pool stands for. Those of a view that a group counts weigh no view."""
    rows = db.execute(_PARTS.format("AND other.view = parts.view" if is_open else ""), (key,))
    for _, same_view in groupby(rows, lambda row: row[: 2 if is_open else 1]):
        own = [
            (number, frames, is_counted and scene not in hidden)
            for scene, _, number, use, frames, is_counted in same_view
            if use != Use.LOCAL or number > hidden.get(scene, 0)
        ]
        total = sum(frames for _, frames, _ in own)
        for number, frames, is_counted in own:
            yield _Row(number, 0 if is_counted else frames / total, frames)
