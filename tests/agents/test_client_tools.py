"""The tools that OpenAI and Anthropic define, and that the client runs. The packages' types check each call."""

import json
import typing

import anthropic
import jsonschema
import openai
import pytest
from anthropic.types import beta

from chairlift.engine.api.anthropic import messages
from chairlift.engine.api.openai.responses import request as responses
from tests.support.scripted import MODEL, calling

USER = {"role": "user", "content": "Hi"}
DIFF = "@@\n-a\n+山"
SEARCH = {"type": "tool_search", "execution": "client"}
WEATHER = {"type": "function", "name": "weather", "parameters": {"properties": {}}, "strict": False}
EXIT = {"type": "exit", "exit_code": 2}
# Each tool, the arguments that the model writes, the fields of the call's item, and the item of its result.
RESPONSES_TOOLS = {
    "local_shell": (
        {"command": ["ls", "-l"], "timeout_ms": 5},
        {"action": {"type": "exec", "command": ["ls", "-l"], "timeout_ms": 5, "env": {}}},
        {"type": "local_shell_call_output", "output": "Marker"},
    ),
    "shell": (
        {"commands": ["ls", "pwd"]},
        {"action": {"commands": ["ls", "pwd"]}},
        {"type": "shell_call_output", "output": [{"stdout": "", "stderr": "Marker", "outcome": EXIT}]},
    ),
    "apply_patch": (
        {"operation": "update_file", "path": "a.txt", "diff": DIFF},
        {"operation": {"type": "update_file", "path": "a.txt", "diff": DIFF}},
        {"type": "apply_patch_call_output", "status": "failed", "output": "Marker"},
    ),
    "tool_search": (
        {"query": "snow"},
        {"arguments": {"query": "snow"}, "execution": "client"},
        {"type": "tool_search_output", "execution": "client", "tools": [WEATHER | {"description": "Marker"}]},
    ),
}


def declared(name):
    return SEARCH if name == "tool_search" else {"type": name}


def outline(items):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in items]


@pytest.mark.parametrize("name", RESPONSES_TOOLS)
def test_a_call_is_the_tools_own_item_and_goes_back_in_as_the_model_wrote_it(model, name):
    arguments, fields, result = RESPONSES_TOOLS[name]
    model.will_say(*[f"Wait.\n{calling(name, **arguments)}"] * 2, "Done.")
    request = {"model": MODEL, "input": [USER], "tools": [declared(name)]}
    whole = model.openai.responses.create(**request)
    assert outline(whole.output)[1] == {"type": f"{name}_call", "status": "completed", **fields}

    with model.openai.responses.stream(**request) as stream:
        events = [event for event in stream if event.type.startswith("response.output_item")]
        assert outline(stream.get_final_response().output) == outline(whole.output)
    assert [(event.output_index, event.item.status) for event in events[2:]] == [(1, "in_progress"), (1, "completed")]

    call = whole.output[1]
    request["input"] += [*(item.model_dump() for item in whole.output), result | {"call_id": call.call_id}]
    *_, asked, answered = responses.read_call(request).prompts[0]
    assert asked["tool_calls"] == [{"id": call.call_id, "function": {"name": name, "arguments": arguments}}]
    assert (answered["tool_call_id"], "Marker" in str(answered["content"])) == (call.call_id, True)
    second = model.openai.responses.create(**request)
    assert second.usage.input_tokens_details.cached_tokens > whole.usage.total_tokens - 33


def test_a_command_that_is_cut_short_is_never_sent(model):
    model.will_say(*[calling("local_shell", command=["rm", "-r", "/tmp/a"])] * 2)
    request = {"model": MODEL, "input": "Hi", "tools": [{"type": "local_shell"}], "max_output_tokens": 66}
    whole = model.openai.responses.create(**request)
    events = list(model.openai.responses.create(**request, stream=True))
    assert (whole.status, whole.output) == ("incomplete", [])
    assert [event.type for event in events] == ["response.created", "response.in_progress", "response.incomplete"]


def test_a_tool_choice_can_name_such_a_tool(model):
    tools = [{"type": "apply_patch"}, {"type": "shell"}]
    ends_strings = {"seed": 1, "thinking_token_budget": 0, "logit_bias": {ord('"'): 20}}
    request = {"model": MODEL, "input": "Hi", "tools": tools, "parallel_tool_calls": False, "extra_body": ends_strings}
    for choice in (tools[0], {"type": "allowed_tools", "mode": "required", "tools": tools[:1]}):
        assert model.openai.responses.create(**request, tool_choice=choice).output[-1].type == "apply_patch_call"


