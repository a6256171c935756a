"""Who may join: invitations and devices. Only hashes of their secrets are stored."""

import hashlib
import hmac
import secrets
from typing import NamedTuple

import sqlalchemy as sa

from fcil_aggregator.store import entries, fleet
from fcil_aggregator.store.entries import Sender
from fcil_aggregator.store.groups import BATCHES
from fcil_aggregator.store.presence import CHANGE, OFFLINE, THIS
from fcil_aggregator.store.schema import devices, invites
from fcil_proto.errors import InputError, RefusedError
from fcil_proto.messages import NETWORK_TRAINING, SHORT_ID_BYTES, Credential, Hello

_FIND = sa.select(*devices.c["revoked", "token", "connections", "family", "name"]).where(THIS)
_ADD = sa.insert(devices)
_IS_THE_INVITE = invites.c.hash == sa.bindparam("digest")
_USES_LEFT = sa.select(invites.c.uses).where(
    _IS_THE_INVITE,
    invites.c.purpose == sa.bindparam("purpose"),
    invites.c.expires > sa.bindparam("now"),
)
_USE_INVITE = sa.update(invites).where(_IS_THE_INVITE).values(uses=invites.c.uses - 1)
_ID_BYTES = 16


class Admission(NamedTuple):
    sender: Sender
    voucher: bytes
    has_gap: bool
    is_new_clone: bool
    fleet: bytes = b""


def invite(db: sa.Connection, purpose: str, now: float, lifetime: float, uses: int | None) -> bytes:
    """Return a new secret that lets a device `join`, or a browser see the `page`."""
    db.execute(sa.delete(invites).where(invites.c.expires < now))
    secret = secrets.token_bytes(16)
    values = {"hash": _hash(secret), "purpose": purpose, "expires": now + lifetime, "uses": uses}
    db.execute(sa.insert(invites), values)
    return secret


def withdraw_invites(db: sa.Connection) -> int:
    return db.execute(sa.delete(invites)).rowcount


def is_invited(db: sa.Connection, purpose: str, secret: bytes, now: float) -> bool:
    row = db.execute(_USES_LEFT, {"digest": _hash(secret), "purpose": purpose, "now": now}).first()
    return row is not None and row.uses != 0


def expiry(db: sa.Connection, purpose: str, secret: bytes) -> float | None:
    """Return when an invitation ends or ended. None if it was withdrawn, or never made."""
    wanted = invites.c.hash == _hash(secret), invites.c.purpose == purpose
    expires: float | None = db.scalar(sa.select(invites.c.expires).where(*wanted))
    return expires


def device_id(secret: bytes) -> str:
    return _hash(secret)[:_ID_BYTES].hex()


def fleet_id(key: bytes) -> bytes:
    """Derive the fleet's id. `key` is the one that signs vouchers, which a restore keeps."""
    return hmac.digest(key, b"fleet", "sha256")[:SHORT_ID_BYTES]


def admit(db: sa.Connection, hello: Hello, key: bytes, process: str, now: float) -> Admission:
    """Let a device in, enrolling it if it is new, or refuse it having changed nothing."""
    device, parent = device_id(hello.credential.secret), None
    online = OFFLINE | {
        "token": hello.next_token,
        "connections": hello.connections + 1,
        "seen": now,
        "node": process,
        "trainer": NETWORK_TRAINING in hello.features,
        "unusable": None,
    }
    known = db.execute(_FIND, {"device": device}).first()
    if known is None:
        family, parent = _right_to_join(db, hello, key, now)
        about = {"id": device, "name": hello.name, "family": family, "parent": parent}
        db.execute(_ADD, online | about)
    elif known.revoked:
        raise RefusedError("revoked", "This device was revoked. Ask the fleet's operator.")
    elif (
        # Each connection replaces the token, so only one copy of a state folder can keep up. A
        # device that has counted more connections than the store shows that the store went back.
        known.token not in (None, hello.token, hello.next_token)
        and hello.connections <= known.connections
    ):
        raise RefusedError("cloned", "Another device has used this credential since.")
    else:
        family = known.family
        db.execute(CHANGE, online | {"device": device, "name": hello.name or known.name})
    has_gap = not entries.knows(db, hello.receipt)
    voucher = _voucher(key, device, family)
    return Admission(Sender(device, family), voucher, has_gap, bool(parent), fleet_id(key))


