"""The Messages API, through the real `anthropic` package."""

import json

import anthropic
import pytest

from chairlift import launch
from tests.support.http import fetch
from tests.support.scripted import MODEL, calling, thinking

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"name": "weather", "input_schema": CITY}, {"name": "note", "input_schema": {"type": "object"}}]
HI = [{"role": "user", "content": "Hi"}]
REQUEST = {"model": MODEL, "messages": HI, "max_tokens": 300}
CALLS = f"{calling('weather', city='Oslo')}\n{calling('note', page=7, text='山 and more')}"


def whole_and_streamed(model, answer, **request):
    """Checks that the stream helper rebuilds the unstreamed message, and returns that."""
    model.will_say(answer, answer)
    request = REQUEST | request
    whole = model.anthropic.messages.create(**request, extra_body={"seed": 1, "cache_salt": "whole"})
    with model.anthropic.messages.stream(**request, extra_body={"seed": 1, "cache_salt": "streamed"}) as stream:
        streamed = stream.get_final_message()
    assert streamed.model_dump(exclude={"id"}, exclude_none=True) == whole.model_dump(exclude={"id"}, exclude_none=True)
    return whole


def test_thinking_text_and_calls_are_blocks(model):
    message = whole_and_streamed(model, f"{thinking('Hm.')}Looking.\n{CALLS}", tools=TOOLS)
    thought, text, weather, note = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Hm.", "Looking.", "tool_use")
    assert (weather.name, weather.input, note.input) == (
        "weather",
        {"city": "Oslo"},
        {"page": 7, "text": "山 and more"},
    )
    assert message.usage.output_tokens_details.thinking_tokens == 2 + len("\nHm.\n")


def test_a_call_that_is_cut_short_has_the_arguments_that_are_complete(model):
    message = whole_and_streamed(model, calling("note", page=7, text="a" * 100), tools=TOOLS, max_tokens=80)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"page": 7})


@pytest.mark.parametrize("stop", ["two", "<tool_call>"])
def test_the_stop_sequence_that_matched_is_named(model, stop):
    message = whole_and_streamed(model, f"one {stop} three", tools=TOOLS[:1], stop_sequences=["three", stop])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one ", "stop_sequence", stop)


def test_an_answer_that_fills_the_context_says_so(model):
    options = {"truncate_prompt_tokens": 5110, "ignore_eos": True}
    body = {"messages": [{"role": "user", "content": "a" * 6000}], "max_tokens": 64_000} | options
    assert fetch(model, "/v1/messages", body)[1]["stop_reason"] == "model_context_window_exceeded"


def test_without_max_tokens_the_models_default_limit_is_told_apart_from_a_full_context(tiny):
    settings = {"max_model_len": 64, "override_generation_config": {"max_new_tokens": 5}}
    with launch(tiny, device="none", port=0, **settings) as server:
        for prompt_tokens, expected in [(20, (5, "max_tokens")), (61, (3, "model_context_window_exceeded"))]:
            options = {"truncate_prompt_tokens": prompt_tokens, "ignore_eos": True}
            _, answer = fetch(server, "/v1/messages", {"messages": [{"role": "user", "content": "a" * 99}]} | options)
            assert (answer["usage"]["output_tokens"], answer["stop_reason"]) == expected


def test_a_final_assistant_turn_is_continued(model):
    messages = [*HI, {"role": "assistant", "content": "The answer is"}]
    options = {"max_tokens": 9, "seed": 1, "ignore_eos": True}
    expected = model.client.generate(messages, continue_final_message=True, **options)
    _, message = fetch(model, "/v1/messages", {"messages": messages} | options)
    assert message["content"] == [{"type": "text", "text": expected.text}]
    assert message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"] == len(
        expected.prompt_token_ids
    )


