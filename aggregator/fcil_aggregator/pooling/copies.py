"""The encrypted copy of each batch that the helper keeps, and from which a restore gets it back.

The helper unmasks a piece once, so without the copy a lost batch would need all of its devices.
"""

import hmac
import secrets
from collections import defaultdict
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fcil_aggregator.pooling import batches, pieces
from fcil_aggregator.pooling.pieces import IN_LEDGER, PieceRow, PieceState
from fcil_aggregator.store import fleet, schema
from fcil_aggregator.store.classes import Room
from fcil_aggregator.store.groups import LedgerGroup
from fcil_proto.masking.requests import COPY_BYTES, REQUEST_BATCHES, BatchCopy
from fcil_proto.names import name_key

_NONCE_BYTES = 12
_pieces, _devices, _changed = schema.pieces.c, schema.devices.c, schema.changed_batches.c
_UNMASKED = *IN_LEDGER, PieceState.IMPOSSIBLE


class _CopiedPiece(msgspec.Struct, array_like=True, frozen=True):
    """A piece in a batch's copy. `name` is None once the piece is withdrawn.

    Members are stored, so a new field needs a default.
    """

    family: str
    id: bytes
    device: str
    device_name: str
    name: str | None
    revision: int
    dropped: bool
    views: int
    images: int


class _Content(msgspec.Struct, frozen=True):
    """The content of a batch's copy.

    `means` are by space, with the batch's own first. There are none if the batch is lost for good.
    """

    pieces: int
    members: list[_CopiedPiece]
    means: dict[str, bytes]
    is_impossible: bool


def _cipher(db: sa.Connection) -> AESGCM:
    """Return the cipher of the copies. Its key follows from one that is in every backup."""
    return AESGCM(hmac.digest(fleet.secret(db, "vouchers"), b"batch copies", "sha256"))


def any_due(db: sa.Connection) -> bool:
    return db.scalar(sa.select(_changed.seq).limit(1)) is not None


def due(db: sa.Connection) -> tuple[list[int], list[BatchCopy]]:
    """Return the rows of `changed_batches` that are next, and the copies that settle them."""
    rows = db.execute(sa.select(schema.changed_batches).limit(REQUEST_BATCHES)).all()
    names = sorted({name for _, name in rows})
    members: defaultdict[bytes | None, list[PieceRow]] = defaultdict(list)
    for piece in pieces.matching(db, _pieces.batch.in_(names)):
        if piece.state in _UNMASKED:
            members[piece.batch].append(piece)
    devices = pieces.device_names(db, {p.device for own in members.values() for p in own})
    means = {group.id: _means_of(group) for group in batches.groups_named(db, names)}
    cipher, made, length = _cipher(db), {}, 0
    for name in names:
        encrypted = b""
        if own := members[name]:
            listed = [_member(piece, devices.get(piece.device, "")) for piece in own]
            is_impossible = own[0].state == PieceState.IMPOSSIBLE
            content = _Content(own[0].batch_pieces, listed, means.get(name, {}), is_impossible)
            nonce = secrets.token_bytes(_NONCE_BYTES)
            encrypted = nonce + cipher.encrypt(nonce, msgspec.msgpack.encode(content), name)
        made[name] = BatchCopy(name, encrypted)
        if (length := length + len(encrypted)) >= COPY_BYTES:
            break
    return [seq for seq, name in rows if name in made], list(made.values())


def _means_of(group: LedgerGroup) -> dict[str, bytes]:
    return {space: group.means[space] for space, _ in group.spaces}


def _member(piece: PieceRow, device_name: str) -> _CopiedPiece:
    about = piece.name, piece.revision, piece.dropped, piece.views, piece.images
    return _CopiedPiece(piece.family, piece.id, piece.device, device_name, *about)


def note_kept(db: sa.Connection, seqs: list[int]) -> None:
    db.execute(sa.delete(schema.changed_batches).where(_changed.seq.in_(seqs)))


def take_in(
    db: sa.Connection, copies: Sequence[BatchCopy], spaces: Sequence[str], task: int, room: Room
) -> None:
    """Enter in `task` the batches that the store lacks, and any later withdrawal from the others.

    A batch of a space that the fleet does not have is left for its devices to send again.
    """
    cipher, names = _cipher(db), []
    present = {group.id for group in batches.groups_named(db, (copy.batch for copy in copies))}
    forgotten = sa.select(schema.audit.c.device).where(schema.audit.c.action == "forget")
    gone, made = set(db.scalars(forgotten)), []
    for copy in copies:
        nonce, encrypted = copy.content[:_NONCE_BYTES], copy.content[_NONCE_BYTES:]
        try:
            plain = cipher.decrypt(nonce, encrypted, copy.batch)
        except (InvalidTag, ValueError):  # It is from a fleet that the helper served before.
            continue
        content = msgspec.msgpack.decode(plain, type=_Content)
        if content.means and next(iter(content.means)) not in spaces:
            continue
        names.append(copy.batch)
        for member in content.members:
            if gone.isdisjoint((member.device, member.family)):
                _put_back(db, member, copy.batch, content, task)
        if content.means and copy.batch not in present:
            views = sum(member.views for member in content.members)
            images = sum(member.images for member in content.members)
            made.append(batches.group_of(copy.batch, task, views, images, content.means))
    batches.follow_pieces(db, names, room)
    batches.enter(db, made, room)


def _put_back(
    db: sa.Connection, member: _CopiedPiece, batch: bytes, of: _Content, task: int
) -> None:
    """Restore one piece from its batch's copy. Of two labels for it, the later revision holds."""
    state = PieceState.POOLED if of.means else PieceState.WITHDRAWN
    unmasked = {
        **pieces.EMPTIED,
        "state": PieceState.IMPOSSIBLE if of.is_impossible else state,
        "batch": batch,
        "batch_pieces": of.pieces,
        "task": task,
        "views": member.views,
        "images": member.images,
    }
    key = member.name and name_key(member.name)
    label = {"name": member.name, "key": key, "revision": member.revision}
    found = pieces.matching(db, _pieces.family == member.family, _pieces.id == member.id)
    if not found:
        _enrol(db, member)
        own = {"family": member.family, "id": member.id, "device": member.device}
        db.execute(sa.insert(schema.pieces), own | label | unmasked | {"dropped": member.dropped})
        return
    piece = found[0]
    # A removed row with no views stands for a withdrawal that came before its piece.
    if piece.state == PieceState.REMOVED and piece.views:
        return
    if member.revision > piece.revision:
        pieces.update(db, [piece.seq], **label)
    if piece.state not in _UNMASKED:
        pieces.update(db, [piece.seq], dropped=piece.dropped or member.dropped, **unmasked)


def _enrol(db: sa.Connection, member: _CopiedPiece) -> None:
    """Add a piece's device to the store, if it is missing.

    A device that joined after the backup may never return, yet the operator must see it.
    """
    if db.scalar(sa.select(_devices.seq).where(_devices.id == member.device)) is None:
        parent = None if member.family == member.device else member.family
        about = {"name": member.device_name, "family": member.family, "parent": parent}
        db.execute(sa.insert(schema.devices), {"id": member.device, "seen": 0.0} | about)
