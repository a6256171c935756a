"""Taking images out of their sums and groups, and bringing withdrawn groups back.

A group's mean has left the device. A second mean of some of its images would isolate the rest, so
a group is only ever withdrawn whole, and only ever comes back whole.
"""

import sqlite3
from collections.abc import Iterable, Sequence

import numpy as np

from fcil_edge.storage import groups, images, views
from fcil_edge.storage.groups import Group, Remainder
from fcil_edge.storage.images import KnownImage
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching.frames import Frame
from fcil_proto import limits
from fcil_proto.arrays import Floats
from fcil_proto.head import transform


def take_out(store: DeviceStore, named: Sequence[tuple[KnownImage, Frame]]) -> set[int]:
    """Remove these images' features from the device. Returns the groups that this withdrew.

    Their rows in `images` are left for the caller to rewrite.
    """
    learned = [(known, frame) for known, frame in named if known.key is not None]
    members = [(k, frame) for k, frame in learned if k.group and not k.has_own_features]
    withdrawn = set()
    with store.transaction() as db:
        _subtract_from_sums(db, [(k, frame) for k, frame in learned if k.has_own_features])
        for known, frame in members:
            (group,) = groups.numbered(db, [known.group or 0])
            _subtract_from_group(store, group, known, frame)
            if not group.is_withdrawn:
                groups.withdraw(db, group.number, store.head_tasks)
                withdrawn.add(group.number)
    return withdrawn


def _subtract_from_sums(db: sqlite3.Connection, named: list[tuple[KnownImage, Frame]]) -> None:
    sums = {item.id: item for item in views.sums_numbered(db, {k.sum or 0 for k, _ in named})}
    for known, frame in named:
        total = sums[known.sum or 0]
        if total.frames > 1:
            total.vector = _without(total.vector, total.frames, frame.vector_in(total.space), 1)
            if total.paired is not None:
                paired = frame.vector_in(total.paired_space)
                total.paired = _without(total.paired, total.frames, paired, 1)
        total.frames -= 1
        total.traced -= 1
    # Frames whose hashes were not kept cannot be named, so they go with the last one that can.
    emptied = [item for item in sums.values() if not item.traced]
    views.save_sums(db, [item for item in sums.values() if item.traced])
    views.delete_sums(db, [item.id for item in emptied])
    views.drop_if_empty(db, {item.view for item in emptied})


def _subtract_from_group(store: DeviceStore, group: Group, known: KnownImage, frame: Frame) -> None:
    """The device's own head keeps the group's other images, as their mean."""
    with store.transaction() as db:
        rest = groups.remainder(db, group.number)
        mean = None if group.is_withdrawn else groups.mean_in(db, group.number, frame.space)
        if mean is not None:
            rest = Remainder(frame.space, group.views, group.images, mean)
        weight = known.weight or 0
        if rest and rest.images > 1 and rest.views > weight and rest.space == frame.space:
            mean = _without(
                rest.mean, rest.views, transform(frame.vector, store.fleet.transform), weight
            )
            rest = Remainder(rest.space, rest.views - weight, rest.images - 1, mean)
        else:
            rest = None
        groups.set_remainder(db, group.number, rest)


def _without(mean: Floats, count: float, vector: Floats | None, weight: float) -> Floats:
    """The mean of `count`, less `weight` of `vector`. It stays as it is if that is not known."""
    if vector is None:
        return mean
    rest: Floats = (mean * count - vector * weight) / (count - weight)
    return np.clip(rest, -limits.MAGNITUDE, limits.MAGNITUDE)


def bring_back_whole(db: sqlite3.Connection, numbers: Iterable[int]) -> None:
    """Each of these withdrawn groups stands again if all its images were relearned as one class."""
    for group in groups.numbered(db, list(numbers)):
        relearned = groups.relearned_sums(db, group.number)
        keys = {key for _, _, key in relearned}
        if len(relearned) == group.images and len(keys) == 1:
            views.delete_sums(db, [sum_id for sum_id, _, _ in relearned])
            views.drop_if_empty(db, {view for _, view, _ in relearned})
            groups.bring_back(db, group.number, keys.pop())


def withdraw_class(store: DeviceStore, key: str) -> int:
    """Take back all that was taught as this class. Returns how many images that was."""
    with store.transaction() as db:
        for group in groups.where(db, "class = ?", key):
            groups.withdraw(db, group.number, store.head_tasks)
            groups.set_remainder(db, group.number, None)
        views.forget_class(db, key)
        count = images.forget_class(db, key)
        images.drop_unused_names(db)
    return count
