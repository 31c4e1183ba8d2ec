"""Requests that are small enough to be sent, but would cost the tokenizer far more than any real one."""

import msgspec
import pytest
from msgspec import Raw
from msgspec.msgpack import Ext

from chairlift import RequestError
from chairlift.engine.messages import TokenizeTask
from chairlift.engine.text import limits, prompts
from chairlift.engine.text.limits import MAX_ARGUMENT_VALUES, MAX_MESSAGES, MAX_VALUES, count_values
from tests.support.chats import DIALECTS, TextSide, tool
from tests.support.checkpoints import TEMPLATE

HI = {"role": "user", "content": "Hi"}


def called(arguments, name="f"):
    return {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}]}


def assert_too_large(side, field, problem, prompt, **options):
    with pytest.raises(RequestError, match=f"^{field}: .*{problem}") as caught:
        side.encode(prompt, **options)
    assert (caught.value.code, caught.value.field) == ("too_large", field)


def test_the_values_in_msgpack_are_counted_without_decoding_it():
    lengths = [0, 1, 2, 3, 4, 8, 15, 16, 31, 32, 255, 256, 65_536]
    scalars = [None, True, 0.5, *(sign * 2**bits for sign in (1, -1) for bits in (0, 7, 8, 16, 32))]
    for length in lengths:
        scalars += ["é" * length, b"\x90" * length, Ext(1, b"\x90" * length)]
    cases = [(scalar, 1) for scalar in scalars]
    cases += [([0] * length, 1 + length) for length in lengths]
    cases += [(dict.fromkeys(range(length)), 1 + 2 * length) for length in lengths]
    for value, count in cases:
        assert count_values("prompt", Raw(msgspec.msgpack.encode([value, "last"]))) == count + 2


TOO_LARGE = {
    "tools": lambda: ("tools", "2 MiB", [HI], {"tools": [tool("f", description="a" * (2 << 20))]}),
    "a schema as text": lambda: (
        "structured_outputs",
        "2 MiB",
        "Hi",
        {"structured_outputs": {"json": " " * (3 << 20)}},
    ),
    "a regex": lambda: ("structured_outputs", "characters", "Hi", {"structured_outputs": {"regex": "a" * 40_000}}),
    "tiny items": lambda: ("chat_template_kwargs", "values", [HI], {"chat_template_kwargs": {"a": [[]] * MAX_VALUES}}),
    "tiny parts": lambda: ("prompt", "values", [{"role": "user", "content": [""] * MAX_VALUES}], {}),
    "tiny messages": lambda: ("prompt", "messages", [HI] * (MAX_MESSAGES + 1), {}),
    "tiny arguments": lambda: ("prompt", "arguments", [called('{"a": [' + "0," * MAX_ARGUMENT_VALUES + "0]}")], {}),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_request_past_a_limit_is_refused_as_too_large(with_template, name):
    field, problem, prompt, options = TOO_LARGE[name]()
    assert_too_large(with_template("hermes"), field, problem, prompt, **options)


@pytest.mark.parametrize("tools", [[], [tool("f")]], ids=["plain", "with tools"])
def test_a_template_that_runs_too_long_is_stopped(with_template, monkeypatch, tools):
    endless = "{% macro spin(n) %}{% for i in range(n) %}{% for j in range(n) %}{% endfor %}{% endfor %}{% endmacro %}"
    side = with_template(endless + "{{ spin(turns or 0) }}" + DIALECTS["hermes"].template)
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 0.02)
    assert_too_large(side, "prompt", "seconds", [HI], tools=tools, chat_template_kwargs={"turns": 100_000})


def test_a_template_that_repeats_the_messages_for_each_message_is_stopped(with_template):
    side = with_template("{% for a in messages %}{% for b in messages %}{{ b.content }}{% endfor %}{% endfor %}")
    assert_too_large(side, "prompt", "characters", [{"role": "user", "content": "a" * 1000}] * 1000)


def test_a_long_name_is_not_repeated_in_full_for_each_result(with_template):
    results = [{"role": "tool", "tool_call_id": "1", "content": "Sun"}] * 100
    assert with_template(TEMPLATE).render([HI, called("{}", name="f" * 1000), *results]).count("Sun") == 100


