"""Gemma 4's arguments: like JSON, but keys are bare and sorted, and a string lies unescaped between two markers."""

import json
import re
from typing import Any

from chairlift.engine.text.scanner import Emit, Scan, Scanner
from chairlift.engine.text.structured.lark import LarkWriter, Member, either, literal
from chairlift.engine.text.structured.schemas import Node, Schema
from chairlift.engine.text.tool_calls.interface import as_json, inside_quotes

QUOTE = '<|"|>'
WORD = re.compile(r"[^:,{}\[\]<]*")
PUNCTUATION = {",": ", ", ":": ": "}
ANY_KEY = r"/[^:,{}\[\]<\s]+/"
ANYTHING = {"type": ["string", "number", "boolean", "null", "array", "object"]}
MOST_COUNTED = 32  # A larger `maxItems` is only checked at the end.


def write(value: Any) -> str:
    if isinstance(value, str):
        return f"{QUOTE}{value}{QUOTE}"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    return f"[{','.join(map(write, value))}]" if isinstance(value, list) else json.dumps(value)


class GemmaArguments:
    markers = (QUOTE,)

    def write(self, arguments: dict[str, Any]) -> str:
        return write(arguments)

    def parse(self, scanner: Scanner, schema: Schema, emit: Emit) -> Scan[None]:
        depth = 0
        while True:
            if (yield from scanner.accept(QUOTE)):
                emit('"')
                if not (yield from scanner.through(QUOTE, lambda piece: emit(inside_quotes(piece)))):
                    return
                emit('"')
            word = (yield from scanner.span(WORD)).strip()
            if not (mark := scanner.take(1)):
                return
            if word:
                parsed = None if mark == ":" else as_json(word)
                emit(parsed[0] if parsed else json.dumps(word, ensure_ascii=False))
            emit(PUNCTUATION.get(mark, mark))
            depth += (mark in "{[") - (mark in "}]")
            if depth <= 0:
                return

    def grammar(self, schema: Schema, lark: LarkWriter) -> str:
        return ValueGrammar(schema, lark).value(schema.root)


class ValueGrammar:
    def __init__(self, schema: Schema, lark: LarkWriter) -> None:
        self._schema = schema
        self._lark = lark
        self._rules: dict[str, str] = {}  # By each schema's JSON, so that a recursive one ends.

    def value(self, node: Any) -> str:
        key = json.dumps(node)
        if key not in self._rules:
            name = self._rules[key] = self._lark.reserve()
            self._lark.define(name, either(map(self._branch, self._schema.branches(node))))
        return self._rules[key]

    def _branch(self, branch: Node) -> str:
        lark = self._lark
        if "enum" in branch:
            return either(lark.text(write(each)) for each in branch["enum"])
        match branch.get("type"):
            case None:
                return self.value(ANYTHING)
            case "null":
                return either(map(literal, ("null", "None")))
            case "string":
                characters, quote = lark.bare_string(branch, [QUOTE]), lark.text(QUOTE)
                return (
                    f"{quote} {characters} {quote}"
                    if lark.is_token(QUOTE)
                    else lark.terminal(f"{quote} {characters} {quote}")
                )
            case "array":
                return self._array(branch)
            case "object":
                return self._object(branch)
        return lark.json(self._schema.for_grammar(branch))

    def _array(self, branch: Node) -> str:
        if leading := branch.get("prefixItems"):
            return '"[" ' + ' "," '.join(map(self.value, leading)) + ' "]"'
        item, least = self.value(branch.get("items")), min(int(branch.get("minItems", 0)), MOST_COUNTED)
        most = int(branch.get("maxItems", MOST_COUNTED + 1))
        more = f'("," {item}){{{max(0, least - 1)},{most - 1 if most <= MOST_COUNTED else ""}}}' if most > 1 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"' if most else '"[]"'

    def _object(self, branch: Node) -> str:
        if "properties" not in branch:
            member = f'{ANY_KEY} ":" {self.value(branch.get("additionalProperties"))}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        members = [
            Member(literal(f"{key}:"), f'{self.value(node)} ","', f'{self.value(node)} "}}"', required)
            for key, (node, required) in self._schema.properties(branch).items()
        ]
        options = [self._lark.members(members)] if members else []
        return '"{" ' + either(options if branch.get("required") else [*options, '"}"'])
