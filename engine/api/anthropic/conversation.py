"""Converts the system prompt and messages of an Anthropic Messages API request to the engine's chat messages."""

import re
from typing import Literal

from msgspec import Struct

from chairlift.engine.api.anthropic.tools import read_tool
from chairlift.engine.api.chat_forms import (
    ContentPart,
    MessageBuilder,
    document_text,
    image_part,
    refuse_or_replace_part,
)
from chairlift.engine.api.fields import convert, convert_by_type
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.api.toolbox import Toolbox

# Claude Code begins its system prompt with this line. It varies between requests, and would defeat the prefix cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
STATUS_NOTES = {"failed": "The call failed.", "running": "The call is still running."}


class MessageConfig(Struct):
    effort: str | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json] = []
    clear_at: Literal["next_user_message", "never"] | None = None  # When a system message stops being in the prompt.
    output_config: MessageConfig | None = None


class Text(Struct):
    text: str


class ImageSource(Struct):
    data: str = ""  # In base64.
    url: str | None = None


class Image(Struct):
    source: ImageSource | None = None

    def as_part(self, field: str) -> Json:
        """A source with neither data nor a URL refers to a stored file. The engine refuses such an image."""
        source = self.source or ImageSource()
        return image_part(field, "image", f"data:;base64,{source.data}" if source.data else source.url)


class DocumentPart(Struct):
    """A block inside a document or a search result."""

    type: str
    text: str = ""


class DocumentSource(Struct):
    type: str
    data: str = ""
    content: str | list[DocumentPart] = ""


class Document(Struct):
    source: DocumentSource
    title: str | None = None
    context: str | None = None

    def as_text(self, field: str, in_tool_result: bool) -> str:
        if self.source.type not in ("text", "content"):
            return refuse_or_replace_part(field, f"document, with a {self.source.type} source", in_tool_result)
        content = self.source.data if self.source.type == "text" else self.source.content
        return document_text(join_parts(field, content, in_tool_result), title=self.title, context=self.context)


class SearchResult(Struct):
    source: str
    title: str
    content: list[DocumentPart]

    def as_text(self, field: str, in_tool_result: bool) -> str:
        return document_text(join_parts(field, self.content, in_tool_result), title=self.title, source=self.source)


class Thinking(Struct):
    thinking: str = ""  # Empty for `redacted_thinking`. The `signature` field of a thinking block is ignored.


class ToolUse(Struct):
    id: str
    name: str
    input: Json


class ToolReference(Struct):
    tool_name: str


class ToolResult(Struct):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None
    status: Literal["running", "completed", "failed"] | None = None


class ChangedTool(Struct):
    type: Literal["tool_reference", "tool_definition"] = "tool_reference"
    name: str = ""
    definition: Json | None = None


class ToolAddition(Struct):
    tool: ChangedTool


class ToolRemoval(Struct):
    tool: ChangedTool


CONTENT_BLOCKS: dict[str, type] = {"text": Text, "image": Image, "document": Document, "search_result": SearchResult}
RESULT_BLOCKS: dict[str, type] = CONTENT_BLOCKS | {"tool_reference": ToolReference}
BLOCKS: dict[str, dict[str, type]] = {
    "system": {"text": Text, "tool_addition": ToolAddition, "tool_removal": ToolRemoval},
    "user": CONTENT_BLOCKS | {"tool_result": ToolResult},
    "assistant": {"text": Text, "thinking": Thinking, "redacted_thinking": Thinking, "tool_use": ToolUse},
}


def read_conversation(system: str | list[Json], turns: list[InputMessage], toolbox: Toolbox) -> list[MessageBuilder]:
    """`toolbox` records the tools that the messages add or remove, and gives the text that tells the model so."""
    messages = read_turn("system", InputMessage("system", system), toolbox)
    last_user_index = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    for index, turn in enumerate(turns):
        turn_messages = read_turn(f"messages[{index}].content", turn, toolbox)
        is_cleared = turn.role == "system" and turn.clear_at == "next_user_message" and index < last_user_index
        if not is_cleared:
            messages += turn_messages
    return messages


def latest_effort(turns: list[InputMessage]) -> str | None:
    """The last reasoning effort that a message sets. A system message can change it in mid-conversation."""
    efforts = (turn.output_config.effort for turn in reversed(turns) if turn.output_config)
    return next(filter(None, efforts), None)


def as_blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def read_turn(field: str, turn: InputMessage, toolbox: Toolbox) -> list[MessageBuilder]:
    """Each tool result becomes a chat message of its own, placed before the turn's other content."""
    results = []
    message = MessageBuilder(turn.role)
    for index, block in enumerate(as_blocks(turn.content)):
        block_field = f"{field}[{index}]"
        match convert_by_type(block_field, block, BLOCKS[turn.role]):
            case Text(text):
                message.parts.append(BILLING_LINE.sub("", text) if turn.role == "system" else text)
            case Image() as image:
                message.parts.append(image.as_part(block_field))
            case Document() | SearchResult() as document:
                message.parts.append(document.as_text(block_field, in_tool_result=False))
            case Thinking(thinking):
                message.reasoning_texts.append(thinking)
            case ToolUse(id, name, arguments):
                message.add_call(id, name, arguments)
            case ToolResult() as result:
                results.append(read_result(block_field, result, toolbox))
            case ToolAddition(ChangedTool(definition=dict(definition))):
                message.parts.append(toolbox.add_later(read_tool(block_field, definition).for_engine()))
            case ToolAddition(tool):
                message.parts.append(toolbox.load(tool.name))
            case ToolRemoval(tool):
                message.parts.append(toolbox.remove(tool.name))
    message.parts = [part for part in message.parts if part]
    if not message.parts and (results or turn.role == "system"):
        return results
    return [*results, message]


def read_result(field: str, result: ToolResult, toolbox: Toolbox) -> MessageBuilder:
    blocks = enumerate(as_blocks(result.content or ""))
    parts = [read_result_block(f"{field}.content[{index}]", block, toolbox) for index, block in blocks]
    if note := STATUS_NOTES.get("failed" if result.is_error else result.status or ""):
        parts.insert(0, note)
    return MessageBuilder("tool", parts, tool_call_id=result.tool_use_id)


def read_result_block(field: str, block: Json, toolbox: Toolbox) -> ContentPart:
    kind = convert(field, block.get("type"), str)
    match convert(field, block, RESULT_BLOCKS[kind]) if kind in RESULT_BLOCKS else None:
        case Text(text):
            return text
        case Image() as image:
            return image.as_part(field)
        case Document() | SearchResult() as document:
            return document.as_text(field, in_tool_result=True)
        case ToolReference(name):
            return toolbox.load(name)
    return refuse_or_replace_part(field, kind, in_tool_result=True)


def join_parts(field: str, content: str | list[DocumentPart], in_tool_result: bool) -> str:
    if isinstance(content, str):
        return content
    texts = [
        part.text if part.type == "text" else refuse_or_replace_part(field, part.type, in_tool_result)
        for part in content
    ]
    return "\n".join(texts)
