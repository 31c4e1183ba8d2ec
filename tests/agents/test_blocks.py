"""Whatever block or item the official packages can send reaches the model, or is refused by its name."""

import base64
import json
import typing

import pytest
from anthropic.types import DocumentBlockParam, SearchResultBlockParam
from anthropic.types.beta import BetaContentBlockParam, BetaSystemMessageParam, BetaToolParam
from openai.types.responses import ResponseInputFileParam, ResponseInputItemParam
from pydantic import TypeAdapter

from chairlift import RequestError
from chairlift.engine.api.anthropic import messages
from chairlift.engine.api.anthropic.conversation import BLOCKS
from chairlift.engine.api.openai.responses import request as responses
from chairlift.engine.api.openai.responses.items import ITEMS

USER = {"role": "user", "content": "Hi"}
TOOL = {"name": "f", "input_schema": {"type": "object"}}
ASKED = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]}
TEXTS = [{"type": "text", "text": text} for text in ("Oslo is cold.", "Rome is warm.")]
PLAIN = {"type": "text", "media_type": "text/plain", "data": "Oslo is cold.\nRome is warm."}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}}


def as_typed(kind, value):
    """The value, once the package's own type has accepted it."""
    TypeAdapter(kind).validate_python(value)
    return value


def in_result(*blocks, **fields):
    result = {"type": "tool_result", "tool_use_id": "1", "content": list(blocks), **fields}
    return [USER, ASKED, {"role": "user", "content": [result]}]


def read_messages(turns, **fields):
    return messages.read_call({"messages": turns, **fields})


def last_text(call):
    return "".join(call.prompts[0][-1]["content"])


def type_names(union):
    """The `type` of each member that is a plain dictionary."""
    members = [member for member in typing.get_args(union) if isinstance(member, type) and issubclass(member, dict)]
    hints = [typing.get_type_hints(member)["type"] for member in members]
    return {name for hint in hints for name in typing.get_args(hint) if isinstance(name, str)}


@pytest.mark.parametrize(("kind", "block", "details"), [
    (DocumentBlockParam, {"type": "document", "source": PLAIN, "title": "Notes", "context": "Old"}, ["Notes", "Old"]),
    (DocumentBlockParam, {"type": "document", "source": {"type": "content", "content": TEXTS}}, []),
    (SearchResultBlockParam, {"type": "search_result", "source": "kb/7", "title": "Notes", "content": TEXTS},
     ["Notes", "kb/7"]),
], ids=["text", "content", "search result"])  # fmt: skip
def test_a_documents_text_reaches_the_model_from_a_message_and_from_a_result(kind, block, details):
    for turns in ([{"role": "user", "content": [as_typed(kind, block)]}], in_result(block)):
        text = last_text(read_messages(turns))
        assert all(words in text for words in [PLAIN["data"], *details])


def test_a_pdf_is_refused_in_a_message_and_becomes_a_note_in_a_result():
    with pytest.raises(RequestError, match=r"^messages\[0\].content\[0\]: only text .* base64 source"):
        read_messages([{"role": "user", "content": [PDF]}])
    assert "cannot read" in last_text(read_messages(in_result(PDF)))


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"is_error": True}, "failed"), ({"status": "failed"}, "failed"), ({"status": "running"}, "running")],
)
def test_a_result_says_that_its_call_failed_or_is_still_running(fields, words):
    assert words in last_text(read_messages(in_result(TEXTS[0], **fields)))


def test_a_system_message_can_set_the_effort_and_be_cleared_by_the_users_next_message():
    system = {
        "role": "system",
        "content": "Hurry.",
        "clear_at": "next_user_message",
        "output_config": {"effort": "low"},
    }
    turns = [USER, as_typed(BetaSystemMessageParam, system)]
    call = read_messages(turns, output_config={"effort": "high"})
    assert (last_text(call), call.options["reasoning_effort"]) == ("Hurry.", "low")
    assert "Hurry." not in json.dumps(read_messages([*turns, {"role": "assistant", "content": "Hi"}, USER]).prompts)


def test_a_tools_examples_and_the_schema_of_its_result_are_shown_to_the_model():
    tool = as_typed(BetaToolParam, TOOL | {"input_examples": [{"city": "Oslo"}]})
    assert "Oslo" in json.dumps(read_messages([USER], tools=[tool]).options["tools"])
    tool = {"type": "function", "name": "f", "output_schema": {"title": "Forecast"}}
    assert "Forecast" in json.dumps(responses.read_call({"input": "Hi", "tools": [tool]}).options["tools"])


def test_a_removed_tool_stays_in_the_prompt_and_can_no_longer_be_called():
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}
    tools = [TOOL, TOOL | {"name": "g"}]
    options = read_messages([USER, {"role": "system", "content": [removal]}], tools=tools).options
    assert options["tools"] == read_messages([USER], tools=tools).options["tools"]
    assert [tool["function"]["name"] for tool in options["tool_choice"]["allowed_tools"]["tools"]] == ["g"]


@pytest.mark.parametrize("prefix", ["", "data:text/csv;base64,"])
def test_a_text_file_reaches_the_model_and_a_pdf_is_refused(prefix):
    def read(content):
        part = {"type": "input_file", "filename": "a.csv", "file_data": prefix + base64.b64encode(content).decode()}
        return responses.read_call({"input": [{"role": "user", "content": [as_typed(ResponseInputFileParam, part)]}]})

    assert "a.csv\n\nOslo,山" in last_text(read("Oslo,山".encode()))
    with pytest.raises(RequestError, match=r"only text .* input_file"):
        read(b"%PDF-1.4")


def test_a_configuration_update_replaces_the_effort_and_refuses_a_change_of_tools():
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    call = responses.read_call({"input": [USER, update], "reasoning": {"effort": "high"}})
    assert call.options["reasoning_effort"] == "low"
    with pytest.raises(RequestError, match=r"^input\[1\].tools: .*additional_tools"):
        responses.read_call({"input": [USER, update | {"tools": {"replace": []}}]})


def test_every_other_block_and_item_of_the_packages_is_refused_by_its_name():
    blocks, items = type_names(BetaContentBlockParam), type_names(ResponseInputItemParam)
    assert blocks > {name for names in BLOCKS.values() for name in names}
    assert items > set(ITEMS)
    for role, known in BLOCKS.items():
        for name in blocks - set(known):
            with pytest.raises(RequestError, match=f"the type '{name}' is not supported"):
                read_messages([{"role": role, "content": [{"type": name}]}])
    for name in items - set(ITEMS):
        with pytest.raises(RequestError, match=f"the type '{name}' is not supported"):
            responses.read_call({"input": [{"type": name}]})
