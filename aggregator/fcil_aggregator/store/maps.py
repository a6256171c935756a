"""Linear maps between the feature spaces that the fleet has used."""

from collections import deque

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store.schema import maps
from fcil_proto.messages import Translation


def save(db: sa.Connection, source: str, translation: Translation) -> None:
    db.execute(sa.delete(maps).where(maps.c.source == source, maps.c.target == translation.space))
    data = msgspec.msgpack.encode(translation)
    db.execute(sa.insert(maps).values(source=source, target=translation.space, data=data))


def edges(db: sa.Connection) -> list[tuple[str, str]]:
    query = sa.select(maps.c.source, maps.c.target).order_by(maps.c.source, maps.c.target)
    return [(row.source, row.target) for row in db.execute(query)]


def routes(db: sa.Connection, target: str) -> dict[str, list[str]]:
    """For each space that can reach `target`, the spaces on the shortest way, both ends included."""
    found, queue, steps = {target: [target]}, deque([target]), edges(db)
    while queue:
        reached = queue.popleft()
        for source, end in steps:
            if end == reached and source not in found:
                found[source] = [source, *found[reached]]
                queue.append(source)
    return found


def load(db: sa.Connection, source: str, target: str) -> Translation:
    query = sa.select(maps.c.data).where(maps.c.source == source, maps.c.target == target)
    return msgspec.msgpack.decode(db.execute(query).scalar_one(), type=Translation)
