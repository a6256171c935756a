"""Fitting the maps between two feature spaces, from the groups that have a mean in both."""

from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from fcil_aggregator.store import classes, fleet, groups
from fcil_aggregator.store.groups import NO_CLASS, LedgerState
from fcil_aggregator.store.schema import ledger, means
from fcil_learning.heads import feature_map
from fcil_learning.heads.feature_map import FeatureMap
from fcil_learning.outliers.class_model import ClassGroups, believed_views
from fcil_proto.arrays import Floats, Ints

_MOST_GROUPS = 8192
_LEAST_CLASSES = 3


class Pairs(NamedTuple):
    """The same groups in two spaces, a row each."""

    source: Floats
    target: Floats
    sizes: Floats
    classes: Ints
    devices: list[str]
    tasks: Ints
    least_classes: int


class Fit(NamedTuple):
    """The maps there and back, or a note on why there are none yet."""

    maps: tuple[FeatureMap, FeatureMap] | None
    note: str = ""


def read(db: sa.Connection, source: str, target: str) -> Pairs | None:
    """Return a fair sample of the kept groups that heads read.

    The result is None if there are none.
    """
    dims = {file.space: file.dim for file in fleet.extractors(db).values()}
    both = {(space, dims[space]) for space in (source, target)}
    names = {row.id: row.name for row in classes.rows(db).values()}
    other = means.alias()
    usable = sa.select(ledger).where(
        ledger.c.seq == means.c.seq,
        sa.text("NOT means.is_first"),  # As the partial index has it.
        ledger.c.state == LedgerState.KEPT,
        ledger.c.class_id != NO_CLASS,
        ledger.c.seq <= fleet.read(db).summed,
    )
    by_seq: dict[int, groups.LedgerGroup] = {}
    for first, second in (source, target), (target, source):
        has_first = sa.exists().where(other.c.seq == ledger.c.seq, other.c.space == first)
        query = usable.where(means.c.space == second, has_first)
        some = groups.fetch(db, query.order_by(ledger.c.rank).limit(_MOST_GROUPS))
        by_seq |= {group.seq: group for group in some if both <= set(group.spaces)}
    found = sorted(by_seq.values(), key=lambda group: (group.rank, group.mean))[:_MOST_GROUPS]
    if not found:
        return None
    return Pairs(
        groups.unpack_means([group.means[source] for group in found]),
        groups.unpack_means([group.means[target] for group in found]),
        np.array([group.views for group in found], np.float32),
        np.unique([names[group.class_id] for group in found], return_inverse=True)[1],
        [group.device for group in found],
        np.array([group.task for group in found]),
        min(len(names), _LEAST_CLASSES),
    )


def fit(pairs: Pairs, *, must_be_sound: bool) -> Fit:
    """Fit the maps there and back.

    Unless they `must_be_sound`, there are always maps, however rough.
    """
    source, target, sizes, labels, devices, tasks, least_classes = pairs
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label).tolist()
        tables = (ClassGroups(x, sizes, devices, tasks).rows(rows) for x in (source, target))
        sizes[rows] = np.minimum(*map(believed_views, tables))
    # A sole owner's claim cannot be checked, so no group outweighs the usual one by much.
    sizes = np.minimum(sizes, 4 * np.median(sizes))
    if must_be_sound and labels.max() + 1 < least_classes:
        return Fit(None, f"calibrating: it needs paired groups of {least_classes} classes")
    there = feature_map.fit(source, target, sizes, labels)
    if there.is_sound(len(sizes)) or not must_be_sound:
        return Fit((there, feature_map.fit(target, source, sizes, labels)))
    if len(sizes) < there.needed:
        return Fit(None, f"calibrating: {len(sizes)} of the {there.needed} paired groups it needs")
    return Fit(
        None,
        f"calibrating: the map predicts {max(there.explained, 0):.0%} of how new classes differ, "
        "which is too little, so it needs paired groups of more classes",
    )