def test_a_deferred_tool_can_be_called_once_a_search_has_found_it(model):
    group = {"type": "namespace", "name": "sky", "description": "Up.", "tools": [WEATHER | {"defer_loading": True}]}
    choice = {"type": "function", "name": "sky.weather"}
    request = {"model": MODEL, "input": [USER], "tools": [SEARCH, group], "tool_choice": choice}
    with pytest.raises(openai.BadRequestError, match=r"there is no tool sky\.weather"):
        model.openai.responses.create(**request)
    request["input"] += [
        {"type": "tool_search_call", "call_id": "1", "execution": "client", "arguments": {"query": "snow"}},
        {"type": "tool_search_output", "call_id": "1", "execution": "client", "tools": [group]},
    ]
    call = model.openai.responses.create(**request, extra_body={"thinking_token_budget": 0}).output[-1]
    assert (call.namespace, call.name) == ("sky", "weather")


def test_additional_tools_are_ordinary_tools_at_the_start_and_are_described_in_their_place_later():
    more = {"type": "additional_tools", "role": "developer", "tools": [WEATHER]}
    first = responses.read_call({"input": [more, USER]})
    listed = responses.read_call({"input": [USER], "tools": [WEATHER]})
    assert (first.prompts, first.options) == (listed.prompts, listed.options)
    later = responses.read_call({"input": [USER, more], "tools": [SEARCH]})
    assert '"name":"weather"' in later.prompts[0][1]["content"][1]
    assert [tool.get("defer_loading") for tool in later.options["tools"]] == [None, True]


@pytest.mark.parametrize(
    "tool", [{"type": "tool_search"}, {"type": "shell", "environment": {"type": "container_auto"}}], ids=str
)
def test_the_hosted_form_of_a_tool_is_refused(model, tool):
    with pytest.raises(openai.BadRequestError, match=r"tools\[0\]: .*(execution|container_auto)"):
        model.openai.responses.create(model=MODEL, input="Hi", tools=[tool])


def anthropics_tools(*families):
    """A request's entry for each version that the package has of these tools."""
    for member in typing.get_args(beta.BetaToolUnionParam):
        hints = typing.get_type_hints(member)
        kind = str(typing.get_args(hints["type"])[0])
        if kind.startswith(families):
            yield {"type": kind, "name": typing.get_args(hints["name"])[0]}


def test_each_version_of_anthropics_tools_can_be_called(model):
    tools = list(anthropics_tools("bash_", "text_editor_", "memory_", "wait_"))
    assert len(tools) >= 8
    for tool in tools:
        arguments = {"bash": {"command": "ls"}, "wait": {}}.get(tool["name"], {"command": "view", "path": "/a"})
        model.will_say(calling(tool["name"], **arguments))
        with model.anthropic.beta.messages.stream(model=MODEL, messages=[USER], tools=[tool], max_tokens=200) as stream:
            (call,) = stream.get_final_message().content
        assert (call.type, call.name, call.input) == ("tool_use", tool["name"], arguments)


def test_the_memory_tools_schema_takes_each_command_as_the_package_defines_it():
    (tool,) = anthropics_tools("memory_")
    (function,) = messages.read_call({"messages": [USER], "tools": [tool]}).options["tools"]
    schema = function["function"]["parameters"]
    commands = typing.get_args(typing.get_args(beta.BetaMemoryTool20250818Command)[0])
    assert {name for command in commands for name in command.model_fields} == set(schema["properties"])
    for command in commands:
        values = {"command": typing.get_args(command.model_fields["command"].annotation)[0]}
        values |= {"insert_line": 1, "view_range": [1, -1]}
        arguments = command(**{name: values.get(name, "a") for name in command.model_fields})
        jsonschema.validate(json.loads(arguments.model_dump_json()), schema)


def test_a_tool_that_needs_screenshots_is_refused_with_the_list_of_those_that_work(model):
    tools = [{"type": "computer_20250124", "name": "computer", "display_width_px": 9, "display_height_px": 9}]
    with pytest.raises(anthropic.BadRequestError, match=r"computer_20250124.*bash_\*, text_editor_\*"):
        model.anthropic.beta.messages.create(model=MODEL, messages=[USER], tools=tools, max_tokens=9)
