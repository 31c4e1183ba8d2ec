"""What a syntax is put together from. Each part can write itself, parse itself, and give its grammar."""

import contextlib
import json
from typing import Any, NamedTuple, Protocol

from chairlift.engine.text.scanner import Emit, Scan, Scanner
from chairlift.engine.text.structured.lark import LarkWriter
from chairlift.engine.text.structured.schemas import Schema

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # As a Jinja template prints them.


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


class Sink(Protocol):
    """Where a parser puts what it finds."""

    tools: dict[str, Schema]

    def text(self, text: str) -> None: ...

    def call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None:
        """More of the last call's arguments, as JSON."""


class Arguments(Protocol):
    """A notation for one call's arguments."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Those of its parts that may be special tokens."""

    def write(self, arguments: dict[str, Any]) -> str: ...

    def parse(self, scanner: Scanner, schema: Schema, emit: Emit) -> Scan[None]:
        """Emit them as JSON. If the text is cut short, the JSON is left open, so that no client runs half a call."""

    def grammar(self, schema: Schema, lark: LarkWriter) -> str: ...


def inside_quotes(text: str) -> str:
    """A piece of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def as_json(text: str) -> tuple[str, Any] | None:
    """The text as valid JSON, and its value, if it is JSON or one of Python's words."""
    text = PYTHON_WORDS.get(text.strip(), text.strip())
    with contextlib.suppress(ValueError, RecursionError):
        return text, json.loads(text, parse_constant=int)  # That refuses NaN and Infinity.
    return None
