"""Writes, parses and constrains a tool call's arguments, for models that write them as a JSON object."""

from typing import Any

from chairlift.engine.text.scanner import Emit, Scan, Scanner
from chairlift.engine.text.structured.lark import LarkWriter, object_member
from chairlift.engine.text.structured.schemas import COMBINERS, Schema, properties_of
from chairlift.engine.text.tool_calls.interface import to_json

KEYWORDS_THAT_ADD_KEYS = {*COMBINERS, "patternProperties"}  # These can allow keys that `properties` does not list.


class JsonArguments:
    markers = ()  # The parts of this notation that may be special tokens. JSON has none.

    def write(self, arguments: dict[str, Any]) -> str:
        return to_json(arguments)

    def parse(self, scanner: Scanner, schema: Schema, emit: Emit) -> Scan[None]:
        if (yield from scanner.sees("{")):
            yield from scanner.skip_space()
            yield from scanner.json_object(emit)

    def grammar(self, schema: Schema, lark: LarkWriter) -> str:
        root = schema.resolved_root
        may_have_other_keys = root.get("additionalProperties") or root.keys() & KEYWORDS_THAT_ADD_KEYS
        if may_have_other_keys or not root.get("properties"):
            return lark.json(schema, schema.root)
        members = [  # A member is one key and its value. `lark.members` allows them in any order.
            object_member(f"{to_json(key)}: ", lark.json(schema, node), ", ", required)
            for key, node, required in properties_of(root)
        ]
        if root.get("required"):
            return f'"{{" {lark.members(members)}'  # The last member's rule includes the closing brace.
        return f'"{{" ({lark.members(members)} | "}}")'
