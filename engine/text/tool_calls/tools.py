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
    """Also the form of a `tool_choice` that names one."""

    function: Function
    type: Literal["function"] = "function"


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(NamedTuple):
    functions: list[Function]  # Those that may be called.
    required: bool
    several: bool


def read_tools(tools: list[dict[str, Any]]) -> list[Function]:
    return [tool.function for tool in convert_option("tools", tools, list[Tool])]


def read_tool_choice(options: Options) -> ToolChoice | None:
    """None if no call may be made."""
    functions = read_tools(options.tools)
    choice = options.tool_choice
    if not functions and choice not in ("auto", "none"):
        raise RequestError.invalid("tool_choice", "it needs tools")
    if not functions or choice == "none":
        return None
    if isinstance(choice, str):
        return ToolChoice(functions, required=choice == "required", several=options.parallel_tool_calls)
    if choice.get("type") != "allowed_tools":
        named = convert_option("tool_choice", choice, Tool)
        return ToolChoice(select(functions, [named]), required=True, several=False)
    allowed = convert_option("tool_choice", choice.get("allowed_tools"), AllowedTools)
    required = allowed.mode == "required"
    if allowed.tools:
        return ToolChoice(select(functions, allowed.tools), required=required, several=options.parallel_tool_calls)
    if required:
        raise RequestError.invalid("tool_choice", "it requires a call, and allows no tool")
    return None


def select(functions: list[Function], named: list[Tool]) -> list[Function]:
    """Each once, however often it is named."""
    by_name = {function.name: function for function in functions}
    selected = {}
    for tool in named:
        name = tool.function.name
        if name not in by_name:
            raise RequestError.invalid("tool_choice", f"there is no tool {name}")
        selected[name] = by_name[name]
    return list(selected.values())