def _right_to_join(
    db: sa.Connection, hello: Hello, key: bytes, now: float
) -> tuple[str, str | None]:
    """Return a new device's family, and the device that it was cloned from, if any."""
    parent = None
    # With a voucher of its own, it joined after the backup that was restored.
    family = _vouched_family(hello.credential, key)
    if family is None and hello.parent and (family := _vouched_family(hello.parent, key)):
        parent = device_id(hello.parent.secret)
    if family is not None:
        line = db.execute(sa.select(devices).where(devices.c.id.in_([family, parent or ""]))).all()
        if any(row.revoked for row in line):
            raise RefusedError("revoked", "This device is a copy of one that was revoked.")
        return next((row.family for row in line if row.id == parent), family), parent
    if hello.invite and is_invited(db, "join", hello.invite, now):
        db.execute(_USE_INVITE, {"digest": _hash(hello.invite)})
        return device_id(hello.credential.secret), None
    raise RefusedError(
        "unauthorised",
        "The join code is expired, used up or from another fleet. "
        "Get a new one from `aggregator invite`.",
    )


def may_be_in_use(db: sa.Connection, sha256: str) -> bool:
    """Return whether some device has not said that it cannot run this extractor file."""
    query = sa.select(devices.c.seq).where(devices.c.unusable.is_distinct_from(sha256))
    return db.scalar(query.limit(1)) is not None


def find_device(db: sa.Connection, text: str) -> str:
    """Return the id of the one device with this name or, if none has it, whose id starts so."""
    found: list[str] = []
    for matches in devices.c.name == text, devices.c.id.startswith(text, autoescape=True):
        if text and not found:
            found = list(db.scalars(sa.select(devices.c.id).where(matches)))
    if len(found) != 1:
        problem = f"{len(found)} devices match" if found else "No device matches"
        raise InputError(f"{problem} {text!r}. Give an id from `aggregator devices`.")
    return found[0]


def device_names(db: sa.Connection, ids: set[str]) -> dict[str, str]:
    """Return each device's name or, if it has none, the start of its id.

    A batch's id is its name.
    """
    query = sa.select(devices.c.id, devices.c.name).where(devices.c.id == sa.bindparam("id"))
    named = (row for device in ids for row in db.execute(query, {"id": device}))
    short = {device: device if device.startswith(f"{BATCHES}-") else device[:8] for device in ids}
    return short | {row.id: row.name for row in named if row.name}


def revoked(db: sa.Connection) -> set[str]:
    return set(db.scalars(sa.select(devices.c.id).where(devices.c.revoked)))


def revoke(db: sa.Connection, device: str) -> list[str]:
    """Revoke a device and its clones, whose right to join came from it."""
    members, generation = [], [device]
    while generation:
        members += generation
        related = devices.c.parent.in_(generation) | devices.c.family.in_(generation)
        generation = sorted(set(db.scalars(sa.select(devices.c.id).where(related))) - {*members})
    db.execute(CHANGE, [OFFLINE | {"device": member, "revoked": True} for member in members])
    fleet.update(db, revocations=fleet.new_stamp())
    return members


def _hash(secret: bytes) -> bytes:
    # Every secret is random and long, so a slow hash would add nothing.
    return hashlib.sha256(secret).digest()


def _voucher(key: bytes, device: str, family: str) -> bytes:
    """Return a device's voucher.

    A clone's voucher begins with its family, which a restored store may not know.
    """
    if family == device:
        return hmac.digest(key, device.encode(), "sha256")
    proof = hmac.digest(key, (device + family).encode(), "sha256")
    return bytes.fromhex(family) + proof[_ID_BYTES:]


def _vouched_family(credential: Credential, key: bytes) -> str | None:
    device, voucher = device_id(credential.secret), credential.voucher or b""
    for family in device, voucher[:_ID_BYTES].hex():
        if hmac.compare_digest(voucher, _voucher(key, device, family)):
            return family
    return None
