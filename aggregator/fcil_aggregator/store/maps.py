"""Linear maps between the feature spaces that the fleet has used."""

from collections import deque
from itertools import pairwise

import msgspec
import sqlalchemy as sa

from fcil_aggregator.methods.calibration import Map
from fcil_aggregator.store.schema import maps
from fcil_proto.arrays import Array
from fcil_proto.messages import Translation


def save(db: sa.Connection, source: str, target: str, fitted: Map) -> None:
    db.execute(sa.delete(maps).where(maps.c.source == source, maps.c.target == target))
    data = msgspec.msgpack.encode(
        Translation(target, Array.of(fitted.matrix), Array.of(fitted.offset))
    )
    db.execute(sa.insert(maps).values(source=source, target=target, doubt=fitted.doubt, data=data))


def doubt(db: sa.Connection, source: str, target: str) -> float:
    """The greatest doubt of a map on the way from `source` to `target`."""
    rows = db.execute(sa.select(maps.c.source, maps.c.target, maps.c.doubt))
    doubts = {(row.source, row.target): float(row.doubt) for row in rows}
    return max(doubts[step] for step in pairwise(routes(db, target)[source]))


def edges(db: sa.Connection) -> list[tuple[str, str]]:
    query = sa.select(maps.c.source, maps.c.target).order_by(maps.c.source, maps.c.target)
    return [(row.source, row.target) for row in db.execute(query)]


def routes(db: sa.Connection, target: str) -> dict[str, list[str]]:
    """For each space that can reach `target`, the shortest way there, both ends included."""
    found, queue, steps = {target: [target]}, deque([target]), edges(db)
    while queue:
        reached = queue.popleft()
        for source, end in steps:
            if end == reached and source not in found:
                found[source] = [source, *found[reached]]
                queue.append(source)
    return found


def route(db: sa.Connection, source: str, target: str) -> Translation:
    """All the maps on the way from `source` to `target`, as one."""
    spaces = routes(db, target)[source]
    whole, *steps = (_load(db, *pair) for pair in pairwise(spaces))
    for step in steps:
        matrix, offset = whole.matrix.values() @ step.matrix.values(), whole.offset.values()
        whole = Translation(target, Array.of(matrix), Array.of(step.apply(offset)))
    return whole


def _load(db: sa.Connection, source: str, target: str) -> Translation:
    query = sa.select(maps.c.data).where(maps.c.source == source, maps.c.target == target)
    return msgspec.msgpack.decode(db.execute(query).scalar_one(), type=Translation)
