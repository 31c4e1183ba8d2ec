"""The two shapes of a tool call: a JSON object with the name and the arguments, or the name and then the arguments.

A body is the text between a call's start and end markers. Its `opening` is the fixed text before the tool's name, which
`grammar` leaves out if `skip_opening` is set. `write` gives a past call's text, and `grammar` a Lark expression.
`parse` is a generator that yields when it needs more text. It returns False if the text is not a tool call.
"""

import json
import re
from dataclasses import dataclass

from chairlift.engine.text.scanner import Scan, Scanner, ignore
from chairlift.engine.text.structured.lark import LarkWriter, literal
from chairlift.engine.text.structured.schemas import Schema
from chairlift.engine.text.tool_calls.interface import SHORT_ID, ArgumentNotation, CallSink, HistoryCall, to_json
from chairlift.engine.text.tool_calls.json_arguments import JsonArguments

JSON_BEFORE_ARGUMENTS = re.compile(
    r'\{\s*"name"\s*:\s*"(?P<name>[^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
# Enough text to tell whether JSON_BEFORE_ARGUMENTS matches: a closing brace, or the start of a second value.
ENOUGH_TO_DECIDE = re.compile(r"[^}]*\}|[^:]*:[^:]*:\s*\S")
NAME_CHARACTERS = re.compile(r"[\w.-]*")


@dataclass(frozen=True)
class JsonBody:
    arguments_key: str
    has_id: bool = False  # The object also holds the call's id, as in Mistral's format.

    opening = '{"name": "'
    markers = ()  # The strings inside the body that may be special tokens. JSON has none.

    def write(self, call: HistoryCall) -> str:
        fields = {"name": call.name, self.arguments_key: call.arguments}
        if self.has_id:
            fields["id"] = call.id
        return to_json(fields)

    def parse(self, scanner: Scanner, sink: CallSink) -> Scan[bool]:
        if not (yield from scanner.sees("{")):
            return False
        yield from scanner.skip_space()
        yield from scanner.wait_for(ENOUGH_TO_DECIDE)
        head = scanner.match(JSON_BEFORE_ARGUMENTS)
        if not head or head["name"] not in sink.tools:
            return (yield from self._parse_whole(scanner, sink))
        sink.call(head["name"])
        scanner.take(head.end())
        yield from scanner.json_object(sink.arguments)
        yield from scanner.through("}", ignore)
        return True

    @staticmethod
    def _parse_whole(scanner: Scanner, sink: CallSink) -> Scan[bool]:
        """Read the whole object first. A call cannot be streamed unless its name comes before its arguments."""
        pieces: list[str] = []
        yield from scanner.json_object(pieces.append)
        try:
            call = json.loads("".join(pieces))
            if call["name"] not in sink.tools:
                return False
            arguments = call.get("arguments", call.get("parameters")) or {}
            text = arguments if isinstance(arguments, str) else to_json(arguments)
        except (ValueError, LookupError, TypeError, RecursionError):
            return False
        sink.call(call["name"])
        sink.arguments(text)
        return True

    def grammar(self, name: str, schema: Schema, lark: LarkWriter, skip_opening: bool = False) -> str:
        opening = "" if skip_opening else self.opening
        head = literal(f'{opening}{name}", "{self.arguments_key}": ')
        tail = f'/(, "id": "{SHORT_ID}")?\\}}/' if self.has_id else '"}"'
        return f"{head} {JsonArguments().grammar(schema, lark)} {tail}"


@dataclass(frozen=True)
class NamedBody:
    """The name and then the arguments, as in `<function=get_time>{"city": "Oslo"}</function>`."""

    opening: str  # Before the name.
    after_name: str
    arguments: ArgumentNotation
    closing: str = ""
    id_marker: str = ""  # If set, this marker and the call's id come straight after the name.

    @property
    def markers(self) -> tuple[str, ...]:
        return self.after_name, self.closing, self.id_marker, *self.arguments.markers

    def write(self, call: HistoryCall) -> str:
        head = self.opening + call.name
        if self.id_marker:
            head += self.id_marker + call.id
        return head + self.after_name + self.arguments.write(call.arguments) + self.closing

    def parse(self, scanner: Scanner, sink: CallSink) -> Scan[bool]:
        if not (yield from scanner.accept(self.opening)):
            return False
        yield from scanner.skip_space()
        name = yield from scanner.span(NAME_CHARACTERS)
        if name not in sink.tools or not scanner.unread_count:
            return False
        if self.id_marker and (yield from scanner.accept(self.id_marker)):
            yield from scanner.span(NAME_CHARACTERS)
        if not (yield from scanner.accept(self.after_name)):
            return False
        sink.call(name)
        yield from self.arguments.parse(scanner, sink.tools[name], sink.arguments)
        yield from scanner.accept(self.closing)
        return True

    def grammar(self, name: str, schema: Schema, lark: LarkWriter, skip_opening: bool = False) -> str:
        parts = [literal(name if skip_opening else self.opening + name)]
        if self.id_marker:
            parts.append(f"({lark.text(self.id_marker)} /{SHORT_ID}/)?")
        if self.after_name:
            parts.append(lark.text(self.after_name))
        parts.append(self.arguments.grammar(schema, lark))
        if self.closing:
            parts.append(lark.text(self.closing))
        return " ".join(parts)
