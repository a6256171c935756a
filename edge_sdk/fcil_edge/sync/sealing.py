"""Masking a stored piece, and sealing its mask's seed to the helper."""

import msgspec
from msgspec.structs import astuple

from fcil_edge.storage.groups import Group
from fcil_edge.storage.records import StoredHelper, StoredPiece
from fcil_proto import messages as m
from fcil_proto.masking.codes import owner_of
from fcil_proto.masking.pieces import Label, Layout
from fcil_proto.masking.seals import Opened, mask_of, seal


class Sealer:
    def __init__(self, helper: StoredHelper) -> None:
        self._helper = helper

    def piece(self, group: Group, piece: StoredPiece) -> m.Piece:
        assert piece.total is not None
        layout = Layout(*astuple(piece.layout))
        masked = layout.read(piece.total) + mask_of(piece.seed, layout)
        return m.Piece(group.id, group.images, self.seal(group, piece), masked.tobytes())

    def seal(self, group: Group, piece: StoredPiece) -> m.Seal:
        secret, layout = self._helper.secret, Layout(*astuple(piece.layout))
        label = Label(piece.name, layout, group.views, piece.floor, owner_of(secret))
        return seal(msgspec.msgpack.encode(label), Opened(piece.seed, secret), self._helper.key)
