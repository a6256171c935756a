"""Each class's running sums. They are whole numbers, so taking a group out leaves no trace."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np
import sqlalchemy as sa

from fcil_aggregator.store import classes, fleet, groups
from fcil_aggregator.store.database import decoding
from fcil_aggregator.store.groups import LedgerGroup, Spaces
from fcil_aggregator.store.schema import ledger, sums
from fcil_proto.arrays import Floats, Ints

_UNIT = 2.0**24
_CATCH_UP_GROUPS = 512


class GroupKind(NamedTuple):
    """A kind of group. Groups of one kind can be added up."""

    class_id: int
    spaces: Spaces

    @classmethod
    def of(cls, group: LedgerGroup) -> "GroupKind":
        return cls(group.class_id, group.spaces)


class KindTotal(NamedTuple):
    """The mean of all the groups of a kind, in each of their spaces, and their views."""

    spaces: Spaces
    means: dict[str, Floats]
    views: int


def add(db: sa.Connection, added: Iterable[LedgerGroup], taken: Iterable[LedgerGroup] = ()) -> None:
    """Put groups into their sums, and take others out."""
    by_kind: dict[GroupKind, list[tuple[LedgerGroup, int]]] = defaultdict(list)
    for sign, some in (1, added), (-1, taken):
        for group in some:
            by_kind[GroupKind.of(group)].append((group, sign * group.views))
    if not by_kind:
        return
    touched = sums.c.class_id.in_({kind.class_id for kind in by_kind})
    totals = _read(db, touched)
    for kind, members in by_kind.items():
        weights = np.array([weight for _, weight in members])
        packed = ([group.means[space] for group, _ in members] for space, _ in kind.spaces)
        means = np.hstack([groups.unpack_means(own) for own in packed])
        views, total = totals.get(kind, (0, np.zeros(means.shape[1], np.int64)))
        fixed = np.rint(means * _UNIT).astype(np.int64)
        totals[kind] = views + int(weights.sum()), total + np.einsum("g,gd->d", weights, fixed)
    db.execute(sa.delete(sums).where(touched))
    rows = [
        {"class_id": kind.class_id, "spaces": json.dumps(kind.spaces)}
        | {"views": views, "total": total.astype("<i8").tobytes()}
        for kind, (views, total) in totals.items()
        if views
    ]
    if rows:
        db.execute(sa.insert(sums), rows)


def _read(
    db: sa.Connection, condition: sa.ColumnElement[bool]
) -> dict[GroupKind, tuple[int, Ints]]:
    """Return the views and the sum of each kind."""
    found = {}
    for row in db.execute(sa.select(sums).where(condition)):
        spaces = _decode_spaces(row.spaces)
        with decoding("sum"):
            total = np.frombuffer(row.total, "<i8").reshape(sum(dim for _, dim in spaces))
        found[GroupKind(row.class_id, spaces)] = row.views, total
    return found


def _decode_spaces(text: str) -> Spaces:
    with decoding("sum"):
        return msgspec.json.decode(text, type=Spaces)


def catch_up(db: sa.Connection, before: int) -> bool:
    """Sum some more groups of the tasks before `before`. Return True once none is left."""
    query = sa.select(ledger).where(ledger.c.seq > fleet.read(db).summed)
    later = groups.fetch(db, query.order_by(ledger.c.seq).limit(_CATCH_UP_GROUPS))
    closed = [group for group in later if group.task < before]
    if closed:
        add(db, (group for group in closed if group.counts))
        classes.mark_changed(db, {group.class_id for group in closed})
        fleet.update(db, summed=closed[-1].seq)
    return len(closed) < _CATCH_UP_GROUPS


def totals(db: sa.Connection, class_id: int) -> list[KindTotal]:
    found = []
    for (_, spaces), (views, total) in sorted(_read(db, sums.c.class_id == class_id).items()):
        joined = (total / (_UNIT * views)).astype(np.float32)
        names, dims = zip(*spaces, strict=True)
        means = np.split(joined, np.cumsum(dims[:-1], dtype=int))
        found.append(KindTotal(spaces, dict(zip(names, means, strict=True)), views))
    return found


def classes_outside(db: sa.Connection, space: str) -> set[int]:
    """Return the classes with a kept group that has no mean in `space`, and so needs a map."""
    rows = db.execute(sa.select(sums.c.class_id, sums.c.spaces))
    return {class_id for class_id, spaces in rows if space not in dict(_decode_spaces(spaces))}


def count_classes(db: sa.Connection) -> int:
    """Return how many classes have a kept group that is summed."""
    return db.execute(sa.select(sa.func.count(sums.c.class_id.distinct()))).scalar_one()
