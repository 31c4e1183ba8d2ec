"""The Responses API, through the real `openai` package."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import ResponseErrorEvent, ResponseFailedEvent

from tests.support.http import fetch, named_events
from tests.support.scripted import MODEL, calling, thinking

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": True}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
GOALS = {"type": "namespace", "name": "goals", "description": "Aims.", "tools": [{"type": "function", "name": "get"}]}
TOOLS = [WEATHER, PATCH, GOALS]
DIFF = '+ "山"\n- a\\b'
EVERYTHING = "\n".join(
    [thinking("Hm.") + "Looking.", calling("weather", city="Oslo"), calling("patch", input=DIFF), calling("goals.get")]
)
IDS = {"id": True, "call_id": True}


def outline(response):
    return [item.model_dump(exclude=IDS, exclude_none=True) for item in response.output]


def test_each_kind_of_output_is_an_item_and_the_stream_rebuilds_them(model):
    model.will_say(EVERYTHING, EVERYTHING)
    request = {"model": MODEL, "input": "Hi", "tools": TOOLS, "instructions": "Be kind."}
    whole = model.openai.responses.create(**request)
    reasoning, message, function, custom, in_namespace = whole.output
    assert (reasoning.content[0].text, message.content[0].text, whole.status) == ("Hm.", "Looking.", "completed")
    assert (function.name, json.loads(function.arguments)) == ("weather", {"city": "Oslo"})
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", DIFF)
    assert (in_namespace.namespace, in_namespace.name, in_namespace.arguments) == ("goals", "get", "{}")
    assert (whole.instructions, [tool.name for tool in whole.tools]) == ("Be kind.", ["weather", "patch", "goals"])
    assert whole.usage.output_tokens_details.reasoning_tokens == 2 + len("\nHm.\n")

    events = list(model.openai.responses.create(**request, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert outline(events[-1].response) == outline(whole)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    contents = ["Hm.", "Looking.", function.arguments, DIFF, "{}"]
    for item, content in zip(events[-1].response.output, contents, strict=True):
        own = [event for event in events if getattr(event, "item_id", None) == item.id]
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == content


def test_the_stream_helper_sees_the_whole_sequence_of_events(model):
    class Answer(pydantic.BaseModel):
        city: str

    model.will_say('{"city": "Oslo"}')
    with model.openai.responses.stream(model=MODEL, input="Hi", text_format=Answer) as stream:
        types = [event.type.removeprefix("response.") for event in stream]
        assert stream.get_final_response().output_parsed == Answer(city="Oslo")
    assert list(dict.fromkeys(types)) == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "completed",
    ]


def test_an_answer_that_is_cut_short_is_incomplete(model):
    model.will_say(*[calling("patch", input="abcdefgh")] * 2)
    request = {"model": MODEL, "input": "Hi", "tools": TOOLS, "max_output_tokens": 47}
    whole = model.openai.responses.create(**request)
    *_, last = model.openai.responses.create(**request, stream=True)
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (whole.output[0].input, whole.output[0].status) == ("abc", "incomplete")
    assert (last.type, outline(last.response)) == ("response.incomplete", outline(whole))


def test_a_format_a_named_tool_and_a_custom_tools_regex_are_enforced(model):
    def create(**request):
        options = {"thinking_token_budget": 2, "seed": 1}
        return model.openai.responses.create(model=MODEL, input="Hi", extra_body=options, **request)

    answer = create(text={"format": {"type": "json_schema", "name": "city", "schema": CITY}})
    assert json.loads(answer.output_text)["city"] in ("Oslo", "Rome")
    dice = {"type": "custom", "name": "dice", "format": {"type": "grammar", "syntax": "regex", "definition": "[1-6]|x"}}
    assert create(tools=[WEATHER, dice], tool_choice={"type": "custom", "name": "dice"}).output[-1].input in list(
        "123456x"
    )
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}
    assert create(tools=TOOLS, tool_choice=allowed, parallel_tool_calls=False).output[-1].name == "weather"


def test_output_items_go_back_in_as_the_tokens_that_the_model_wrote(model):
    model.will_say(EVERYTHING, "Done.")
    history = [{"role": "user", "content": "Hi"}]
    first = model.openai.responses.create(model=MODEL, input=history, tools=TOOLS)
    image = {"type": "input_image", "image_url": "data:,"}
    first.output[0].content = None  # Vercel's SDK sends back only its `encrypted_content`.
    history += [*first.output, {"type": "function_call_output", "call_id": first.output[2].call_id, "output": [image]}]
    second = model.openai.responses.create(model=MODEL, input=history, tools=TOOLS)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.total_tokens - 33


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "keeps no conversations"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "`store` to false"),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools[1]", 'web_search = "disabled"'),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "input[0].content[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input[0]", "the type input_audio"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input[0]", "call_id"),
        ({"input": None}, "input", "one or more"),
        ({"input": "a" * 40_000}, "input", "prompt is too long"),
        ({"instructions": "\ud800"}, "instructions", "surrogate"),
        ({"max_output_tokens": 0}, "max_output_tokens", ">= 1"),
        ({"reasoning": {"effort": "vast"}}, "reasoning.effort", "vast"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "dict"}}}}, "text.format", "dict"),
        ({"top_logprobs": 2}, "top_logprobs", "/v1/chat/completions"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_what_cannot_be_served_is_refused_by_name(model, fields, param, words):
    status, body = fetch(model, "/v1/responses", {"input": "Hi", "stream": True} | fields)
    assert (status, body["error"]["param"]) == (400, param)
    assert words in body["error"]["message"]


def test_a_stream_that_fails_raises_and_ends_in_a_failed_response(model):
    model.will_say(*[calling("weather", city="Paris")] * 2)
    request = {"model": MODEL, "input": "Hi", "tools": TOOLS, "stream": True}
    with pytest.raises(openai.APIError, match="does not fit its schema"):
        list(model.openai.responses.create(**request))
    *_, error, failed = named_events(fetch(model, "/v1/responses", request)[1])
    assert ResponseErrorEvent.model_validate(error).param == "tools"
    assert ResponseFailedEvent.model_validate(failed).response.error.code == "invalid_prompt"
