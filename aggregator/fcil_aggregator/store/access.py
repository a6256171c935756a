"""Who may join: invitations and devices. Only hashes of their secrets are stored."""

import hashlib
import hmac
import secrets
from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from fcil_aggregator.store import fleet
from fcil_aggregator.store.schema import contributions, devices, invites
from fcil_proto.errors import RefusedError
from fcil_proto.messages import Credential, Hello, Ready
from fcil_proto.meter import Bytes

_THIS = devices.c.id == sa.bindparam("device")
_FIND = sa.select(devices.c.revoked, devices.c.token).where(_THIS)
_CHANGE = sa.update(devices).where(_THIS)
_ADD = sa.insert(devices)
OFFLINE = {"node": None, "ready": None, "willing": False, "trainer": False}


class Admission(NamedTuple):
    device: str
    voucher: bytes
    ledger: list[bytes] | None


def invite(db: sa.Connection, purpose: str, now: float, lifetime: float, uses: int | None) -> bytes:
    """A new secret that lets a device `join`, or a browser see the `page`."""
    db.execute(sa.delete(invites).where(invites.c.expires < now))
    secret = secrets.token_bytes(16)
    values = {"hash": _hash(secret), "purpose": purpose, "expires": now + lifetime, "uses": uses}
    db.execute(sa.insert(invites), values)
    return secret


def withdraw_invites(db: sa.Connection) -> int:
    return db.execute(sa.delete(invites)).rowcount


def is_invited(db: sa.Connection, purpose: str, secret: bytes, now: float) -> bool:
    query = sa.select(invites.c.uses).where(
        invites.c.hash == _hash(secret), invites.c.purpose == purpose, invites.c.expires > now
    )
    row = db.execute(query).first()
    return row is not None and row.uses != 0


def device_id(secret: bytes) -> str:
    return _hash(secret)[:16].hex()


def admit(db: sa.Connection, hello: Hello, key: bytes, node: str, now: float) -> Admission:
    """Let a device in, enrolling it if it is new, or refuse it having changed nothing."""
    device = device_id(hello.credential.secret)
    online = OFFLINE | {"token": hello.next_token, "seen": now, "node": node, "name": hello.name}
    online["trainer"] = hello.trainer
    known = db.execute(_FIND, {"device": device}).first()
    if known is None:
        db.execute(_ADD, online | {"id": device, "parent": _sponsor(db, hello, key, now)})
    elif known.revoked:
        raise RefusedError("revoked", "This device was revoked. Ask the fleet's operator.")
    elif known.token not in (None, hello.token, hello.next_token):
        # Each connection replaces the token, so only one copy of a state folder can keep up.
        raise RefusedError("cloned", "Another device has used this credential since.")
    else:
        db.execute(_CHANGE, online | {"device": device})
    ledger = None
    ids = sa.select(contributions.c.id)
    if hello.last_ack and not db.scalar(ids.where(contributions.c.id == hello.last_ack)):
        ledger = list(db.scalars(ids.where(contributions.c.device == device)))
    return Admission(device, _voucher(key, device), ledger)


def _sponsor(db: sa.Connection, hello: Hello, key: bytes, now: float) -> str | None:
    """Check a new device's right to join. Returns the device that it was cloned from, if any."""
    if _is_vouched(hello.credential, key):  # It joined after the backup that was restored.
        return None
    if hello.parent and _is_vouched(hello.parent, key):
        parent = device_id(hello.parent.secret)
        if is_revoked(db, parent):
            raise RefusedError("revoked", "This device is a copy of one that was revoked.")
        return parent
    if hello.invite and is_invited(db, "join", hello.invite, now):
        used = invites.c.hash == _hash(hello.invite)
        db.execute(sa.update(invites).where(used).values(uses=invites.c.uses - 1))
        return None
    raise RefusedError(
        "unauthorised",
        "The join code is expired, used up or from another fleet. "
        "Get a new one from `aggregator invite`.",
    )


def has_devices(db: sa.Connection) -> bool:
    return db.scalar(sa.select(devices.c.seq).limit(1)) is not None


def is_revoked(db: sa.Connection, device: str) -> bool:
    return bool(db.scalar(_FIND, {"device": device}))


def revoked(db: sa.Connection) -> set[str]:
    return set(db.scalars(sa.select(devices.c.id).where(devices.c.revoked)))


def revoke(db: sa.Connection, device: str) -> list[str]:
    """Revoke a device and its clones, whose right to join came from it."""
    family, generation = [], [device]
    while generation:
        family += generation
        generation = list(
            db.scalars(sa.select(devices.c.id).where(devices.c.parent.in_(generation)))
        )
    db.execute(_CHANGE, [OFFLINE | {"device": member, "revoked": True} for member in family])
    fleet.update(db, revocations=fleet.read(db).revocations + 1)
    return family


def set_ready(db: sa.Connection, device: str, ready: Ready) -> None:
    db.execute(_CHANGE, {"device": device, "ready": ready.task, "willing": ready.willing})


def set_offline(db: sa.Connection, device: str, token: bytes, now: float) -> None:
    """Note the end of the link that brought `token`, unless a newer link has replaced it."""
    query = _CHANGE.where(devices.c.token == sa.bindparam("old"))
    db.execute(query, OFFLINE | {"device": device, "old": token, "seen": now})


def add_bytes(db: sa.Connection, counts: Mapping[str, Bytes]) -> None:
    if counts:
        query = _CHANGE.values(
            bytes_up=devices.c.bytes_up + sa.bindparam("up"),
            bytes_down=devices.c.bytes_down + sa.bindparam("down"),
        )
        db.execute(query, [{"device": d, "up": n.up, "down": n.down} for d, n in counts.items()])


def _hash(secret: bytes) -> bytes:
    # Every secret is random and long, so a slow hash would add nothing.
    return hashlib.sha256(secret).digest()


def _voucher(key: bytes, device: str) -> bytes:
    return hmac.digest(key, device.encode(), "sha256")


def _is_vouched(credential: Credential, key: bytes) -> bool:
    expected = _voucher(key, device_id(credential.secret))
    return hmac.compare_digest(credential.voucher or b"", expected)
