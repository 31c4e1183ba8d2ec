"""What transformers renders for a message, our grammar allows and our parser reads back."""

import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from chairlift.engine.text.syntaxes import CALL_SYNTAXES
from tests.support.chats import DIALECTS, as_message, calls_of, tool

USER = [{"role": "user", "content": "Go"}]
POINT = {"type": "object", "properties": {"x": {"type": "number"}, "y": {"type": "string"}}, "required": ["x"]}
PROPERTIES = {
    "code": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "flag": {"type": "boolean"},
    "kind": {"enum": ["07030", "2.50", "true"]},
    "name": {"$ref": "#/$defs/name"},
    "points": {"type": "array", "items": POINT},
    "size": {"type": "integer"},
}
TOOLS = [tool("get", PROPERTIES, ["name"], **{"$defs": {"name": {"type": "string"}}}), tool("get_time")]

strings = st.sampled_from(["2.50", "07030", "true", "[1]", '"a"']) | st.text('ab 山"\\{}[]:,<>\n', max_size=8)
prose = st.text("ab <{山\n.", max_size=12).map(str.strip)
points = st.fixed_dictionaries({"x": st.sampled_from([0, -2.5, 7])}, optional={"y": strings}).map(
    lambda point: dict(sorted(point.items()))
)
arguments = st.fixed_dictionaries(
    {"name": strings},
    optional={
        "code": st.none() | strings,
        "flag": st.booleans(),
        "kind": st.sampled_from(PROPERTIES["kind"]["enum"]),
        "points": st.lists(points, max_size=2),
        "size": st.integers(-99, 99),
    },
).flatmap(lambda given: st.permutations(list(given.items())).map(dict))
calls = st.lists(st.tuples(st.just("get"), arguments) | st.just(("get_time", {})), max_size=3)


def written_by(template, reasoning, text, calls):
    """The assistant's own part of what transformers renders."""
    listed = [
        {"id": f"call{i:05}", "function": {"name": name, "arguments": each}} for i, (name, each) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text, "reasoning_content": reasoning, "tool_calls": listed}
    (rendered,), _ = render_jinja_template([[message]], chat_template=template)
    return rendered.removeprefix("assistant: ")


@pytest.mark.parametrize("name", DIALECTS)
@settings(max_examples=40, phases=[Phase.generate])
@given(reasoning=prose, text=prose, calls=calls)
def test_a_rendered_message_parses_back_and_is_accepted_as_history(with_template, allows, name, reasoning, text, calls):
    dialect = DIALECTS[name]
    side = with_template(name)
    reasoning = reasoning if dialect.thinking else ""
    if calls and not dialect.has_text_beside_calls:
        text = ""
        calls = calls[:1]
    request = side.encode(USER, tools=TOOLS)
    assert request.rules.tool_format == name
    assert allows(side, request, written_by(dialect.template, "", text, calls))

    output = written_by(dialect.template, reasoning, text, calls)
    for piece in (1, 10_000):
        whole = side.parse(request, output, piece)
        assert (whole.reasoning, whole.text, calls_of(whole)) == (reasoning, text, calls)
        assert whole.finish_reason == ("tool_calls" if calls else "stop")

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in whole.tool_calls or ()]
    history = side.render([*USER, as_message(whole), *results], tools=TOOLS)
    assert history.count("Sunny") == len(calls)
    assert all(history.count(call.id) >= 1 for call in whole.tool_calls or ())


@pytest.mark.parametrize("name", DIALECTS)
def test_a_call_that_is_cut_anywhere_is_never_whole_json_with_other_values(with_template, name):
    side = with_template(name)
    wanted = {"code": "rm -rf /tmp/a", "name": "one two", "size": 1234}
    request = side.encode(USER, tools=TOOLS)
    output = written_by(DIALECTS[name].template, "", "", [("get", wanted)])
    tokens = side.ids(output)
    open_calls = 0
    for count in range(1, len(tokens)):
        whole = side.parse(request, side.tokenizer.decode(tokens[:count], False), finish_reason="length")
        assert whole.finish_reason == "length"
        for call in whole.tool_calls or ():
            try:
                assert json.loads(call.arguments) == wanted
            except json.JSONDecodeError:
                open_calls += 1
            assert side.encode([*USER, as_message(whole), *USER], tools=TOOLS).prompt
    assert open_calls > 20


@pytest.mark.parametrize("name", DIALECTS)
def test_required_calls_that_are_cut_anywhere_leave_no_markup_in_the_text(with_template, allows, name):
    side = with_template(name)
    request = side.encode(USER, tools=TOOLS, tool_choice="required")
    output = written_by(DIALECTS[name].template, "", "", [("get_time", {})] * (1 if name == "llama" else 2))
    assert allows(side, request, output)
    assert {whole.text for whole in side.cut_everywhere(request, output)} == {""}


@pytest.mark.parametrize("name", DIALECTS)
def test_under_auto_a_call_that_is_cut_once_it_has_begun_leaves_only_the_text_before_it(with_template, name):
    side = with_template(name)
    text = "Wait." if DIALECTS[name].has_text_beside_calls else ""
    output = written_by(DIALECTS[name].template, "", text, [("get_time", {})])
    trigger = (*CALL_SYNTAXES[name].triggers, '"get_time"')[0]
    begun = len(side.ids(output[: output.index(trigger) + len(trigger)]))
    wholes = side.cut_everywhere(side.encode(USER, tools=TOOLS), output, shortest=begun)
    assert {whole.text.strip() for whole in wholes} == {text}


@pytest.mark.parametrize(("name", "text"), [("llama", '{"name": "Ada", "age'), ("functionary", "So a <")])
def test_an_answer_that_is_cut_where_a_call_might_have_begun_keeps_its_text(with_template, name, text):
    side = with_template(name)
    assert side.parse(side.encode(USER, tools=TOOLS), text, finish_reason="length").text == text


@pytest.mark.parametrize("name", DIALECTS)
@pytest.mark.parametrize(
    "wrong", [{}, {"name": "a", "size": 1.5}, {"name": "a", "other": 1}, {"kind": "x", "name": "a"}]
)
def test_under_auto_a_call_that_begins_is_held_to_its_schema(with_template, allows, name, wrong):
    side = with_template(name)
    output = written_by(DIALECTS[name].template, "", "", [("get", wrong)])
    assert not allows(side, side.encode(USER, tools=TOOLS), output)


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma4"])
def test_a_key_comes_only_once_and_a_tool_may_have_many(with_template, allows, name):
    side = with_template(name)
    keys = {f"k{number:02}": {"type": "integer"} for number in range(70)}
    request = side.encode(USER, tools=[tool("get", keys, ["k50"])])
    output = written_by(DIALECTS[name].template, "", "", [("get", {"k69": 1, "k50": 2, "k03": 3})])
    assert allows(side, request, output)
    assert not allows(side, request, output.replace("k03", "k50"))
