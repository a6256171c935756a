"""The record as the device's own head reads it: under the fleet's names, verdicts and maps."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fcil_edge.storage import classes, vectors, verdicts
from fcil_edge.storage.damage import DamagedRowError
from fcil_edge.storage.groups import IS_IN_FLEET
from fcil_edge.storage.parts import ViewPart
from fcil_edge.storage.queries import hash_of, pages
from fcil_edge.storage.records import Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.storage.vectors import Owner
from fcil_edge.teaching import pools
from fcil_edge.teaching.sampling import HashSample, Sampling
from fcil_edge.teaching.spaces import Translator
from fcil_learning.predicting.taught import PAGE_ROWS, TaughtRows
from fcil_proto.arrays import Floats
from fcil_proto.head import transform

_POOLS = f"""
    SELECT class, {IS_IN_FLEET} AND wanted IS told AND wanted IS NOT NULL AND
        coalesce(task < :tasks, 0) AND coalesce(reason, '') = '',
        coalesce(reason IN {verdicts.TAKEN_OUT}, 0) AND (wanted IS told OR wanted IS NULL) AND
        use != {Use.PRIVATE:d}, pool, sum(frames * weight), sum(frames)
    FROM groups INDEXED BY sampled_groups CROSS JOIN parts ON parts.group_number = number
    LEFT JOIN verdicts ON verdicts.group_number = number
    WHERE wanted IS :wanted AND {hash_of("number")} < :bound AND pool IS NOT NULL
    GROUP BY number, pool, class ORDER BY number, pool
"""
_PARTS = f"""
    SELECT scene, view, id, use, frames, EXISTS (SELECT 1 FROM parts AS other WHERE
        other.scene = parts.scene AND other.use = {Use.GROUPED:d} AND other.pool IS NOT NULL {{}})
    FROM parts INDEXED BY unpooled_parts
    WHERE class = ? AND pool IS NULL AND {hash_of("coalesce(scene, 0)")} < ? AND frames > 0
    ORDER BY scene, view, id
"""


class _Row(NamedTuple):
    owner: int
    views: float
    frames: int


def taught(
    store: DeviceStore, db: sqlite3.Connection, spelling: dict[str, str]
) -> Iterator[TaughtRows]:
    """Yield the rows that the device's own head is solved from, a class at a time.

    `spelling` has the fleet's head's name for each of the fleet's keys.
    """
    sampling = Sampling(db, store.fleet.space or "")
    pooled, translator = _pool_rows(store, db, sampling), Translator(store, db)
    hidden, own = verdicts.scenes_taken_out(db), classes.read_all(db)
    for key in sorted(own, key=lambda key: (store.current_key(key), key)):
        if store.is_blocked(key) and own[key].sharing != "private":
            continue
        name = spelling.get(store.current_key(key)) or store.current_name(own[key].name)
        is_open, sample = store.is_open_class(own[key].sharing), sampling.of_parts(key)
        sources = (
            (Owner.PART, (False, sample.stands_for), _part_rows(db, key, is_open, hidden, sample)),
            *((Owner.POOL, role, iter(rows)) for role, rows in sorted(pooled[key].items())),
        )
        for kind, (in_head, stands_for), rows in sources:
            for page in pages(rows, PAGE_ROWS):
                found = vectors.read(db, kind, [row.owner for row in page])
                by_row = [found[row.owner] for row in page]
                places, means = translator.rows(by_row, is_raw=kind is Owner.PART)
                del found, by_row
                if places:
                    amounts = np.array([page[place][1:] for place in places], np.float32)
                    if not (amounts[:, 0].min() >= 0 and amounts[:, 1].min() >= 1):
                        raise DamagedRowError("a stored count is out of range")
                    yield TaughtRows(name, means, amounts[:, 0], amounts[:, 1], in_head, stands_for)


def later_rows(
    store: DeviceStore, db: sqlite3.Connection, later: Sequence[ViewPart]
) -> Floats | None:
    """Return the transformed features [N, D] of parts that were just learned.

    If one has been shared since, and has no features of its own left, its pool's stand for them.
    The result is None if such a pool is of another space, as it may be during an upgrade.
    """
    space, kind = store.fleet.space or "", store.fleet.transform
    own = vectors.read(db, Owner.PART, [part.id for part in later])
    pooled = vectors.read(db, Owner.POOL, {part.pool or 0 for part in later if part.id not in own})
    rows = []
    for part in later:
        if space in own[part.id]:
            rows.append(transform(own[part.id][space], kind))
        elif space in pooled[part.pool or 0]:
            rows.append(pooled[part.pool or 0][space])
        else:
            return None
    return np.array(rows)


def _pool_rows(
    store: DeviceStore, db: sqlite3.Connection, sampling: Sampling
) -> defaultdict[str, dict[tuple[bool, float], list[_Row]]]:
    """Return the pools' rows, by class.

    Within a class they are by whether the fleet's head has them and how many each stands for.

    There are none that the operator took out.
    """
    found: defaultdict[str, dict[tuple[bool, float], list[_Row]]] = defaultdict(dict)
    tasks = store.head_tasks if store.usable_head else 0
    for wanted in None, *classes.read_all(db):
        sample = sampling.of_groups(wanted)
        rows = db.execute(_POOLS, {"tasks": tasks, "wanted": wanted, "bound": sample.bound})
        for _, same_pool in groupby(rows, lambda row: row[3]):
            own = [(key, in_head, hidden, _Row(*row)) for key, in_head, hidden, *row in same_pool]
            views = sum(row.views for *_, row in own)
            for key, in_head, is_hidden, row in own:
                if key and not is_hidden and pools.is_majority(row.views, views):
                    found[key].setdefault((bool(in_head), sample.stands_for), []).append(row)
    return found


def _part_rows(
    db: sqlite3.Connection, key: str, is_open: bool, hidden: dict[int, int], sample: HashSample
) -> Iterator[_Row]:
    """Yield rows for the parts that no pool stands for.

    Those of a view that a group counts weigh no view.
    """
    rows = db.execute(
        _PARTS.format("AND other.view = parts.view" if is_open else ""), (key, sample.bound)
    )
    for _, same_view in groupby(rows, lambda row: row[: 2 if is_open else 1]):
        own = [
            (number, frames, is_counted and scene not in hidden)
            for scene, _, number, use, frames, is_counted in same_view
            if use != Use.LOCAL or number > hidden.get(scene, 0)
        ]
        total = sum(frames for _, frames, _ in own)
        for number, frames, is_counted in own:
            yield _Row(number, 0 if is_counted else frames / total, frames)
