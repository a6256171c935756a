"""Masking a stored piece, and sealing its mask's seed to the helper."""

import hmac

import msgspec

from fcil_edge.storage.groups import Group
from fcil_edge.storage.pieces import Piece
from fcil_edge.storage.records import StoredHelper
from fcil_proto import messages as m
from fcil_proto.masking.codes import owner_of
from fcil_proto.masking.pieces import Label, Layout
from fcil_proto.masking.seals import Opened, mask_of, seal


class Sealer:
    """`salt` is the device's own secret, which no server ever gets."""

    def __init__(self, helper: StoredHelper, salt: bytes) -> None:
        self._helper, self._salt = helper, salt

    def piece(self, group: Group, piece: Piece, name: str) -> m.Piece:
        layout = _layout(group, piece)
        masked = layout.read(piece.total) + mask_of(self._seed(group, piece), layout)
        return m.Piece(group.id, group.images, self.seal(group, piece, name), masked.tobytes())

    def seal(self, group: Group, piece: Piece, name: str) -> m.Seal:
        secret = self._helper.secret
        label = Label(name, _layout(group, piece), group.views, piece.terms.floor, owner_of(secret))
        content = Opened(self._seed(group, piece), secret)
        return seal(msgspec.msgpack.encode(label), content, self._helper.key)

    def _seed(self, group: Group, piece: Piece) -> bytes:
        """From all of the content, so that one mask never hides two different sums.

        A piece that is sent again, or relabelled, has the same seed, which the helper uses once.
        """
        content = "mask", group.id, _layout(group, piece), piece.total
        return hmac.digest(self._salt, msgspec.msgpack.encode(content), "sha256")


def _layout(group: Group, piece: Piece) -> Layout:
    terms = piece.terms
    size = len(piece.total) // terms.word_bytes, terms.word_bytes
    return Layout(group.space, group.paired_space, *size, terms.epsilon, terms.whitening)
