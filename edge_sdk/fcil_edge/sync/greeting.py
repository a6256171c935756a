"""Joining a fleet, as changes to a device's identity. Nothing here is stored, sent or random."""

import hashlib
from urllib.parse import urlsplit

from msgspec.structs import astuple, replace

from fcil_edge.storage.records import Identity, Pins, StoredCode, StoredCredential
from fcil_proto.errors import InputError, RefusedError
from fcil_proto.joincode import JoinCode, to_url
from fcil_proto.messages import MASKED_SUMS, Credential, Hello, Refusal, Welcome

_OTHER_FLEET = "This device belongs to another fleet. Use a new state folder for this one."


def with_code(identity: Identity, join: str | None, address: str | None) -> Identity:
    """With a code that has not been given before, and then any new address."""
    if join:
        code = JoinCode.parse(join)
        code_hash = hashlib.sha256(code.text().encode()).digest()
        if code_hash != identity.code_hash:
            offered = StoredCode(code.url, code.secret, code.authority, code.hostname, code.fleet)
            identity = replace(identity, offered=offered, code_hash=code_hash)
            # A member keeps its pins: a new code is no way for an aggregator to get more.
            if not (identity.code and identity.pins):
                pins = Pins(code.method, code.is_masked, code.epsilon) if code.method else None
                identity = replace(identity, pins=pins)
    if not address:
        return identity
    known = identity.next_code
    if known is None:
        raise InputError("This device has joined no fleet, so it needs a join code too.")
    moved = replace(known, url=to_url(address, urlsplit(known.url).scheme))
    return replace(identity, offered=moved) if identity.offered else replace(identity, code=moved)


def next_code(identity: Identity) -> JoinCode:
    """Raises InputError if the device has no fleet."""
    if identity.next_code is None:
        raise InputError(
            "This device has joined no fleet. Give it a code from `aggregator invite`."
        )
    code = identity.next_code
    return JoinCode(code.url, code.secret, code.authority, code.hostname)


def check_same_fleet(identity: Identity) -> None:
    """Raises RefusedError if a member has been given a code that is not known to be its fleet's.

    Its credential must go to no other. Where an id is lacking, the address or the authority tells.
    """
    known, offered = identity.code, identity.offered
    if known is None or offered is None:
        return
    if known.fleet and offered.fleet:
        is_same = known.fleet == offered.fleet
    else:
        is_same = known.url == offered.url or b"" != known.authority == offered.authority
    if not is_same:
        raise RefusedError("unauthorised", _OTHER_FLEET)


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
    """For a folder that has turned out to be a copy: a credential of its own."""
    parent = identity.credential if identity.credential.voucher else identity.parent
    return replace(identity, credential=StoredCredential(secret), parent=parent, connections=0)


def after_refusal(identity: Identity, code: str) -> Identity:
    """A wrong new code must not cut a working device off from its fleet."""
    if identity.offered and identity.code and code not in ("retry", "cloned"):
        return replace(identity, offered=None, code_hash=b"")
    return identity


def refusal_error(identity: Identity, refusal: Refusal) -> RefusedError:
    if identity.credential.voucher is not None and refusal.code == "unauthorised":
        return RefusedError(refusal.code, _OTHER_FLEET)
    return RefusedError(refusal.code, refusal.reason)
