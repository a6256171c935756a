import hashlib
import secrets
from contextlib import closing

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from fcil_aggregator.helper.store import HelperStore
from fcil_aggregator.helper.unmasking import BatchRules, Unmasker
from fcil_proto import limits
from fcil_proto.errors import InputError, StateError
from fcil_proto.masking.codes import DeviceCode, owner_of
from fcil_proto.masking.pieces import Label, Layout
from fcil_proto.masking.requests import Declined, Masks, Unmask
from fcil_proto.masking.seals import Opened, mask_of, seal
from fcil_proto.messages import Seal

LAYOUT = Layout("space", None, 6, 4)
NOISY = replace(LAYOUT, epsilon=3.0, whitening=b"w")


@pytest.fixture
def store(tmp_path):
    with closing(HelperStore(tmp_path, create=True)) as made:
        yield made


@pytest.fixture
def codes(store):
    return list(map(DeviceCode.parse, store.invite(count=4)))


def sealed(code, seed=None, **changes):
    label = replace(Label("cat", LAYOUT, 4, 5, owner_of(code.secret)), **changes)
    content = Opened(seed or secrets.token_bytes(32), code.secret)
    return seal(msgspec.msgpack.encode(label), content, code.key)


def ask(store, *seals):
    return Unmasker(store, BatchRules()).answer(Unmask((seals,))).batches[0]


def test_a_good_batch_gets_the_sum_of_its_masks(store, codes):
    seeds = [bytes([n]) * 32 for n in range(3)]
    names = "cat", "Cat ", "CAT"
    answer = ask(store, *(sealed(codes[n], seeds[n], name=names[n]) for n in range(3)))
    assert (LAYOUT.read(answer.words) == sum(mask_of(seed, LAYOUT) for seed in seeds)).all()


@pytest.mark.parametrize(
    ("third", "reason"),
    [
        ({"views": 1}, "9 views, and needs 10"),
        ({"floor": 13}, "12 views, and needs 13"),
        ({"views": limits.GROUP_VIEWS}, "overflow"),
        ({"name": "dog"}, "one class"),
        ({"layout": replace(LAYOUT, space="other")}, "one space"),
        ({"layout": NOISY}, "one ε"),
    ],
)
def test_a_batch_that_breaks_a_rule_is_declined_and_uses_nothing_up(store, codes, third, reason):
    good = sealed(codes[0]), sealed(codes[1])
    assert reason in ask(store, *good, sealed(codes[2], **third)).reason
    assert isinstance(ask(store, *good, sealed(codes[2])), Masks)


def test_an_empty_batch_is_declined(store):
    assert isinstance(ask(store), Declined)


def test_devices_are_counted_by_their_codes(store, codes):
    assert "from 2 devices" in ask(store, *map(sealed, [codes[0], codes[1], codes[1]])).reason
    assert ask(store, *map(sealed, codes[:2]), sealed(codes[1], owner=bytes(8))).invalid == (2,)


def test_an_aggregator_cannot_fill_a_batch_with_devices_of_its_own(store, codes):
    own = [DeviceCode(codes[0].key, secrets.token_bytes(32)) for _ in range(2)]
    assert ask(store, sealed(codes[0]), *map(sealed, own)).invalid == (1, 2)


def test_a_label_cannot_be_changed_on_the_way(store, codes):
    forged = Seal(sealed(codes[2]).label, sealed(codes[2], floor=50, layout=NOISY).box)
    assert ask(store, *map(sealed, codes[:2]), forged).invalid == (2,)


def test_a_piece_counts_once_in_a_batch(store, codes):
    seals = [sealed(code, views=3) for code in codes[:3]]
    assert ask(store, *seals, seals[0]).invalid == (3,)


def test_a_piece_enters_one_batch_under_any_label_and_after_a_restart(store, codes, tmp_path):
    first = ask(store, sealed(codes[0], b"1" * 32), *map(sealed, codes[1:3]))
    with closing(HelperStore(tmp_path)) as again:
        others = (sealed(code, name="dog") for code in codes[1:3])
        answer = ask(again, *others, sealed(codes[3], b"1" * 32, name="dog"))
    assert [(t.position, t.batch, t.pieces) for t in answer.taken] == [(2, first.batch, 3)]


def test_neither_part_of_a_batch_nor_more_than_it_is_answered(store, codes):
    seals = [sealed(code) for code in codes]
    assert isinstance(ask(store, *seals), Masks)
    assert len(ask(store, *seals[:3]).taken) == 3
    assert len(ask(store, *seals, sealed(codes[0])).taken) == 4


def test_two_batches_of_one_request_cannot_share_a_piece(store, codes):
    seals = tuple(sealed(code) for code in codes)
    first, second = Unmasker(store, BatchRules()).answer(Unmask((seals[:3], seals[1:]))).batches
    assert (type(first), type(second)) == (Masks, Declined)


def test_asking_again_gives_the_same_noise(store, codes, tmp_path):
    pytest.importorskip("opendp")
    seeds = [bytes([n]) * 32 for n in range(3)]
    seals = [sealed(codes[n], seeds[n], layout=NOISY) for n in range(3)]
    first = ask(store, *seals)
    assert np.any(NOISY.read(first.words) != sum(mask_of(seed, NOISY) for seed in seeds))
    store.revoke(owner_of(codes[0].secret).hex())
    with closing(HelperStore(tmp_path)) as again:
        assert ask(again, *reversed(seals)) == first


def test_a_revoked_code_enters_no_batch(store, codes):
    code = DeviceCode.parse(*store.invite("gate"))
    assert store.revoke("gate").id == owner_of(code.secret).hex()
    assert ask(store, *map(sealed, [code, *codes])).invalid == (0,)
    with pytest.raises(InputError, match="No device matches"):
        store.revoke("")


def test_a_helper_that_has_lost_its_key_does_not_make_another(tmp_path):
    with pytest.raises(StateError, match="holds no helper"):
        HelperStore(tmp_path)
    (tmp_path / "server.pem").touch()
    with pytest.raises(StateError, match="lost the helper's key"):
        HelperStore(tmp_path, create=True)


def test_the_folder_does_not_hold_the_noise(store, codes, tmp_path):
    pytest.importorskip("opendp")
    seeds = [bytes([n]) * 32 for n in range(3)]
    answer = ask(store, *(sealed(codes[n], seeds[n], layout=NOISY) for n in range(3)))
    noise = sum(mask_of(seed, NOISY) for seed in seeds) - NOISY.read(answer.words)
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert noise.tobytes() not in stored
    assert not any(hashlib.sha256(seed).digest() in stored for seed in seeds)


@pytest.mark.parametrize(
    "other", [NOISY, replace(LAYOUT, space="other"), replace(LAYOUT, paired_space="other")]
)
def test_pieces_of_other_terms_wait_for_the_operator(store, codes, other):
    assert isinstance(ask(store, *map(sealed, codes[:3])), Masks)
    seals = [sealed(code, layout=other) for code in codes[:3]]
    assert "not approved" in ask(store, *seals).reason
    with pytest.raises(InputError, match="No terms"):
        store.approve(store.terms()[0].id)
    store.approve(store.terms()[1].id)
    assert isinstance(ask(store, *seals), Masks)