def test_count_tokens_is_the_fresh_and_the_cached_tokens_together(model):
    request = {"model": MODEL, "messages": HI, "system": "Count. " * 20, "tools": TOOLS}
    counted = model.anthropic.messages.count_tokens(**request).input_tokens
    model.anthropic.messages.create(**request, max_tokens=1)
    with model.anthropic.messages.stream(**request, max_tokens=1) as stream:
        usage = stream.get_final_message().usage
    assert (usage.cache_read_input_tokens, usage.input_tokens) == (counted - counted % 32, counted % 32)


def test_no_count_falls_between_the_events_of_a_reply_that_hits_the_cache(model):
    request = REQUEST | {"system": "Never fall. " * 20, "max_tokens": 2}
    model.anthropic.messages.create(**request)
    start, *_, end, _ = model.anthropic.messages.create(**request, stream=True)
    assert end.usage.cache_read_input_tokens > end.usage.input_tokens > 0
    first, last = (usage.model_dump(exclude_none=True) for usage in (start.message.usage, end.usage))
    assert all(count <= last[name] for name, count in first.items())


def test_a_format_a_tool_choice_and_a_thinking_budget_are_enforced(model):
    request = REQUEST | {"thinking": {"type": "enabled", "budget_tokens": 3}}
    eager_to_think = {"logit_bias": {"258": 100}, "seed": 1}
    form = {"format": {"type": "json_schema", "schema": CITY}}
    message = model.anthropic.messages.create(**request, output_config=form, extra_body=eager_to_think)
    assert json.loads(message.content[-1].text)["city"] in ("Oslo", "Rome")
    assert message.usage.output_tokens_details.thinking_tokens == 2 + 3
    for choice in ({"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}):
        message = model.anthropic.messages.create(**request, tools=TOOLS[:1], tool_choice=choice)
        assert [block.name for block in message.content if block.type == "tool_use"] == ["weather"]


def test_a_deferred_tool_can_be_called_once_a_result_refers_to_it(model):
    tools = [TOOLS[0] | {"defer_loading": True}, TOOLS[1]]
    request = REQUEST | {"tools": tools, "tool_choice": {"type": "tool", "name": "weather"}}
    with pytest.raises(anthropic.BadRequestError, match="there is no tool weather"):
        model.anthropic.messages.create(**request)
    search = {"type": "tool_use", "id": "1", "name": "note", "input": {}}
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    request["messages"] = [*HI, {"role": "assistant", "content": [search]}, {"role": "user", "content": [found]}]
    message = model.anthropic.messages.create(**request, extra_body={"thinking_token_budget": 0})
    assert message.content[-1].input["city"] in ("Oslo", "Rome")


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/messages/count_tokens"])
@pytest.mark.parametrize(
    ("fields", "status", "start"),
    [
        ({"model": "claude"}, 404, "model: 'claude' is not served"),
        ({"messages": []}, 400, "messages: "),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "messages: only text is supported"),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}]}, 400, "messages[0].content[0]: the type"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "messages: "),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "tools[0]: the type 'web_search"),
        ({"mcp_servers": [{}]}, 400, "mcp_servers: This server runs no tools"),
        ({"stop_sequences": ["a"] * 65}, 400, "stop_sequences: "),
        ({"n": 2}, 400, "n: "),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_an_error_has_anthropics_shape(model, route, fields, status, start):
    actual, body = fetch(model, route, REQUEST | fields)
    error = anthropic.types.ErrorResponse.model_validate(body).error
    assert (actual, error.type) == (status, "not_found_error" if status == 404 else "invalid_request_error")
    assert error.message.startswith(start)


def test_an_unknown_route_lists_the_routes_in_its_dialects_shape(model):
    with pytest.raises(anthropic.NotFoundError, match=r"POST /v1/responses.*POST /v1/messages/count_tokens") as caught:
        model.anthropic.messages.batches.list()
    assert anthropic.types.ErrorResponse.model_validate(caught.value.body).error.type == "not_found_error"


def test_a_stream_that_fails_raises(model):
    model.will_say(calling("weather", city="Paris"))
    with pytest.raises(anthropic.APIStatusError, match="does not fit its schema"):
        list(model.anthropic.messages.create(**REQUEST, tools=TOOLS, stream=True))
