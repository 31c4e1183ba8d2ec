"""Chat messages, from the forms that clients send to the one that the rest works with."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import Struct

from chairlift.engine.errors import RequestError
from chairlift.engine.text.tool_calls.interface import Call

TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass
class Turn:
    role: str
    content: str | list[str] | None  # A list if it came in parts.
    calls: list[Call] = field(default_factory=list)
    extras: dict[str, str] = field(default_factory=dict)  # Further fields that a template may read.

    @property
    def text(self) -> str:
        return "\n".join(self.content) if isinstance(self.content, list) else self.content or ""


def joined(first: Turn, second: Turn, separator: str = "\n\n") -> Turn:
    return replace(second, content=separator.join(filter(None, [first.text, second.text])))


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None

    def read(self) -> str:
        text = self.refusal if self.type == "refusal" else self.text if self.type in TEXT_PARTS else None
        if text is None:
            raise RequestError.invalid("prompt", f"only text is supported, and it has a part of type {self.type[:40]}")
        return text


class PastFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Struct):
    function: PastFunction
    id: str | None = None

    def read(self) -> Call:
        """A call that was cut short comes back with the history. Templates need an object, so it gets an empty one."""
        arguments: Any = self.function.arguments
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            arguments = None
        return Call(self.id or "", self.function.name, arguments if isinstance(arguments, dict) else {})


class ChatMessage(Struct):
    """Clients send back the whole of a message that they were given, and add keys of their own. Those are ignored."""

    role: str
    content: str | list[Part | str] | None = None
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    audio: None = None  # These two would change the answer, so any other value is refused.
    function_call: None = None

    def read(self) -> Turn:
        content: str | list[str] | None
        if isinstance(self.content, list):
            content = [part if isinstance(part, str) else part.read() for part in self.content] or ""
        else:
            content = self.refusal if self.content is None else self.content
        if content is None and self.role not in ("assistant", "tool"):
            raise RequestError.invalid("prompt", f"a {self.role[:20]} message has no content")
        extras = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning or self.reasoning_content,
        }
        return Turn(
            role="system" if self.role == "developer" else self.role,
            content=content,
            calls=[call.read() for call in self.tool_calls or ()],
            extras={name: value for name, value in extras.items() if value},
        )
