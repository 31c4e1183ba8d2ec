"""Chat messages and tools, from the forms that clients send to the one that templates expect."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from chairlift.engine.errors import RequestError


class Part(Struct):
    type: str
    text: str | None = None


class Call(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastCall(Struct):
    function: Call
    id: str = ""


class ChatMessage(Struct, forbid_unknown_fields=True):
    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    # Clients send back the whole of a message that they were given.
    refusal: str | None = None
    annotations: list[Any] | None = None
    parsed: Any = None
    audio: None = None
    function_call: None = None

    def for_template(self) -> dict[str, Any]:
        if self.content is None and self.role != "assistant":
            raise RequestError.invalid("prompt", f"a {self.role[:20]} message has no content")
        optional = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning or self.reasoning_content,
            "tool_calls": [for_template(call) for call in self.tool_calls or ()],
        }
        message = {"role": "system" if self.role == "developer" else self.role, "content": self._text()}
        return message | {name: value for name, value in optional.items() if value}

    def _text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        for part in self.content:
            if part.type != "text" or part.text is None:
                raise RequestError.invalid(
                    "prompt", f"only text is supported, and it has a part of type {part.type[:40]}"
                )
        return "\n".join(part.text or "" for part in self.content)


def for_template(call: PastCall) -> dict[str, Any]:
    arguments = call.function.arguments
    try:
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise RequestError.invalid("prompt", "the arguments of a tool call in it are not JSON") from None
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


class Function(Struct):
    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,128}\Z")]
    parameters: dict[str, Any] | None = None


class Tool(Struct):
    """Also the form of a `tool_choice` that names one."""

    function: Function
    type: Literal["function"] = "function"
