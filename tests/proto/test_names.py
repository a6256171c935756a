import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcil_proto.errors import InputError
from fcil_proto.joincode import JoinCode, host_and_port, to_url
from fcil_proto.names import clean_name, name_key

CODE = JoinCode("wss://example.test:8765", bytes(range(16)), bytes(32), "aggregator.fcil")


def test_case_spaces_and_unicode_form_make_no_new_class():
    assert name_key(" Cafe\u0301 ") == name_key("CAFÉ") != name_key("cafe")
    assert clean_name(" Cafe\u0301 ") == "Café"


@pytest.mark.parametrize("name", ["", "  ", "a\0b", "\udcff", "x" * 201, 7.5, float("nan"), None])
def test_unusable_names_are_refused(name):
    with pytest.raises(InputError):
        clean_name(name)


@given(st.text())
def test_cleaning_twice_changes_nothing(text):
    with contextlib.suppress(InputError):
        assert clean_name(clean_name(text)) == clean_name(text)


def test_a_code_survives_being_pasted():
    text = CODE.text()
    assert JoinCode.parse(f' "{text[:40]}\r\n{text[40:]}"\n') == CODE
    assert CODE.secret.hex() not in repr(CODE)


@pytest.mark.parametrize(
    "line",
    [
        "FCIL_JOIN={}",
        "export FCIL_JOIN='{}'",
        "`{}`",
        "--join {}",
        "```\n{}\n```",
        "Code: <{}>.",
        "\ufeff“{}”",
    ],
)
def test_a_code_is_found_in_what_was_pasted_with_it(line):
    assert JoinCode.parse(line.format(CODE.text())) == CODE


@given(st.integers(6, len(CODE.text()) - 2))
def test_a_mistyped_or_cut_code_is_refused(position):
    text = CODE.text()
    for damaged in (
        text[:position],
        text[:position] + "AB"[text[position] == "A"] + text[position + 1 :],
    ):
        with pytest.raises(InputError, match="cut short or mistyped"):
            JoinCode.parse(damaged)


def test_addresses():
    assert host_and_port("[::1]:9") == ("::1", 9)
    assert to_url("example.test") == "wss://example.test:8765"
    assert to_url("ws://127.0.0.1:1") == "ws://127.0.0.1:1"
    with pytest.raises(InputError, match="clear text"):
        to_url("ws://example.test:1")
    with pytest.raises(InputError, match="not an address"):
        host_and_port("host:port")
