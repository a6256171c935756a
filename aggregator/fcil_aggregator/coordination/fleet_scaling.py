"""Choosing the scaling that standardises a fleet of plain vectors, from a bounded sample."""

from collections.abc import Iterator

import numpy as np
import sqlalchemy as sa

from fcil_aggregator.store import classes, groups, heads
from fcil_aggregator.store.fleet import FleetRow
from fcil_aggregator.store.groups import ClassReader, LedgerState
from fcil_learning.heads.scaling import SAMPLE_GROUPS, Scaling
from fcil_proto.arrays import Floats
from fcil_proto.messages import ExtractorFile
from fcil_proto.vectors import is_standardised


def fleet_scaling(db: sa.Connection, row: FleetRow, file: ExtractorFile) -> Scaling | None:
    """Return the newest head's scaling while it suits the ledger, and otherwise a new one.

    The result is None for a fleet that needs none.
    """
    if not is_standardised(file.space, row.transform):
        return None
    measured = Scaling.measure(_samples(db, row.summed))
    last = Scaling.of(heads.load(db, row.newest))
    return last if last and measured and last.stands_for(measured) else measured


def _samples(db: sa.Connection, summed: int) -> Iterator[tuple[Floats, Floats]]:
    # By name, so that nothing depends on which device was first.
    for about in sorted(classes.rows(db).values(), key=lambda about: about.name):
        if some := ClassReader(db, about.id, summed).lowest(LedgerState.KEPT, SAMPLE_GROUPS):
            means = groups.unpack_means([group.mean for group in some])
            yield means, np.array([group.views for group in some], np.float32)
