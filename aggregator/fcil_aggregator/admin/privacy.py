"""How a fleet protects its devices' views, and what is stuck on the way, as `status` shows it."""

import msgspec
import sqlalchemy as sa

from fcil_aggregator.pooling import contact
from fcil_aggregator.pooling.pieces import IS_WAITING, PieceState
from fcil_aggregator.store import access, fleet
from fcil_aggregator.store.schema import pieces
from fcil_proto.masking.pieces import DELTA


class WaitingViews(msgspec.Struct):
    """A class's views that are in no batch, and what more one batch of them needs."""

    views: int
    devices: int
    lacks_views: int = 0
    lacks_devices: int = 0


class Helper(msgspec.Struct):
    """How the last request to the helper went, and the least that a batch needs."""

    state: str
    detail: str
    batch_views: int
    batch_devices: int


class Trouble(msgspec.Struct):
    """A device's pieces that the helper refused, and its batches that were impossible."""

    device: str
    device_name: str
    refused: int
    impossible: int


class Privacy(msgspec.Struct):
    """How a fleet protects its devices' views. docs/reference/reports.md describes each field."""

    mode: str
    epsilon: float | None = None
    delta: float | None = None
    waiting: dict[str, WaitingViews] = {}
    awaiting_helper: int = 0
    trouble: list[Trouble] = []
    helper: Helper | None = None

    def described(self) -> str:
        if self.mode == "floor":
            return "group means, each of at least its device's floor of views"
        noise = f", with ε = {self.epsilon:g} and δ = {self.delta:g}" if self.epsilon else ""
        return f"masked sums{noise}"


def read(db: sa.Connection) -> Privacy:
    row = fleet.read(db)
    if not row.is_masked:
        return Privacy("floor")
    known, views = contact.read(db), sa.func.sum(pieces.c.views)
    return Privacy(
        "masked",
        row.epsilon,
        DELTA if row.epsilon else None,
        _waiting(db, known),
        int(
            db.scalar(sa.select(views).where(*IS_WAITING, pieces.c.state == PieceState.HELPER)) or 0
        ),
        _trouble(db),
        Helper(known.state, known.detail, known.views, known.devices),
    )


def _waiting(db: sa.Connection, known: contact.Contact) -> dict[str, WaitingViews]:
    """Return each class's views that wait for a batch.

    Pieces with the lowest floor can make a batch first, so that floor counts.
    """
    query = sa.select(
        sa.func.min(pieces.c.name),
        sa.func.sum(pieces.c.views),
        sa.func.count(pieces.c.family.distinct()),
        sa.func.min(pieces.c.floor),
    )
    rows = db.execute(query.where(*IS_WAITING).group_by(pieces.c.key).order_by(pieces.c.key))
    found = {}
    for name, views, devices, floor in rows:
        lacks_devices = max(known.devices - devices, 0)
        lacks_views = max(max(known.views, floor) - int(views), lacks_devices)
        found[name] = WaitingViews(int(views), devices, lacks_views, lacks_devices)
    return found


def _trouble(db: sa.Connection) -> list[Trouble]:
    """Return the devices' troubles with pieces.

    The device that was in the most impossible batches is first: it is the likeliest cause.
    """
    refused = sa.func.count().filter(pieces.c.state == PieceState.REFUSED)
    batches = sa.func.count(pieces.c.batch.distinct()).filter(
        pieces.c.state == PieceState.IMPOSSIBLE
    )
    query = sa.select(pieces.c.device, refused, batches).group_by(pieces.c.device)
    states = (
        pieces.c.state.in_([PieceState.REFUSED, PieceState.IMPOSSIBLE]),
        pieces.c.name.is_not(None),
    )
    rows = db.execute(query.where(*states)).all()
    names = access.device_names(db, {row.device for row in rows})
    found = [Trouble(device, names[device], *counts) for device, *counts in rows]
    return sorted(found, key=lambda item: (-item.impossible, -item.refused, item.device_name))
