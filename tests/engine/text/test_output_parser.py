"""Output that no template would write, but models do."""

import json

import pytest

from chairlift import RequestError
from tests.support.chats import calls_of, tool

USER = [{"role": "user", "content": "Go"}]
TOOLS = [tool("weather", {"city": {"type": "string"}, "days": {"type": "integer"}})]
TRICKY = {"city": 'a "}" \\ 山', "days": 2}
CALL = json.dumps({"name": "weather", "arguments": TRICKY}, ensure_ascii=False)
LLAMA_CALL = CALL.replace("arguments", "parameters")
XML = f"<function=weather>\n<parameter=city>\n{TRICKY['city']}\n</parameter>\n"
XML += "<parameter=days>\n2\n</parameter>\n</function>"
OPEN = {"chat_template_kwargs": {"opening": "<think>\n"}}


@pytest.mark.parametrize("piece", [1, 3, 1000])
@pytest.mark.parametrize(("dialect", "options", "text", "expected"), [
    ("hermes", {"tools": []}, "\n<think>\nHm <b>.</think>\n\nYes </think>", ("Hm <b>.", "Yes </think>", [])),
    ("hermes", {"tools": []}, " <thin ice", ("", " <thin ice", [])),
    ("hermes", OPEN, "Cut off </thi", ("Cut off </thi", "", [])),
    ("hermes", OPEN, f"Ask.</think>Wait.<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
     ("Ask.", "Wait.", [TRICKY] * 2)),
    ("hermes", {}, '<tool_call>\n{"arguments": {"days": 1}, "name": "weather"}\n</tool_call>', ("", "", [{"days": 1}])),
    ("hermes", {}, f"<tool_call>[{CALL}, {CALL}]</tool_call>", ("", "", [TRICKY] * 2)),
    ("hermes", {}, "Write <tool_call> to call. ", ("", "Write <tool_call> to call. ", [])),
    ("hermes", {}, "<tool_call>\n{oops}\n</tool_call>", ("", "<tool_call>\n{oops}\n</tool_call>", [])),
    ("hermes", OPEN, f"I will ask.\n<tool_call>\n{CALL}\n</tool_call>", ("I will ask.", "", [TRICKY])),
    ("hermes", OPEN, f"<tool_call>{CALL}</tool_call> No.</think>Hi", (f"<tool_call>{CALL}</tool_call> No.", "Hi", [])),
    ("hermes", OPEN, f"<tool_call>{CALL}</tool_call></think>Hi", (f"<tool_call>{CALL}</tool_call>", "Hi", [])),
    ("hermes", {"parallel_tool_calls": False}, f"<tool_call>{CALL}</tool_call>" * 2, ("", "", [TRICKY])),
    ("llama", {}, f"<|python_tag|>{LLAMA_CALL}; {LLAMA_CALL}", ("", "", [TRICKY] * 2)),
    ("llama", {}, '{"name": "Ada", "age": {"years": 36}} is JSON',
     ("", '{"name": "Ada", "age": {"years": 36}} is JSON', [])),
    ("llama", {}, f"Use {CALL}", ("", f"Use {CALL}", [])),
    ("xml", {}, "<tool_call><function=weather><parameter=city>\n42\n</parameter></function>",
     ("", "", [{"city": "42"}])),
    ("xml", {}, f"Sure.\n{XML}\n</tool_call>", ("", "Sure.", [TRICKY])),
    ("xml", {}, f"<tool_call>\n{XML.replace(chr(10) + '</parameter>', '')}\n</tool_call>", ("", "", [TRICKY])),
    ("xml", OPEN, f"Hm.\n\n<tool_call>\n{XML}\n</tool_call>", ("Hm.", "", [TRICKY])),
    ("mistral_list", {}, f"[TOOL_CALLS] [{CALL}]", ("", "", [TRICKY])),
    ("gemma4", {}, "<|channel>thought\n<channel|>Hi", ("", "Hi", [])),
])  # fmt: skip
def test_output_is_split_the_same_however_it_arrives(with_template, piece, dialect, options, text, expected):
    side = with_template(dialect)
    whole = side.parse(side.encode(USER, **{"tools": TOOLS} | options), text, piece)
    assert (whole.reasoning, whole.text, [arguments for _, arguments in calls_of(whole)]) == expected
    assert whole.finish_reason == ("tool_calls" if expected[2] else "stop")
    assert len({call.id for call in whole.tool_calls or ()}) == len(expected[2])


@pytest.mark.parametrize("text", [XML, f"Sure.\n{XML}\n</tool_call>", XML.replace("\n</parameter>", "")])
def test_the_grammar_lets_an_xml_call_through_that_lacks_a_tag(with_template, allows, text):
    side = with_template("xml")
    assert allows(side, side.encode(USER, tools=TOOLS), text)


@pytest.mark.parametrize(("schema", "text", "value"), [
    ({"type": ["string", "null"]}, "2.50", "2.50"), ({"type": ["string", "null"]}, "None", None),
    ({"allOf": [{"$ref": "#/$defs/zip"}]}, "07030", "07030"), ({"const": "12"}, "12", "12"),
    ({"type": "string", "minLength": 2}, '"quoted"', '"quoted"'), ({"type": "string"}, " a\n", " a\n"),
    ({"type": ["string", "integer"]}, "7", 7), ({"type": ["string", "integer"]}, "7.5", "7.5"),
    ({"enum": [1, "2"]}, "1", 1), ({"enum": [1, "2"]}, "2", "2"), (True, "[1]", [1]), (True, "NaN", "NaN"),
    ({"type": "boolean"}, "True", True), ({"type": "object"}, '{"a": 1}', {"a": 1}),
], ids=str)  # fmt: skip
def test_an_xml_value_gets_its_type_from_the_schema(with_template, allows, schema, text, value):
    side = with_template("xml")
    tools = [tool("f", {"v": schema}, **{"$defs": {"zip": {"type": "string"}}})]
    request = side.encode(USER, tools=tools)
    output = f"<tool_call>\n<function=f>\n<parameter=v>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert allows(side, request, output)
    assert calls_of(side.parse(request, output)) == [("f", {"v": value})]


def test_a_call_inside_thinking_is_checked_although_no_grammar_held_it(with_template):
    side = with_template("hermes")
    with pytest.raises(RequestError, match=r"^tools: .*weather does not fit its schema at days"):
        side.parse(side.encode(USER, tools=TOOLS, **OPEN), f"<tool_call>{CALL.replace('2', '2.5')}</tool_call>")


def test_stop_strings_apply_to_the_answer_alone(with_template):
    side = with_template("hermes")
    request = side.encode(USER, tools=TOOLS, stop=["days"], **OPEN)
    whole = side.parse(request, "Two days.</think>Three days.")
    assert (whole.reasoning, whole.text, whole.finish_reason) == ("Two days.", "Three ", "stop")
    assert calls_of(side.parse(request, f"</think><tool_call>{CALL}</tool_call>")) == [("weather", TRICKY)]


def test_a_stop_that_is_the_end_of_thinking_gives_only_the_thinking(with_template):
    side = with_template("hermes")
    whole = side.parse(side.encode(USER, stop="</think>", **OPEN), "Hm.</think>Yes")
    assert (whole.reasoning, whole.text, whole.token_ids) == ("Hm.", "", side.ids("Hm.</think>"))
