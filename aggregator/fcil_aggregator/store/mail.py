"""Requests that one process relays to another through the store."""

from typing import NamedTuple

import sqlalchemy as sa

from fcil_aggregator.store.schema import mail

COORDINATOR = "coordinator"
"""A request to this address is for whichever process holds the lease."""
POLL_SECONDS = 0.05
_UNANSWERED = sa.select(mail.c.id, mail.c.node).where(
    mail.c.node.in_(sa.bindparam("addresses", expanding=True)), mail.c.reply.is_(None)
)


class RelayedRequest(NamedTuple):
    id: int
    device: str
    content: bytes


def post(db: sa.Connection, process: str, device: str, content: bytes) -> int:
    values = {"node": process, "device": device, "request": content}
    key = db.execute(sa.insert(mail), values).inserted_primary_key
    assert key is not None
    return int(key[0])


def unanswered(db: sa.Connection, addresses: list[str]) -> dict[int, str]:
    """Return the address of each request that awaits an answer, by id."""
    return dict(db.execute(_UNANSWERED, {"addresses": addresses}).all())


def read(db: sa.Connection, request_id: int) -> RelayedRequest | None:
    query = sa.select(mail.c.id, mail.c.device, mail.c.request).where(mail.c.id == request_id)
    row = db.execute(query.where(mail.c.reply.is_(None))).first()
    return RelayedRequest(*row) if row else None


def answer(db: sa.Connection, request_id: int, reply: bytes) -> None:
    db.execute(sa.update(mail).where(mail.c.id == request_id).values(request=None, reply=reply))


def reply_to(db: sa.Connection, request_id: int) -> bytes | None:
    """Return a request's reply: None while it is awaited, and empty if none will come."""
    row = db.execute(sa.select(mail.c.reply).where(mail.c.id == request_id)).first()
    return row.reply if row else b""


def discard(db: sa.Connection, request_id: int) -> None:
    db.execute(sa.delete(mail).where(mail.c.id == request_id))


def discard_all(db: sa.Connection, *, for_coordinator: bool) -> None:
    """Drop the requests that an earlier operator's command, or an earlier coordinator, left."""
    db.execute(sa.delete(mail).where((mail.c.node == COORDINATOR) == for_coordinator))
