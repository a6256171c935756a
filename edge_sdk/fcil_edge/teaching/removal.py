"""Taking frames out of the record: one by one if the app gives them, or else as whole parts."""

import sqlite3
from collections.abc import Collection, Sequence

from fcil_edge.storage import classes, images, parts, vectors, views
from fcil_edge.storage.images import KnownImage
from fcil_edge.storage.parts import ViewPart
from fcil_edge.storage.records import Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.storage.vectors import Owner
from fcil_edge.teaching import pools, wanted
from fcil_edge.teaching.frames import Frame
from fcil_proto.messages import Transform

Named = Sequence[tuple[KnownImage, Frame]]


def take_out(store: DeviceStore, named: Named) -> None:
    """Delete these images, features and all. The caller stores them again, or calls `unlearn`."""
    with store.transaction() as db:
        for known, frame in named:
            _take_from_part(db, known.part.id, frame, store.fleet.transform)
            images.delete(db, known.id)
        places = {(k.part.scene, k.part.view) for k, _ in named}
        for scene, view in places:
            own = parts.of_view(db, scene, view) if scene and view else []
            # Frames whose hashes were not kept cannot be named, so they go with the last that can.
            if not any(part.traced for part in own):
                parts.delete(db, [part.id for part in own if part.group is None])
        views.retire(db, [view for _, view in places if view])


def _take_from_part(db: sqlite3.Connection, number: int, frame: Frame, kind: Transform) -> None:
    part = parts.numbered(db, number)
    if part.pool is None:
        pools.subtract(db, Owner.PART, part.id, frame.vectors, 1 / part.frames)
    else:
        vectors.delete(db, Owner.PART, [part.id])
        if not pools.take_from_pool(db, part, 1, frame.vectors, kind):
            # The pool is of another extractor. The frame stays in it, and counts for no class.
            rest = part.unlearned()._replace(id=parts.last_id(db) + 1, frames=1, traced=0)
            parts.add(db, [rest])
    if part.frames > 1:
        parts.update(db, [part._replace(frames=part.frames - 1, traced=part.traced - 1)])
    else:
        parts.delete(db, [part.id])


def unlearn(store: DeviceStore, named: Named) -> None:
    """Unlearn these images.

    Of an image that has been in a group, only its hash and its place there are kept.
    """
    with store.transaction() as db:
        take_out(store, named)
        for known, _ in named:
            if known.part.group or known.is_spent:
                number = parts.last_id(db) + 1
                gone = known.part.unlearned()._replace(id=number, frames=1, traced=1, pool=None)
                parts.add(db, [gone])
                images.add(db, [(known.hash, number, known.origin, None, known.is_spent)])
        _withdraw(store, {known.part.group for known, _ in named if known.part.group})


def unlearn_parts(store: DeviceStore, some: Sequence[ViewPart]) -> None:
    """Unlearn whole parts, as `unlearn` does images. None of the images is needed."""
    with store.transaction() as db:
        some = pools.detach(db, some, store.fleet.transform)
        hashes = images.forget(db, some)
        kept = [part for part in some if part.group or hashes[part.id]]
        parts.delete(db, [part.id for part in some if not (part.group or hashes[part.id])])
        vectors.delete(db, Owner.PART, [part.id for part in kept])
        parts.update(
            db,
            (
                part.unlearned()._replace(
                    frames=hashes[part.id] or part.frames, traced=hashes[part.id]
                )
                for part in kept
            ),
        )
        views.retire(db, {part.view for part in some if part.view})
        _withdraw(store, {part.group for part in some if part.group})


def _withdraw(store: DeviceStore, numbers: Collection[int]) -> None:
    """Withdraw groups of which some frames were unlearned.

    Of their other frames the device keeps the pools, and nothing finer.
    """
    with store.transaction() as db:
        for number in numbers:
            rest = [part for part in parts.of_group(db, number) if part.pool and part.view]
            parts.update(db, (p._replace(use=Use.REST) for p in rest if p.use != Use.PRIVATE))
            views.shorten(db, {part.view or 0 for part in rest})
        wanted.refresh(store, numbers)
        classes.drop_unused(db)
