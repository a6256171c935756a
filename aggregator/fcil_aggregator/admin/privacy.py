"""How a fleet protects its devices' views, and what is stuck on the way, as `status` shows it."""

import msgspec
import sqlalchemy as sa

from fcil_aggregator.pooling.pieces import IS_WAITING, State
from fcil_aggregator.store import access, fleet
from fcil_aggregator.store.schema import pieces
from fcil_proto.masking.pieces import DELTA


class Waiting(msgspec.Struct):
    views: int
    devices: int


class Trouble(msgspec.Struct):
    """A device's pieces that the helper refused, and its batches that were impossible."""

    device: str
    device_name: str
    refused: int
    impossible: int


class Privacy(msgspec.Struct):
    """docs/privacy.md describes each field."""

    mode: str
    epsilon: float | None = None
    delta: float | None = None
    waiting: dict[str, Waiting] = {}
    awaiting_helper: int = 0
    trouble: list[Trouble] = []

    def described(self) -> str:
        if self.mode == "floor":
            return "group means, each of at least its device's floor of views"
        noise = f", with ε = {self.epsilon:g} and δ = {self.delta:g}" if self.epsilon else ""
        return f"masked sums{noise}"


def read(db: sa.Connection) -> Privacy:
    row = fleet.read(db)
    if not row.is_masked:
        return Privacy("floor")
    views, families = sa.func.sum(pieces.c.views), sa.func.count(pieces.c.family.distinct())
    by_class = sa.select(sa.func.min(pieces.c.name), views, families).group_by(pieces.c.key)
    waiting = db.execute(by_class.where(*IS_WAITING).order_by(pieces.c.key))
    return Privacy(
        "masked",
        row.epsilon,
        DELTA if row.epsilon else None,
        {name: Waiting(int(count), devices) for name, count, devices in waiting},
        int(db.scalar(sa.select(views).where(*IS_WAITING, pieces.c.state == State.HELPER)) or 0),
        _trouble(db),
    )


def _trouble(db: sa.Connection) -> list[Trouble]:
    """The device that was in the most impossible batches is first: it is the likeliest cause."""
    refused = sa.func.count().filter(pieces.c.state == State.REFUSED)
    batches = sa.func.count(pieces.c.batch.distinct()).filter(pieces.c.state == State.IMPOSSIBLE)
    query = sa.select(pieces.c.device, refused, batches).group_by(pieces.c.device)
    states = pieces.c.state.in_([State.REFUSED, State.IMPOSSIBLE]), pieces.c.name.is_not(None)
    rows = db.execute(query.where(*states)).all()
    names = access.device_names(db, {row.device for row in rows})
    found = [Trouble(device, names[device], *counts) for device, *counts in rows]
    return sorted(found, key=lambda item: (-item.impossible, -item.refused, item.device_name))
