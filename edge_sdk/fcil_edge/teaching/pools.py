"""Pools: the means that stand for a group's frames once their own features are gone.

A group has one pool for each addition in it, so that an addition can be taken out with no images.
No pool is of a single image unless the group is, so those of one image share a pool.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from fcil_edge.storage import additions, parts, vectors
from fcil_edge.storage.parts import ViewPart
from fcil_edge.storage.queries import pages
from fcil_edge.storage.records import Use
from fcil_edge.storage.vectors import BySpace, Owner
from fcil_proto import limits
from fcil_proto.arrays import Floats
from fcil_proto.head import transform
from fcil_proto.messages import Transform

_PAGE_PARTS = 64
"""The most features that are in memory at once."""


def mean_of(db: sqlite3.Connection, some: Sequence[ViewPart], kind: Transform) -> dict[str, Floats]:
    """Return the parts' mean, weighted by views, in each space that all of them have.

    A part with no pool gives its own vector.
    """
    if (pool := some[0].pool) and all(part.pool == pool for part in some):
        return vectors.read(db, Owner.POOL, [pool])[pool]
    totals: dict[str, Floats] | None = None
    for page in pages(some, _PAGE_PARTS):
        own = vectors.read(db, Owner.PART, [part.id for part in page if part.pool is None])
        pooled = vectors.read(db, Owner.POOL, {part.pool for part in page if part.pool})
        found = [pooled[part.pool] if part.pool else own[part.id] for part in page]
        spaces = set(found[0] if totals is None else totals).intersection(*found)
        weights = np.array([[part.views] for part in page], np.float32)
        is_raw = [part.pool is None for part in page]
        earlier, totals = totals or {}, {}
        for space in spaces:
            rows = np.array([by_space[space] for by_space in found])
            rows[is_raw] = transform(rows[is_raw], kind)
            totals[space] = (weights * rows).sum(axis=0) + earlier.get(space, 0)
    views = np.float32(sum(part.views for part in some))
    return {space: total / views for space, total in (totals or {}).items()}


def pooled(db: sqlite3.Connection, members: Sequence[ViewPart], kind: Transform) -> list[ViewPart]:
    """Store new pools for all of a group's parts. Returns the parts, for the caller to store.

    They stay as they are if their vectors cannot be added up, being of different spaces.
    """
    sets = _by_addition(members, additions.oldest(db))
    means = [mean_of(db, own, kind) for own in sets]
    if not all(means):
        return list(members)
    vectors.delete(db, Owner.POOL, {part.pool for part in members if part.pool})
    vectors.save(db, Owner.POOL, zip((own[0].id for own in sets), means, strict=True))
    return [part._replace(pool=own[0].id) for own in sets for part in own]


def _by_addition(members: Sequence[ViewPart], oldest: int) -> list[list[ViewPart]]:
    by_addition: defaultdict[int, list[ViewPart]] = defaultdict(list)
    for part in members:
        by_addition[part.addition if part.addition >= oldest else additions.NO_ADDITION].append(
            part
        )
    sets = sorted((own for own in by_addition.values() if _frames(own) > 1), key=_frames)
    singles = [own[0] for own in by_addition.values() if _frames(own) == 1]
    if len(singles) == 1 and sets:
        sets[0] += singles
    elif singles:
        sets.append(singles)
    return sets


def _frames(some: Sequence[ViewPart]) -> int:
    return sum(part.frames for part in some)


def subtract(db: sqlite3.Connection, kind: Owner, owner: int, taken: BySpace, share: float) -> bool:
    """Take `taken`, which is this share of a mean, out of it. Spaces that `taken` lacks are lost.

    Returns False, having changed nothing, if they have no space in common.
    """
    means = vectors.read(db, kind, [owner])[owner]
    if means.keys().isdisjoint(taken):
        return False
    vectors.delete(db, kind, [owner])
    if not np.isclose(share, 1):
        rest = {
            space: ((mean - taken[space] * share) / (1 - share)).clip(
                -limits.MAGNITUDE, limits.MAGNITUDE
            )
            for space, mean in means.items()
            if space in taken
        }
        vectors.save(db, kind, [(owner, rest)])
    return True


def take_from_pool(
    db: sqlite3.Connection, part: ViewPart, frames: int, raw: BySpace, kind: Transform
) -> bool:
    """Take some of a part's frames, whose mean raw features are `raw`, out of its pool."""
    views = sum(member.views for member in parts.of_pool(db, part))
    taken = {space: transform(vector, kind) for space, vector in raw.items()}
    return subtract(db, Owner.POOL, part.pool or 0, taken, frames * (part.weight or 0) / views)


def detach(db: sqlite3.Connection, some: Sequence[ViewPart], kind: Transform) -> list[ViewPart]:
    """Have these parts leave the pools that they share with others, if they still have features."""
    chosen, found = {part.id for part in some}, []
    is_shared: dict[int, bool] = {}
    for part in some:
        if part.pool and part.pool not in is_shared:
            is_shared[part.pool] = not chosen.issuperset(m.id for m in parts.of_pool(db, part))
        if part.pool and is_shared[part.pool]:
            raw = vectors.read(db, Owner.PART, [part.id])[part.id]
            if take_from_pool(db, part, part.frames, raw, kind):
                part = part._replace(pool=None)
                parts.update(db, [part])
        found.append(part)
    return found


def drop_unlearned(db: sqlite3.Connection, members: Collection[ViewPart]) -> None:
    """Delete those of a group's pools that are at least half of unlearned frames."""
    by_pool: defaultdict[int, list[ViewPart]] = defaultdict(list)
    for part in members:
        if part.pool:
            by_pool[part.pool].append(part)
    for pool, own in by_pool.items():
        gone = [part for part in own if part.use == Use.GONE]
        if not is_majority(sum(p.views for p in own if p not in gone), sum(p.views for p in own)):
            vectors.delete(db, Owner.POOL, [pool])
            parts.update(db, (part._replace(pool=None) for part in gone if part.traced))
            parts.delete(db, [part.id for part in gone if not part.traced])


def is_majority(views: float, all_views: float) -> bool:
    """Return whether `views` are more than half of `all_views`.

    A pool whose frames have come to differ in class stands for the class of most of them.
    """
    return 2 * views > all_views * (1 + 1e-6)
