"""What the fleet's head took the newest groups' views for, under today's class names."""

from collections import Counter

import msgspec
import sqlalchemy as sa

from fcil_aggregator.store import classes, fleet
from fcil_aggregator.store.database import decoding
from fcil_aggregator.store.groups import NO_CLASS, State
from fcil_aggregator.store.schema import ledger
from fcil_learning.evaluation.quality import Scored

_NEWEST_GROUPS = 20_000
_decode = msgspec.msgpack.Decoder(list[tuple[int, int]]).decode


def newest(db: sa.Connection) -> list[tuple[str, Scored]]:
    """Kept groups that heads read, newest first, each with the space in which it was scored."""
    registry, class_of = classes.rows(db), classes.ids_by_name_id(db)
    columns = (
        ledger.c[name] for name in ("task", "device", "class_id", "state", "space", "guesses")
    )
    query = sa.select(*columns).where(
        ledger.c.guesses.is_not(None), ledger.c.seq <= fleet.read(db).summed
    )
    found = []
    rows = db.execute(query.order_by(ledger.c.seq.desc()).limit(_NEWEST_GROUPS))
    for task, device, class_id, state, space, data in rows:
        # A group may have been corrected to a class that the head lacked when it was scored.
        if state != State.KEPT or class_id == NO_CLASS or task <= registry[class_id].first_task:
            continue
        guesses: Counter[str] = Counter()
        with decoding("score"):
            pairs = _decode(data)
        for name_id, count in pairs:
            if name_id in class_of:
                guesses[registry[class_of[name_id]].name] += count
        if guesses:
            found.append((space, Scored(task, device, registry[class_id].name, guesses)))
    return found
