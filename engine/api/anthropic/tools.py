"""The tools of a Messages request, and its choice among them."""

from typing import Literal

from msgspec import Struct

from chairlift.engine.api.anthropic.builtin_tools import BUILTIN_TOOLS, BuiltinToolConfig
from chairlift.engine.api.chat_forms import NO_HOSTED_TOOLS, function_tool, named_tool
from chairlift.engine.api.fields import convert, convert_by_type, json_of
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.api.toolbox import Toolbox

BUILTIN_TYPES = ", ".join(f"{name}_*" for name in BUILTIN_TOOLS)
UNKNOWN_TOOL_HINT = f"{NO_HOSTED_TOOLS} Of Anthropic's own tools, these work: {BUILTIN_TYPES}."


class Tool(Struct):
    name: str
    input_schema: Json
    description: str | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def for_engine(self) -> Json:
        description = self.description
        if self.input_examples:
            examples = json_of("tools", self.input_examples).decode()
            description = f"{description or ''}\nExamples of its input: {examples}".lstrip()
        return function_tool(self.name, description, self.input_schema, self.strict)


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def for_engine(self) -> str | Json:
        if self.type == "tool":
            return named_tool(self.name)
        return "required" if self.type == "any" else self.type


def read_tool(field: str, given: Json) -> Tool:
    """For Anthropic's built-in tools, fills in the description and the schema, which the request leaves out."""
    undated_type, _, _ = str(given.get("type")).rpartition("_")
    if undated_type in BUILTIN_TOOLS:
        description, schema = BUILTIN_TOOLS[undated_type](convert(field, given, BuiltinToolConfig))
        given = given | {"type": "custom", "description": description, "input_schema": schema}
    tool: Tool = convert_by_type(field, given, {"custom": Tool}, default="custom", hint=UNKNOWN_TOOL_HINT)
    return tool


def read_toolbox(tools: list[Json]) -> Toolbox:
    toolbox = Toolbox()
    for index, given in enumerate(tools):
        tool = read_tool(f"tools[{index}]", given)
        toolbox.add_initial(tool.for_engine(), is_deferred=bool(tool.defer_loading))
    return toolbox
