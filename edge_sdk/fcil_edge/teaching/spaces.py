"""What a device does with its features when the fleet changes its extractor."""

import sqlite3
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fcil_edge.storage import groups, pairings, pieces, summaries, views
from fcil_edge.storage.groups import Remainder
from fcil_edge.storage.images import KnownImage
from fcil_edge.storage.queries import pages
from fcil_edge.storage.records import StoredPlan, Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.storage.views import FrameSum
from fcil_edge.teaching.frames import Frame
from fcil_learning.views import ClassViews, View
from fcil_proto import limits
from fcil_proto.arrays import Floats
from fcil_proto.head import transform
from fcil_proto.messages import Translation
from fcil_proto.names import name_key


def needs_pairing(db: sqlite3.Connection, known: KnownImage, plan: StoredPlan | None) -> bool:
    """Whether the image is in a group that has no mean yet in an upgrade's new space."""
    space = plan.new_space if plan else None
    if space is None or not known.group or known.is_withdrawn:
        return False
    if pieces.is_piece(db, known.group):  # It is in one batch, ever.
        return False
    return groups.mean_in(db, known.group, space) is None


def pair(
    db: sqlite3.Connection, named: Sequence[tuple[KnownImage, Frame]], plan: StoredPlan
) -> None:
    """Keep these images' new features. A group is paired once it has those of all its images."""
    space = plan.new_space
    assert space is not None
    for known, frame in named:
        if (vector := frame.vector_in(space)) is not None:
            pairings.add(db, known.id, space, vector)
    for group in groups.numbered(db, list({known.group or 0 for known, _ in named})):
        if pairings.count(db, group.number, space) == group.images:
            weights, rows = pairings.take(db, group.number)
            mean = weights @ transform(rows, plan.transform) / np.float32(group.views)
            groups.pair(db, group.number, space, mean)


def drop_useless_pairs(db: sqlite3.Connection, plan: StoredPlan, floor: int) -> None:
    """Let paired views join their class's other views where the pairing is of no use."""
    held = views.held_classes(db)
    alone = {(item.space, item.key): item.views for item in held if item.paired_space is None}
    wanted = plan.upgrade.space if plan.upgrade else None
    for item in held:
        if item.paired_space is None or plan.extractor is None:
            continue
        together = item.views + alone.get((item.space, item.key), 0)
        if item.paired_space == wanted and not item.views < floor <= together:
            continue
        has_moved = item.paired_space == plan.extractor.space
        for page in pages(sum_id for sum_id, _, _ in views.held_sums(db, item)):
            sums = views.sums_numbered(db, page)
            for total in sums:
                if has_moved and total.paired is not None:
                    total.space, total.vector = plan.extractor.space, total.paired
                total.paired_space = total.paired = None
            views.save_sums(db, sums)
            if has_moved:
                _sign_again(db, sums)


def space_to_translate(store: DeviceStore, floor: int) -> str | None:
    """An earlier space with features that are worth fetching a map for, which is large.

    They are if the head lacks their class, if they are private, or if with newer views they reach
    the floor.
    """
    plan, head = store.fleet.plan, store.usable_head
    if plan is None or len(plan.spaces) < 2 or store.fleet.space != plan.spaces[0]:
        return None
    in_head = {name_key(store.current_name(name)) for name in head.names} if head else set()
    with store.transaction() as db:
        held: Counter[str] = Counter()
        for item in views.held_classes(db):
            held[item.key] += item.views if item.space in plan.spaces else 0
        for space in plan.spaces[1:]:
            for key, use in summaries.classes_kept_in(db, space, plan.spaces[0]):
                reaches_floor = use == Use.HELD and held[key] >= floor
                if key not in in_head or use == Use.PRIVATE or reaches_floor:
                    return space
    return None


def translate(store: DeviceStore, source: str, translation: Translation) -> None:
    """Move all that only an earlier space has into the fleet's, where more can join it."""
    kind, target = store.fleet.transform, translation.space
    matrix, offset = translation.matrix.values(), translation.offset.values()

    def translated(vector: Floats) -> Floats:
        return np.clip(vector @ matrix + offset, -limits.MAGNITUDE, limits.MAGNITUDE)

    with store.changing_predictions() as db:
        for page in pages(views.sums_to_translate(db, source, target)):
            sums = views.sums_numbered(db, page)
            for total in sums:
                moved = translated(transform(total.vector, kind))
                # Sums hold raw features, so the transform is undone, up to its scale.
                total.vector = moved if kind == "none" else moved * np.abs(moved).clip(0, 1)
                total.space, total.paired_space, total.paired = target, None, None
            views.save_sums(db, sums)
            _sign_again(db, sums)
        for group in groups.where(db, "1"):
            rest = groups.remainder(db, group.number)
            mean = None if group.is_withdrawn else groups.mean_in(db, group.number, source)
            if mean is not None and groups.mean_in(db, group.number, target) is None:
                rest = Remainder(source, group.views, group.images, mean)
            if rest is not None and rest.space == source:
                rest = rest._replace(space=target, mean=translated(rest.mean))
                groups.set_remainder(db, group.number, rest)


def _sign_again(db: sqlite3.Connection, sums: list[FrameSum]) -> None:
    """So that later frames, which are in the sums' new space, can still match their views."""
    signed: list[View] = []
    for total in {total.view: total for total in sums}.values():
        signed += ClassViews([], total.view).assign(total.vector[None]).changed
    views.set_signatures(db, sums[0].space, signed)
