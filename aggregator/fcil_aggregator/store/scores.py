"""What the fleet's head took the newest groups' views for, under today's class names."""

from collections import Counter
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store import classes, fleet
from fcil_aggregator.store.database import decoding
from fcil_aggregator.store.groups import JUDGED, NO_CLASS, LedgerState
from fcil_aggregator.store.schema import ledger
from fcil_learning.evaluation.quality import Scored

_NEWEST_GROUPS = 20_000
_decode = msgspec.msgpack.Decoder(list[tuple[int, int]]).decode


class GroupScore(NamedTuple):
    """A group's score, the space in which it was scored, and whether heads read the group."""

    scored: Scored
    space: str
    is_kept: bool


def newest(db: sa.Connection) -> list[GroupScore]:
    """Return the scores of the kept and the set-aside groups of closed tasks, newest first."""
    registry, class_of = classes.rows(db), classes.ids_by_name_id(db)
    columns = ledger.c["task", "head_task", "device", "class_id", "state", "space", "guesses"]
    query = sa.select(*columns).where(
        ledger.c.guesses.is_not(None), ledger.c.seq <= fleet.read(db).summed
    )
    found = []
    rows = db.execute(query.order_by(ledger.c.seq.desc()).limit(_NEWEST_GROUPS))
    for task, head_task, device, class_id, state, space, data in rows:
        if state not in JUDGED or class_id == NO_CLASS:
            continue
        # A group may have been corrected to a class that the head lacked when it was scored.
        if head_task < registry[class_id].first_task:
            continue
        guesses: Counter[str] = Counter()
        with decoding("score"):
            pairs = _decode(data)
        for name_id, count in pairs:
            if name_id in class_of:
                guesses[registry[class_of[name_id]].name] += count
        if guesses:
            scored = Scored(task, head_task, device, registry[class_id].name, guesses)
            found.append(GroupScore(scored, space, state == LedgerState.KEPT))
    return found
