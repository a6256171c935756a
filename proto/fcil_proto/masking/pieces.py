"""A piece is the sum of a few views, in fixed point. Its label says what it may be added to."""

from typing import Literal, NamedTuple, TypeAlias

import msgspec
import numpy as np
import numpy.typing as npt

from fcil_proto import limits
from fcil_proto.arrays import Floats
from fcil_proto.errors import ProtocolError
from fcil_proto.messages import Epsilon, GroupViews, Masking, ShortId, Space, Transform
from fcil_proto.names import clean_name, name_key

Words: TypeAlias = npt.NDArray[np.signedinteger]
"""Whole numbers whose sums wrap round, which is what lets a mask hide them."""
WordBytes: TypeAlias = Literal[4, 8]

DELTA = 1e-5
"""The δ of every (ε, δ) in fcil."""
UNITS: dict[WordBytes, int] = {4: 2**14, 8: 2**26}
"""The whole number that stands for 1, by the bytes in a word.

The sum of `limits.GROUP_VIEWS` views fits a word, whether their values are up to 1, in 4 bytes, or
up to `limits.MAGNITUDE`, in 8.
"""
BOUNDS: dict[WordBytes, float] = {4: 1.0, 8: limits.MAGNITUDE}


class Layout(msgspec.Struct, array_like=True, frozen=True):
    """What a piece's words mean. With `paired_space`, that space's follow those of `space`."""

    space: Space
    paired_space: Space | None
    words: int
    word_bytes: WordBytes
    epsilon: Epsilon | None = None
    whitening: bytes = b""
    """The SHA-256 of the `Whitening` that the views went through, if there is an ε."""

    def __post_init__(self) -> None:
        if not 1 <= self.words <= 2 * limits.FEATURES:
            raise ValueError(f"a piece has 1 to {2 * limits.FEATURES} words")
        if self.epsilon is not None and (self.word_bytes != 4 or self.paired_space):
            raise ValueError("a piece with an ε has words of 4 bytes, and one space")

    @property
    def length(self) -> int:
        """The length of a piece's words, in bytes."""
        return self.words * self.word_bytes

    def read(self, data: bytes) -> Words:
        words: Words = np.frombuffer(data, f"<i{self.word_bytes}", self.words)
        return words

    def zeros(self) -> Words:
        return np.zeros(self.words, f"<i{self.word_bytes}")


class PieceKind(NamedTuple):
    """A piece's class and layout. Only pieces of one kind can be in a batch."""

    key: str
    layout: Layout


class Label(msgspec.Struct, array_like=True, frozen=True):
    """All that both servers may read of a piece. Its seed opens only with these very bytes."""

    name: str
    layout: Layout
    views: GroupViews
    floor: GroupViews
    owner: ShortId
    """The id of the device's helper code, from `owner_of`."""

    def __post_init__(self) -> None:
        clean_name(self.name)

    @property
    def kind(self) -> PieceKind:
        return PieceKind(name_key(self.name), self.layout)


_decoder = msgspec.msgpack.Decoder(Label)


def read_label(data: bytes) -> Label:
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ProtocolError(f"A piece's label is malformed: {str(error)[:200]}") from None


def word_bytes_for(transform: Transform, masking: Masking) -> WordBytes:
    """Return the bytes in a word.

    Transformed or whitened features have unit length, and so need less room.
    """
    return 4 if transform == "sqrt-l2" or masking.epsilon is not None else 8


def to_words(views: Floats, word_bytes: WordBytes) -> Words:
    """Convert `views` [N, D] to fixed point, rounding towards 0 so that no view becomes longer."""
    bound = BOUNDS[word_bytes]
    scaled = views.astype(np.float64).clip(-bound, bound) * UNITS[word_bytes]
    words: Words = scaled.astype(f"<i{word_bytes}")
    return words
