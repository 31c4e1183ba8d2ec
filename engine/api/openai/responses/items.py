"""From the input items of a Responses request to the engine's chat messages."""

import base64
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from chairlift.engine.api.chat_forms import (
    ContentPart,
    MessageBuilder,
    document_text,
    image_part,
    refuse_or_replace_part,
)
from chairlift.engine.api.dialect import NO_STORED_STATE
from chairlift.engine.api.fields import convert, convert_by_type, without_nulls
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.api.openai.responses.builtin_tools import BUILTIN_TOOLS
from chairlift.engine.api.openai.responses.tools import CUSTOM_ARGUMENT, ToolName, Tools
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import IMAGE_PART_TYPES

# Some clients send back only the `encrypted_content` of reasoning. We fill it with this prefix and the plain text.
PLAIN_TEXT_PREFIX = "plain:"


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    file_data: str | None = None  # Base64, with or without the start of a data URL.
    filename: str | None = None
    image_url: Any = None  # A URL. Some clients send an object that holds it, as for chat completions.

    def as_text(self, field: str, in_tool_result: bool) -> str:
        """`field` is the part's path in the request, for errors."""
        for text in (self.text, self.refusal):
            if text is not None:
                return text
        if (text := self._file_text()) is not None:
            return document_text(text, title=self.filename)
        return refuse_or_replace_part(field, self.type, in_tool_result)

    def _file_text(self) -> str | None:
        """None unless the part holds a file of plain text."""
        if self.file_data is None:
            return None
        try:
            text = base64.b64decode(self.file_data.rpartition(";base64,")[2], validate=True).decode()
        except ValueError:
            return None
        return None if text.startswith("%PDF") or "\0" in text else text


class MessageItem(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Part]


class Reasoning(Struct):
    content: list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None

    def texts(self, field: str) -> list[str]:
        """If another server wrote `encrypted_content`, we cannot read it, and use the content or the summary."""
        if self.encrypted_content and self.encrypted_content.startswith(PLAIN_TEXT_PREFIX):
            return [self.encrypted_content.removeprefix(PLAIN_TEXT_PREFIX)]
        return [part.as_text(field, in_tool_result=False) for part in self.content or self.summary or []]


class FunctionCall(ToolName, kw_only=True):
    call_id: str
    arguments: str


class CustomCall(ToolName, kw_only=True):
    call_id: str
    input: str


class BuiltinCall(Struct):
    """A call of a built-in tool. Its arguments are read separately, as their field differs from tool to tool."""

    type: str
    call_id: str | None = None
    id: str | None = None


class CallOutput(Struct):
    output: str | list[Part]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None


class LocalShellOutput(Struct):
    output: str
    call_id: str | None = None
    id: str | None = None  # The API documents `id` as the id of the call, but some clients send `call_id` instead.


class CommandOutcome(Struct):
    type: Literal["exit", "timeout"]
    exit_code: int | None = None


class CommandOutput(Struct):
    stdout: str
    stderr: str
    outcome: CommandOutcome

    def as_text(self) -> str:
        ending = "The command timed out." if self.outcome.type == "timeout" else f"Exit code: {self.outcome.exit_code}"
        return "\n".join(filter(None, [self.stdout, self.stderr and f"Standard error: {self.stderr}", ending]))


class ShellOutput(Struct):
    call_id: str
    output: list[CommandOutput]


class PatchOutput(Struct):
    call_id: str
    status: Literal["completed", "failed"]
    output: str | None = None

    def texts(self) -> list[str]:
        outcome = "The patch failed." if self.status == "failed" else "The patch was applied."
        return [outcome, self.output] if self.output else [outcome]


class FoundTools(Struct):
    tools: list[Json]
    call_id: str | None = None


class AdditionalTools(Struct):
    tools: list[Json]


class ConfigurationUpdate(Struct):
    reasoning: Json | None = None
    text: Json | None = None
    tools: Json | None = None


ITEMS: dict[str, type] = {
    "message": MessageItem,
    "reasoning": Reasoning,
    "function_call": FunctionCall,
    "function_call_output": CallOutput,
    "custom_tool_call": CustomCall,
    "custom_tool_call_output": CallOutput,
    **{f"{name}_call": BuiltinCall for name in BUILTIN_TOOLS},
    "local_shell_call_output": LocalShellOutput,
    "shell_call_output": ShellOutput,
    "apply_patch_call_output": PatchOutput,
    "tool_search_output": FoundTools,
    "additional_tools": AdditionalTools,
    "configuration_update": ConfigurationUpdate,
}


