"""The types that the parsers and writers of all tool call formats share. Here a call is always a tool call."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from chairlift.engine.text.scanner import Emit, Scan, Scanner
from chairlift.engine.text.structured.lark import LarkWriter
from chairlift.engine.text.structured.schemas import Schema

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Jinja templates print Python's spelling.
SHORT_ID_LENGTH = 9
SHORT_ID = f"[a-zA-Z0-9]{{{SHORT_ID_LENGTH}}}"  # The only call ids that Mistral's templates take.


class HistoryCall(NamedTuple):  # A tool call from an earlier message of the conversation.
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass
class ParsedCall:
    """A call in the model's output. Its arguments may still be arriving."""

    name: str
    pieces: list[str] = field(default_factory=list)  # The JSON text of the arguments so far.

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)


class CallSink(Protocol):
    """Where a parser puts what it finds."""

    tools: dict[str, Schema]  # Each callable tool's schema, by name.
    is_truncated: bool  # The output has ended at a limit, such as `max_tokens`.

    def text(self, text: str) -> None:
        """Text that is not part of a call. The parser has consumed no input beyond it, which a sink may rely on."""

    def call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None:
        """More of the last call's arguments, as JSON."""


class ArgumentNotation(Protocol):
    """A way to write one call's arguments, such as JSON or XML tags."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The notation's fixed strings, such as tags, that the tokenizer may encode as special tokens."""

    def write(self, arguments: dict[str, Any]) -> str: ...

    def parse(self, scanner: Scanner, schema: Schema, emit: Emit) -> Scan[None]:
        """Read the arguments from `scanner`, and pass them to the callback `emit` as pieces of JSON.

        This is a generator (a `Scan`), which yields when it needs more text. If the output is truncated, the JSON is
        left unclosed, so that no client runs half a call.
        """

    def grammar(self, schema: Schema, lark: LarkWriter) -> str: ...


class JsonValue(NamedTuple):
    source: str  # Valid JSON.
    value: Any


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def json_escape(text: str) -> str:
    """The text escaped as a JSON string, without the quotes around it."""
    return to_json(text)[1:-1]


def read_json(text: str) -> JsonValue | None:
    """None unless the text is JSON, or one of Python's words for a constant."""
    text = text.strip()
    source = PYTHON_WORDS.get(text, text)
    try:
        return JsonValue(source, json.loads(source, parse_constant=int))  # `int` refuses NaN and Infinity.
    except (ValueError, RecursionError):
        return None
