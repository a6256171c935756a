import msgspec
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from fcil_proto import limits
from fcil_proto.errors import InputError, ProtocolError
from fcil_proto.joincode import JoinCode
from fcil_proto.masking.codes import DeviceCode, PairingCode
from fcil_proto.masking.pieces import BOUNDS, UNITS, Layout, read_label, to_words
from fcil_proto.masking.seals import Opened, mask_of, open_seal, seal
from fcil_proto.messages import Seal

KEY = X25519PrivateKey.generate()
CONTENT = Opened(b"s" * 32, b"d" * 32)


@given(st.sampled_from([4, 8]), st.integers(1, 20), st.integers(0, 2**32))
def test_masks_come_off_exactly(word_bytes, count, seed):
    rng, layout = np.random.default_rng(seed), Layout("space", None, 16, word_bytes)
    views = to_words(rng.uniform(-1, 1, (count, 16)) * BOUNDS[word_bytes], word_bytes)
    masked, masks = layout.zeros(), layout.zeros()
    for row in views:
        mask = mask_of(rng.bytes(32), layout)
        masked += row + mask
        masks += mask
    assert (masked - masks).tolist() == [sum(column) for column in views.T.tolist()]


@pytest.mark.parametrize("word_bytes", [4, 8])
def test_the_largest_batch_of_the_largest_values_fits_a_word(word_bytes):
    (largest,) = to_words(np.array([[1e30]]), word_bytes)[0].tolist()
    assert largest == BOUNDS[word_bytes] * UNITS[word_bytes]
    assert largest * limits.GROUP_VIEWS < 0.8 * 2 ** (8 * word_bytes - 1)


def test_a_mask_is_the_key_stream_of_aes_256():
    """AES-256 of a block of zeros under a key of zeros is a published test vector."""
    mask = mask_of(bytes(32), Layout("space", None, 4, 4))
    assert mask.tobytes().hex() == "dc95c078a2408989ad48a21492842087"


def test_a_seal_opens_only_with_its_key_and_its_label():
    sealed = seal(b"label", CONTENT, KEY.public_key().public_bytes_raw())
    assert open_seal(sealed, KEY) == CONTENT
    assert open_seal(sealed, X25519PrivateKey.generate()) is None
    assert open_seal(Seal(b"other", sealed.box), KEY) is None


@given(st.binary(min_size=112, max_size=112))
def test_a_made_up_box_does_not_open(box):
    assert open_seal(Seal(b"label", box), KEY) is None


@pytest.mark.parametrize(
    "fields",
    [
        ["", ["space", None, 4, 4], 1, 1, bytes(8)],
        ["cat", ["space", None, 10**9, 4], 1, 1, bytes(8)],
        ["cat", ["space", None, 4, 2], 1, 1, bytes(8)],
        ["cat", ["space", None, 4, 8, 3.0], 1, 1, bytes(8)],
        ["cat", ["space", None, 4, 4, 0.0], 1, 1, bytes(8)],
        ["cat", ["space", None, 4, 4], 0, 1, bytes(8)],
    ],
)
def test_a_label_that_makes_no_sense_is_refused(fields):
    with pytest.raises(ProtocolError):
        read_label(msgspec.msgpack.encode(fields))


def test_a_code_in_the_wrong_place_is_named_as_such():
    device = DeviceCode(bytes(32), bytes(range(32)))
    assert DeviceCode.parse(f' "{device.text()}"\r\n') == device
    assert repr(device.secret) not in repr(device)
    for kind in JoinCode, PairingCode:
        with pytest.raises(InputError, match="another kind of code"):
            kind.parse(device.text())
    with pytest.raises(InputError, match="cut short"):
        DeviceCode.parse(device.text()[:-5])
