"""Linear maps between the feature spaces that the fleet has used."""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store.database import decoding
from fcil_aggregator.store.schema import maps
from fcil_learning.heads.feature_map import FeatureMap
from fcil_proto.arrays import Array, Floats
from fcil_proto.stored.records import StoredArray


class _MapArrays(msgspec.Struct):
    matrix: StoredArray
    offset: StoredArray


class Route(NamedTuple):
    """A map new = old @ matrix + offset, with the greatest uncertainty of a map on the way."""

    matrix: Floats
    offset: Floats
    uncertainty: float

    def apply(self, features: Floats) -> Floats:
        return features @ self.matrix + self.offset


def save(db: sa.Connection, source: str, target: str, fitted: FeatureMap) -> None:
    db.execute(sa.delete(maps).where(maps.c.source == source, maps.c.target == target))
    stored = _MapArrays(*(StoredArray.of(Array.of(a)) for a in (fitted.matrix, fitted.offset)))
    values = {"uncertainty": fitted.uncertainty, "data": msgspec.msgpack.encode(stored)}
    db.execute(sa.insert(maps).values(source=source, target=target, **values))


def edges(db: sa.Connection) -> list[tuple[str, str]]:
    query = sa.select(maps.c.source, maps.c.target).order_by(maps.c.source, maps.c.target)
    return [(row.source, row.target) for row in db.execute(query)]


def routes(db: sa.Connection, target: str) -> dict[str, list[str]]:
    """Return the shortest way to `target` from each space that reaches it, both ends included."""
    found, queue, steps = {target: [target]}, deque([target]), edges(db)
    while queue:
        reached = queue.popleft()
        for source, end in steps:
            if end == reached and source not in found:
                found[source] = [source, *found[reached]]
                queue.append(source)
    return found


def route(db: sa.Connection, source: str, target: str) -> Route:
    """Return all the maps on the way from `source` to `target`, as one."""
    whole, *steps = (_load(db, *pair) for pair in pairwise(routes(db, target)[source]))
    for step in steps:
        uncertainty = max(whole.uncertainty, step.uncertainty)
        whole = Route(whole.matrix @ step.matrix, step.apply(whole.offset), uncertainty)
    return whole


def _load(db: sa.Connection, source: str, target: str) -> Route:
    row = db.execute(sa.select(maps).where(maps.c.source == source, maps.c.target == target)).one()
    with decoding("map"):
        stored = msgspec.msgpack.decode(row.data, type=_MapArrays)
        return Route(stored.matrix.values(), stored.offset.values(), row.uncertainty)
