import json

import pytest

from chairlift import Delta, Options
from chairlift.engine.messages import Encoded, Rules, Thinking
from chairlift.engine.text.parsers import OutputParser

PARAMETERS = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
TRICKY = {"city": 'a "}" \\ 山', "days": 2}
CALL = json.dumps({"name": "weather", "arguments": TRICKY}, ensure_ascii=False)
XML = f"<function=weather>\n<parameter=city>\n{TRICKY['city']}\n</parameter>\n"
XML += "<parameter=days>\n2\n</parameter>\n</function>"


def parse(text, piece, tool_format, thinking, **options):
    rules = Rules(thinking=thinking and Thinking(0, 1, thinking), tool_format=tool_format)
    parser, whole = OutputParser(Encoded(1, 0, [1], Options(tools=TOOLS, **options), rules), 0), Delta(0, "", [])
    for start in range(0, len(text), piece):
        delta = Delta(0, text[start : start + piece], [], finish_reason="stop" if start + piece >= len(text) else None)
        parser.split(delta)
        whole.extend(delta)
    calls = whole.tool_calls or []
    assert len({call.id for call in calls if call.name == "weather"}) == len(calls)
    assert whole.finish_reason == ("tool_calls" if calls else "stop")
    return whole.reasoning, whole.text, [json.loads(call.arguments) for call in calls]


@pytest.mark.parametrize("piece", [1, 3, 1000])
@pytest.mark.parametrize(("tool_format", "thinking", "text", "expected"), [
    (None, "possible", "\n<think>\nHm <b>.</think>\n\nYes </think>", ("Hm <b>.", "Yes </think>", [])),
    (None, "possible", " <thin ice", ("", " <thin ice", [])),
    (None, "open", "Cut off </thi", ("Cut off </thi", "", [])),
    ("hermes", "open", f"Ask.</think>Wait.<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
     ("Ask.", "Wait.", [TRICKY] * 2)),
    ("hermes", None, '<tool_call>\n{"arguments": {"days": 1}, "name": "weather"}\n</tool_call>',
     ("", "", [{"days": 1}])),
    ("hermes", None, "Write <tool_call> to call.", ("", "Write <tool_call> to call.", [])),
    ("hermes", None, "<tool_call>\n{oops}\n</tool_call>", ("", "<tool_call>\n{oops}\n</tool_call>", [])),
    ("llama", None, CALL.replace("arguments", "parameters"), ("", "", [TRICKY])),
    ("llama", None, '{"name": "Ada", "age": {"years": 36}} is JSON',
     ("", '{"name": "Ada", "age": {"years": 36}} is JSON', [])),
    ("llama", None, f"Use {CALL}", ("", f"Use {CALL}", [])),
    ("xml", None, f"Sure.<tool_call>\n{XML}\n</tool_call>", ("", "Sure.", [TRICKY])),
    ("xml", None, "<tool_call><function=weather><parameter=city>\n42\n</parameter></function>",
     ("", "", [{"city": "42"}])),
])  # fmt: skip
def test_output_is_split_the_same_however_it_arrives(piece, tool_format, thinking, text, expected):
    assert parse(text, piece, tool_format, thinking) == expected


def test_only_the_first_call_is_kept_if_parallel_calls_are_off():
    assert parse(f"<tool_call>{CALL}</tool_call>" * 2, 5, "hermes", None, parallel_tool_calls=False)[2] == [TRICKY]
