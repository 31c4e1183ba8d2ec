"""The tools that Anthropic defines and the client runs.

A request gives only their type, such as `bash_20250124`, because Claude was trained on them. Any other model needs a
description and a schema. This file has none for the computer and browser tools, so those are refused.
"""

from collections.abc import Callable

from msgspec import Struct

from chairlift.engine.api.chat_forms import argument, object_schema
from chairlift.engine.api.json_pieces import Json

# The versions in which the text editor changed a command or an argument. Versions end in a date, so they sort by age.
EDITOR_WITHOUT_UNDO = "text_editor_20250429"
EDITOR_WITH_INSERT_TEXT = "text_editor_20250728"
FILE_ARGUMENTS = {
    "path": argument("string", "The absolute path of the file or folder."),
    "view_range": argument("array", "For view: the first and last line, counted from 1. A last line of -1 is the end.")
    | {"items": {"type": "integer"}, "minItems": 2, "maxItems": 2},
    "file_text": argument("string", "For create: the whole content of the file."),
    "old_str": argument("string", "For str_replace: the exact text to replace, which must occur once in the file."),
    "new_str": argument("string", "The new text."),
    "insert_line": argument("integer", "For insert: the line after which the text goes. 0 is the start of the file."),
}
INSERT_TEXT = {"insert_text": argument("string", "For insert: the text to insert.")}


class BuiltinToolConfig(Struct):
    type: str
    max_characters: int | None = None
    max_wait_seconds: int | None = None


def bash(tool: BuiltinToolConfig) -> tuple[str, Json]:
    description = "Runs a command in a bash shell. The shell keeps its folder and its variables between calls."
    arguments = {
        "command": argument("string", "The command to run. It is required, unless the shell is restarted."),
        "restart": argument("boolean", "True restarts the shell."),
    }
    return description, object_schema(arguments)


def text_editor(tool: BuiltinToolConfig) -> tuple[str, Json]:
    has_insert_text = tool.type >= EDITOR_WITH_INSERT_TEXT
    commands = file_command_effects(insert_argument="insert_text" if has_insert_text else "new_str")
    if tool.type < EDITOR_WITHOUT_UNDO:
        commands["undo_edit"] = "reverts the last edit of the file at path"
    description = f"Views, creates and edits text files. {describe_commands(commands)}"
    if tool.max_characters:
        description += f" A view shows at most {tool.max_characters} characters."
    arguments = command_argument(commands) | FILE_ARGUMENTS | (INSERT_TEXT if has_insert_text else {})
    return description, object_schema(arguments, required=["command", "path"])


def memory(tool: BuiltinToolConfig) -> tuple[str, Json]:
    commands = file_command_effects(insert_argument="insert_text")
    commands |= {"delete": "removes the file or folder at path", "rename": "moves old_path to new_path"}
    description = (
        "Your memory, which lasts between conversations: the files in the folder /memories. View that folder before "
        f"you start a task, and save there what you will need later. {describe_commands(commands)}"
    )
    paths = {"old_path": argument("string", "For rename."), "new_path": argument("string", "For rename.")}
    return description, object_schema(command_argument(commands) | FILE_ARGUMENTS | INSERT_TEXT | paths, ["command"])


def wait(tool: BuiltinToolConfig) -> tuple[str, Json]:
    description = "Waits until a call that is still running has a result. Use it when there is nothing else to do."
    if tool.max_wait_seconds:
        description += f" A wait lasts at most {tool.max_wait_seconds} seconds."
    return description, object_schema({"timeout_seconds": argument("integer", "The longest time to wait.")})


def file_command_effects(insert_argument: str) -> dict[str, str]:
    return {
        "view": "shows the file or lists the folder at path",
        "create": "writes file_text to path",
        "str_replace": "replaces old_str with new_str in the file at path",
        "insert": f"adds {insert_argument} after insert_line in the file at path",
    }


def describe_commands(effects: dict[str, str]) -> str:
    return " ".join(f"The command {name} {effect}." for name, effect in effects.items())


def command_argument(effects: dict[str, str]) -> Json:
    return {"command": argument("string", "What to do.") | {"enum": list(effects)}}


BUILTIN_TOOLS: dict[str, Callable[[BuiltinToolConfig], tuple[str, Json]]] = {  # The keys are types without their dates.
    "bash": bash,
    "text_editor": text_editor,
    "memory": memory,
    "wait": wait,
}
