"""Arguments as a JSON object."""

import json
from typing import Any

from chairlift.engine.text.scanner import Emit, Scan, Scanner
from chairlift.engine.text.structured.lark import LarkWriter, Member, literal
from chairlift.engine.text.structured.schemas import COMBINERS, Schema

OTHER_KEYS = {*COMBINERS, "patternProperties"}  # With these, an object can have keys beside its `properties`.


class JsonArguments:
    markers = ()

    def write(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def parse(self, scanner: Scanner, schema: Schema, emit: Emit) -> Scan[None]:
        if (yield from scanner.sees("{")):
            yield from scanner.skip_space()
            yield from scanner.json_object(emit)

    def grammar(self, schema: Schema, lark: LarkWriter) -> str:
        root = schema.resolve(schema.root)
        if not root.get("properties") or root.get("additionalProperties") or root.keys() & OTHER_KEYS:
            return lark.json(schema.for_grammar(schema.root))
        members = []
        for key, (node, required) in schema.properties(root).items():
            value = lark.json(schema.for_grammar(node))
            members.append(
                Member(literal(f"{json.dumps(key, ensure_ascii=False)}: "), f'{value} ", "', f'{value} "}}"', required)
            )
        return f'"{{" {lark.members(members)}' if root.get("required") else f'"{{" ({lark.members(members)} | "}}")'
