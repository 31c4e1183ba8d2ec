"""Builds messages and tools in OpenAI's chat completions format, which the engine takes, for the other HTTP APIs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from chairlift.engine.api.fields import without_nulls
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import UNREADABLE_PART_NOTE

NO_HOSTED_TOOLS = "This server runs no tools itself."
ContentPart = str | Json  # A text, or an image as `image_part` makes it.


@dataclass
class MessageBuilder:
    role: str
    parts: list[ContentPart] = field(default_factory=list)
    reasoning_texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    tool_call_id: str | None = None  # In a tool's result: the id of the call that it answers.
    tool_name: str | None = None  # Names the tool, for a result that has no call id.

    def add_call(self, id: str, name: str, arguments: str | Json) -> None:
        self.calls.append({"id": id, "function": {"name": name, "arguments": arguments}})

    def as_json(self) -> Json:
        fields = {
            "role": self.role,
            "content": self._content(),
            "reasoning": "\n".join(self.reasoning_texts) or None,
            "tool_calls": self.calls or None,
            "tool_call_id": self.tool_call_id,
            "name": self.tool_name,
        }
        return without_nulls(fields)

    def _content(self) -> str | list[ContentPart] | None:
        """A single text becomes a string, so that it renders the same whether it was sent as a string or as a part."""
        match self.parts:
            case []:
                return None if self.calls else ""
            case [str(text)]:
                return text
        return self.parts


def image_part(field: str, kind: str, url: object) -> Json:
    """`field` and `kind` are the part's path and type in the HTTP body, for the engine's errors about the image."""
    return {"type": kind, "image_url": url, "location": field}


def refuse_or_replace_part(field: str, kind: str, in_tool_result: bool) -> str:
    """Handle a part that no model can read: raise an error or, in a tool's result, return a note to replace the part.

    An agent sends each tool result again in every later request, so refusing a result would end the conversation.
    """
    if not in_tool_result:
        problem = f"only text and images are supported, but a content part has the type {kind[:64]}"
        raise RequestError.invalid(field, problem)
    return UNREADABLE_PART_NOTE.format(kind[:64])


def document_text(text: str, **details: str | None) -> str:
    """Render a document or a search result as prompt text, headed by its `details`, such as its title."""
    header = "".join(f"{name}: {value}\n" for name, value in details.items() if value)
    return f"<document>\n{header}\n{text}\n</document>" if header else f"<document>\n{text}\n</document>"


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None = None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": without_nulls(function)}


def named_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def allowed_tools(mode: str, names: list[str]) -> Json:
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(named_tool, names))}}


def argument(json_type: str, description: str) -> Json:
    return {"type": json_type, "description": description}


def object_schema(properties: Json, required: Sequence[str] = ()) -> Json:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def schema_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}
