"""A request's tools, and which of them the model may or must call."""

import functools
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Options
from chairlift.engine.text.structured.schemas import Schema


class Function(Struct, dict=True):
    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,128}\Z")]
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
    functions: list[Function]
    required: bool
    several: bool


def read_option(field: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise RequestError.invalid(field, error) from None


def read_tools(tools: list[dict[str, Any]]) -> list[Function]:
    return [tool.function for tool in read_option("tools", tools, list[Tool])]


def read_tool_choice(options: Options) -> ToolChoice | None:
    """None if no call may be made."""
    functions, choice = read_tools(options.tools), options.tool_choice
    if not functions and choice not in ("auto", "none"):
        raise RequestError.invalid("tool_choice", "it needs tools")
    if not functions or choice == "none":
        return None
    if isinstance(choice, str):
        return ToolChoice(functions, choice == "required", options.parallel_tool_calls)
    if choice.get("type") == "allowed_tools":
        allowed: AllowedTools = read_option("tool_choice", choice.get("allowed_tools"), AllowedTools)
        named, required, several = allowed.tools, allowed.mode == "required", options.parallel_tool_calls
    else:
        named, required, several = [read_option("tool_choice", choice, Tool)], True, False
    by_name = {function.name: function for function in functions}
    for tool in named:
        if tool.function.name not in by_name:
            raise RequestError.invalid("tool_choice", f"there is no tool {tool.function.name}")
    if required and not named:
        raise RequestError.invalid("tool_choice", "it requires a call, and allows no tool")
    return ToolChoice([by_name[tool.function.name] for tool in named], required, several) if named else None
