"""Chat messages, read from the forms that clients send into `ChatTurn` objects."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import IMAGE_PART_TYPES, UNREADABLE_PART_NOTE
from chairlift.engine.text.chat.image_marks import mark_of
from chairlift.engine.text.limits import MAX_ARGUMENT_VALUES, MAX_MESSAGES, too_large
from chairlift.engine.text.tool_calls.interface import HistoryCall

TEXT_PART_TYPES = ("text", "input_text", "output_text")
MAX_LOCATION_CHARACTERS = 100  # An error cuts an image's location in the request to this length.
ROLE_ALIASES = {"developer": "system", "function": "tool"}


@dataclass
class ChatTurn:
    """One message, in the single form that the rest of the chat code works with."""

    role: str
    content: str | list[str] | None  # A list if the client sent the content in parts.
    calls: list[HistoryCall] = field(default_factory=list)  # The tool calls that the assistant made in this turn.
    extras: dict[str, str] = field(default_factory=dict)  # Further fields that a template may read.

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(self.content)
        return self.content or ""


def merge_turns(turns: list[ChatTurn]) -> ChatTurn:
    """One turn with the text, thinking and calls of all the turns. Its role and other fields are the last turn's."""
    if len(turns) == 1:
        return turns[0]
    extras = turns[-1].extras
    if thinking := "\n".join(filter(None, (turn.extras.get("reasoning_content") for turn in turns))):
        extras = extras | {"reasoning_content": thinking}
    text = "\n\n".join(filter(None, (turn.text for turn in turns)))
    return ChatTurn(turns[-1].role, text, [call for turn in turns for call in turn.calls], extras)


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image: Any = None  # An image file's bytes, or its URL.
    image_url: Any = None  # The same, or an object that has it as `url`.
    location: str | None = None  # For errors: the image's place in the original request, if that was another API's.

    @property
    def image_source(self) -> object:
        source = self.image_url if self.image is None else self.image
        return source.get("url") if isinstance(source, dict) else source

    def read(self) -> str:
        if self.type in TEXT_PART_TYPES and self.text is not None:
            return self.text
        if self.type == "refusal" and self.refusal is not None:
            return self.refusal
        problem = f"only text and images are supported, and it has a part of type {self.type[:40]}"
        raise RequestError.invalid("prompt", problem)


class PastFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Struct):
    function: PastFunction
    id: str | None = None

    def read(self) -> HistoryCall:
        """Templates need the arguments as an object. Anything else, such as truncated JSON, becomes an empty object."""
        arguments: Any = self.function.arguments
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        if not isinstance(arguments, dict):
            arguments = {}
        return HistoryCall(id=self.id or "", name=self.function.name, arguments=arguments)


class ChatMessage(Struct):
    """A message as a client sends it. Unknown keys are ignored, because clients send replies back with extra keys."""

    role: str
    content: str | list[ContentPart | str] | None = None
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    function_call: PastFunction | None = None  # The older form of `tool_calls`.
    audio: None = None  # Audio would change the answer, so any value but null is refused.

    @property
    def calls(self) -> list[PastCall]:
        return self.tool_calls or ([PastCall(self.function_call)] if self.function_call else [])

    def read(self) -> ChatTurn:
        content = self._read_content()
        role = ROLE_ALIASES.get(self.role, self.role)
        if content is None and role not in ("assistant", "tool"):
            raise RequestError.invalid("prompt", f"a {self.role[:20]} message has no content")
        extras = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning or self.reasoning_content,
        }
        return ChatTurn(
            role=role,
            content=content,
            calls=[call.read() for call in self.calls],
            extras={name: value for name, value in extras.items() if value},
        )

    def _read_content(self) -> str | list[str] | None:
        if self.content is None:
            return self.refusal
        if isinstance(self.content, str):
            return self.content
        parts = [part if isinstance(part, str) else part.read() for part in self.content]
        return parts or ""


class ImagePart(NamedTuple):
    name: str  # How an error names the image, as in "image 2 (messages[0].content[1])".
    source: object  # The file's bytes or its URL, unless the request is invalid.


def find_image_parts(messages: list[ChatMessage]) -> Iterator[tuple[ChatMessage, ContentPart, str]]:
    """Yields each image part, with its message and the name by which errors call it."""
    numbers = itertools.count(1)
    for message_index, message in enumerate(messages):
        for part_index, part in enumerate(message.content if isinstance(message.content, list) else ()):
            if isinstance(part, ContentPart) and part.type in IMAGE_PART_TYPES:
                location = part.location or f"messages[{message_index}].content[{part_index}]"
                yield message, part, f"image {next(numbers)} ({location[:MAX_LOCATION_CHARACTERS]})"


def replace_images_with_marks(messages: list[ChatMessage]) -> list[ImagePart]:
    """Turns each image part into text that holds its mark (see `image_marks.py`), and returns the images."""
    images: list[ImagePart] = []
    for _, part, name in find_image_parts(messages):
        part.type = "text"
        part.text = mark_of(len(images))
        images.append(ImagePart(name, part.image_source))
    return images


def replace_images_with_notes(messages: list[ChatMessage]) -> int:
    """For a model that reads no images: replaces each image in a tool's result with a short text, and counts them.

    Other images are refused. A result stays in an agent's history, so refusing it would refuse every later turn too.
    """
    replaced = 0
    for message, part, name in find_image_parts(messages):
        if ROLE_ALIASES.get(message.role, message.role) != "tool":
            raise RequestError.invalid("prompt", f"only text is supported by this model, and it has {name}")
        part.text = UNREADABLE_PART_NOTE.format(part.type)
        part.type = "text"
        if message.content == [part]:  # Match the HTTP APIs, which pass on a result of one text as a string.
            message.content = part.text
        replaced += 1
    return replaced


def read_turns(messages: list[ChatMessage]) -> list[ChatTurn]:
    if len(messages) > MAX_MESSAGES:
        raise too_large("prompt", f"it has more than {MAX_MESSAGES:,} messages")
    arguments = [call.function.arguments for message in messages for call in message.calls]
    estimated_values = sum(text.count(sign) for text in arguments if isinstance(text, str) for sign in ",[{")
    if estimated_values > MAX_ARGUMENT_VALUES:  # Each comma or opening bracket starts about one JSON value.
        raise too_large("prompt", f"the arguments of its calls hold more than {MAX_ARGUMENT_VALUES:,} values")
    return [message.read() for message in messages]
