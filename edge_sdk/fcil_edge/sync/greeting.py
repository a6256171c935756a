"""Joining a fleet, as changes to a device's identity. Nothing here is stored, sent or random."""

import hashlib
from urllib.parse import urlsplit

from msgspec.structs import astuple, replace

from fcil_edge.storage.records import Identity, Pins, StoredCode, StoredCredential
from fcil_proto.errors import InputError, RefusedError
from fcil_proto.joincode import JoinCode, to_url
from fcil_proto.messages import MASKED_SUMS, Credential, Hello, Refusal, Welcome

_OTHER_FLEET = (
    "This device belongs to another fleet. To move it, call `leave` or run `fcil-edge leave`."
)


def with_code(identity: Identity, join: str | None, address: str | None) -> Identity:
    """Return the identity with a code that has not been given before, and then any new address."""
    if join:
        code = JoinCode.parse(join)
        code_hash = hashlib.sha256(code.text().encode()).digest()
        if code_hash != identity.code_hash:
            offered = StoredCode(code.url, code.secret, code.authority, code.hostname, code.fleet)
            identity = replace(identity, offered=offered, code_hash=code_hash)
            if not (identity.code and identity.pins):  # A member keeps its pins.
                identity = replace(identity, pins=_pins_with(identity, code))
            if identity.code is None:
                identity = _as_before(identity, offered)
    if not address:
        return identity
    known = identity.next_code
    if known is None:
        raise InputError("This device has joined no fleet, so it needs a join code too.")
    moved = replace(known, url=to_url(address, urlsplit(known.url).scheme))
    return replace(identity, offered=moved) if identity.offered else replace(identity, code=moved)


def _pins_with(identity: Identity, code: JoinCode) -> Pins | None:
    """Return the pins that hold with a new join code.

    After `leave` a code can only tighten them: it is no way for an aggregator to get more.
    """
    pins = identity.pins if identity.former else None
    if pins is None:
        return Pins(code.method, code.is_masked, code.epsilon) if code.method else None
    epsilon = min(filter(None, (pins.epsilon, code.epsilon)), default=None)
    return Pins(pins.method, pins.is_masked or code.is_masked, epsilon)


def _as_before(identity: Identity, offered: StoredCode) -> Identity:
    """Return the identity that the device had in this fleet, if any, so nothing counts twice."""
    for former in identity.former:
        if former.code and _is_same_fleet(former.code, offered):
            return _as_member(identity, former)
    return identity


def _as_member(identity: Identity, member: Identity) -> Identity:
    return replace(
        identity,
        credential=member.credential,
        token=member.token,
        next_token=member.next_token,
        parent=member.parent,
        connections=member.connections,
        code=member.code,
        authority=member.authority,
        helper=member.helper,
        membership=member.membership,
    )


def having_left(identity: Identity, new: Identity) -> Identity:
    """Return the identity with the credential of `new`, and no fleet.

    Its pins and its helper code stay.

    So does the hash of the last join code, which may still be in the app's environment.
    """
    former, number = list(identity.former), identity.membership
    if identity.code:
        former[number : number + 1] = [replace(identity, offered=None, former=())]
    stranger = replace(new, helper=identity.helper, membership=len(former))
    return replace(_as_member(identity, stranger), offered=None, former=tuple(former))


def next_code(identity: Identity) -> JoinCode:
    """Return the code for the next link. Raises InputError if the device has no fleet."""
    if identity.next_code is None:
        raise InputError(
            "This device has joined no fleet. Give it a code from `aggregator invite`."
        )
    code = identity.next_code
    return JoinCode(code.url, code.secret, code.authority, code.hostname)


def check_same_fleet(identity: Identity) -> None:
    """Raise RefusedError if a member has been given a code that is not known to be its fleet's.

    Its credential must go to no other. Where an id is lacking, the address or the authority tells.
    """
    if without_foreign_code(identity) != identity:
        raise RefusedError("unauthorised", _OTHER_FLEET)


def without_foreign_code(identity: Identity) -> Identity:
    """Return the identity as if a member had not been given a code of another fleet."""
    known, offered = identity.code, identity.offered
    is_foreign = known and offered and not _is_same_fleet(known, offered)
    return replace(identity, offered=None, code_hash=b"") if is_foreign else identity


def _is_same_fleet(known: StoredCode, offered: StoredCode) -> bool:
    if known.fleet and offered.fleet:
        return known.fleet == offered.fleet
    return known.url == offered.url or b"" != known.authority == offered.authority


def hello(identity: Identity, receipt: bytes, have: bytes, features: tuple[str, ...]) -> Hello:
    assert identity.next_token is not None
    # A member of one fleet shows no invitation to another: its ledger belongs to the first.
    is_member = identity.credential.voucher is not None
    return Hello(
        Credential(*astuple(identity.credential)),
        identity.token,
        identity.next_token,
        invite=None if is_member else next_code(identity).secret or None,
        parent=Credential(*astuple(identity.parent)) if identity.parent else None,
        connections=identity.connections,
        receipt=receipt,
        name=identity.name,
        features=(*features, MASKED_SUMS),
        have=have,
    )


def welcomed(identity: Identity, welcome: Welcome, authority: bytes) -> Identity:
    assert identity.next_token is not None
    assert identity.next_code is not None
    return replace(
        identity,
        credential=replace(identity.credential, voucher=welcome.voucher),
        token=identity.next_token,
        next_token=None,
        parent=None,
        connections=identity.connections + 1,
        code=replace(
            identity.next_code, secret=b"", fleet=identity.next_code.fleet or welcome.fleet
        ),
        offered=None,
        authority=authority,
    )


def as_copy(identity: Identity, secret: bytes) -> Identity:
    """Return the identity with a credential of its own, for a folder that proved to be a copy."""
    parent = identity.credential if identity.credential.voucher else identity.parent
    return replace(identity, credential=StoredCredential(secret), parent=parent, connections=0)


def after_refusal(identity: Identity, code: str) -> Identity:
    """Return the identity to use after a refusal.

    A wrong new code must not cut a working device off from its fleet.
    """
    if identity.offered and identity.code and code not in ("retry", "cloned"):
        return replace(identity, offered=None, code_hash=b"")
    return identity


def refusal_error(identity: Identity, refusal: Refusal) -> RefusedError:
    if identity.credential.voucher is not None and refusal.code == "unauthorised":
        return RefusedError(refusal.code, _OTHER_FLEET)
    return RefusedError(refusal.code, refusal.reason)
