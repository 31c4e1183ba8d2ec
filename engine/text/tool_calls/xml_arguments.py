"""Qwen's tool call arguments. Each is `<parameter=KEY>`, an unquoted value and `</parameter>`. `</function>` ends them.

Only the schema tells whether `2.50` is a number or a string. Models sometimes leave out `</parameter>`.
"""

import re
from typing import Any

from chairlift.engine.text.scanner import Emit, Scan, Scanner
from chairlift.engine.text.structured.lark import LarkWriter, Member, either, literal
from chairlift.engine.text.structured.schemas import Schema, ValueTypes, properties_of
from chairlift.engine.text.tool_calls.interface import json_escape, read_json, to_json

OPEN_PARAMETER = "<parameter="
CLOSE_PARAMETER = "</parameter>"
CLOSE_FUNCTION = "</function>"
PARAMETER_CLOSINGS = (f"\n{CLOSE_PARAMETER}", CLOSE_PARAMETER)
NEXT_PARAMETER = f"\n{OPEN_PARAMETER}"
NO_MORE_PARAMETERS = f"\n{CLOSE_FUNCTION}"
VALUE_ENDS = (*PARAMETER_CLOSINGS, NEXT_PARAMETER, NO_MORE_PARAMETERS)
KEY_CHARACTERS = re.compile(r"[^>\n]*")
TWO_CHARACTERS = re.compile(r"..", re.DOTALL)
ANY_KEY = r"/[^>\n]+>\n/"
VALUES_BY_TYPE: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


def spellings(value: Any) -> list[str]:
    """The ways to write a value. A string has no quotes, and some templates print `True` or `None` as Python does."""
    if isinstance(value, str):
        return [value]
    if value is None or isinstance(value, bool):
        return [to_json(value), str(value)]
    return [to_json(value)]


def value_as_json(text: str, types: ValueTypes) -> str:
    """A value stays a string, unless it reads as another type that the schema allows, or strings are not allowed."""
    parsed = read_json(text)
    if not parsed or isinstance(parsed.value, str) or types.is_in_enum(text):
        return to_json(text)
    if types.allows(parsed.value) or not types.has_string_branch:
        return parsed.source
    return to_json(text)


class XmlArguments:
    markers = (CLOSE_PARAMETER, CLOSE_FUNCTION)  # The parts of this notation that may be special tokens.

    def write(self, arguments: dict[str, Any]) -> str:
        parameters = [
            f"{NEXT_PARAMETER}{key}>\n{spellings(value)[0]}\n{CLOSE_PARAMETER}" for key, value in arguments.items()
        ]
        return "".join(parameters) + NO_MORE_PARAMETERS

    def parse(self, scanner: Scanner, schema: Schema, emit: Emit) -> Scan[None]:
        separator = ""
        emit("{")
        while (yield from scanner.accept(OPEN_PARAMETER)):
            key = yield from scanner.span(KEY_CHARACTERS)
            yield from scanner.wait_for(TWO_CHARACTERS)
            scanner.take(2 if scanner.peek(2) == ">\n" else 1)
            emit(f"{separator}{to_json(key)}: ")
            if not (yield from self._parse_value(scanner, schema.types_of_property(key), emit)):
                return
            yield from scanner.accept(CLOSE_PARAMETER)
            separator = ", "
        if (yield from scanner.accept(CLOSE_FUNCTION)) or scanner.unread_count:
            emit("}")

    @staticmethod
    def _parse_value(scanner: Scanner, types: ValueTypes, emit: Emit) -> Scan[bool]:
        """Emit a string value as it arrives, and any other once it is whole. Returns False if the text ends first."""
        if types.has_only_strings:
            emit('"')
            is_whole = yield from scanner.until(VALUE_ENDS, lambda piece: emit(json_escape(piece)))
            if is_whole:
                emit('"')
            return is_whole
        pieces: list[str] = []
        is_whole = yield from scanner.until(VALUE_ENDS, pieces.append)
        text = "".join(pieces)
        emit(value_as_json(text, types) if is_whole else '"' + json_escape(text))
        return is_whole

    def grammar(self, schema: Schema, lark: LarkWriter) -> str:
        root = schema.resolved_root
        if "properties" not in root:
            return self._any_parameters(schema, root.get("additionalProperties"), lark)
        members = [
            Member(
                key=literal(f"{key}>\n"),
                value_then_more=self._value(schema, node, NEXT_PARAMETER, lark),
                value_then_end=self._value(schema, node, NO_MORE_PARAMETERS, lark),
                required=required,
            )
            for key, node, required in properties_of(root)
        ]
        alternatives = [f"{literal(NEXT_PARAMETER)} {lark.members(members)}"] if members else []
        if not root.get("required"):
            alternatives.append(literal(NO_MORE_PARAMETERS))
        return either(alternatives)

    def _any_parameters(self, schema: Schema, node: Any, lark: LarkWriter) -> str:
        non_final = f"{ANY_KEY} {self._value(schema, node, NEXT_PARAMETER, lark)}"
        final = f"{ANY_KEY} {self._value(schema, node, NO_MORE_PARAMETERS, lark)}"
        return either([literal(NO_MORE_PARAMETERS), f"{literal(NEXT_PARAMETER)} ({non_final})* {final}"])

    @staticmethod
    def _value(schema: Schema, node: Any, next_tag: str, lark: LarkWriter) -> str:
        """The Lark expression for a value that fits the subschema `node`, its optional closing tag, and `next_tag`."""
        ending = lark.terminal(f"{either(map(literal, PARAMETER_CLOSINGS))}? {literal(next_tag)}")
        alternatives = []
        for branch in schema.branches(node):
            values = branch.get("enum") or VALUES_BY_TYPE.get(branch.get("type", ""))
            if values:
                texts = either(literal(text) for value in values for text in spellings(value))
                alternatives.append(lark.terminal(f"{texts} {ending}"))
            elif branch.get("type", "string") == "string":
                alternatives.append(lark.terminal(f"{lark.bare_string(branch, forbidden=VALUE_ENDS)} {ending}"))
            else:
                alternatives.append(f"{lark.json(schema, branch)} {ending}")
        return either(alternatives)
