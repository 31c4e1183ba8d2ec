"""Qwen's arguments: `<parameter=KEY>`, a bare value and `</parameter>` for each, and then `</function>`.

Only the schema tells whether `2.50` is a number or a string. Models sometimes leave out `</parameter>`.
"""

import json
import re
from typing import Any

from chairlift.engine.text.scanner import Emit, Scan, Scanner
from chairlift.engine.text.structured.lark import LarkWriter, Member, either, literal
from chairlift.engine.text.structured.schemas import Node, Schema
from chairlift.engine.text.tool_calls.interface import as_json, inside_quotes

OPEN, CLOSE, END = "<parameter=", "</parameter>", "</function>"
VALUE_ENDS = (f"\n{CLOSE}", CLOSE, f"\n{OPEN}", f"\n{END}")
KEY = re.compile(r"[^>\n]*")
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


def spellings(value: Any) -> list[str]:
    """Templates print a string as it is, and some print `true` and `null` as Python does."""
    if isinstance(value, str):
        return [value]
    return [json.dumps(value, ensure_ascii=False), *([str(value)] if value is None or isinstance(value, bool) else [])]


def is_string(branch: Node) -> bool:
    return all(isinstance(each, str) for each in branch["enum"]) if "enum" in branch else branch.get("type") == "string"


def typed(text: str, branches: list[Node]) -> str:
    """A value as JSON. It stays a string unless it reads as something else that the schema allows."""
    parsed = as_json(text)
    if not parsed or isinstance(parsed[1], str) or any(text in branch.get("enum", ()) for branch in branches):
        return json.dumps(text, ensure_ascii=False)
    source, value = parsed
    kinds = {None, JSON_TYPES[type(value)], *(["number"] if type(value) is int else [])}
    allowed = any(value in each["enum"] if "enum" in each else each.get("type") in kinds for each in branches)
    return source if allowed or not any(map(is_string, branches)) else json.dumps(text, ensure_ascii=False)


class XmlArguments:
    markers = (CLOSE, END)

    def write(self, arguments: dict[str, Any]) -> str:
        values = [f"\n{OPEN}{key}>\n{spellings(value)[0]}\n{CLOSE}" for key, value in arguments.items()]
        return f"{''.join(values)}\n{END}"

    def parse(self, scanner: Scanner, schema: Schema, emit: Emit) -> Scan[None]:
        root, separator = schema.resolve(schema.root), ""
        emit("{")
        while (yield from scanner.accept(OPEN)):
            key = yield from scanner.span(KEY)
            yield from scanner.wait(lambda text: len(text) >= 2)
            scanner.take(2 if scanner.text.startswith(">\n") else 1)
            emit(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            branches = schema.branches(root.get("properties", {}).get(key, root.get("additionalProperties")))
            if not (yield from self._parse_value(scanner, branches, emit)):
                return
            yield from scanner.accept(CLOSE)
            separator = ", "
        if (yield from scanner.accept(END)) or scanner.text:
            emit("}")

    @staticmethod
    def _parse_value(scanner: Scanner, branches: list[Node], emit: Emit) -> Scan[bool]:
        """A string is passed on as it comes. False if the text ends inside the value."""
        if all(map(is_string, branches)):
            emit('"')
            whole = yield from scanner.until(VALUE_ENDS, lambda piece: emit(inside_quotes(piece)))
            emit('"' if whole else "")
        else:
            pieces: list[str] = []
            whole = yield from scanner.until(VALUE_ENDS, pieces.append)
            emit(typed("".join(pieces), branches) if whole else '"' + inside_quotes("".join(pieces)))
        return whole is not None

    def grammar(self, schema: Schema, lark: LarkWriter) -> str:
        root = schema.resolve(schema.root)
        if "properties" not in root:
            return self._any_parameters(schema, root.get("additionalProperties"), lark)
        members = [
            Member(
                literal(f"{key}>\n"),
                self._value(schema, node, OPEN, lark),
                self._value(schema, node, END, lark),
                required,
            )
            for key, (node, required) in schema.properties(root).items()
        ]
        first, none = literal(f"\n{OPEN}"), literal(f"\n{END}")
        options = [f"{first} {lark.members(members)}"] if members else []
        return either(options if root.get("required") else [*options, none])

    def _any_parameters(self, schema: Schema, value: Any, lark: LarkWriter) -> str:
        key, first, none = r"/[^>\n]+>\n/", literal(f"\n{OPEN}"), literal(f"\n{END}")
        more, last = (self._value(schema, value, following, lark) for following in (OPEN, END))
        return f"({none} | {first} ({key} {more})* {key} {last})"

    @staticmethod
    def _value(schema: Schema, value: Any, following: str, lark: LarkWriter) -> str:
        """A value, and all up to the tag that follows it."""
        closing, next_tag = either(map(literal, VALUE_ENDS[:2])), literal(f"\n{following}")
        ending = lark.terminal(f"{closing}? {next_tag}")
        options = []
        for branch in schema.branches(value):
            if words := branch.get("enum") or WORDS.get(branch.get("type", "")):
                texts = either(literal(text) for word in words for text in spellings(word))
                options.append(lark.terminal(f"{texts} {ending}"))
            elif branch.get("type", "string") == "string":
                options.append(lark.terminal(f"{lark.bare_string(branch, VALUE_ENDS)} {ending}"))
            else:
                options.append(f"{lark.json(schema.for_grammar(branch))} {ending}")
        return either(options)
