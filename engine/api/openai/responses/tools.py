"""The tools of a Responses request. The engine knows only functions, so every kind of tool becomes a function.

A custom tool takes free text, which becomes its function's one argument. A namespaced tool is named NAMESPACE.NAME.
"""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from chairlift.engine.api.chat_forms import NO_HOSTED_TOOLS, allowed_tools, function_tool, named_tool
from chairlift.engine.api.fields import convert, convert_by_type, json_of
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.api.openai.responses.builtin_tools import BUILTIN_TOOLS, BuiltinTool, ToolSearch
from chairlift.engine.api.toolbox import Toolbox
from chairlift.engine.errors import RequestError

CUSTOM_ARGUMENT = "input"
UNKNOWN_TOOL_HINT = f'{NO_HOSTED_TOOLS} In Codex, set web_search = "disabled".'
Name = Annotated[str, Meta(max_length=128)]


class FunctionTool(Struct):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    output_schema: Json | None = None
    defer_loading: bool | None = None

    def for_engine(self, name: str) -> Json:
        description = self.description
        if self.output_schema:
            schema = json_of("tools", self.output_schema).decode()
            description = f"{description or ''}\nIts result is JSON with this schema: {schema}".lstrip()
        return function_tool(name, description, self.parameters, self.strict)


class FreeText(Struct, tag="text"):
    pass


class Grammar(Struct, tag="grammar"):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Struct):
    name: Name
    description: str | None = None
    format: FreeText | Grammar | None = None
    defer_loading: bool | None = None

    def for_engine(self, name: str) -> Json:
        """The model writes the text as a JSON string, in which a regex can be enforced but a Lark grammar cannot."""
        text = {"type": "string"}
        match self.format:
            case Grammar("regex", pattern):
                text["pattern"] = f"^(?:{pattern})$"
            case Grammar("lark", grammar):
                text["description"] = f"Text that follows this Lark grammar:\n{grammar}"
        parameters = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
        return function_tool(name, self.description, parameters)


class Namespace(Struct):
    name: Name
    tools: list[Json]
    description: str = ""


class ToolName(Struct):
    name: str
    namespace: str | None = None

    @property
    def qualified(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Json]


class Callee(NamedTuple):
    """The request's tool that a function stands for. The model calls the function, and the client sees the tool."""

    tool: ToolName
    item_type: str = "function_call"  # The type of the output item for a call.
    builtin: BuiltinTool | None = None


class ParsedTool(NamedTuple):
    function: Json  # In the engine's form.
    is_deferred: bool  # The tool is left out of the prompt until the model finds it with a tool search.


NAMESPACE_MEMBERS: dict[str, type] = {"function": FunctionTool, "custom": CustomTool}
TOOLS: dict[str, type] = {**NAMESPACE_MEMBERS, "namespace": Namespace, **BUILTIN_TOOLS}
NAMED_CHOICES: dict[str, type] = {"function": ToolName, "custom": ToolName, **BUILTIN_TOOLS}


class Tools:
    """Reads lists of tools, from the request's `tools` and from its `input` items. `field` names the list in errors."""

    def __init__(self) -> None:
        self.toolbox = Toolbox()
        self.callees: dict[str, Callee] = {}  # The keys are function names.

    def add_initial(self, field: str, tools: list[Json]) -> None:
        """Registers the prompt's initial tools. A tool is deferred only if the model has a search tool to find it."""
        parsed = self._read(field, tools)
        can_search = any(isinstance(callee.builtin, ToolSearch) for callee in self.callees.values())
        for tool in parsed:
            self.toolbox.add_initial(tool.function, is_deferred=tool.is_deferred and can_search)

    def add_later(self, field: str, tools: list[Json]) -> list[str]:
        """Adds tools in mid-conversation. Returns the texts that describe them to the model."""
        return [self.toolbox.add_later(tool.function) for tool in self._read(field, tools)]

    def _read(self, field: str, tools: list[Json]) -> list[ParsedTool]:
        parsed = []
        for index, given in enumerate(tools):
            path = f"{field}[{index}]"
            match convert_by_type(path, given, TOOLS, hint=UNKNOWN_TOOL_HINT):
                case ToolSearch(execution="server"):
                    raise RequestError.invalid(path, f'{NO_HOSTED_TOOLS} A tool search needs execution: "client".')
                case BuiltinTool() as tool:
                    self.callees[tool.name] = Callee(ToolName(tool.name), f"{tool.name}_call", builtin=tool)
                    parsed.append(ParsedTool(tool.function(), is_deferred=False))
                case Namespace() as namespace:
                    parsed += self._read_namespace(path, namespace)
                case tool:
                    parsed.append(self._read_function_or_custom(tool, namespace=None))
        return parsed

    def _read_namespace(self, field: str, namespace: Namespace) -> list[ParsedTool]:
        """The namespace's description is added only to its first tool. Deferred tools sort last, as they are hidden."""
        tools = [convert_by_type(field, each, NAMESPACE_MEMBERS, hint=UNKNOWN_TOOL_HINT) for each in namespace.tools]
        tools.sort(key=lambda tool: (bool(tool.defer_loading), tool.name))
        if tools and namespace.description:
            tools[0].description = f"{namespace.name}: {namespace.description}\n\n{tools[0].description or ''}"
        return [self._read_function_or_custom(tool, namespace.name) for tool in tools]

    def _read_function_or_custom(self, tool: FunctionTool | CustomTool, namespace: str | None) -> ParsedTool:
        name = ToolName(tool.name, namespace)
        item_type = "custom_tool_call" if isinstance(tool, CustomTool) else "function_call"
        self.callees[name.qualified] = Callee(name, item_type)
        return ParsedTool(tool.for_engine(name.qualified), is_deferred=bool(tool.defer_loading))


def read_tool_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.get("type") != "allowed_tools":
        return named_tool(chosen_name(choice))
    allowed = convert("tool_choice", choice, AllowedTools)
    return allowed_tools(allowed.mode, list(map(chosen_name, allowed.tools)))


def chosen_name(choice: Json) -> str:
    tool = convert_by_type("tool_choice", choice, NAMED_CHOICES, default="function", hint=NO_HOSTED_TOOLS)
    name: str = tool.qualified if isinstance(tool, ToolName) else tool.name
    return name