class Conversation:
    """Turns items into messages. The items of one answer (reasoning, text, tool calls) merge into one message."""

    def __init__(self, tools: Tools) -> None:
        self.messages: list[MessageBuilder] = []
        self.updated_fields: Json = {}  # The request's `reasoning` and `text`, if an item has replaced them.
        self._tools = tools
        self._call_ids: dict[str | None, str] = {}  # From an item's `id` to its `call_id`.
        self._has_conversation_begun = False  # True after the first message that is not a system or developer message.

    def read_item(self, field: str, item: Json) -> None:
        if item.get("type") == "item_reference":
            raise RequestError.invalid(field, f"it refers to a stored item. {NO_STORED_STATE} Set `store` to false.")
        match convert_by_type(field, item, ITEMS, default="message"):
            case MessageItem("assistant", content):
                self._current_answer().parts += content_parts(field, "content", content)
            case MessageItem(role, content):
                self._append(MessageBuilder(role, content_parts(field, "content", content)))
            case Reasoning() as reasoning:
                if reasoning_texts := reasoning.texts(field):
                    self._current_answer().reasoning_texts += reasoning_texts
            case FunctionCall() as call:
                self._current_answer().add_call(call.call_id, call.qualified, call.arguments)
            case CustomCall() as call:
                self._current_answer().add_call(call.call_id, call.qualified, {CUSTOM_ARGUMENT: call.input})
            case BuiltinCall() as call:
                self._add_builtin_call(field, call, item)
            case CallOutput(output, call_id, name, namespace):
                tool_name = ToolName(name, namespace).qualified if name and not call_id else None
                self._add_result(call_id, content_parts(field, "output", output), tool_name)
            case LocalShellOutput(output, call_id, id):
                self._add_result(call_id or self._call_ids.get(id, id), [output])
            case ShellOutput(call_id, outputs):
                self._add_result(call_id, [output.as_text() for output in outputs])
            case PatchOutput() as patch:
                self._add_result(patch.call_id, patch.texts())
            case FoundTools(tools, call_id):
                self._add_result(call_id, self._tools.add_later(f"{field}.tools", tools) or ["No tools were found."])
            case AdditionalTools(tools):
                self._add_tools(f"{field}.tools", tools)
            case ConfigurationUpdate() as update:
                self._update(field, update)

    def _append(self, message: MessageBuilder) -> None:
        self.messages.append(message)
        self._has_conversation_begun |= message.role not in ("system", "developer")

    def _current_answer(self) -> MessageBuilder:
        """The last message if it is the assistant's, or else a new one."""
        if not self.messages or self.messages[-1].role != "assistant":
            self._append(MessageBuilder("assistant"))
        return self.messages[-1]

    def _add_builtin_call(self, field: str, call: BuiltinCall, item: Json) -> None:
        tool = BUILTIN_TOOLS[call.type.removesuffix("_call")]
        given = convert(f"{field}.{tool.call_field}", item.get(tool.call_field), Json)
        call_id = self._call_ids[call.id] = call.call_id or call.id or ""
        self._current_answer().add_call(call_id, tool.name, tool.arguments(given))

    def _add_result(self, call_id: str | None, parts: Sequence[ContentPart], tool_name: str | None = None) -> None:
        self._append(MessageBuilder("tool", list(parts), tool_call_id=call_id, tool_name=tool_name))

    def _add_tools(self, field: str, tools: list[Json]) -> None:
        """Tools that are added before the conversation begins count as part of the request's `tools`."""
        if not self._has_conversation_begun:
            self._tools.add_initial(field, tools)
        elif descriptions := self._tools.add_later(field, tools):
            self._append(MessageBuilder("system", ["These tools can be called from now on:", *descriptions]))

    def _update(self, field: str, update: ConfigurationUpdate) -> None:
        if update.tools:
            problem = "this is not supported; change the request's `tools`, or send an additional_tools item"
            raise RequestError.invalid(f"{field}.tools", problem)
        self.updated_fields |= without_nulls({"reasoning": update.reasoning, "text": update.text})


def content_parts(field: str, name: str, content: str | list[Part]) -> list[ContentPart]:
    """`content` is the item's value for the key `name`: "content" in a message, or "output" in a tool's result."""
    if isinstance(content, str):
        return [content]
    return [
        image_part(f"{field}.{name}[{index}]", part.type, part.image_url)
        if part.type in IMAGE_PART_TYPES
        else part.as_text(field, in_tool_result=name == "output")
        for index, part in enumerate(content)
    ]
