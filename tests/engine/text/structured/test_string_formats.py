"""The string formats that pydantic and zod write are held by the grammar, or checked at the end."""

import datetime
import fractions
import ipaddress
import json
import zoneinfo

import pydantic
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from chairlift import RequestError
from chairlift.engine.text.structured.formats import PATTERNS
from chairlift.engine.text.syntaxes import CALL_SYNTAXES
from chairlift.engine.text.tool_calls.interface import HistoryCall
from tests.support.chats import calls_of, tool

USER = [{"role": "user", "content": "Go"}]
UUID = "0b9d7c3e-5f1a-{}c2d-8e4f-a1b2c3d4e5f6"
HELD = [
    *[(getattr(pydantic, f"UUID{version}"), UUID.format(version), UUID.format(2)) for version in (1, 3, 4, 5, 6, 7, 8)],
    (datetime.date, "2024-02-29", "2023-02-29"),
    (datetime.datetime, "2025-04-30T08:00:00Z", "2025-04-31T08:00:00Z"),
    (pydantic.Base64Bytes, "aGk=", "aGk"),
    (pydantic.Base64UrlBytes, "-_8=", "a"),
    (ipaddress.IPv4Address, "10.0.0.1", "10.0.0.256"),
    (ipaddress.IPv6Address, "2001:db8::1", "1::2::3"),
    (ipaddress.IPv4Interface, "10.0.0.1/8", "10.0.0.1/33"),
    (ipaddress.IPv6Interface, "::1/64", "::1/129"),
    (pydantic.IPvAnyAddress, "::", "localhost"),
    (pydantic.IPvAnyInterface, "10.0.0.1/8", "a/8"),
    (fractions.Fraction, "-1/3", "1/0"),
]
CHECKED = [
    (ipaddress.IPv4Network, "10.0.0.0/8", "10.0.0.1/8"),
    (ipaddress.IPv6Network, "2001:db8::/32", "2001:db8::1/32"),
    (pydantic.IPvAnyNetwork, "10.0.0.0/8", "10.0.0.1/8"),
    (zoneinfo.ZoneInfo, "Europe/Oslo", "Europe/Bergen"),
]
# zod gives these no pattern, or one that leaves out their checksum.
ZOD = [
    ("jwt", "eyJhbGciOiJIUzI1NiJ9.e30.c2ln", "a.b.c"),
    ("credit_card", "4111 1111 1111 1111", "4111 1111 1111 1112"),
    ("iban", "GB82WEST12345698765432", "GB83WEST12345698765432"),
    ("json_string", "[1]", "[1"),
]


def is_valid(kind, text):
    try:
        pydantic.TypeAdapter(kind).validate_json(json.dumps(text))
    except pydantic.ValidationError:
        return False
    return True


def schema_of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def check_at_the_end(side, schema, right, wrong):
    request = side.encode("Go", structured_outputs={"json": schema})
    assert side.parse(request, json.dumps(right)).text == json.dumps(right)
    with pytest.raises(RequestError, match="does not fit its schema"):
        side.parse(request, json.dumps(wrong))


@pytest.mark.parametrize(("kind", "right", "wrong"), HELD, ids=[right for _, right, _ in HELD])
def test_the_grammar_holds_a_format_in_an_answer_and_in_each_notation_of_arguments(
    with_template, allows, kind, right, wrong
):
    assert (is_valid(kind, right), is_valid(kind, wrong)) == (True, False)
    side = with_template("hermes")
    request = side.encode("Go", structured_outputs={"json": schema_of(kind)})
    assert [allows(side, request, json.dumps(text)) for text in (right, wrong)] == [True, False]
    for name in ("hermes", "xml", "gemma4"):
        side = with_template(name)
        request = side.encode(USER, tools=[tool("f", {"a": schema_of(kind)})])
        calls = [CALL_SYNTAXES[name].write([HistoryCall("", "f", {"a": text})]) for text in (right, wrong)]
        assert [allows(side, request, call) for call in calls] == [True, False]
        assert calls_of(side.parse(request, calls[0])) == [("f", {"a": right})]


@pytest.mark.parametrize(("kind", "right", "wrong"), CHECKED, ids=[right for _, right, _ in CHECKED])
def test_a_pydantic_format_that_no_pattern_can_hold_is_checked_at_the_end(with_template, kind, right, wrong):
    assert (is_valid(kind, right), is_valid(kind, wrong)) == (True, False)
    check_at_the_end(with_template("hermes"), schema_of(kind), right, wrong)


@pytest.mark.parametrize(("name", "right", "wrong"), ZOD, ids=[name for name, _, _ in ZOD])
def test_a_zod_format_that_no_pattern_can_hold_is_checked_at_the_end(with_template, name, right, wrong):
    check_at_the_end(with_template("hermes"), {"type": "string", "format": name}, right, wrong)


@pytest.mark.parametrize(("name", "kind"), [
    ("date", datetime.date), ("uuid4", pydantic.UUID4), ("base64url", pydantic.Base64UrlBytes),
    ("ipvanyinterface", pydantic.IPvAnyInterface), ("fraction", fractions.Fraction),
])  # fmt: skip
@settings(max_examples=25, phases=[Phase.generate])
@given(data=st.data())
def test_pydantic_accepts_whatever_a_pattern_allows(name, kind, data):
    assert is_valid(kind, data.draw(st.from_regex(PATTERNS[name], fullmatch=True)))
