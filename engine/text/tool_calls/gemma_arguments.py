"""Gemma 4's tool-call arguments: JSON with unquoted, sorted keys and unescaped strings, as in {city:<|"|>Oslo<|"|>}."""

import json
import re
from typing import Any

from chairlift.engine.text.scanner import Emit, Scan, Scanner
from chairlift.engine.text.structured.lark import LarkWriter, either, literal, object_member
from chairlift.engine.text.structured.schemas import Node, Schema, properties_of
from chairlift.engine.text.tool_calls.interface import json_escape, read_json, to_json

QUOTE = '<|"|>'
BARE_WORD = re.compile(r"[^:,{}\[\]<]*")  # A key, a number or a constant.
JSON_PUNCTUATION = {",": ", ", ":": ": "}
ANY_KEY = r"/[^:,{}\[\]<\s]+/"
ANY_VALUE = {"type": ["string", "number", "boolean", "null", "array", "object"]}
MAX_ENFORCED_ITEMS = 32  # A larger `minItems` or `maxItems` is left to the validation of the finished call.


def write_value(value: Any) -> str:
    if isinstance(value, str):
        return f"{QUOTE}{value}{QUOTE}"
    if isinstance(value, dict):
        members = [f"{key}:{write_value(value[key])}" for key in sorted(value, key=str.lower)]
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(write_value, value)) + "]"
    return json.dumps(value)


class GemmaArguments:
    markers = (QUOTE,)  # The parts of this notation that may be special tokens.

    def write(self, arguments: dict[str, Any]) -> str:
        return write_value(arguments)

    def parse(self, scanner: Scanner, schema: Schema, emit: Emit) -> Scan[None]:
        """Converts the streamed arguments to JSON, and passes each piece to `emit`."""
        depth = 0
        while True:
            if (yield from scanner.accept(QUOTE)):
                emit('"')
                if not (yield from scanner.through(QUOTE, lambda piece: emit(json_escape(piece)))):
                    return
                emit('"')
            word = (yield from scanner.span(BARE_WORD)).strip()
            punctuation = scanner.take(1)
            if not punctuation:
                return
            if word:
                is_key = punctuation == ":"
                parsed = None if is_key else read_json(word)
                emit(parsed.source if parsed else to_json(word))
            emit(JSON_PUNCTUATION.get(punctuation, punctuation))
            if punctuation in "{[":
                depth += 1
            elif punctuation in "}]":
                depth -= 1
            if depth <= 0:
                return

    def grammar(self, schema: Schema, lark: LarkWriter) -> str:
        return ValueGrammar(schema, lark).value(schema.root)


class ValueGrammar:
    """Gives the Lark expression for a value in this notation that fits a node (a subschema) of the schema."""

    def __init__(self, schema: Schema, lark: LarkWriter) -> None:
        self._schema = schema
        self._lark = lark
        # Keyed by each schema's JSON, so that a recursive schema refers to its own rule.
        self._rule_names: dict[str, str] = {}

    def value(self, node: Any) -> str:
        key = json.dumps(node)
        if key not in self._rule_names:
            name = self._lark.reserve()
            self._rule_names[key] = name
            self._lark.define(name, either(map(self._branch, self._schema.branches(node))))
        return self._rule_names[key]

    def _branch(self, branch: Node) -> str:  # A branch is one alternative of a schema, as in `anyOf`.
        if "enum" in branch:
            return either(self._lark.text(write_value(each)) for each in branch["enum"])
        match branch.get("type"):
            case None:
                return self.value(ANY_VALUE)
            case "null":
                return either(map(literal, ("null", "None")))
            case "string":
                return self._string(branch)
            case "array":
                return self._array(branch)
            case "object":
                return self._object(branch)
        return self._lark.json(self._schema, branch)

    def _string(self, branch: Node) -> str:
        lark = self._lark
        quote = lark.text(QUOTE)
        quoted = f"{quote} {lark.bare_string(branch, forbidden=[QUOTE])} {quote}"
        return quoted if lark.is_token(QUOTE) else lark.terminal(quoted)

    def _array(self, branch: Node) -> str:
        if leading := branch.get("prefixItems"):
            return '"[" ' + ' "," '.join(map(self.value, leading)) + ' "]"'
        item = self.value(branch.get("items"))
        min_items = min(int(branch.get("minItems", 0)), MAX_ENFORCED_ITEMS)
        max_items = int(branch.get("maxItems", MAX_ENFORCED_ITEMS + 1))
        if max_items == 0:
            return '"[]"'
        items = item
        if max_items > 1:
            max_further = max_items - 1 if max_items <= MAX_ENFORCED_ITEMS else ""
            items += f' ("," {item}){{{max(0, min_items - 1)},{max_further}}}'
        return f'"[" {items} "]"' if min_items else f'"[" ({items})? "]"'

    def _object(self, branch: Node) -> str:
        if "properties" not in branch:
            any_member = f'{ANY_KEY} ":" {self.value(branch.get("additionalProperties"))}'
            return f'"{{" ({any_member} ("," {any_member})*)? "}}"'
        members = [
            object_member(f"{key}:", self.value(node), ",", required) for key, node, required in properties_of(branch)
        ]
        alternatives = [self._lark.members(members)] if members else []
        if not branch.get("required"):
            alternatives.append('"}"')
        return '"{" ' + either(alternatives)
