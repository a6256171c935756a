"""The messages that ledger entries are sent as. Their vectors come from `teaching.outgoing`."""

from collections.abc import Sequence
from itertools import chain, groupby
from typing import TYPE_CHECKING

import numpy as np

from fcil_edge.storage import classes
from fcil_edge.storage.groups import Group
from fcil_edge.storage.records import Contribution
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import outgoing
from fcil_proto.arrays import Array, Bits
from fcil_proto.messages import Amend, Change, Contribute, Groups, Pool

if TYPE_CHECKING:
    from fcil_edge.sync.sealing import Sealer


def _sealer(store: DeviceStore) -> "Sealer":
    from fcil_edge.sync.sealing import Sealer  # It needs the `masked` extra.

    assert store.identity.helper is not None
    return Sealer(store.identity.helper)


def pool(
    store: DeviceStore, entry_id: bytes, record: Contribution, offered: Sequence[Group]
) -> tuple[Pool | None, list[list[Group]]]:
    """Return a `Pool` of those of `offered` whose sums may be sent, and those groups.

    The groups come as one list.
    """
    sealer = _sealer(store)
    found = [(group, piece) for group in offered if (piece := outgoing.piece_of(store, group))]
    if not found:
        return None, []
    pieces = tuple(sealer.piece(*item) for item in found)
    message = Pool(entry_id, pieces, store.fleet.receipt, record.claims, record.revision)
    return message, [[group for group, _ in found]]


def contribution(
    store: DeviceStore,
    entry_id: bytes,
    record: Contribution,
    offered: Sequence[Group],
    *,
    with_scores: bool,
) -> tuple[Contribute | None, list[list[Group]]]:
    """Return a `Contribute` of those of `offered` whose means may be sent, and those groups.

    The groups are in the order in which the message lists them.
    """
    spaces = list(filter(None, (record.space, record.paired_space)))
    guessed: dict[str, int] = {}
    items, listed = [], []
    for key, same_class in groupby(offered, lambda group: group.wanted or ""):
        found = ((group, outgoing.means_of(store, group)) for group in same_class)
        own = [(group, means) for group, means in found if means.keys() >= set(spaces)]
        if own:
            rows = (np.array([means[space] for _, means in own]) for space in spaces)
            arrays = [Array.of(means, record.bits) for means in rows]
            listed.append([group for group, _ in own])
            items.append(_groups(store, key, listed[-1], arrays, guessed if with_scores else None))
    if not items:
        return None, []
    message = Contribute(
        entry_id,
        record.space,
        tuple(items),
        record.paired_space,
        store.fleet.receipt,
        record.claims,
        tuple(guessed),
        revision=record.revision,
    )
    return message, listed


def _groups(
    store: DeviceStore,
    key: str,
    some: list[Group],
    means: list[Array],
    guessed: dict[str, int] | None,
) -> Groups:
    """Return one class's groups as a message has them.

    Names that the head guessed are added to `guessed`. With None, no scores are sent.
    """
    views, images = tuple(g.views for g in some), tuple(g.images for g in some)
    guesses: list[tuple[int, ...]] = []
    if guessed is not None:
        for group in some:
            pairs = [(guessed.setdefault(k, len(guessed)), n) for k, n in group.guesses.items()]
            guesses.append(tuple(chain.from_iterable(pairs)))
    with store.transaction() as db:
        name = classes.name_of(db, key)
    return Groups(
        name,
        tuple(group.id for group in some),
        views,
        means[0],
        means[1] if len(means) > 1 else None,
        images if images != views else (),
        tuple(guesses) if any(guesses) else (),
    )


def amendment(
    store: DeviceStore, entry_id: bytes, some: Sequence[Group], paired_space: str | None, bits: Bits
) -> Amend:
    """Return an `Amend` that says what these groups should be, with any means in `paired_space`."""
    changes = []
    with store.transaction() as db:
        for group in some:
            name = paired = seal = None
            if group.wanted and (piece := group.piece) and store.identity.helper:
                name, seal = piece.name, _sealer(store).seal(group, piece)
            elif group.wanted:
                name = classes.name_of(db, group.wanted)
                if paired_space not in (None, group.space):
                    mean = outgoing.means_of(store, group).get(paired_space or "")
                    paired = None if mean is None else Array.of(mean, bits)
            changes.append(Change(group.id, group.revision, name, paired, seal))
    has_pairs = any(change.paired for change in changes)
    return Amend(entry_id, tuple(changes), paired_space if has_pairs else None, store.fleet.receipt)