def test_a_large_definition_that_is_copied_many_times_is_refused_before_it_is_written_out(with_template):
    definitions = {"big": {"enum": [f"value {number}" for number in range(10_000)]}}
    reference = {"$ref": "#/$defs/big"}
    side = with_template("hermes")
    schema = {"allOf": [reference] * 20_000, "$defs": definitions}
    assert_too_large(side, "structured_outputs", "256 KiB", "Hi", structured_outputs={"json": schema})
    tools = [tool("f", {f"key{number}": reference for number in range(500)}, **{"$defs": definitions})]
    assert_too_large(side, "tools", "256 KiB", [HI], tools=tools, tool_choice="required", truncate_prompt_tokens=9)
    offered = side.encode([HI], tools=tools, truncate_prompt_tokens=9).rules
    assert (offered.grammar, offered.checked_tools) == (None, ["f"])


def test_schemas_that_take_too_long_together_are_refused(with_template, monkeypatch):
    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(30)} | {"30": {}}
    tools = [tool(f"f{n}", {f"key{n}": {"$ref": "#/$defs/0"}}, **{"$defs": doubling}) for n in range(256)]
    monkeypatch.setattr(limits, "MAX_SCHEMA_SECONDS", 0.02)
    assert_too_large(with_template("hermes"), "tools", "seconds", [HI], tools=tools, truncate_prompt_tokens=9)


@pytest.mark.parametrize("side_kept", ["left", "right"])
def test_no_more_of_a_long_text_is_encoded_than_could_fit(tiny, monkeypatch, side_kept):
    side = TextSide(tiny)
    encoded = []
    original = prompts.PromptEncoder._encode_text

    def counted(encoder, text, add_special_tokens):
        encoded.append(len(text))
        return original(encoder, text, add_special_tokens)

    monkeypatch.setattr(prompts.PromptEncoder, "_encode_text", counted)
    text = "first" + "a" * 2_000_000 + "final"
    with pytest.raises(RequestError, match="maximum context length"):
        side.encode(text)
    kept = side.render(text, truncate_prompt_tokens=5, truncation_side=side_kept, add_special_tokens=False)
    assert kept == {"left": "final", "right": "first"}[side_kept]
    assert sum(encoded) < 250_000


def test_a_tokenize_command_is_limited_in_tokens_too(tiny, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_TOKENIZE_TOKENS", 1000)
    task = TokenizeTask(1, Raw(msgspec.msgpack.encode("a" * 100_000)), Raw(msgspec.msgpack.encode({})))
    with pytest.raises(RequestError, match="far too long"):
        TextSide(tiny).encoder.tokenize(task)


def test_a_resume_of_more_entries_than_could_be_used_is_refused_unread(with_template):
    with pytest.raises(RequestError, match=r"^resume: .*length <= 32768"):
        with_template("hermes").encode("Hi", resume=[[]] * 40_000)


def string_properties(patterns):
    return {"properties": {f"key{n}": {"type": "string", "pattern": pattern} for n, pattern in enumerate(patterns)}}


COSTLY_SCHEMAS = {
    "patterns have more than": string_properties([r"\W" * 20_000]),
    "repeat too much": string_properties(rf"^(?=a)(\p{{L}}{{10}}){{{count}}}" for count in range(10, 20)),
    "5,000 properties": {"properties": dict.fromkeys(map(str, range(5001)), True)},
    "256 keywords": dict.fromkeys(map(str, range(257)), True),
}


@pytest.mark.parametrize("problem", COSTLY_SCHEMAS)
def test_a_schema_that_would_take_seconds_to_compile_is_refused(with_template, problem):
    with pytest.raises(RequestError, match=f"^structured_outputs: .*{problem}"):
        with_template("hermes").encode("Hi", structured_outputs={"json": COSTLY_SCHEMAS[problem]})


def test_the_patterns_that_real_schemas_have_are_within_the_limits(with_template):
    password = r"^(?=.*\d)(?=.*[A-Z]).{8,128}$"
    host = r"^(?=.{1,253}$)[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?(?:\.[a-z0-9](?:[-0-9a-z]{0,61}[0-9a-z])?)*$"
    schema = string_properties([password, host, r"^\p{L}{1,255}$", r"^[\p{L}\p{N} ]+$"])
    side = with_template("hermes")
    answer = '{"key0": "Passw0rd", "key1": "a.example", "key2": "山", "key3": "山 1"}'
    assert side.parse(side.encode("Hi", structured_outputs={"json": schema}), answer).text == answer


def test_a_text_that_fits_the_context_is_still_limited_in_characters(with_template, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_ENCODED_CHARACTERS", 100)
    assert_too_large(with_template("hermes"), "prompt", "100 characters", "a" * 101)
