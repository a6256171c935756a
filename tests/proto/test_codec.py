import contextlib

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fcil_learning.heads.synthetic import made_up_head
from fcil_proto import messages as m
from fcil_proto.arrays import Array
from fcil_proto.codec import decode, encode
from fcil_proto.errors import ProtocolError
from fcil_proto.head import Head

HEAD = made_up_head(np.random.default_rng(0), 3, 8)
PLAN = m.Plan("fclpf", "none", 1, 32, True, 30, m.ExtractorFile("0" * 64, 9, "ab", 8))
MEANS = Array.of(np.ones((2, 8)), 8)
EXAMPLES = [
    m.Hello(m.Credential(bytes(32)), bytes(16), bytes(16), bytes(16), name="é"),
    m.Welcome(bytes(32), PLAN, m.Notice(1, 2), ("train-network",), True),
    m.Contribute(
        bytes(16),
        "ab",
        (m.Groups("猫", (bytes(8),) * 2, (5, 6), MEANS, guesses=((0, 5), ())),),
        guessed=("a",),
    ),
    m.Amend(bytes(16), (m.Change(bytes(8), 1, None), m.Change(bytes(8), 2, "猫"))),
    m.Standing(1, {"a": "b"}, (m.LeftOutGroups("disputed", (bytes(8),), "b"),)),
    m.Train(1, HEAD.model, {"epochs": 1}),
    m.Update(1, {"weights": Array.of(np.eye(3), 4)}),
    m.Ready(3, True),
    m.Pull(),
]
plain = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text()
    | st.binary(),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=8), inner, max_size=4)
    ),
    max_leaves=8,
)


@pytest.mark.parametrize("message", EXAMPLES)
def test_a_message_comes_back_and_is_plain_msgpack(message):
    assert decode(encode(message)) == message
    assert decode(msgpack.packb(msgpack.unpackb(encode(message)))) == message


@pytest.mark.parametrize(
    "content",
    [
        {"type": "launch"},
        {"type": "notice", "tag": 2**53},
        {"type": "ready", "task": -1},
        {"type": "ready", "task": "1"},
        {
            "type": "update",
            "token": 1,
            "arrays": {"a": [[1], 32, np.float32("nan").tobytes(), b""]},
        },
        {"type": "update", "token": 1, "arrays": {"a": [[2], 32, bytes(4), b""]}},
        {"type": "update", "token": 1, "arrays": {"a": [[], 8, b"x", bytes(8)]}},
        *(
            {"type": "contribute", "id": bytes(16), "space": "a", "classes": [item]}
            for means in [[[1, 1], 32, bytes(4), b""]]
            for item in (
                {"name": "x" * 201, "ids": [bytes(8)], "views": [5], "means": means},
                {"name": "a\nb", "ids": [bytes(8)], "views": [5], "means": means},
                {"name": "a", "ids": [bytes(8)], "views": [10**9], "means": means},
                {"name": "a", "ids": [bytes(8)], "views": [0], "means": means},
                {"name": "a", "ids": [], "views": [5], "means": means},
                {"name": "a", "ids": [bytes(8)], "views": [5], "means": means, "guesses": [[0, 5]]},
            )
        ),
    ],
)
def test_what_the_protocol_does_not_allow_is_refused(content):
    with pytest.raises(ProtocolError, match="malformed"):
        decode(msgpack.packb(content))


def test_deep_nesting_and_huge_claimed_lengths_are_refused():
    for data in b"\x81\xa1a" + b"\x91" * 200_000, b"\x82\xa1a\xdd\xff\xff\xff\xff", b"":
        with pytest.raises(ProtocolError):
            decode(data)


def survives(data):
    """Whatever decodes can be used, or is refused in turn."""
    with contextlib.suppress(ProtocolError):
        message = decode(data)
        assert decode(encode(message)) == message
        if isinstance(message, m.Update):
            assert all(np.isfinite(array.values()).all() for array in message.arrays.values())
        if isinstance(message, m.Train):
            assert Head(message.model).prototypes.ndim == 2


@settings(max_examples=600)
@given(
    st.sampled_from(EXAMPLES),
    st.lists(st.tuples(st.integers(0), st.binary(max_size=3)), max_size=4),
)
def test_fuzzed_bytes(message, edits):
    data = bytearray(encode(message))
    for position, replacement in edits:
        data[position % len(data) : position % len(data) + 1] = replacement
    survives(bytes(data))


@settings(max_examples=400)
@given(st.sampled_from(EXAMPLES), st.data(), plain)
def test_fuzzed_structure(message, data, value):
    root = node = msgpack.unpackb(encode(message))
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.booleans())):
            break
        node = node[key]
    node[key] = value
    survives(msgpack.packb(root))
