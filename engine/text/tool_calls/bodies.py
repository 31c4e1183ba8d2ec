"""The two shapes of one call: a JSON object with the name and the arguments, or the name and then the arguments."""

import contextlib
import json
import re
from dataclasses import dataclass

from chairlift.engine.text.scanner import Scan, Scanner, ignore
from chairlift.engine.text.structured.lark import LarkWriter, literal
from chairlift.engine.text.structured.schemas import Schema
from chairlift.engine.text.tool_calls.interface import Arguments, Call, Sink
from chairlift.engine.text.tool_calls.json_arguments import JsonArguments

JSON_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
NAME = re.compile(r"[\w.-]*")
SHORT_ID = "[a-zA-Z0-9]{9}"
JSON = JsonArguments()


@dataclass(frozen=True)
class JsonBody:
    key: str  # Of the arguments.
    has_id: bool = False

    opening = '{"name": "'
    markers = ()

    def write(self, call: Call) -> str:
        fields = {"name": call.name, self.key: call.arguments}
        return JSON.write(fields | {"id": call.id} if self.has_id else fields)

    def parse(self, scanner: Scanner, sink: Sink) -> Scan[bool]:
        """False if it is no call. With its keys in another order it is read whole, and not passed on as it comes."""
        if not (yield from scanner.sees("{")):
            return False
        yield from scanner.skip_space()
        yield from scanner.wait(lambda text: "}" in text or re.search(r":.*:\s*\S", text, re.S))
        if (head := JSON_HEAD.match(scanner.text)) and head[1] in sink.tools:
            sink.call(head[1])
            scanner.take(head.end())
            yield from scanner.json_object(sink.arguments)
            yield from scanner.through("}", ignore)
            return True
        pieces: list[str] = []
        yield from scanner.json_object(pieces.append)
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            call = json.loads("".join(pieces))
            if call["name"] in sink.tools:
                arguments = call.get("arguments", call.get("parameters")) or {}
                sink.call(call["name"])
                sink.arguments(arguments if isinstance(arguments, str) else JSON.write(arguments))
                return True
        return False

    def grammar(self, name: str, schema: Schema, lark: LarkWriter, opened: bool = False) -> str:
        """If `opened`, from the name on."""
        head = f'{"" if opened else self.opening}{name}", "{self.key}": '
        tail = f'/(, "id": "{SHORT_ID}")?\\}}/' if self.has_id else '"}"'
        return f"{literal(head)} {JSON.grammar(schema, lark)} {tail}"


@dataclass(frozen=True)
class NamedBody:
    opening: str  # Before the name,
    after_name: str
    arguments: Arguments
    closing: str = ""
    id_marker: str = ""  # If there is one, it and an id come straight after the name.

    @property
    def has_id(self) -> bool:
        return bool(self.id_marker)

    @property
    def markers(self) -> tuple[str, ...]:
        return self.after_name, self.closing, self.id_marker, *self.arguments.markers

    def write(self, call: Call) -> str:
        head = self.opening + call.name + (self.id_marker + call.id if self.has_id else "")
        return head + self.after_name + self.arguments.write(call.arguments) + self.closing

    def parse(self, scanner: Scanner, sink: Sink) -> Scan[bool]:
        """False if it is no call."""
        if not (yield from scanner.accept(self.opening)):
            return False
        yield from scanner.skip_space()
        name = yield from scanner.span(NAME)
        if name not in sink.tools or not scanner.text:
            return False
        if self.has_id and (yield from scanner.accept(self.id_marker)):
            yield from scanner.span(NAME)
        if not (yield from scanner.accept(self.after_name)):
            return False
        sink.call(name)
        yield from self.arguments.parse(scanner, sink.tools[name], sink.arguments)
        yield from scanner.accept(self.closing)
        return True

    def grammar(self, name: str, schema: Schema, lark: LarkWriter, opened: bool = False) -> str:
        """If `opened`, from the name on."""
        parts = [literal(name if opened else self.opening + name)]
        parts += [f"({lark.text(self.id_marker)} /{SHORT_ID}/)?"] if self.has_id else []
        parts += [lark.text(self.after_name)] if self.after_name else []
        parts.append(self.arguments.grammar(schema, lark))
        parts += [lark.text(self.closing)] if self.closing else []
        return " ".join(parts)
