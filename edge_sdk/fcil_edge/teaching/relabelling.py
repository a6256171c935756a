"""Giving whole parts another label, with no images."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence

from fcil_edge.storage import classes, images, parts, views
from fcil_edge.storage.parts import ViewPart
from fcil_edge.storage.records import Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.storage.views import ViewRow
from fcil_edge.teaching import pools, wanted
from fcil_edge.teaching.view_finding import candidates
from fcil_learning.views.assignment import SHORT_SIGNATURE_BYTES, ClassViews, repeats


def move(store: DeviceStore, some: Sequence[ViewPart], key: str) -> None:
    """Put parts of other classes into the class `key`. In a private one they become private.

    Their views join those that they look like, or share a subject with, so that no order of
    labels can make one scene reach the floor.
    """
    with store.transaction() as db:
        sharing = classes.sharing_of(db, key)
        by_class: defaultdict[str | None, list[ViewPart]] = defaultdict(list)
        for part in pools.detach(db, some, store.fleet.transform):
            by_class[part.key].append(part)
        for own in by_class.values():
            if sharing == "private":
                own = made_private(db, own)
            for view, alike in _move_with_views(store, db, own, key).items():
                scene = views.join_scenes(db, [view, *alike])
                parts.settle_use(db, "scene = ?", scene, is_open=store.is_open_class(sharing))
        wanted.refresh(store, {part.group for part in some if part.group})
        classes.drop_unused(db)


def made_private(db: sqlite3.Connection, some: Sequence[ViewPart]) -> list[ViewPart]:
    """Return the parts as private ones, for the caller to store.

    A frame whose hash was not kept would not be known again, so its view is never shared.
    """
    views.set_spent(db, {part.view for part in some if part.view and part.traced < part.frames})
    # A part with no frames has only the hashes of images that format 1 shared.
    return [part._replace(use=Use.PRIVATE) if part.frames else part for part in some]


def _move_with_views(
    store: DeviceStore, db: sqlite3.Connection, own: list[ViewPart], key: str
) -> dict[int, set[int]]:
    """Move parts of one class, with their views, into the class `key`.

    Returns each new scene, with the class's views that it belongs to.
    """
    rows = views.numbered(db, {part.view for part in own if part.view})
    ids = {old: new for new, old in enumerate(sorted({row.id for row in rows}), views.next_id(db))}
    scenes: dict[int | None, int] = {}
    for row in sorted(rows):
        scenes.setdefault(row.scene, ids[row.id])
    copies = [row._replace(id=ids[row.id], key=key, scene=scenes[row.scene]) for row in rows]
    alike: dict[int, set[int]] = {scene: set() for scene in scenes.values()}
    spent = _compare(store, db, key, copies, alike)
    scene_of_part = {part.id: scenes[part.scene] for part in own if part.scene}
    for part, subject in images.subjects_in(db, scene_of_part):
        if view := images.place_of_subject(db, key, subject)[1]:
            alike[scene_of_part[part]].add(view)
    views.add(db, copies)
    views.set_spent(db, spent)
    parts.update(
        db,
        (
            part._replace(key=key, scene=scenes.get(part.scene), view=ids.get(part.view or 0))
            for part in own
        ),
    )
    views.retire(db, ids)
    return alike


def _compare(
    store: DeviceStore,
    db: sqlite3.Connection,
    key: str,
    moved: list[ViewRow],
    alike: dict[int, set[int]],
) -> set[int]:
    """Add to `alike` what each scene's first view looks like. Returns repeats of unlearned ones."""
    spent = set()
    for space in {row.space for row in moved}:
        own = [row for row in moved if row.space == space and row.signature]
        radius = store.view_radius(space)
        if short := views.short_signatures(db, key, space):
            spent |= {row.id for row in own if repeats(row.signature, short, radius)}
        firsts = [r for r in own if r.id == r.scene and len(r.signature) > SHORT_SIGNATURE_BYTES]
        known = ClassViews(candidates(db, key, space, [row.signature for row in firsts]), 0, radius)
        for row in firsts:
            if view := known.view_like(row.signature):
                alike[row.id].add(view)
    return spent
