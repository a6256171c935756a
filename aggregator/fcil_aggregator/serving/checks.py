"""Checking whether a ledger entry fits the fleet's features."""

import numpy as np
from msgspec.structs import replace

from fcil_aggregator.store.snapshot import Offer
from fcil_proto import limits
from fcil_proto.arrays import WHOLE, Array
from fcil_proto.errors import ProtocolError, RefusedError
from fcil_proto.masking.pieces import read_label, word_bytes_for
from fcil_proto.messages import Amend, Contribute, Pool

_UNIT_SLACK = 1.05
"""Quantisation can make the mean of unit vectors this long."""


def checked_contribution(message: Contribute, offer: Offer) -> Contribute:
    """Return the contribution with its first means in a space that the fleet can use.

    Its second space may be unknown, as after a restore from before an upgrade.
    """
    if offer.plan.masking:
        raise ProtocolError("A masked fleet takes pieces, and no means.")
    _check_columns(message, offer)
    for item in message.classes:
        if (item.paired is None) != (message.paired_space is None):
            raise ProtocolError(f"{item.name!r} has paired means only if there is a paired space.")
    if message.space not in offer.plan.spaces:
        if message.paired_space not in offer.plan.spaces:
            raise _unknown_space()
        swapped = tuple(replace(g, means=g.paired, paired=g.means) for g in message.classes)
        message = replace(
            message, space=message.paired_space, paired_space=message.space, classes=swapped
        )
    for item in message.classes:
        _check(item.means, (len(item.views),), message.space, offer)
        if item.paired:
            _check(item.paired, (len(item.views),), message.paired_space, offer)
    return message


def _check_columns(message: Contribute | Pool, offer: Offer) -> None:
    is_for_vectors = offer.plan.columns is not None
    if message.columns and not (is_for_vectors and len(message.columns) in offer.dims.values()):
        raise ProtocolError("`columns` has one name for each value of a plain vector.")


def _unknown_space() -> RefusedError:
    return RefusedError(
        "extractor",
        "These features come from an extractor that is not the fleet's. If the fleet was "
        "restored from before an upgrade, its operator must repeat the upgrade.",
    )


def checked_pieces(message: Pool, offer: Offer) -> Pool:
    plan, masking = offer.plan, offer.plan.masking
    if masking is None:
        raise ProtocolError("This fleet is not masked, so it takes no pieces.")
    _check_columns(message, offer)
    for piece in message.pieces:
        layout = read_label(piece.seal.label).layout
        if layout.space not in plan.spaces or layout.paired_space not in (None, *offer.dims):
            raise _unknown_space()
        words = sum(offer.dims[space] for space in (layout.space, layout.paired_space) if space)
        size = offer.directions or words, word_bytes_for(plan.transform, masking)
        wanted = *size, masking.epsilon, masking.whitening
        found = layout.words, layout.word_bytes, layout.epsilon, layout.whitening
        if found != wanted or len(piece.masked) != layout.length:
            raise ProtocolError("A piece does not have the length or the ε of the fleet's.")
    return message


def checked_amendment(message: Amend, offer: Offer) -> Amend:
    for change in message.changes:
        if offer.plan.masking:
            sealed_name = read_label(change.seal.label).name if change.seal else None
            if change.paired or change.name != sealed_name:
                raise ProtocolError("A piece is never paired, and has a seal with each new name.")
        if change.paired:
            _check(change.paired, (), message.paired_space, offer)
    return message


def _check(means: Array, rows: tuple[int, ...], space: str | None, offer: Offer) -> None:
    if means.bits == WHOLE:
        raise ProtocolError("Means in whole steps need a `basis`.")
    given = min(max(means.shape[-1:], default=0) or 1, limits.FEATURES)
    means.expect(*rows, offer.dims.get(space or "", given))
    is_unit = offer.plan.transform == "sqrt-l2"
    if is_unit and np.linalg.norm(means.values(), axis=-1).max() > _UNIT_SLACK:
        raise ProtocolError("A mean is too long for unit-length features.")
