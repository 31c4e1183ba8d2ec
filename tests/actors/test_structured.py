"""Grammars, tools and thinking. A model with random weights obeys only what is enforced."""

import json
import re
import shutil

import jsonschema
import openai
import pytest

from chairlift import RequestError, launch
from tests.support.checkpoints import TEMPLATE, teach_markers

CHAT = [{"role": "user", "content": "Hi"}]
THINK, END_THINK = 258, 259
SHORT = {"type": "string", "maxLength": 6}
SCHEMAS = [
    {"type": "object", "properties": {"a": SHORT, "b": {"type": "boolean"}}, "required": ["a"],
     "additionalProperties": False},
    {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 120}, "minItems": 2, "maxItems": 4},
    {"enum": ["山", None, 3.5, {"x": [1]}]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"anyOf": [{"type": "null"}, {"type": "number", "minimum": 0, "maximum": 1}, SHORT]},
    {"$defs": {"n": {"type": "array", "maxItems": 1, "items": {"$ref": "#/$defs/n"}}}, "$ref": "#/$defs/n"},
    {"type": "array", "prefixItems": [{"const": "x"}, {"type": "string", "format": "date"}], "items": False},
    {"type": "object"},
]  # fmt: skip
PARAMETERS = {
    "type": "object", "$defs": {"unit": {"enum": [1, 2]}}, "required": ["city", "sky", "unit"],
    "properties": {"city": SHORT, "sky": {"type": "string", "enum": ["clear", "grey"]},
                   "unit": {"$ref": "#/$defs/unit"}},
}  # fmt: skip
TOOLS = [
    {"type": "function", "function": each} for each in ({"name": "weather", "parameters": PARAMETERS}, {"name": "time"})
]
SIGNS = {"hermes": "<tool_call>", "llama": '"parameters": ', "xml": "<tool_call><function="}
HISTORY = (
    "{% for m in messages %}{% for c in m.tool_calls or [] %}{{ c.function.arguments.city }}{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="module", params=SIGNS)
def agent(request, tiny, tmp_path_factory):
    template = (
        f"{{# {SIGNS[request.param]} </think> #}}{{{{ tools | length if tools }}}}{HISTORY}{TEMPLATE}{{{{ opening }}}}"
    )
    folder = teach_markers(shutil.copytree(tiny, tmp_path_factory.mktemp("agent") / "model"), template)
    with launch(folder, device="cpu", http="127.0.0.1:0", served_model_name="m") as client:
        yield client


def test_every_sampled_completion_that_ends_by_itself_fits_its_schema(client):
    schemas = SCHEMAS * 25
    each = [{"seed": seed, "structured_outputs": {"json": schema}} for seed, schema in enumerate(schemas)]
    results = client.generate_many(["Answer:"] * 200, each, max_tokens=300)
    ended = [
        (result, schema) for result, schema in zip(results, schemas, strict=True) if result.finish_reason == "stop"
    ]
    assert len(ended) > 150
    for result, schema in ended:
        jsonschema.validate(json.loads(result.text), schema, format_checker=jsonschema.FormatChecker())


def test_a_regex_and_a_choice_are_obeyed_by_each_of_several_choices(client):
    for wanted, pattern in (
        ({"regex": r"\d{3}/[a-f]"}, r"[0-9]{3}/[a-f]"),
        ({"choice": ['a"b', "山 🚡"]}, 'a"b|山 🚡'),
    ):
        texts = [
            choice.text
            for choice in client.generate("Hi", structured_outputs=wanted, n=12, seed=0, temperature=9).choices
        ]
        assert all(re.fullmatch(pattern, text) for text in texts)
        assert len(set(texts)) > 1


def test_tools_that_the_model_was_never_taught_cannot_be_left_to_its_choice(client):
    with pytest.raises(RequestError, match=r"^tool_choice: .*no known format"):
        client.generate(CHAT, tools=TOOLS)


def test_required_and_named_calls_fit_their_schemas_and_stream_in_pieces(agent):
    options = {"tools": TOOLS, "thinking_token_budget": 3, "max_tokens": 400, "seed": 1}
    for choice in agent.generate(CHAT, tool_choice="required", parallel_tool_calls=False, n=8, **options).choices:
        (call,) = choice.tool_calls
        assert (choice.finish_reason, choice.text) == ("tool_calls", "")
        jsonschema.validate(json.loads(call.arguments), PARAMETERS if call.name == "weather" else {"const": {}})

    with openai.OpenAI(base_url=f"{agent.url}/v1", api_key="none") as api:
        named = {"type": "function", "function": {"name": "weather"}}
        request = {"model": "m", "messages": CHAT, "tools": TOOLS, "tool_choice": named, "seed": 1}
        message = api.chat.completions.create(**request).choices[0].message
        pieces = [c.choices[0].delta.tool_calls[0] for c in api.chat.completions.create(**request, stream=True)
                  if c.choices[0].delta.tool_calls]  # fmt: skip
        (call,) = message.tool_calls
        assert (pieces[0].id, pieces[0].function.name, message.content) == (call.id, "weather", None)
        assert "".join(piece.function.arguments for piece in pieces) == call.function.arguments

        answered = [*CHAT, message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
        reply = api.chat.completions.create(
            model="m", messages=answered, tools=TOOLS, tool_choice="none", max_tokens=1,
            extra_body={"return_token_ids": True}
        )  # fmt: skip
    prompt = b"".join(agent.tokenize(reply.prompt_token_ids).pieces).decode()
    assert prompt.startswith(f"2{json.loads(call.function.arguments)['city']}<s>")
    assert "tool: Sunny" in prompt


def test_thinking_arrives_apart_ends_at_its_budget_and_only_then_does_the_schema_apply(agent):
    options = {"structured_outputs": {"choice": ["yes"]}, "thinking_token_budget": 5, "seed": 1}
    opened = agent.generate(CHAT, chat_template_kwargs={"opening": "<think>\n"}, logit_bias={97: 100}, **options)
    assert (opened.reasoning, opened.text, opened.token_ids[5]) == ("aaaaa", "yes", END_THINK)
    chosen = agent.generate(CHAT, logit_bias={THINK: 50, 97: 100}, **options)
    assert (chosen.reasoning, chosen.text, chosen.token_ids[0]) == ("aaaaa", "yes", THINK)
    closed = agent.generate(
        CHAT, chat_template_kwargs={"opening": "<think></think>"}, logit_bias={THINK: 50}, **options
    )
    assert (closed.reasoning, closed.text) == ("", "yes")
