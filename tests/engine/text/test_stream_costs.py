"""A token costs the detokenizer the same however long the output is, and a request's choices share their setup."""

import json
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from chairlift import Delta
from chairlift.engine.text import stream_setup
from chairlift.engine.text.syntaxes import CALL_SYNTAXES
from chairlift.engine.text.tool_calls.interface import HistoryCall
from tests.support.chats import DIALECTS, tool
from tests.support.checkpoints import END

USER = [{"role": "user", "content": "Go"}]
TOOLS = [tool("f", {"text": {"type": "string"}, "any": {}})]
THINKING = {"chat_template_kwargs": {"opening": "<think>"}}
OPEN_CALL = '<tool_call>{"name": "f", "arguments": {"text": "'
WHOLE_CALL = OPEN_CALL + 'a"}}</tool_call>'
LONG_OUTPUTS = {  # The dialect, the options, the output's start, and what it then repeats.
    "white space": ("hermes", {}, "", " "),
    "white space after text": ("hermes", {}, "Hi", " "),
    "white space after a marker": ("hermes", {}, "<tool_call>", " "),
    "white space in thinking": ("hermes", THINKING, "Hm", "\n"),
    "a first key": ("hermes", {}, '<tool_call>{"', "a"),
    "arguments": ("hermes", {}, OPEN_CALL, "a"),
    "arguments in thinking": ("hermes", THINKING, OPEN_CALL, "a"),
    "a name": ("xml", {}, "<function=", "a"),
    "an XML key": ("xml", {}, "<function=f><parameter=", "a"),
    "an XML value": ("xml", {}, "<function=f><parameter=any>", "1"),
    "a bare word": ("gemma4", {}, "<|tool_call>call:f{any:", "1"),
}


@pytest.mark.parametrize(("dialect", "options", "start", "repeated"), LONG_OUTPUTS.values(), ids=LONG_OUTPUTS)
def test_a_token_never_copies_the_text_that_came_before_it(with_template, dialect, options, start, repeated):
    side = with_template(dialect)
    stream = side.open_stream(side.encode(USER, tools=TOOLS, **options))
    token = side.ids(repeated)
    stream.push(side.ids(start) + token * 30_000, None)
    stream.push(token, None)
    tracemalloc.start()
    try:
        stream.push(token, None)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10_000


def count_calls(work):
    """Of functions, in Python and in C."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def test_calls_in_thinking_are_parsed_once(with_template):
    side = with_template("hermes")
    request = side.encode(USER, tools=TOOLS, **THINKING)

    def cost(calls):
        return count_calls(lambda: side.parse(request, WHOLE_CALL * calls + "No.", piece=16))

    cost(1)
    assert cost(40) < 5 * cost(10)


def test_an_xml_value_costs_no_more_for_a_large_enum(with_template):
    side = with_template("xml")
    parameter = side.ids("<parameter=kind>\n7\n</parameter>\n")

    def cost(values):
        stream = side.open_stream(side.encode(USER, tools=[tool("f", {"kind": {"enum": values}})]))
        stream.push(side.ids("<function=f>\n") + parameter, None)
        return count_calls(lambda: stream.push(parameter, None))

    assert cost([str(number) for number in range(1000)]) <= cost(["7"])


def test_choices_share_their_stops_tools_and_validators_for_as_long_as_they_live(with_template, monkeypatch):
    built = []

    def counted(name, build):
        return lambda *arguments: built.append(name) or build(*arguments)

    names = ["StopStrings", "read_tools", "Validator"]
    for name in names:
        monkeypatch.setattr(stream_setup, name, counted(name, getattr(stream_setup, name)))
    side = with_template("hermes")
    request = side.encode(USER, tools=TOOLS, stop=["never"])
    streams = [
        side.open_stream(structs.replace(request, options=structs.replace(request.options, seed=seed)))
        for seed in range(4)
    ]
    for stream in streams:
        delta = stream.push([*side.ids(WHOLE_CALL), END], "stop")
        assert json.loads(delta.tool_calls[0].arguments) == {"text": "a"}
        stream.check(delta.finish_reason)
    assert sorted(built) == sorted(names)

    del streams, stream
    side.open_stream(request)
    assert built.count("StopStrings") == 2


@pytest.mark.parametrize("dialect", DIALECTS)
@settings(max_examples=25)
@given(data=st.data())
def test_what_a_stream_has_released_does_not_depend_on_how_its_tokens_were_sliced(with_template, dialect, data):
    side = with_template(dialect)
    syntax = CALL_SYNTAXES[dialect]
    call = syntax.write([HistoryCall("abcdefghi", "f", {"text": 'a"}', "any": [1]})])
    fragments = [call, call[: len(call) // 2], " ", "\n", "山", "<", "</think>", *syntax.markers]
    tokens = side.ids("".join(data.draw(st.lists(st.sampled_from(fragments), min_size=1, max_size=5))))
    options = data.draw(st.sampled_from([{}, THINKING, {"stop": ["山 x", "<x"]}]))
    request = side.encode(USER, tools=TOOLS, **options)
    replayed = data.draw(st.integers(0, len(tokens)))

    def deltas(slice_length):
        stream = side.open_stream(request)
        replay = Delta(0, "", [])
        for start in range(0, replayed, slice_length):
            replay.extend(stream.push(tokens[start : min(start + slice_length, replayed)], None))
        return replay, stream.push([*tokens[replayed:], END], "stop")

    assert deltas(data.draw(st.integers(2, 100))) == deltas(1)
