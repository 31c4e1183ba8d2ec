"""The ways in which models write tool calls. Each format is a parser, and a grammar for calls that are required."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from chairlift.engine.text.chat import Function
from chairlift.engine.text.scanner import Scan, Scanner

CALL_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Sink(Protocol):
    tools: dict[str, dict[str, Any]]  # Each one's schema, by name.

    def text(self, text: str) -> None: ...

    def call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None:
        """More of the last call's arguments, as JSON."""


class Lark(Protocol):
    def text(self, text: str) -> str:
        """An expression that matches this text."""

    def json(self, schema: dict[str, Any]) -> str:
        """One that matches JSON of this schema."""

    def through(self, marker: str) -> str:
        """One that matches any text up to and including the marker."""


class ToolFormat(NamedTuple):
    sign: str  # What a chat template that asks for this format holds.
    parse: Callable[[Scanner, Sink], Scan[None]]
    grammar: Callable[[Function, Lark], str]  # For one call.
    separator: str | None  # Between calls, if the format allows several.


def parse_json_call(scanner: Scanner, sink: Sink, wrap: str = "{}") -> Scan[bool]:
    """{"name": ..., "arguments": {...}}. In another order it is read whole, and if it is no call it is text."""
    yield from scanner.wait(lambda text: "}" in text or re.search(r":.*:\s*\S", text, re.S))
    if (head := CALL_HEAD.match(scanner.text)) and head[1] in sink.tools:
        sink.call(head[1])
        scanner.take(head.end())
        yield from scanner.json_object(sink.arguments)
        yield from scanner.until("}", ignore)
        return True
    parts: list[str] = []
    yield from scanner.json_object(parts.append)
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        call = json.loads("".join(parts))
        if call["name"] in sink.tools:
            sink.call(call["name"])
            sink.arguments(json.dumps(call.get("arguments", call.get("parameters", {}))))
            return True
    sink.text(wrap.format("".join(parts)))
    return False


def ignore(text: str) -> None:
    return


def parse_hermes(scanner: Scanner, sink: Sink) -> Scan[None]:
    while (yield from scanner.until(OPEN, sink.text)):
        if not (yield from scanner.sees("{")):
            sink.text(OPEN)
            continue
        yield from scanner.skip_space()
        if (yield from parse_json_call(scanner, sink, OPEN + "\n{}")):
            yield from scanner.until(CLOSE, ignore)
            yield from scanner.skip_space()


def parse_llama(scanner: Scanner, sink: Sink) -> Scan[None]:
    """The whole answer is a call, or none of it is."""
    while (yield from scanner.sees("{")):
        yield from scanner.skip_space()
        if not (yield from parse_json_call(scanner, sink)):
            break
        yield from scanner.wait(lambda text: text.strip("; \n"))
        scanner.text = scanner.text.lstrip("; \n")
    yield from scanner.rest(sink.text)


def parse_xml(scanner: Scanner, sink: Sink) -> Scan[None]:
    """<function=NAME>, then <parameter=KEY> and a bare value for each argument. Only the schema tells its type."""

    def read(marker: str) -> Scan[str]:
        parts: list[str] = []
        yield from scanner.until(marker, parts.append)
        return "".join(parts)

    while (yield from scanner.until(OPEN, sink.text)):
        if not (yield from scanner.sees("<function=")):
            sink.text(OPEN)
            continue
        sink.call(name := (yield from read(">")).partition("=")[2])
        schemas, separator = sink.tools.get(name, {}).get("properties"), ""
        sink.arguments("{")
        while (yield from scanner.sees("<parameter=")):
            key = (yield from read(">")).partition("=")[2]
            value: Any = (yield from read("</parameter>")).removeprefix("\n").removesuffix("\n")
            value = typed(value, schemas.get(key) if isinstance(schemas, dict) else None)
            sink.arguments(f"{separator}{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}")
            separator = ", "
        sink.arguments("}")
        yield from scanner.until(CLOSE, ignore)
        yield from scanner.skip_space()


def typed(value: str, schema: Any) -> Any:
    if not is_bare(schema):
        with contextlib.suppress(ValueError, RecursionError):
            parsed = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
            if isinstance(parsed, str) or not (isinstance(schema, dict) and schema.get("type") == "string"):
                return parsed
    return value


def is_bare(schema: Any) -> bool:
    plain = {"type", "enum", "description", "title", "default", "examples"}
    return isinstance(schema, dict) and schema.get("type") == "string" and schema.keys() <= plain


def arguments_schema(function: Function) -> dict[str, Any]:
    """Arguments that the function does not name are of no use to it."""
    schema = {"type": "object"} | (function.parameters or {"properties": {}})
    return ({"additionalProperties": False} if "properties" in schema else {}) | schema


def json_call(function: Function, lark: Lark, key: str) -> str:
    head = f'{{"name": "{function.name}", "{key}": '
    return f"{lark.text(head)} {lark.json(arguments_schema(function))} {lark.text('}')}"


def in_tags(body: str, lark: Lark) -> str:
    return " ".join([lark.text(OPEN), lark.text("\n"), body, lark.text("\n"), lark.text(CLOSE)])


def xml_call(function: Function, lark: Lark) -> str:
    """A plain string is written bare. One with further rules is written as JSON, so that they can be checked."""
    schema, parts = function.parameters or {}, [lark.text(f"<function={function.name}>\n")]
    definitions = {name: schema[name] for name in ("$defs", "definitions") if name in schema}
    for key, value in schema.get("properties", {}).items():
        end = "\n</parameter>"
        if not is_bare(value):
            body = f"{lark.json(definitions | value)} {lark.text(end)}"
        elif "enum" in value:
            body = f"({' | '.join(lark.text(choice + end) for choice in value['enum'])})"
        else:
            body = lark.through(end)
        argument = " ".join([lark.text(f"<parameter={key}>\n"), body, lark.text("\n")])
        parts.append(argument if key in schema.get("required", ()) else f"({argument})?")
    return in_tags(" ".join([*parts, lark.text("</function>")]), lark)


TOOL_FORMATS = {  # The first whose sign is in the template applies.
    "xml": ToolFormat("<function=", parse_xml, xml_call, "\n"),
    "hermes": ToolFormat(
        OPEN, parse_hermes, lambda each, lark: in_tags(json_call(each, lark, "arguments"), lark), "\n"
    ),
    "llama": ToolFormat('"parameters": ', parse_llama, lambda each, lark: json_call(each, lark, "parameters"), None),
}
