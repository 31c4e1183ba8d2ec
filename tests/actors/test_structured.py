"""Grammars, tools and thinking. A model with random weights obeys only what is enforced."""

import json
import re
import shutil

import jsonschema
import openai
import pytest

from chairlift import launch
from tests.support.chats import DIALECTS, teach_markers
from tests.support.checkpoints import END

CHAT = [{"role": "user", "content": "Hi"}]
THINK = 258
END_THINK = 259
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


@pytest.fixture(scope="module", params=["hermes", "llama", "xml", "gemma4", "mistral_ids"])
def agent(request, tiny, tmp_path_factory):
    template = DIALECTS[request.param].template.replace("{{ bos_token }}", "{# </think> #}{{ bos_token }}")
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


def test_a_regex_a_grammar_and_a_choice_are_obeyed_by_each_of_several_choices(client):
    for wanted, pattern in (
        ({"regex": r"\d{3}/[a-f]"}, r"[0-9]{3}/[a-f]"),
        ({"grammar": 'root ::= "(" root ")" | [a-f] [a-f] [a-f]'}, r"\(*[a-f]{3}\)*"),
        ({"choice": ['a"b', "山 🚡"]}, 'a"b|山 🚡'),
    ):
        texts = [
            choice.text
            for choice in client.generate("Hi", structured_outputs=wanted, n=12, seed=0, temperature=9).choices
        ]
        assert all(re.fullmatch(pattern, text) for text in texts)
        assert len(set(texts)) > 1


def test_an_answer_that_breaks_a_rule_beyond_the_grammar_fails_alone(client):
    twice = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    each = [{"structured_outputs": {"json": twice | {"uniqueItems": unique}}} for unique in (True, False)]
    broken, whole = client.generate_many(["a", "b"], each)
    assert (broken.field, "does not fit its schema" in str(broken), whole.text) == (
        "structured_outputs",
        True,
        "[1, 1]",
    )


def test_under_auto_the_model_is_free_until_it_begins_a_call(real_client):
    options = {"tools": TOOLS, "max_tokens": 40, "seed": 1}
    offered = real_client.generate(CHAT, logit_bias={real_client.tokenize("<").token_ids[0]: -100}, **options)
    plain = real_client.generate(offered.prompt_token_ids, logit_bias=offered.options.logit_bias, max_tokens=40, seed=1)
    assert (offered.token_ids, offered.text) == (plain.token_ids, plain.text)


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
    assert json.loads(call.function.arguments)["sky"] in prompt.partition("user: Hi")[2]
    assert f"tool:{call.id} Sunny" in prompt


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


def test_the_blank_line_after_thinking_may_come_before_a_grammar(agent):
    options = {"structured_outputs": {"choice": ["yes"]}, "chat_template_kwargs": {"opening": "<think>"}}
    answer = agent.generate(CHAT, logit_bias={END_THINK: 100, 10: 50}, **options)
    assert (answer.text, answer.token_ids[:4]) == ("yes", [END_THINK, 10, 10, ord("y")])


def test_under_auto_an_output_may_end_inside_its_thinking(agent):
    answer = agent.generate(CHAT, tools=TOOLS, chat_template_kwargs={"opening": "<think>"}, logit_bias={END: 100})
    assert answer.token_ids == [END]
