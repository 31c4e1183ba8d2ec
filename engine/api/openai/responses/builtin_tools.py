"""The tools that OpenAI defines and the client runs.

A request gives little more than such a tool's type, because OpenAI's models were trained on these tools. Other models
were not, so we show them a function named after the type. The client sees each call as an item such as `shell_call`.
The computer tools have no description here, and are refused.
"""

from typing import ClassVar, Literal

from msgspec import Struct

from chairlift.engine.api.chat_forms import argument, function_tool, object_schema
from chairlift.engine.api.fields import without_nulls
from chairlift.engine.api.json_pieces import Json

STRING_ITEMS = {"items": {"type": "string"}, "minItems": 1}
TIMEOUT_ARGUMENT = argument("integer", "The longest time that it may run, in milliseconds.")
PATCH_DESCRIPTION = """\
Creates, changes or deletes one file.
For create_file, the diff is the whole file, with + before each line.
For update_file, the diff has one section or more, each starting with a line @@. In a section, put a space before each \
line that stays, - before each line to remove, and + before each line to add. Give three unchanged lines before and \
after each change, and no line numbers or file headers. For example:
@@
 def area(r):
-    return 3 * r * r
+    return math.pi * r * r"""


class BuiltinTool(Struct):
    """A subclass declares the fields of the tool's entry in the request's `tools`."""

    name: ClassVar[str]  # The tool's type, and the name of the function that the model sees. A call is a NAME_call.
    id_prefix: ClassVar[str]  # Starts the id of a call's item.
    call_field: ClassVar[str]  # The field of a call's item that holds the call's arguments.

    def function(self) -> Json:
        raise NotImplementedError

    @classmethod
    def item_fields(cls, arguments: Json) -> Json:
        """The fields of the output item for a call with these arguments."""
        return {cls.call_field: arguments}

    @classmethod
    def arguments(cls, given: Json) -> Json:
        """The inverse of `item_fields`: the function's arguments, from the `call_field` of an input item."""
        return without_nulls(given)


class LocalShell(BuiltinTool):
    name = "local_shell"
    id_prefix = "lsh"
    call_field = "action"

    def function(self) -> Json:
        command = argument("array", 'The program and its arguments, such as ["bash", "-lc", "ls | head"].')
        arguments = {
            "command": command | STRING_ITEMS,
            "working_directory": argument("string", "The folder to run it in."),
            "timeout_ms": TIMEOUT_ARGUMENT,
        }
        description = "Runs a program on the user's machine, and returns its output."
        return function_tool(self.name, description, object_schema(arguments, required=["command"]))

    @classmethod
    def item_fields(cls, arguments: Json) -> Json:
        return {"action": arguments | {"type": "exec", "env": {}}}

    @classmethod
    def arguments(cls, given: Json) -> Json:
        return {key: value for key, value in given.items() if value and key != "type"}


class Skill(Struct):
    name: str
    description: str
    path: str


class LocalEnvironment(Struct):
    type: Literal["local"]  # The API's other types are containers that the server would run.
    skills: list[Skill] | None = None


class Shell(BuiltinTool):
    name = "shell"
    id_prefix = "sh"
    call_field = "action"

    environment: LocalEnvironment | None = None

    def function(self) -> Json:
        description = "Runs shell commands on the user's machine, and returns their output."
        if self.environment and self.environment.skills:
            description += " These skills are there. To use one, first read the file SKILL.md in its folder."
            for skill in self.environment.skills:
                description += f"\n- {skill.name}, in {skill.path}: {skill.description}"
        arguments = {
            "commands": argument("array", "The command lines, which run in order.") | STRING_ITEMS,
            "timeout_ms": TIMEOUT_ARGUMENT,
            "max_output_length": argument("integer", "The most characters of output to return."),
        }
        return function_tool(self.name, description, object_schema(arguments, required=["commands"]))


class ApplyPatch(BuiltinTool):
    """The API's `type` becomes the argument `operation`, because some chat templates hide an argument named `type`."""

    name = "apply_patch"
    id_prefix = "apc"
    call_field = "operation"

    def function(self) -> Json:
        arguments = {
            "operation": argument("string", "What to do.") | {"enum": ["create_file", "update_file", "delete_file"]},
            "path": argument("string", "The file's path, from the root of the workspace."),
            "diff": argument("string", "The change. For delete_file, it is empty."),
        }
        return function_tool(self.name, PATCH_DESCRIPTION, object_schema(arguments, required=list(arguments)))

    @classmethod
    def item_fields(cls, arguments: Json) -> Json:
        operation = {"type": arguments.get("operation"), "path": arguments.get("path")}
        if operation["type"] != "delete_file":
            operation["diff"] = arguments.get("diff")
        return {"operation": operation}

    @classmethod
    def arguments(cls, given: Json) -> Json:
        return {"operation": given.get("type"), "path": given.get("path"), "diff": given.get("diff") or ""}


class ToolSearch(BuiltinTool):
    name = "tool_search"
    id_prefix = "tsc"
    call_field = "arguments"

    execution: Literal["client", "server"] = "server"
    description: str | None = None
    parameters: Json | None = None

    def function(self) -> Json:
        description = self.description or "Searches for more tools. Those that it finds can then be called."
        query = object_schema({"query": argument("string", "What the tool should do.")}, required=["query"])
        return function_tool(self.name, description, self.parameters or query)

    @classmethod
    def item_fields(cls, arguments: Json) -> Json:
        return {"arguments": arguments, "execution": "client"}


BUILTIN_TOOLS: dict[str, type[BuiltinTool]] = {tool.name: tool for tool in (LocalShell, Shell, ApplyPatch, ToolSearch)}
