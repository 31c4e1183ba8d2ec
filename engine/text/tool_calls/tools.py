"""A request's tools, and which of them the model may or must call."""

import functools
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Options
from chairlift.engine.text.options import convert_option
from chairlift.engine.text.structured.schemas import Schema

MAX_NAME_LENGTH = 128


class Function(Struct, dict=True):
    name: Annotated[str, Meta(pattern=rf"^[\w.-]{{1,{MAX_NAME_LENGTH}}}\Z")]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @functools.cached_property
    def schema(self) -> Schema:
        return Schema({"type": "object"} | (self.parameters or {"properties": {}}))


class Tool(Struct):
    """A tool of the request. A `tool_choice` that names a tool has the same form."""

    function: Function
    type: Literal["function"] = "function"


class AllowedTools(Struct):
    """The body of a `tool_choice` whose type is `allowed_tools`."""

    mode: Literal["auto", "required"]
    tools: list[Tool]


class CallableTools(NamedTuple):
    """What the options `tools`, `tool_choice` and `parallel_tool_calls` allow together."""

    functions: list[Function]  # The functions that may be called.
    required: bool  # The output must be a call.
    allows_several: bool  # The output may hold more than one call.


def read_tools(tools: list[dict[str, Any]]) -> list[Function]:
    return [tool.function for tool in convert_option("tools", tools, list[Tool])]


def shown_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tools as a prompt shows them. A `defer_loading` tool is left out, because a later message defines it.

    Tools come near the prompt's start, where any change loses the whole cached prefix. So the same tools are always
    rendered alike, in whatever order and through whichever API they were sent.
    """
    read_tools(tools)  # Raises RequestError if a tool is malformed.
    functions = [tool["function"] for tool in tools if not tool.get("defer_loading")]
    functions.sort(key=lambda function: function["name"])
    return [{"type": "function", "function": shown_function(function)} for function in functions]


def shown_function(function: dict[str, Any]) -> dict[str, Any]:
    """The function with its standard keys first, in a fixed order."""
    shown = {key: function[key] for key in ("name", "description", "parameters") if key in function} | function
    shown.pop("strict", None)  # This key instructs the server, not the model.
    return shown


def read_tool_choice(options: Options) -> CallableTools | None:
    """None if no call may be made."""
    functions = read_tools(options.tools)
    choice = options.tool_choice
    if not functions and choice not in ("auto", "none"):
        raise RequestError.invalid("tool_choice", "it needs tools")
    if not functions or choice == "none":
        return None
    if isinstance(choice, str):
        return CallableTools(functions, required=choice == "required", allows_several=options.parallel_tool_calls)
    if choice.get("type") != "allowed_tools":
        named = convert_option("tool_choice", choice, Tool)
        return CallableTools(select_functions(functions, [named]), required=True, allows_several=False)
    allowed = convert_option("tool_choice", choice.get("allowed_tools"), AllowedTools)
    required = allowed.mode == "required"
    if allowed.tools:
        return CallableTools(
            select_functions(functions, allowed.tools), required=required, allows_several=options.parallel_tool_calls
        )
    if required:
        raise RequestError.invalid("tool_choice", "it requires a call, and allows no tool")
    return None


def select_functions(functions: list[Function], named: list[Tool]) -> list[Function]:
    """The functions that are named, each once."""
    by_name = {function.name: function for function in functions}
    selected = {}
    for tool in named:
        name = tool.function.name
        if name not in by_name:
            raise RequestError.invalid("tool_choice", f"there is no tool {name}")
        selected[name] = by_name[name]
    return list(selected.values())
