"""Making the entries that bring the fleet's groups into line with what they should be."""

import hashlib
import sqlite3
from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from fcil_edge.storage import classes, entries, groups
from fcil_edge.storage.entries import Entry
from fcil_edge.storage.groups import Group
from fcil_edge.storage.records import Amendment, Contribution, EntryStage, GroupState
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import outgoing, piece_maker, wanted
from fcil_edge.teaching.piece_maker import PieceMaker
from fcil_proto import limits
from fcil_proto.messages import Plan


def entry_id(store: DeviceStore, *content: object) -> bytes:
    """Derive an entry's id from its content.

    So the same entry from two copies of the folder counts once.
    """
    parts = (item if isinstance(item, bytes) else msgspec.msgpack.encode(item) for item in content)
    return hashlib.sha256(b"".join([b"entry", store.identity.salt, *parts])).digest()[:16]


def amendment(store: DeviceStore, plan: Plan, busy: Collection[int]) -> Entry | None:
    """Make an amendment for the groups that the fleet may have wrongly, unless they are `busy`."""
    most = _groups_at_once(plan)
    with store.transaction() as db:
        enough = most + len(busy)
        found = groups.changed(db, enough) + groups.in_state(db, GroupState.UNSURE, enough)
        due = {group.number: group for group in found if group.number not in busy}
        # Withdrawals go first and alone, since they are accepted even past the device's quota.
        withdrawn = [group for group in due.values() if group.wanted is None]
        chosen = [
            _sealed_anew(store, db, plan, group)._replace(
                state=GroupState.UNSURE, revision=group.revision + 1, told=_known_class(group)
            )
            for group in (withdrawn or list(due.values()))[:most]
        ]
        if not chosen:
            return None
        groups.update(db, chosen)
        content = [(g.id, g.revision, g.wanted, plan.spaces) for g in chosen]
        record = Amendment(tuple(group.number for group in chosen))
        return entries.add(db, entry_id(store, content), EntryStage.UNSENT, record)


def _known_class(group: Group) -> str | None:
    """Return the class that the fleet was told, unless it is known not to have taken the group."""
    return None if group.state in (GroupState.NO_ROOM, GroupState.LACKING) else group.told


def _sealed_anew(store: DeviceStore, db: sqlite3.Connection, plan: Plan, group: Group) -> Group:
    """Return a piece with the fleet's name for its class, and its sum again if it has come back."""
    piece = group.piece
    if piece is None or group.wanted is None:
        return group
    name = store.current_name(classes.name_of(db, group.wanted))
    group = group._replace(packed_piece=msgspec.msgpack.encode(replace(piece, name=name)))
    if piece.total or not plan.masking or piece_maker.lacks_whitening(db, plan.masking):
        return group
    spaces = list(filter(None, (piece.layout.space, piece.layout.paired_space)))
    maker = PieceMaker(db, store.fleet.transform, plan.masking, spaces)
    return outgoing.with_total_again(store, group, maker)


def offer(store: DeviceStore, plan: Plan) -> Entry | None:
    """Make an entry that offers the same groups again, to a fleet that lacks them.

    They are never remade.
    """
    with store.transaction() as db:
        while lacking := groups.in_state(db, GroupState.LACKING, _groups_at_once(plan)):
            kinds = [(group, _spaces_to_offer(store, plan, group)) for group in lacking]
            lost = [group.number for group, spaces in kinds if not spaces]
            groups.set_state(db, lost, GroupState.ABANDONED)
            wanted.refresh(store, lost)
            if sendable := [(group, spaces) for group, spaces in kinds if spaces]:
                first, spaces = sendable[0]
                alike = [g for g, own in sendable if (g.wanted, own) == (first.wanted, spaces)]
                return _offer(store, db, plan, alike[: plan.groups], spaces)
    return None


def _spaces_to_offer(store: DeviceStore, plan: Plan, group: Group) -> list[str]:
    """Return the spaces to offer a group in: its own, and any pair.

    The list is empty if the group has no vector that this fleet may be sent.
    """
    if plan.masking:
        return [group.space] if outgoing.piece_of(store, group) else []
    means = outgoing.means_of(store, group)
    known = (group.space, newest_space(plan), *plan.spaces)
    return [space for space in dict.fromkeys(known) if space and space in means][:2] or [*means][:1]


def _offer(
    store: DeviceStore, db: sqlite3.Connection, plan: Plan, some: list[Group], spaces: list[str]
) -> Entry:
    revision = 1 + max(group.revision for group in some)
    groups.update(
        db,
        (
            g._replace(space=spaces[0], told=g.wanted, state=GroupState.OFFERED, revision=revision)
            for g in some
        ),
    )
    numbers = tuple(group.number for group in some)
    paired = spaces[1] if len(spaces) > 1 else None
    record = Contribution(
        spaces[0], paired, plan.bits, numbers, is_masked=bool(plan.masking), revision=revision
    )
    content = [(group.id, revision, group.wanted) for group in some]
    return entries.add(db, entry_id(store, b"offer", content), EntryStage.UNSENT, record)


def newest_space(plan: Plan) -> str | None:
    """Return the space that the fleet is moving to or, if it is not moving, is in."""
    if plan.upgrade and plan.upgrade.space not in plan.spaces:
        return plan.upgrade.space
    return plan.extractor.space if plan.extractor else None


def _groups_at_once(plan: Plan) -> int:
    """Return how many groups fit in a request, with a mean from each of the plan's extractors."""
    values = sum(file.dim for file in (plan.extractor, plan.upgrade) if file)
    bits = 64 if plan.masking else plan.bits
    return min(limits.GROUPS, limits.REQUEST_BYTES // 4 // (values * bits // 8 + 256))
