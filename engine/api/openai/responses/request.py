"""Reads the body of a `/v1/responses` request, and defines the route's `Dialect`: its body reader and error format."""

import functools
from typing import Literal

from msgspec import Raw, Struct

from chairlift.engine.api.chat_forms import MessageBuilder, schema_format
from chairlift.engine.api.dialect import NO_STORED_STATE, ApiCall, Dialect
from chairlift.engine.api.fields import Fields, json_of, without_nulls
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.api.openai.errors import error_body
from chairlift.engine.api.openai.responses.items import Conversation
from chairlift.engine.api.openai.responses.output import FIELD_NAMES, ResponsesResponder
from chairlift.engine.api.openai.responses.tools import Tools, read_tool_choice
from chairlift.engine.errors import RequestError

REFUSED_FIELDS = {
    "previous_response_id": f"{NO_STORED_STATE} Send all the earlier items as `input`.",
    "conversation": f"{NO_STORED_STATE} Send all the earlier items as `input`.",
    "prompt": "This server keeps no prompts. Send the text as `instructions` or `input`.",
    "background": "This server keeps no responses, so none can be fetched later.",
    "moderation": "This server does no moderation.",
}
ECHOED: Json = {  # The fields that a response repeats, with their defaults.
    "instructions": None,
    "max_output_tokens": None,
    "metadata": None,
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None

    def for_engine(self) -> Json:
        if self.type != "json_schema":
            return {"type": self.type}
        if self.schema is None:
            raise RequestError.invalid("text.format", "the type json_schema needs a schema")
        return schema_format(self.schema)


class TextConfig(Struct):
    format: TextFormat | None = None


class ReasoningConfig(Struct):
    effort: str | None = None


def read_call(body: Json) -> ApiCall:
    fields = Fields(body)
    fields.refuse(REFUSED_FIELDS)
    model = fields.take("model", str)
    stream = fields.take("stream", bool, False)
    tools = Tools()
    tools.add_initial("tools", fields.take("tools", list[Json], []))
    conversation = take_conversation(fields, tools)
    fields.remaining |= conversation.updated_fields  # An input item can override `reasoning` and `text`.
    options = take_options(fields)
    options |= tools.toolbox.options(options["tool_choice"])
    return ApiCall(
        model=model,
        prompts=[[message.as_json() for message in conversation.messages]],
        options=options,
        stream=stream,
        ignored_fields=fields.ignored,
        make_responder=functools.partial(ResponsesResponder, echoed_fields(body), tools.callees),
        holds_streamed_output=True,
    )


def take_conversation(fields: Fields, tools: Tools) -> Conversation:
    conversation = Conversation(tools)
    if instructions := fields.take("instructions", str):
        conversation.messages.append(MessageBuilder("system", [instructions]))
    given = fields.take("input", str | list[Json], [])
    for index, item in enumerate([{"role": "user", "content": given}] if isinstance(given, str) else given):
        conversation.read_item(f"input[{index}]", item)
    if not conversation.messages:
        raise RequestError.invalid("input", "it must be a string, or a list of one or more items")
    return conversation


def take_options(fields: Fields) -> Json:
    if "message.output_text.logprobs" in fields.take("include", list[str], []):
        raise RequestError.invalid("include", "logprobs are not supported on this route; use /v1/chat/completions")
    text_format = fields.take("text", TextConfig, TextConfig()).format
    options = {
        "max_tokens": fields.take("max_output_tokens", int),
        "reasoning_effort": fields.take("reasoning", ReasoningConfig, ReasoningConfig()).effort,
        "response_format": text_format and text_format.for_engine(),
        "tool_choice": read_tool_choice(fields.take("tool_choice", str | Json, "auto")),
    }
    return fields.take_single_choice_options() | without_nulls(options)


def echoed_fields(body: Json) -> dict[str, Raw]:
    """The fields that the response repeats. They are encoded now, to take less memory until the response ends."""
    given = without_nulls(body)
    return {name: Raw(json_of(name, given.get(name, default))) for name, default in ECHOED.items()}


DIALECT = Dialect(
    read_call=read_call, error_body=functools.partial(error_body, field_names=FIELD_NAMES), takes_images=True
)
