"""The dialect (request parser and error format) of `/v1/messages`. `/v1/messages/count_tokens` takes the same body."""

import functools
from typing import Annotated, Literal

from msgspec import Meta, Struct

from chairlift.engine.api.anthropic.conversation import InputMessage, latest_effort, read_conversation
from chairlift.engine.api.anthropic.output import MessagesResponder, error_body
from chairlift.engine.api.anthropic.tools import ToolChoice, read_toolbox
from chairlift.engine.api.chat_forms import NO_HOSTED_TOOLS, schema_format
from chairlift.engine.api.dialect import NO_STORED_STATE, ApiCall, Dialect
from chairlift.engine.api.fields import Fields, without_nulls
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.errors import RequestError

REFUSED_FIELDS = {
    "thread": NO_STORED_STATE,
    "resumption": NO_STORED_STATE,
    "container": NO_HOSTED_TOOLS,
    "mcp_servers": NO_HOSTED_TOOLS,
}


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


def read_call(body: Json) -> ApiCall:
    fields = Fields(body)
    fields.refuse(REFUSED_FIELDS)
    model = fields.take("model", str)
    stream = fields.take("stream", bool, False)
    toolbox = read_toolbox(fields.take("tools", list[Json], []))
    turns = fields.take("messages", list[InputMessage])
    if not turns:
        raise RequestError.invalid("messages", "it must be a list of one or more messages")
    messages = read_conversation(fields.take("system", str | list[Json], []), turns, toolbox)
    options = take_options(fields)
    options |= toolbox.options(options.get("tool_choice", "auto"))
    if effort := latest_effort(turns):
        options["reasoning_effort"] = effort
    if turns[-1].role == "assistant":
        if messages[-1].calls:
            raise RequestError.invalid("messages", "the last message has a tool_use, so a tool_result must follow")
        options["continue_final_message"] = True
    return ApiCall(
        model=model,
        prompts=[[message.as_json() for message in messages]],
        options=options,
        stream=stream,
        ignored_fields=fields.ignored,
        make_responder=functools.partial(MessagesResponder, options.get("max_tokens")),
        # Without `max_tokens`, the responder needs max_model_len to choose the stop reason.
        needs_max_model_len="max_tokens" not in options,
    )


def take_options(fields: Fields) -> Json:
    output = fields.take("output_config", OutputConfig, OutputConfig())
    output_format = fields.take("output_format", OutputFormat, output.format)  # The beta API's name for it.
    options: Json = {
        "max_tokens": fields.take("max_tokens", int),
        "stop": fields.take("stop_sequences", list[str]),
        "reasoning_effort": output.effort,
        "response_format": output_format and schema_format(output_format.schema),
    }
    if tool_choice := fields.take("tool_choice", ToolChoice):
        options["tool_choice"] = tool_choice.for_engine()
        options["parallel_tool_calls"] = not tool_choice.disable_parallel_tool_use
    if thinking := fields.take("thinking", ThinkingConfig):
        template_kwargs = fields.take("chat_template_kwargs", Json, {})
        options["chat_template_kwargs"] = {"enable_thinking": thinking.type != "disabled"} | template_kwargs
        options["thinking_token_budget"] = thinking.budget_tokens
    return fields.take_single_choice_options() | without_nulls(options)


DIALECT = Dialect(read_call=read_call, error_body=error_body, takes_images=True)
